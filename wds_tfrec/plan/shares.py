"""Which records fall to one consumer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

import numpy as np

from .order import UNCOUNTED, Order, Visit
from .steps import Layout, Partition, dealt


class Line(Protocol):
    """Records in a row, of which any stretch can be named without listing the others."""

    records: int

    def between(self, start: int, stop: int) -> list[Visit]: ...


class ShardLine:
    """Shards laid end to end, rotated so that the line starts `rotation` records in."""

    def __init__(self, shards: np.ndarray, counts: np.ndarray, rotation: int = 0) -> None:
        self._shards, self._counts = shards, counts[shards]
        self._starts = np.cumsum(self._counts) - self._counts
        self.records = int(self._counts.sum())
        self._rotation = rotation % (self.records or 1)

    def between(self, start: int, stop: int) -> list[Visit]:
        if start == stop and self.records:
            return []
        start, stop = start + self._rotation, stop + self._rotation
        if stop <= self.records:
            return self._unrotated(start, stop)
        wrapped = self._unrotated(max(start - self.records, 0), stop - self.records)
        return wrapped if start >= self.records else self._unrotated(start, self.records) + wrapped

    def _unrotated(self, start: int, stop: int) -> list[Visit]:
        # Empty shards are visited too: a reader without counts does, and their 0 may be wrong.
        first, last = np.searchsorted(self._starts, [start, stop]).tolist()
        if first and self._starts[first - 1] + self._counts[first - 1] > start:
            first -= 1
        part = slice(first, None if stop == self.records else last)
        rows = zip(
            *(a[part].tolist() for a in (self._shards, self._starts, self._counts)), strict=True
        )
        return [Visit(s, range(max(start - at, 0), min(stop - at, count))) for s, at, count in rows]


class Remainder:
    """What is left of a line after each rank took `steps` steps: a line for another layout."""

    def __init__(
        self,
        line: Line,
        partition: Partition,
        steps: int,
        order_of: Callable[[list[Visit], int, int], Order],
    ) -> None:
        self._line, self._partition = line, partition

        @cache
        def order(consumer: int) -> Order:
            rank, worker = divmod(consumer, partition.workers)
            return order_of(line.between(*partition.span(rank, worker)), rank, worker)

        self._order = order
        consumers = [(r, w) for r in range(partition.ranks) for w in range(partition.workers)]
        self._done = [
            partition.taken(r, w, dealt(steps, w, partition.workers)) for r, w in consumers
        ]
        left = np.array([partition.size(r, w) for r, w in consumers]) - self._done
        # The tail that the old layout would have dropped comes last, as one more consumer's.
        self._starts = np.concatenate([[0], np.cumsum([*left, partition.dropped])])
        self.records = int(self._starts[-1])

    def between(self, start: int, stop: int) -> list[Visit]:
        visits = []
        while start < stop:
            consumer = int(np.searchsorted(self._starts, start, side="right")) - 1
            first = start - int(self._starts[consumer])
            count = min(stop, int(self._starts[consumer + 1])) - start
            if consumer < len(self._done):
                first += self._done[consumer]
                visits += self._order(consumer).delivered(first, first + count)
            else:
                first += self._partition.records - self._partition.dropped
                visits += self._line.between(first, first + count)
            start += count
        return visits


def whole_shards(shards: Sequence[int], counts: np.ndarray | None) -> list[Visit]:
    return [Visit(s, range(UNCOUNTED if counts is None else counts[s])) for s in shards]


def share_of_shards(
    shards: Sequence[int], counts: np.ndarray | None, layout: Layout
) -> list[Visit]:
    """Whole shards, by rank and then by worker; consumers that must share one stride over it."""
    consumer = layout.worker * layout.ranks + layout.rank
    if len(shards) >= layout.consumers:
        return whole_shards(shards[consumer :: layout.consumers], counts)
    turn, place = divmod(consumer, len(shards))
    [(shard, numbers)] = whole_shards([shards[place]], counts)
    return [Visit(shard, numbers[turn :: dealt(layout.consumers, place, len(shards))])]
