"""The verbs that make any number of items of their inputs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from math import comb
from typing import Any

from ..plan.passes import Pass
from ..stages.draws import EarlierDraws
from ..stages.joins import Joins
from ..stages.origins import ITEM, NO_ITEM, Item
from ..stages.tally import Handler
from .base import Count, Node, Verb
from .each_item import goes_on_after
from .streams import Opened


class MakesItems(Verb):
    """On its own it streams, like `compose`. Once counted, it is opened for one block at a time.

    So its outputs must depend on its inputs alone, and it must keep nothing between two openings.
    """

    makes_items = True

    @property
    def hides_count(self) -> bool:
        return True

    @property
    def row_tokens(self) -> int:
        return 0

    def draws_after(self, draws: EarlierDraws, takes_batches: bool) -> EarlierDraws:
        return draws.after_new_items()

    def joins_after(self, joins: Joins) -> Joins:
        """Packed rows are full, so they are stacked."""
        return joins.only(()) if self.row_tokens else super().joins_after(joins)

    @abstractmethod
    def outputs(self, node: Node, pass_: Pass, inputs: Iterator[Any]) -> Iterator[Any]:
        """No two may have the same shard, record number and ITEM in their origins."""

    def output_count(self, inputs: Count) -> Count:
        return Count(None)

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        return 0, node.timed(self.outputs(node, pass_, node.inputs.open(pass_, 0)[1]))


def items_of_each(
    make: Callable[[Any], Iterable[Any]], samples: Iterator[Item], node: Node, handler: Handler
) -> Iterator[Item]:
    """Numbers the items within their record. A sample that fails gives none of its items."""
    for origin, sample in samples:
        try:
            values = list(make(sample))
        except Exception as error:
            if goes_on_after(error, origin, node, handler):
                continue
            return
        for number, value in enumerate(values):
            if origin[ITEM] != NO_ITEM:  # an item of an item: each pair of numbers gives another
                number += comb(origin[ITEM] + number + 1, 2)
            yield [*origin[:ITEM], number, *origin[ITEM + 1 :]], value
