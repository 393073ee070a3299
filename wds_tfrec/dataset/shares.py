"""What one consumer reads in one pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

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

_NEAR_THE_HEAD = 512  # the records that a stand-in is drawn from, where none can be sought
_GROWTH = 16  # of each read for a stand-in, since the first item mostly does


class Share(NamedTuple):
    size: int | None  # its rows, or None without counts
    keeps_places: bool  # whether an item that can't be read still takes its place in the order
    parts: Callable[[int, int], Iterator[Part]]  # a source's items, after so many
    # For a mix: how many of its first rows each source has, and the source of each row in a range.
    counts: Callable[[int], Sequence[int]] = lambda rows: [rows]
    sources: Callable[[int, int], np.ndarray] = lambda start, stop: np.zeros(stop - start, int)


def dealt_share(epoch: Epoch, sources: Sequence[Source], rank: int, worker: int) -> Share:
    consumer, blend = rank * epoch.partition.workers + worker, epoch.blend

    def parts(number: int, skip: int) -> Iterator[Part]:
        source = sources[number]
        if not (source.size or consumer):  # its counts of 0 may be wrong
            yield in_one_lane([Visit(shard, range(0)) for shard in range(len(source.counts))])
        for part in epoch.deals[number].slices(consumer, skip):
            yield from source.parts(part)

    mix = partial(blend.counts, rank, worker), partial(blend.sources, rank, worker)
    return Share(epoch.partition.size(rank, worker), True, parts, *mix)


def stand_ins(
    sources: Sequence[Source], shards: list[list[int]], is_counted: bool, may_seek: bool, seed: int
) -> Share:
    """These shards of each source, from a random place, with no buffer and little reading."""

    def parts(number: int, skip: int) -> Iterator[Part]:
        source, own = sources[number], np.array(shards[number], int)
        if not may_seek or source.obstacle_to_seeking:
            for shard in own[permutation(seed, len(own))].tolist():
                count = int(source.counts[shard]) if is_counted else UNCOUNTED
                first = seed % max(min(count, _NEAR_THE_HEAD), 1)
                for numbers in filter(len, (range(first, count), range(first))):
                    yield in_one_lane([Visit(shard, numbers, STAND_IN)])
            return
        line, start = RunLine(table(own, 0, source.counts[own], STAND_IN), seed), 0
        while start < (stop := min(start * _GROWTH + 1, line.size)):
            yield in_one_lane(visits_of(line(start, stop)))
            start = stop

    if not is_counted:
        return Share(None, False, parts)
    sizes = [int(source.counts[own].sum()) for source, own in zip(sources, shards, strict=True)]
    blend = Blend(sizes, Partition(sum(sizes), 1, 1, 1, "free"), seed)
    return Share(
        sum(sizes), False, parts, partial(blend.counts, 0, 0), partial(blend.sources, 0, 0)
    )


def in_one_lane(visits: list[Visit]) -> Lanes:
    return Lanes([Lane(visits, 1)], buffer=1, max_bytes=0, seed=0)
