"""What the stages of one consumer share, and the ways to take items from one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Protocol

from ..engine.budget import UNLIMITED, Budget
from ..engine.executor import Executor
from ..errors import DataError
from ..plan.passes import Pass
from ..plan.steps import Layout
from ..stages.columns import Columns
from ..stages.feeds import BlockFeed, Feed, ItemFeed
from ..stages.mixed_batches import MixedBatches, Sources
from ..stages.randomness import seeded_aside, snapshot
from ..stages.tally import Tally

Opened = tuple[int, Iterator[Any]]  # how many items were skipped, and the others

EMPTY = (
    "Can't repeat an empty stream, as repeat, with_epoch or equal steps would need: the "
    "shards hold no records, the stages drop them all, or they don't fill one batch."
)
_EMPTY_PASSES_ALONE, _EMPTY_PASSES_A_CONSUMER = 3, 32  # in a row, before a stream counts as empty


class ReplayDrewError(Exception):
    """A replayed stage drew from a worker's global generators, which are seeded step by step."""


class Stream(Protocol):
    """Items with their origins or, on the fast path, blocks of `Columns`."""

    gives_columns: bool

    def open(self, pass_: Pass, skip: int) -> Opened: ...


@dataclass
class Consumer:
    """What the nodes of one worker of one rank share during an epoch."""

    layout: Layout
    names: list[str]  # of the shards
    seed_for: Callable[..., int]  # from a pass and a purpose
    tally: Tally
    executor: Executor = field(default_factory=Executor)
    budget: Budget = UNLIMITED
    makes_tensors: bool = True  # or else a batch of columns stays NumPy
    inner_epoch: int = 0  # for a dataset that a stage of the user's iterates
    is_resume: bool = False
    is_masked: bool = False  # whether `pad=True` masks all repeats
    may_stop: bool = True  # not so where counts have fixed what follows each item
    replayed: frozenset[str] = frozenset()  # the stages whose losses have shifted later rows
    sources: Sources | None = None  # of a mix, if they may differ in their keys or dtypes
    mixed_batches: dict[str, MixedBatches] = field(default_factory=dict)  # by the step's label
    progress: int = 0  # items delivered, or passed over by a resume
    stopped: set[str] = field(default_factory=set)  # the stages whose handler ended the stream
    trusted: set[str] = field(default_factory=set)  # the stages seen to be repeatable
    _padding: dict[tuple[int, int], Any] = field(default_factory=dict)

    def own_seed(self, pass_: Pass, label: str, salt: int | None = None) -> int:
        return self.seed_for(pass_, label, self.layout.rank, self.layout.worker, salt)

    def stop(self, stage: str, error: Exception) -> None:
        """A handler has asked to end the stream."""
        if not self.may_stop:
            raise DataError(
                "A handler asked to stop, and a counted or bucketed chain has no one place to stop "
                "at. Use a handler that raises or continues."
            ) from error
        self.stopped.add(stage)

    @contextmanager
    def elsewhere(self, key: object) -> Iterator[Pass]:
        """A pass from a random place in the data, which leaves no trace in counters or draws.

        Only `key` decides what it gives, so a resume finds the same.
        """
        seed = self.own_seed(Pass(), f"stand-in {key}")
        with self.tally.aside(), seeded_aside(seed):
            yield Pass(is_spare=True, stand_in=seed)

    def stand_in(self, stream: Stream, key: object, group: int = 0) -> Any:
        """One row of a stream, marked as a repeat, in a list or as `Columns`."""
        if (id(stream), group) in self._padding:
            return copy.deepcopy(self._padding[id(stream), group])
        with self.elsewhere(None if self.is_masked else key) as pass_:
            row = feed_of(stream, stream.open(pass_._replace(group=group), 0)[1]).take(1)
        if not len(row):
            raise ValueError(EMPTY)
        if self.is_masked:  # any row will do again
            self._padding[id(stream), group] = copy.deepcopy(row)
        return row


def feed_of(stream: Stream, items: Iterator[Any]) -> Feed:
    return BlockFeed(items, Columns.concat) if stream.gives_columns else ItemFeed(items)


def replayed(stream: Stream, consumer: Consumer, pass_: Pass, skip: int) -> Opened:
    """Makes the first `skip` items again, and throws them away."""
    before, skipped = snapshot(), 0
    feed = feed_of(stream, stream.open(pass_, 0)[1])
    for due in 1, skip:  # one is tried first, so that a long replay is seldom done in vain
        for _, rows in feed.pieces(due - skipped):
            skipped += rows
            consumer.progress += rows
        if snapshot() != before:
            raise ReplayDrewError
    return skipped, feed.rest()


def in_a_row(stream: Stream, consumer: Consumer, passes: Iterable[Pass], skip: int) -> Opened:
    """These passes end to end. Shares change from pass to pass, so some may be empty."""
    consumers, empty = consumer.layout.consumers, 0
    most_empty = _EMPTY_PASSES_A_CONSUMER * consumers if consumers > 1 else _EMPTY_PASSES_ALONE

    def opened(pass_: Pass, skip: int) -> Opened:
        nonlocal empty
        skipped, items = stream.open(pass_, skip)
        first = [] if skipped else list(islice(items, 1))
        empty = 0 if skipped or first else empty + 1
        if empty >= most_empty:
            raise ValueError(EMPTY)
        return skipped, chain(first, items)

    passes, skipped = iter(passes), 0
    begun: Iterator[Any] = iter(())
    while skipped < skip and (pass_ := next(passes, None)) is not None:
        more, begun = opened(pass_, skip - skipped)
        skipped += more
    return skipped, chain(begun, chain.from_iterable(opened(each, 0)[1] for each in passes))
