"""The head of every chain: read, interleave, shuffle and parse."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np

from ..errors import DataError, ParseError
from ..features import Parser
from ..format import Records
from ..plan.order import UNCOUNTED, Order, Visit, size
from ..plan.seeds import record_seeds
from ..stages.columns import Columns, origin
from .feeds import BlockFeed
from .reading import Piece, Reading
from .schedule import Schedule
from .sharing import Lap
from .tally import Tally
from .threads import Pool

_PIECE_BYTES = 1 << 20
_TASK_BYTES = 2 << 20
_MAX_TASK_BATCHES = 16


class Source:
    def __init__(self, schedule: Schedule, tally: Tally, pool: Pool) -> None:
        self._schedule, self._recipe = schedule, schedule.recipe
        self._tally, self._pool = tally, pool
        self._reading = Reading(self._recipe)
        self._rows = 0  # given out as columns, over all laps
        self._parsed_row_bytes = math.inf  # padding and defaults may make it far more than stored
        self.share: int | None = None  # the size of the first lap, if it is known

    def close(self) -> None:
        self._reading.close()

    def encoded(self, lap: Lap, skip: int) -> tuple[int, BlockFeed]:
        """The lap's records after the first `skip`, and how many were skipped."""
        order, window = self._schedule.sharing.order(lap), self._recipe.window
        total, start = size(order.visits), 0
        self._tally.skips_in_lap = 0
        if self._schedule.counts is not None:
            if lap == Lap():
                self.share = total
            if skip and skip >= total:
                return total, BlockFeed(iter(()), Records.concat)
            if not (window and window.max_bytes):
                start = skip - skip % order.window
        blocks = self._tally.timed("read", self._interleaved(order, start, total))
        if window:
            blocks = self._tally.timed("shuffle", self._shuffled(blocks, order, start))
        feed = BlockFeed(blocks, Records.concat)
        return start + feed.discard(skip - start), feed

    def samples(self, feed: BlockFeed, lap: Lap) -> Iterator[tuple[list[int], dict[str, Any]]]:
        parser, names = self._recipe.parser, self._recipe.catalog.names

        def parse(records: Records) -> Iterator[tuple[list[int], Any]]:
            places = records.places()
            seeds = self._seeds(lap, places).tolist() if parser.random else [0] * len(places)
            for place, payload, seed in zip(places.tolist(), records, seeds, strict=True):
                try:
                    sample: Any = parser.sample(payload, seed)
                except Exception as error:
                    sample = error
                yield place, sample

        groups: Iterator[Iterable[tuple[list[int], Any]]] = map(parse, feed.rest())
        if parser.heavy and self._pool:
            few = (r[at : at + 4] for r in feed.rest() for at in range(0, len(r), 4))
            groups = self._pool.map(lambda records: list(parse(records)), few)
        for place, sample in chain.from_iterable(groups):
            if not isinstance(sample, Exception):
                sample.update(origin(place, names))
                yield place, sample
            elif not self._goes_on(self._located(sample, place)):
                return

    def columns(self, feed: BlockFeed, lap: Lap, parser: Parser, batch: int) -> Iterator[Columns]:
        """Parses in blocks of whole batches, which need no copy unless a record is lost."""

        def inputs() -> Iterator[Records]:
            wanted = batch - self._rows % batch
            while len(records := feed.take(wanted)):
                yield records
                # Small batches are parsed several at once, and `batched` slices them apart.
                cost = max(records.nbytes / len(records), self._parsed_row_bytes / 2, 1)
                together = 1 if parser.heavy else int(_TASK_BYTES / (batch * cost))
                wanted = batch * min(max(together, 1), _MAX_TASK_BATCHES)

        def parse(records: Records) -> Iterator[Columns | Exception]:
            places = records.places()
            seeds = self._seeds(lap, places) if parser.random else None
            try:
                yield Columns(parser.columns(records, seeds), places)
            except ParseError as error:
                if error.row:
                    yield from parse(records[: error.row])
                yield self._located(error, places[error.row].tolist())
                # In halves, so that many bad records don't nest too deep.
                rest = records[error.row + 1 :]
                for half in (rest[: len(rest) // 2], rest[len(rest) // 2 :]):
                    if len(half):
                        yield from parse(half)

        for blocks in self._pool.map(lambda records: list(parse(records)), inputs()):
            for block in blocks:
                if not isinstance(block, Exception):
                    self._rows += len(block)
                    self._parsed_row_bytes = block.nbytes / len(block)
                    yield block
                elif not self._goes_on(block):
                    return

    def check_ends(self, visits: list[Visit]) -> None:
        """Holds shards that no one reads to their end against their counts."""
        ends = [Visit(shard, numbers[len(numbers) :]) for shard, numbers in visits]
        for _ in self._checked(self._reading.lane(ends, UNCOUNTED), lambda: None):
            pass

    def _seeds(self, lap: Lap, places: np.ndarray) -> np.ndarray:
        return record_seeds(self._schedule.sharing.seed(lap, "record"), places[:, 0], places[:, 1])

    def _located(self, cause: Exception, place: list[int]) -> DataError:
        reason = str(cause) if isinstance(cause, ParseError) else f"parsing raised {cause!r}"
        error = DataError(reason, self._recipe.catalog.names[place[0]], place[1], place[2])
        error.__cause__ = cause.__cause__ if isinstance(cause, ParseError) else cause
        return error

    def _goes_on(self, error: Exception) -> bool:
        return self._tally.handle(self._recipe.handler, error)

    def _checked(self, pieces: Iterator[Piece], stop: Callable[[], None]) -> Iterator[Records]:
        for piece in pieces:
            if isinstance(piece, str):
                self._tally.warn(piece)
            elif isinstance(piece, int):
                self._tally.counts["lost"] += piece
            elif not isinstance(piece, Exception):
                self._tally.counts["records"] += len(piece)
                self._tally.counts["bytes"] += piece.nbytes
                yield piece
            elif not self._goes_on(piece):
                return stop()

    def _interleaved(self, order: Order, start: int, total: int) -> Iterator[Records]:
        lanes: dict[int, BlockFeed] = {}
        stopped: set[int] = set()  # lanes in which the handler asked to end the stream
        planned = order.lanes_from(start)
        self._reading.lanes = len(planned)
        for number, visits in enumerate(planned):
            pieces = self._reading.lane(visits, min(total, UNCOUNTED))
            pieces = self._pool.ahead(pieces, lambda: self._reading.inflates)
            lanes[number] = BlockFeed(
                self._checked(pieces, partial(stopped.add, number)), Records.concat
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

    def _shuffled(self, blocks: Iterator[Records], order: Order, start: int) -> Iterator[Records]:
        """Gives out one window in pieces while it fills the next, so memory stays at one window."""
        assert self._recipe.window
        feed, max_bytes = BlockFeed(blocks, Records.concat), self._recipe.window.max_bytes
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
