"""Going over the data again, as `repeat` and the filling of quotas do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from ..plan.position import Lap
from .base import Opened, Stream

EMPTY = (
    "Can't repeat an empty stream, as repeat, with_epoch or equal steps would need: the "
    "shards hold no records, the stages drop them all, or they don't fill one batch."
)


def in_a_row(laps: Iterable[Lap], open_lap: Callable[[Lap, int], Opened], skip: int) -> Opened:
    laps, skipped = iter(laps), 0
    first: Iterator[Any] = iter(())
    while skipped < skip and (lap := next(laps, None)) is not None:
        more, first = open_lap(lap, skip - skipped)
        skipped += more
    return skipped, chain(first, chain.from_iterable(open_lap(lap, 0)[1] for lap in laps))


def open_not_empty(stream: Stream, lap: Lap, skip: int) -> Opened:
    """The lap or, if this consumer's share gives nothing, one over all the data."""
    for attempt in (lap, lap._replace(borrows=True)):
        skipped, items = stream.open(attempt, skip)
        if skipped:
            return skipped, items
        if (first := next(items, None)) is not None:
            return 0, chain([first], items)
    raise ValueError(EMPTY)
