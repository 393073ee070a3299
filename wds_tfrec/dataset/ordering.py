"""A consumer's records or counted items, in the planned order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, Protocol

import numpy as np

from ..plan.blocks import BlockOrder, Window
from ..plan.lanes import Lane, LaneOrder
from ..plan.position import Lap
from ..plan.runs import UNCOUNTED, Visit
from ..plan.sharing import Sharing
from ..stages.feeds import BlockFeed, discard
from ..verbs.base import Consumer

Rows = Any  # `Records`, `Columns` or `ItemList`: each has `len`, `nbytes`, slices and `take`
Shuffler = Callable[[int], np.ndarray]  # from the number of rows in a window to their order

_PIECE_BYTES = 1 << 20
_ENOUGH_LANES, _DEEP_IN_WINDOWS, _DEEP_IN_ITEMS = 8, 10, 2000

_CURE = (
    "Rewrite the data with `wds-tfrec reshard --shuffle`, or give plain shards a manifest with "
    "`wds-tfrec index` and split them by records."
)
_POOR_MIXING = (
    "These shards are read from front to back, few at a time, and each is much longer than the "
    f"shuffle buffer, so sorted data stays sorted. {_CURE}"
)
_HEADS_ONLY = "with_epoch ends before most open shards do, so their ends are seldom or never seen. "
_NEW_ORDER = "That comes of interleave=, or of a state from the first release: start without both."


class Supply(Protocol):
    """Reads what a plan names, and takes trouble to the handler. `stop` is told if that ends it."""

    begun: set[int]  # the shards in which its lanes have read

    def concat(self, parts: list[Rows]) -> Rows: ...

    def lanes(
        self, lanes: list[list[Visit]], share: int, lap: Lap, stop: Callable[[int], None]
    ) -> list[Iterator[Rows]]: ...

    def windows(self, windows: Iterator[Window], lap: Lap) -> Iterator[Rows | Window]:
        """Each window's rows in the order of its runs, and then the window itself."""

    def close(self) -> None: ...


