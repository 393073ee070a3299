"""What one consumer reads in one pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from ..plan.blend import Blend
from ..plan.epoch import Epoch
from ..plan.lanes import Lane, Lanes
from ..plan.lines import RunLine
from ..plan.passes import STAND_IN
from ..plan.runs import UNCOUNTED, Visit, table, visits_of
from ..plan.seeds import permutation
from ..plan.steps import Partition
from .source import Part, Source

_GROWTH = 16  # of each read for a stand-in, since the first item mostly does


class Share(Protocol):
    @property
    def size(self) -> int | None:
        """Its rows, or None without counts."""

    @property
    def keeps_places(self) -> bool:
        """Whether an item that can't be read still takes its place in the order."""

    def counts(self, rows: int) -> Sequence[int]:
        """How many of its first rows each source has."""

    def sources(self, start: int, stop: int) -> np.ndarray:
        """The source of each of these rows."""

    def parts(self, source: int, skip: int) -> Iterator[Part]:
        """A source's items after the first `skip`."""


@dataclass(frozen=True)
class DealtShare:
    """By the plan's cursors."""

    epoch: Epoch
    of_sources: Sequence[Source]
    rank: int
    worker: int
    keeps_places = True

    @property
    def size(self) -> int:
        return self.epoch.partition.size(self.rank, self.worker)

    def counts(self, rows: int) -> list[int]:
        return self.epoch.blend.counts(self.rank, self.worker, rows).tolist()

    def sources(self, start: int, stop: int) -> np.ndarray:
        return self.epoch.blend.sources(self.rank, self.worker, start, stop)

    def parts(self, source: int, skip: int) -> Iterator[Part]:
        own, consumer = (
            self.of_sources[source],
            self.rank * self.epoch.partition.workers + self.worker,
        )
        if not (own.size or consumer):  # its counts of 0 may be wrong
            yield _in_turn([Visit(shard, range(0)) for shard in range(len(own.counts))])
        for part in self.epoch.deals[source].slices(consumer, skip):
            yield from own.parts(part)


@dataclass(frozen=True)
class ShardShare:
    """Whole shards of a single source."""

    lanes: Lanes
    size: int | None
    keeps_places: bool

    def counts(self, rows: int) -> list[int]:
        return [rows]

    def sources(self, start: int, stop: int) -> np.ndarray:
        return np.zeros(stop - start, int)

    def parts(self, source: int, skip: int) -> Iterator[Part]:
        yield replace(self.lanes, lo=skip)


@dataclass(frozen=True)
class StandIns:
    """All the data once, from a random place, with no buffer and as little reading as may be."""

    of_sources: Sequence[Source]
    shards: Sequence[Sequence[int]]  # that each source may use
    is_counted: bool
    may_seek: bool
    seed: int
    keeps_places = False

    @property
    def size(self) -> int | None:
        return sum(self._sizes) if self.is_counted else None

    def counts(self, rows: int) -> list[int]:
        return self._blend.counts(0, 0, rows).tolist()

    def sources(self, start: int, stop: int) -> np.ndarray:
        return self._blend.sources(0, 0, start, stop)

    def parts(self, source: int, skip: int) -> Iterator[Part]:
        own, shards = self.of_sources[source], np.array(self.shards[source], int)
        if not self.may_seek or own.obstacle_to_seeking:
            for shard in shards[permutation(self.seed, len(shards))].tolist():
                count = own.counts[shard] if self.is_counted else UNCOUNTED
                yield _in_turn([Visit(shard, range(count), STAND_IN)])
            return
        line, start = RunLine(table(shards, 0, own.counts[shards], STAND_IN), self.seed), 0
        while start < (stop := min(start * _GROWTH + 1, line.size)):
            yield _in_turn(visits_of(line(start, stop)))
            start = stop

    @cached_property
    def _sizes(self) -> list[int]:
        pairs = zip(self.of_sources, self.shards, strict=True)
        return [int(source.counts[list(shards)].sum()) for source, shards in pairs]

    @cached_property
    def _blend(self) -> Blend:
        return Blend(self._sizes, Partition(sum(self._sizes), 1, 1, 1, "free"), self.seed)


def _in_turn(visits: list[Visit]) -> Lanes:
    return Lanes([Lane(visits, 1)], buffer=1, max_bytes=0, seed=0)
