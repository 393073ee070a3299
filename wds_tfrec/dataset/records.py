"""A consumer's encoded records, in the planned order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import numpy as np

from ..format import Records
from ..plan.order import UNCOUNTED, Order, Visit, size
from ..plan.position import Lap
from ..reading.shards import Piece, ShardReader
from ..stages.feeds import BlockFeed, discard
from ..verbs.base import Consumer
from .schedule import Schedule

_PIECE_BYTES = 1 << 20


class RecordStream:
    """Reads, interleaves and shuffles. With counts, it starts anywhere at the cost of a window."""

    def __init__(self, schedule: Schedule, consumer: Consumer) -> None:
        self._schedule, self._consumer, self._tally = schedule, consumer, consumer.tally
        recipe = schedule.recipe
        limit = recipe.max_record_size
        self._reader = ShardReader(recipe.catalog, verify=recipe.verify, max_record_size=limit)

    def close(self) -> None:
        self._reader.close()

    def open(self, lap: Lap, skip: int) -> tuple[int, BlockFeed]:
        """How many records were skipped, and the others."""
        order, shuffle = self._schedule.sharing.order(lap), self._schedule.program.window
        total, start, max_bytes = size(order.visits), 0, shuffle.max_bytes if shuffle else None
        self._tally.skips_in_lap = 0
        if self._schedule.counts is not None:
            if skip and skip >= total:
                return total, BlockFeed(iter(()), Records.concat)
            if not max_bytes:
                start = skip - skip % order.window
        blocks = self._tally.timed("read", self._interleaved(order, lap, start, total))
        if order.window > 1 or shuffle:
            blocks = self._tally.timed("shuffle", _shuffled(blocks, order, start, max_bytes))
        feed = BlockFeed(blocks, Records.concat)
        return start + discard(feed, skip - start), feed

    def check_ends(self, visits: list[Visit]) -> None:
        """Holds shards that no one reads to their end against their counts."""
        ends = [Visit(shard, numbers[len(numbers) :]) for shard, numbers in visits]
        for _ in self._checked(self._reader.lane(ends, UNCOUNTED), Lap(), lambda: None):
            pass

    def goes_on_after(self, error: Exception) -> bool:
        goes_on = self._tally.handle(self._schedule.recipe.handler, error)
        if not goes_on:
            self._consumer.stopped.add("source")
        return goes_on

    def _checked(
        self, pieces: Iterator[Piece], lap: Lap, stop: Callable[[], None]
    ) -> Iterator[Records]:
        counts = self._tally.counts
        for piece in pieces:
            if isinstance(piece, str):
                self._tally.warn(piece)
            elif isinstance(piece, int):
                counts["lost"] += 0 if lap.is_spare else piece
            elif not isinstance(piece, Exception):
                counts["records"] += len(piece)
                counts["bytes"] += piece.nbytes
                yield piece
            elif not self.goes_on_after(piece):
                return stop()

    def _interleaved(self, order: Order, lap: Lap, start: int, total: int) -> Iterator[Records]:
        lanes: dict[int, BlockFeed] = {}
        stopped: set[int] = set()  # lanes in which the handler asked to end the stream
        planned = order.lanes_from(start)
        self._reader.lanes = len(planned)
        for number, visits in enumerate(planned):
            pieces = self._reader.lane(visits, min(total, UNCOUNTED))
            pieces = self._consumer.pool.ahead(pieces, lambda: self._reader.inflates)
            lanes[number] = BlockFeed(
                self._checked(pieces, lap, partial(stopped.add, number)), Records.concat
            )
        while lanes := {n: lane for n, lane in lanes.items() if lane.ready() or n in stopped}:
            # As many rounds as the shortest block is long, so that each lane reads at most once.
            rounds = min(lane.block_size for lane in lanes.values()) or 1
            parts = [lane.take(rounds) for lane in lanes.values()]
            if len(parts) == 1:
                yield parts[0]
            else:
                sizes, turns = np.array([len(part) for part in parts]), np.arange(rounds)[:, None]
                is_there = (turns < sizes).ravel()
                if stopped:
                    is_stop = (turns >= sizes) & [n in stopped for n in lanes]
                    is_there &= np.cumsum(is_stop) == 0
                places = (turns + (np.cumsum(sizes) - sizes)).ravel()
                yield Records.concat(parts).take(places[is_there])
            if stopped:
                return


def _shuffled(
    blocks: Iterator[Records], order: Order, start: int, max_bytes: int | None
) -> Iterator[Records]:
    """Gives out one window in pieces while it fills the next, so memory stays at one window."""
    feed = BlockFeed(blocks, Records.concat)
    leaving: deque[Records] = deque()
    for number in count(start // order.window):
        parts, rows, nbytes = [], 0, 0
        waiting_rows, waiting_bytes = sum(map(len, leaving)), sum(p.nbytes for p in leaving)
        while rows < order.window and nbytes < (max_bytes or UNCOUNTED):
            room = min(order.window - rows - waiting_rows, 1 if max_bytes else UNCOUNTED)
            if leaving and (not room or nbytes + waiting_bytes >= (max_bytes or UNCOUNTED)):
                waiting_rows -= len(leaving[0])
                waiting_bytes -= leaving[0].nbytes
                yield leaving.popleft()
                continue
            parts.append(feed.take(room))
            if not len(parts[-1]):
                break
            rows += len(parts[-1])
            nbytes += parts[-1].nbytes if max_bytes else 0
        while leaving:
            yield leaving.popleft()
        if not rows:
            return
        window, places = Records.concat(parts), order.shuffled(number, rows)
        piece = max(_PIECE_BYTES * rows // max(window.nbytes, 1), 1)
        leaving.extend(window.take(places[at : at + piece]) for at in range(0, rows, piece))
        del window