class OrderedStream:
    """Reads and shuffles. With counts, it starts anywhere at the cost of a window."""

    def __init__(self, supply: Supply, sharing: Sharing, consumer: Consumer) -> None:
        self.supply, self._sharing, self._tally = supply, sharing, consumer.tally
        # For the first lap in lanes: up to which position how many were open, and shards begun.
        self._stages: list[tuple[int, int, int]] = []

    def open(self, lap: Lap, skip: int) -> tuple[int, BlockFeed]:
        """How many rows were skipped, and the others."""
        order, concat = self._sharing.order(lap), self.supply.concat
        self._tally.skips_in_lap = 0
        if self._sharing.counts is not None and skip and skip >= order.size:
            return order.size, BlockFeed(iter(()), concat)
        if isinstance(order, BlockOrder):
            start, blocks = self._from_blocks(order, lap, skip)
        else:
            start, blocks = self._from_lanes(order, lap, skip)
        feed = BlockFeed(blocks, concat)
        return start + discard(feed, skip - start), feed

    def warn_of_a_cut(self, rows: int) -> None:
        """A quota has ended the first pass after so many."""
        sharing = self._sharing
        _, lanes, begun = next((stage for stage in self._stages if rows < stage[0]), (0, 0, 0))
        starts_anywhere = sharing.leg and sharing.rotates and lanes == 1
        if sharing.shuffles_shards and 2 * lanes > begun and not starts_anywhere:
            self._tally.warn(_HEADS_ONLY + (_NEW_ORDER if sharing.is_released else _CURE))

    def _from_blocks(self, order: BlockOrder, lap: Lap, skip: int) -> tuple[int, Iterator[Rows]]:
        start = next(order.windows(skip)).start if skip else 0
        parts = self._tally.timed("read", self.supply.windows(order.windows(skip), lap))
        marked = (part.shuffled if isinstance(part, Window) else part for part in parts)
        return start, self._tally.timed("shuffle", _shuffled(marked, self.supply.concat))

    def _from_lanes(self, order: LaneOrder, lap: Lap, skip: int) -> tuple[int, Iterator[Rows]]:
        can_seek = self._sharing.counts is not None and not (order.max_bytes and order.is_released)
        start = skip - skip % order.window if can_seek else 0
        round_start, lanes = order.lanes_from(start)
        blocks = self._tally.timed("read", self._interleaved(order, lanes, lap, round_start))
        feed = BlockFeed(blocks, self.supply.concat)
        discard(feed, start - round_start)
        if order.window == 1:
            return start, feed.rest()
        blocks = _shuffled(_in_windows(feed, order, start), self.supply.concat)
        return start, self._tally.timed("shuffle", blocks)

    def _interleaved(
        self, order: LaneOrder, planned: list[Lane], lap: Lap, start: int
    ) -> Iterator[Rows]:
        stopped: set[int] = set()  # lanes in which the handler asked to end the stream
        self.supply.begun.clear()
        streams = self.supply.lanes([lane.visits for lane in planned], order.size, lap, stopped.add)
        lanes = {n: BlockFeed(stream, self.supply.concat) for n, stream in enumerate(streams)}
        is_watched = order.window > 1 and not order.is_released and len(lanes) < _ENOUGH_LANES
        deep, read = max(_DEEP_IN_WINDOWS * order.window, _DEEP_IN_ITEMS), 0
        while lanes := {n: lane for n, lane in lanes.items() if lane.ready() or n in stopped}:
            speeds = {n: planned[n].speed for n in lanes}
            # As many rounds as the shortest block lasts, so that each lane reads at most once.
            rounds = min(lane.block_size // speeds[n] for n, lane in lanes.items()) or 1
            parts = {n: lane.take(rounds * speeds[n]) for n, lane in lanes.items()}
            read += sum(map(len, parts.values()))
            if is_watched and read > deep * len(self.supply.begun):
                self._tally.warn(_POOR_MIXING)
            if lap == Lap():
                self._note_stage((start + read) // order.window * order.window, len(lanes))
            yield self._in_turn(parts, speeds, rounds, stopped)
            if stopped:
                return

    def _note_stage(self, position: int, lanes: int) -> None:
        """By position, since threads read further ahead."""
        stage = position, lanes, len(self.supply.begun)
        if self._stages and self._stages[-1][1:] == stage[1:]:
            self._stages.pop()
        self._stages.append(stage)

    def _in_turn(
        self, parts: dict[int, Rows], speeds: dict[int, int], rounds: int, stopped: set[int]
    ) -> Rows:
        if len(parts) == 1:
            return next(iter(parts.values()))
        # One round: for each of its slots the lane, and the place among that lane's rows.
        speed, sizes = np.array([*speeds.values()]), np.array([*map(len, parts.values())])
        lanes = np.repeat(np.arange(len(parts)), speed)
        within = np.arange(len(lanes)) - (np.cumsum(speed) - speed)[lanes]
        places = within + np.arange(rounds)[:, None] * speed[lanes]
        is_there = (places < sizes[lanes]).ravel()
        if stopped:
            is_stop = (places >= sizes[lanes]) & np.array([n in stopped for n in parts])[lanes]
            is_there &= np.cumsum(is_stop) == 0
        places += (np.cumsum(sizes) - sizes)[lanes]
        return self.supply.concat(list(parts.values())).take(places.ravel()[is_there])


def _in_windows(feed: BlockFeed, order: LaneOrder, position: int) -> Iterator[Rows | Shuffler]:
    """Cuts a stream into windows, which end early at `max_bytes`."""
    # The early ends are unknown to a resume, so it can only seek if the others stay in place.
    is_aligned = bool(order.max_bytes) and not order.is_released
    for number in count(position // order.window):
        start, nbytes = position, 0
        stop = start + order.window - (start % order.window if is_aligned else 0)
        while position < stop and nbytes < (order.max_bytes or UNCOUNTED) and feed.ready():
            part = feed.take(1 if order.max_bytes else min(stop - position, feed.ready()))
            position += len(part)
            nbytes += part.nbytes if order.max_bytes else 0
            yield part
        if position == start:
            return
        yield partial(order.shuffled, start if is_aligned else number)


def _shuffled(
    parts: Iterator[Rows | Shuffler], concat: Callable[[list[Rows]], Rows]
) -> Iterator[Rows]:
    """Gives out one window in pieces while it fills the next, so memory stays at one window."""
    leaving, filling, owed = deque[Rows](), list[Rows](), 0
    while True:
        while leaving and owed >= 0:
            owed -= len(leaving[0])
            yield leaving.popleft()
        if (part := next(parts, None)) is None:
            break
        if not callable(part):
            filling.append(part)
            owed += len(part)
            continue
        while leaving:
            yield leaving.popleft()
        window, filling, owed = concat(filling), [], 0
        places = part(len(window))
        piece = max(_PIECE_BYTES * len(window) // max(window.nbytes, 1), 1)
        leaving.extend(window.take(places[at : at + piece]) for at in range(0, len(window), piece))
        del window
    while leaving:
        yield leaving.popleft()
