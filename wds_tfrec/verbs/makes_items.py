"""The verbs that make any number of items of their inputs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from math import comb
from typing import Any

from ..features import Parser
from ..plan.position import Lap
from ..stages.origins import ITEM, NO_ITEM, Item
from ..stages.tally import Handler
from .base import Count, Node, Opened, Verb
from .each_item import goes_on_after


class MakesItems(Verb):
    """On its own it streams, like `compose`. Once counted, it is opened for one block at a time.

    So its outputs must depend on its inputs alone, and it must keep nothing between two openings.
    """

    @property
    @abstractmethod
    def gives_columns(self) -> bool: ...

    @property
    @abstractmethod
    def least_block_items(self) -> int:
        """How many items a block must give, so that its end wastes little."""

    @abstractmethod
    def column_parser(self, parser: Parser) -> Parser | None:
        """A parser whose `Columns` it can take in place of samples, if there is one."""

    @abstractmethod
    def outputs(self, node: Node, lap: Lap, inputs: Iterator[Any]) -> Iterator[Any]:
        """No two may have the same shard, record number and ITEM in their origins."""

    def output_count(self, inputs: Count) -> Count:
        return Count(None)

    def open(self, node: Node, lap: Lap, skip: int) -> Opened:
        return 0, node.timed(self.outputs(node, lap, node.inputs.open(lap, 0)[1]))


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
