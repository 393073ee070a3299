"""Which records of an epoch fall to one consumer, and in which order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from .order import Order, Visit
from .position import Lap, Position
from .seeds import derive, permutation
from .shares import Line, Remainder, ShardLine, share_of_shards, whole_shards
from .steps import Layout, Partition, ceil_div

# Consumers that borrow all read the same records, so only a shuffle keeps their streams apart.
_LEAST_BORROWED_WINDOW = 256


@dataclass(frozen=True)
class Sharing:
    """The plan of one epoch, as one consumer sees it. Every rank works out the same one."""

    seed: int
    position: Position
    layout: Layout
    shards: int
    counts: np.ndarray | None
    by_records: bool
    shuffles_shards: bool
    rotates: bool  # whether the line starts at a random record
    lanes: int
    window: int
    window_seed: int | None
    rounds: int  # how often each record stands on the line
    partition_of: Callable[[int, int, int], Partition]  # from records, ranks and workers
    selected: tuple[int, ...] | None  # this rank's shards, if the user chose them
    # From this rank's shards, this worker's part of them and a seed, to the user's choice.
    hook: Callable[[list[int], list[int], int], list[int]] | None

    def seed_for(self, lap: Lap, *purpose: object) -> int:
        return derive(self.seed, self.position.epoch, lap.path, *purpose)

    @cached_property
    def partition(self) -> Partition:
        return self.partition_of(self.line(Lap()).records, self.layout.ranks, self.layout.workers)

    def order(self, lap: Lap) -> Order:
        rank, worker = self.layout.rank, self.layout.worker
        order = self._order(lap, len(self.position.earlier), self.visits(lap), rank, worker)
        if lap.borrows and not self.position.is_released_order and self.window == 1:
            return replace(order, window=_LEAST_BORROWED_WINDOW)
        return order

    def visits(self, lap: Lap) -> list[Visit]:
        rank, worker = self.layout.rank, self.layout.worker
        if lap.borrows:
            return whole_shards(self._shards(lap, rank, worker).tolist(), self.counts)
        if self.by_records and self.counts is not None:
            # Each record stands `rounds` times in a row on the line, once for each round.
            shift = lap.number if self.rounds > 1 else 0
            span = self.partition.span(rank, worker)
            return self.line(lap).between(*(ceil_div(end - shift, self.rounds) for end in span))
        shards = self._shards(lap).tolist()
        if self.selected is None and self.hook is None:
            return share_of_shards(shards, self.counts, self.layout)
        if self.selected is None:
            shards = shards[rank :: self.layout.ranks]
        own = shards[worker :: self.layout.workers]
        if self.hook:
            own = self.hook(shards, own, self.seed_for(lap, "hook", rank, worker))
        return whole_shards(own, self.counts)

    def line(self, lap: Lap) -> Line:
        """The records that this layout has to share out."""
        assert self.counts is not None
        rotation = self.seed_for(lap, "rotation") if self.rotates else 0
        line: Line = ShardLine(self._shards(lap, among_all=True), self.counts, rotation)
        for number, (ranks, workers, steps) in enumerate(self.position.earlier):
            partition = self.partition_of(line.records, ranks, workers)
            line = Remainder(line, partition, steps, partial(self._order, lap, number))
        return line

    def _order(self, lap: Lap, earlier: int, visits: list[Visit], rank: int, worker: int) -> Order:
        seed = self.seed_for(lap, "window", self.window_seed, earlier, rank, worker)
        return Order(visits, self.lanes, self.window, seed)

    def _shards(self, lap: Lap, *salt: int, among_all: bool = False) -> np.ndarray:
        is_all = among_all or self.selected is None
        shards = np.arange(self.shards) if is_all else np.array(self.selected, int)
        if self.shuffles_shards:
            return shards[permutation(self.seed_for(lap, "shards", *salt), len(shards))]
        return shards
