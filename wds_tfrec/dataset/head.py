"""Runs the head of a chain up to `counted`: on one block of records, or after the buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from ..compile.program import Head, with_nodes
from ..compile.recipe import Recipe
from ..errors import StaleError
from ..format import Records
from ..plan.passes import Pass
from ..plan.steps import Layout
from ..stages.columns import Columns, origins_of_rows
from ..stages.feeds import BlockFeed, ItemList
from ..stages.origins import GROUP, NUMBER, Item, Origin, located
from ..stages.randomness import seeded_aside
from ..stages.tally import Tally
from ..verbs.base import Node
from ..verbs.streams import Consumer, Opened, Stream
from .parsing import Parsing
from .records import goes_on_after

CHANGED = "The data or a function has changed, or the number depends on chance."


class Made(NamedTuple):
    items: Columns | ItemList | Records
    tally: Tally  # of this block alone, since it may be made on any thread and for any consumer


def make_block(
    recipe: Recipe,
    head: Head,
    pieces: Iterable[Records | Exception],
    pass_: Pass,
    names: list[str],
    seed_for: Callable[..., int],
) -> Made:
    """The items depend on the records and the seeds alone."""
    tally = Tally(lambda message: None, recipe.max_skips)
    consumer = Consumer(Layout(), names, seed_for, tally, may_stop=False)
    parts = []
    for piece in pieces:
        if isinstance(piece, Exception):
            goes_on_after(piece, consumer, recipe.handler)
        else:
            parts.append(piece)
    records = Records.concat(parts)
    tally.counts.update(records=len(records), bytes=records.nbytes)

    def open_records(pass_: Pass, skip: int) -> tuple[int, BlockFeed]:
        return 0, BlockFeed(iter([records]), Records.concat)

    source = Parsing(recipe, head.fast, open_records, consumer, first_rows=len(records))
    stream = with_nodes(source, head.steps, consumer)
    place = records[:1].places()[:, :2].tolist()
    with seeded_aside(seed_for(pass_, "block", place)) if head.runs_user_code else nullcontext():
        outputs = stream.open(pass_, 0)[1]
        items = Columns.concat(list(outputs)) if stream.gives_columns else ItemList(outputs)
    return Made(items, tally)


def record_numbers(items: Any) -> np.ndarray:
    """Of the samples that a filter has kept."""
    return np.array([origin[NUMBER] for origin, _ in items], np.int64)


def groups_of(items: Any) -> np.ndarray:
    return origins_of_rows(items)[:, GROUP].astype(np.uint8)


def after_buffer(samples: Stream, head: Head, consumer: Consumer, prefix: str) -> Stream:
    """The steps of a filter, for the records that it is known to keep."""
    for step in head.steps:
        node = _CountedNode(step.verb, f"{prefix}counted/{step.label}", samples, consumer)
        node.cure, samples = head.mark.counts.cure, node
    return samples


class _CountedNode(Node):
    cure: str

    def open(self, pass_: Pass, skip: int) -> Opened:
        """It keeps all that it is given, so a resume need not replay it."""
        return self.verb.open(self, pass_, skip)

    def in_place_of(self, lost: Origin, pass_: Pass) -> list[Item]:
        reason = f"{self.verb.name} drops this record, which it kept when the items were counted."
        raise StaleError(f"{reason} {CHANGED} {self.cure}", *located(lost, self.consumer.names))
