"""Which of a source's items fall to one consumer, and in which order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from .blocks import BlockOrder, Blocks
from .lanes import LaneOrder
from .legs import Leg, Place, Stint
from .lines import ENDLESS, Line, RunLine, joined, onwards, passes
from .position import Lap
from .runs import UNCOUNTED, Visit, table, visits_of
from .seeds import derive, permutation
from .steps import Layout, dealt

Order = LaneOrder | BlockOrder

# Consumers that borrow all read the same records, so only a shuffle keeps their streams apart.
_LEAST_BORROWED_WINDOW = 256
_LEAST_SHARED_WINDOW = 16


@dataclass(frozen=True)
class Buffer:
    """What a consumer may hold in order to shuffle."""

    window: int = 1
    lanes: int = 1
    max_bytes: int | None = None
    item_bytes: float = 0  # where known and needed, the mean

    def part(self, share: float) -> Buffer:
        if share == 1:
            return self
        window = max(ceil(self.window * share), min(self.window, _LEAST_SHARED_WINDOW))
        max_bytes = self.max_bytes and max(int(self.max_bytes * share), 1)
        return Buffer(window, max(ceil(self.lanes * share), 1), max_bytes, self.item_bytes)

    @property
    def items(self) -> int:
        """The window that is expected to fit."""
        if not (self.max_bytes and self.item_bytes):
            return self.window
        return max(min(self.window, int(self.max_bytes / self.item_bytes)), 1)


@dataclass(frozen=True)
class Sharing:
    """The plan of one source in one epoch. Every rank works out the same one."""

    seed: int
    epoch: int
    layout: Layout
    shards: int
    counts: np.ndarray | None
    shuffles_shards: bool
    rotates: bool  # whether a pass starts at a random item
    is_released: bool  # whether lanes move in step, and windows end by bytes alone
    borrows_in_order: bool  # as under a state of version 1
    buffer: Buffer
    shared_buffer: Buffer | None  # of a mix; the source has its part of it, if that is larger
    shards_in_epoch: float | None  # for a rank, if its epoch may end before its pass does
    window_seed: int | None
    blocks: Blocks | None
    # Only where the items are shared out one by one, and not as whole shards:
    leg: Leg | None
    source: int  # its place among the leg's weights
    place: Place | None
    continues: bool  # whether the line is the same in every epoch
    repeat_label: str
    selected: tuple[int, ...] | None  # this rank's shards, if the user chose them
    # From this rank's shards, this worker's part of them and a seed, to the user's choice.
    hook: Callable[[list[int], list[int], int], list[int]] | None

    @property
    def share(self) -> float:
        return self.leg.share(self.source) if self.leg else 1

    def seed_for(self, lap: Lap, *purpose: object) -> int:
        return derive(self.seed, self.epoch, lap.path, *purpose)

    def order(self, lap: Lap) -> Order:
        rank, worker = self.layout.rank, self.layout.worker
        if self.leg and not (lap.borrows and self._borrows_whole_shards):
            start, stop = (self.leg.items_before(self.source, end) for end in self.span(lap))
            line = onwards(self.line(lap), start)
            return self._order(self.leg, self.source, lap, line, stop - start, rank, worker)
        seed = self._window_seed(self.epoch, self.leg.number if self.leg else 0, lap, rank, worker)
        order = self._lanes(self._whole_shards(lap), self.buffer, seed, self.layout.workers)
        if lap.borrows and not self.borrows_in_order and order.window == 1:
            return replace(order, window=_LEAST_BORROWED_WINDOW)
        return order

    def span(self, lap: Lap) -> tuple[int, int]:
        """This consumer's positions in the leg, of which the source has its share."""
        assert self.leg and self.place
        if not lap.borrows:
            return self.leg.span(self.layout.rank, self.layout.worker, lap.number)
        return 0, self.place.size if len(self.leg.weights) == 1 else self.leg.size

    def line(self, lap: Lap) -> Line:
        """The items that this leg has to share out, and all after them."""
        assert self.place
        line = passes(self.place.size, lambda turn: self._pass(lap, turn))
        if lap.borrows:
            return line
        for stint in self.place.stints:
            line = self._left_by(stint, line, lap)
        return onwards(line, self.place.start)

    def _pass(self, lap: Lap, turn: int) -> Line:
        assert self.counts is not None
        salt = (self.layout.rank, self.layout.worker) if lap.borrows else ()
        if self.continues and not lap.is_spare:
            key: tuple[object, ...] = (self.seed, "pass", turn)
        else:
            key = (self.seed, self.epoch, self._lap(lap, turn).path)
        runs = self.blocks.runs if self.blocks else table(np.arange(self.shards), 0, self.counts)
        if self.shuffles_shards:
            runs = runs[permutation(derive(*key, "shards", *salt), len(runs))]
        return RunLine(runs, derive(*key, "rotation", *salt) if self.rotates else 0)

    def _lap(self, lap: Lap, number: int) -> Lap:
        """Another round of `repeat`. A spare lap has rounds of its own."""
        if number == lap.number:
            return lap
        return (lap if lap.is_spare else Lap()).again(self.repeat_label, number)

    def _left_by(self, stint: Stint, line: Line, lap: Lap) -> Line:
        first_lap, starts, reached, stops = stint.shares()
        cut = stint.leg.partition

        def part(number: int) -> Line:
            if number == stops.size:
                return onwards(line, stint.end)
            at = row, consumer = divmod(number, stops.shape[1])
            share = onwards(line, int(starts[at]))
            if consumer == cut.ranks * cut.workers:  # the tail that the leg would have dropped
                return share
            old, size = self._lap(lap, first_lap + row), int(stops[at] - starts[at])
            rank, worker = divmod(consumer, cut.workers)
            order = self._order(stint.leg, stint.source, old, share, size, rank, worker)
            return order.rest(int(reached[at] - starts[at]))

        return joined(np.append(stops - reached, ENDLESS), part)

    def _order(
        self, leg: Leg, source: int, lap: Lap, line: Line, size: int, rank: int, worker: int
    ) -> Order:
        seed = self._window_seed(leg.epoch, leg.number, lap, rank, worker)
        share, buffer = leg.share(source), self.buffer
        if self.shared_buffer and self.shared_buffer.part(share).window >= buffer.window:
            buffer = self.shared_buffer.part(share)
        if not self.blocks:
            return self._lanes(visits_of(line(0, size)), buffer, seed, leg.partition.workers)
        window = max(buffer.items, ceil(self.blocks.least_window * share))
        if self.blocks.places == 1:  # a block is then held whole in any case
            window = max(window, self.blocks.mean_size)
        return BlockOrder(line, size, self.blocks, window, seed, buffer.max_bytes)

    def _lanes(self, visits: list[Visit], buffer: Buffer, seed: int, workers: int) -> LaneOrder:
        lanes = buffer.lanes
        if self.shards_in_epoch is not None:  # more lanes would read only the heads of their shards
            lanes = max(min(lanes, int(self.shards_in_epoch / workers / 2)), 1)
        if buffer.max_bytes and not self.is_released:  # each lane holds an item or two besides
            lanes = max(min(lanes, buffer.items // 4), 1)
        return LaneOrder(visits, lanes, buffer.items, seed, self.is_released, buffer.max_bytes)

    def _window_seed(self, epoch: int, leg: int, lap: Lap, rank: int, worker: int) -> int:
        return derive(self.seed, epoch, lap.path, "window", self.window_seed, leg, rank, worker)

    @property
    def _borrows_whole_shards(self) -> bool:
        return not self.blocks and self.leg is not None and len(self.leg.weights) == 1

    def _whole_shards(self, lap: Lap) -> list[Visit]:
        rank, worker = self.layout.rank, self.layout.worker
        if lap.borrows:
            return self._visits(self._shards(lap, rank, worker), lap)
        shards = self._shards(lap)
        if self.selected is None and self.hook is None:
            return share_of_shards(self._visits(shards, lap), self.layout)
        if self.selected is None:
            shards = shards[rank :: self.layout.ranks]
        own = shards[worker :: self.layout.workers]
        if self.hook:
            own = self.hook(shards, own, self.seed_for(lap, "hook", rank, worker))
        return self._visits(own, lap)

    def _visits(self, shards: Sequence[int], lap: Lap) -> list[Visit]:
        counts = self.counts
        return [
            Visit(s, range(UNCOUNTED if counts is None else counts[s]), lap.number) for s in shards
        ]

    def _shards(self, lap: Lap, *salt: int) -> list[int]:
        shards = np.arange(self.shards) if self.selected is None else np.array(self.selected, int)
        if self.shuffles_shards:
            shards = shards[permutation(self.seed_for(lap, "shards", *salt), len(shards))]
        return shards.tolist()


def share_of_shards(shards: list[Visit], layout: Layout) -> list[Visit]:
    """Whole shards, by rank and then by worker; consumers that must share one stride over it."""
    consumer = layout.worker * layout.ranks + layout.rank
    if len(shards) >= layout.consumers:
        return shards[consumer :: layout.consumers]
    first, place = divmod(consumer, len(shards))
    sharers = dealt(layout.consumers, place, len(shards))
    return [shards[place]._replace(numbers=shards[place].numbers[first::sharers])]
