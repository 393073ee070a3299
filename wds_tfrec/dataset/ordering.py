"""A consumer's records or counted items, in the planned order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any, Generic, Protocol

import numpy as np

from ..engine.shards import PASS_SHIFT, Lost, ShardReader
from ..format import Records
from ..index.catalog import CURES
from ..plan.blocks import Load
from ..plan.lanes import Lane, Lanes
from ..plan.passes import STAND_IN, Pass
from ..plan.runs import PASS, UNCOUNTED, Visit
from ..stages import origins
from ..stages.columns import origins_of_rows
from ..stages.feeds import BlockFeed, R, Rows, discard
from ..verbs.streams import EMPTY, Consumer
from .schedule import Schedule
from .shares import Share

Shuffler = Callable[[int], np.ndarray]  # from the number of rows in a window to their order

_PIECE_BYTES = 1 << 20
_STAND_INS = 32  # are read at a time, for a stretch of lost items
_IDLE_PASSES = 3

_HEADS_ONLY = (
    "with_epoch ends before any shard does, and without counts each epoch must start at the head "
    f"of one, so the rest would never be seen. {CURES}."
)


class Supply(Protocol[R]):
    """Reads what a plan names, and takes trouble to the handler, which may have it stop."""

    begun: set[int]  # the shards in which its lanes have read
    stops: int  # how often the handler has ended a stream
    concat: Callable[[list[R]], R]

    def lanes(
        self, lanes: list[list[Visit]], pass_: Pass, stop: Callable[[int], None]
    ) -> list[Iterator[R | Lost]]: ...

    def loads(
        self, loads: Iterator[Load], pass_: Pass
    ) -> Iterator[tuple[Load, Iterator[R | Lost]]]:
        """Each load, with its rows in the order of its runs."""


class OrderedStream(Generic[R]):
    """Reads and shuffles. With counts, it starts anywhere at the cost of a buffer."""

    def __init__(
        self,
        supply: Supply[R],
        shards: ShardReader,
        schedule: Schedule,
        source: int,
        consumer: Consumer,
        label: str,
    ) -> None:
        self._shards = shards
        self.supply, self._schedule, self._source = supply, schedule, source
        self._consumer, self._tally, self._label = consumer, consumer.tally, label
        self._keeps_rows = schedule.keeps_rows(-1)
        self._has_stand_ins, self._pass_number = False, -1
        self._idle_since = consumer.progress, 0, 0  # and the passes and the records by then
        # For the first pass in lanes: up to which position how many were open, and shards begun.
        self._stages: list[tuple[int, int, int]] = []

    def open(self, pass_: Pass, skip: int) -> tuple[int, BlockFeed[R]]:
        """How many rows were skipped, and the others."""
        share, start = self._schedule.share(pass_), 0
        if skip and share.size is not None and self._label not in self._consumer.replayed:
            start = share.counts(share.size)[self._source]
            if skip >= start:
                return start, BlockFeed(iter(()), self.supply.concat)
            start = skip
        blocks = self._blocks(share, pass_, start)
        keeps_rows = self._keeps_rows or pass_.stand_in is not None
        feed = BlockFeed(blocks if keeps_rows else self._closed_up(blocks), self.supply.concat)
        return start + discard(feed, skip - start), feed

    def close(self) -> None:
        self._shards.close()

    def check_cut(self, rows: int) -> None:
        """A quota has ended the first pass after so many."""
        schedule = self._schedule
        _, lanes, begun = next((stage for stage in self._stages if rows < stage[0]), (0, 0, 0))
        if schedule.needs_counts or not lanes or begun > lanes:
            return
        # Without counts each epoch starts at the heads of shards, and this one has finished none.
        if schedule.state.epoch or schedule.state.restarts:
            raise ValueError(_HEADS_ONLY)

    def _blocks(self, share: Share, pass_: Pass, skip: int) -> Iterator[R]:
        stops, kept = self.supply.stops, partial(self._in_their_places, share)
        parts = share.parts(self._source, skip)
        if pass_.stand_in is None:
            self._pass_number = -1
        for are_loads, group in groupby(parts, lambda part: isinstance(part, Load)):
            for part in [group] if are_loads else group:
                if isinstance(part, Lanes):
                    self._begin(part.pass_number, pass_)
                    yield from self._from_lanes(part, pass_, kept)
                else:
                    pieces = self._tally.timed("read", self._from_loads(part, pass_, kept))
                    yield from self._tally.timed("shuffle", _shuffled(pieces, self.supply.concat))
                if self.supply.stops != stops and pass_.stand_in is None:
                    return

    def _from_loads(
        self, loads: Any, pass_: Pass, kept: Callable[[Iterator[Any]], Iterator[R]]
    ) -> Iterator[R | Shuffler]:
        for load, pieces in self.supply.loads(loads, pass_):
            self._begin(int(load.runs[0, PASS]), pass_)
            yield from kept(pieces)
            yield load.shuffled

    def _begin(self, number: int, pass_: Pass) -> None:
        """Notes where a pass over the data begins."""
        if number != self._pass_number and pass_.stand_in is None:
            self._pass_number, self._tally.skips_in_pass = number, 0
            self._refuse_to_spin()

    def _refuse_to_spin(self) -> None:
        """A later stage may pass nothing, and an endless line would then be read for ever."""
        schedule, records = self._schedule, self._tally.counts["records"]
        progress, passes, read = self._idle_since
        if progress != self._consumer.progress:
            progress, passes, read = self._consumer.progress, 0, records
        self._idle_since = progress, passes + 1, read
        program, sources = schedule.program, schedule.sources
        if passes < _IDLE_PASSES * schedule.layout.consumers or records - read <= program.patience:
            return
        is_largest = (
            len(sources) == 1 or sources[self._source].size * len(sources) >= schedule.total
        )
        if is_largest and (program.quota or program.is_endless):
            raise ValueError(f"{EMPTY} {passes} passes over the data gave nothing.")

    def _in_their_places(self, share: Share, pieces: Iterator[Any]) -> Iterator[Any]:
        """Other items stand in for lost ones, so that no loss changes the order of the rest."""
        for piece in pieces:
            if not isinstance(piece, Lost):
                yield piece
            elif not share.keeps_places:
                self._tally.close_up(self._label)
            else:
                yield from self._stand_ins(piece)

    def _stand_ins(self, lost: Lost) -> Iterator[R]:
        self._has_stand_ins = True
        for group, numbers in groupby(lost.numbers, lambda number: int(number) // _STAND_INS):
            with self._consumer.elsewhere((lost.shard, group)) as pass_:
                rows = self.open(pass_, 0)[1].take(_STAND_INS)
            if len(rows):
                yield rows.take(np.fromiter(numbers, int) % len(rows))
            elif self._keeps_rows:
                raise ValueError(EMPTY)

    def _closed_up(self, blocks: Iterator[R]) -> Iterator[R]:
        for rows in blocks:
            are_own = self._has_stand_ins and _passes_of(rows) != STAND_IN
            if self._has_stand_ins and not np.all(are_own):
                self._tally.close_up(self._label)
                rows = rows.take(np.flatnonzero(are_own))
            yield rows
            del rows  # they may be a whole window

    def _from_lanes(
        self, part: Lanes, pass_: Pass, kept: Callable[[Iterator[Any]], Iterator[R]]
    ) -> Iterator[R]:
        start, concat = part.start, self.supply.concat
        turns_start, lanes = part.lanes_from(start)
        if pass_.stand_in is None:
            self._shards.note_versions(self._shared_later(lanes))
        blocks = self._interleaved(part, lanes, pass_, turns_start, kept)
        feed = BlockFeed(self._tally.timed("read", blocks), concat)
        discard(feed, start - turns_start)
        if part.buffer > 1:
            blocks = _shuffled(_in_buffers(feed, part, start), concat)
            feed = BlockFeed(self._tally.timed("shuffle", blocks), concat)
        discard(feed, part.lo - start)
        if part.hi is None:
            return feed.rest()
        return (rows for rows, _ in feed.pieces(part.hi - part.lo))

    def _shared_later(self, lanes: list[Lane]) -> list[int]:
        """The shards that these lanes come to late, and that another consumer may begin with."""
        source = self._schedule.sources[self._source]
        is_shared = self._schedule.layout.consumers > 1 and source.recipe.by_records
        if not is_shared or (source.items and source.items.seed is not None):
            return []  # or else a visit names a part, and no shard
        later = (visit for lane in lanes for visit in lane.visits[1:])
        return [visit.shard for visit in later if len(visit.numbers) < source.counts[visit.shard]]

    def _interleaved(
        self,
        part: Lanes,
        planned: list[Lane],
        pass_: Pass,
        start: int,
        kept: Callable[[Iterator[Any]], Iterator[R]],
    ) -> Iterator[R]:
        stopped: set[int] = set()  # lanes in which the handler asked to end the stream
        if pass_.stand_in is None:
            self.supply.begun.clear()
        streams = self.supply.lanes([lane.visits for lane in planned], pass_, stopped.add)
        lanes = {n: BlockFeed(kept(stream), self.supply.concat) for n, stream in enumerate(streams)}
        read = 0
        while lanes := {n: lane for n, lane in lanes.items() if lane.ready() or n in stopped}:
            speeds = {n: planned[n].speed for n in lanes}
            # About as many rows as the lanes hold. To stop whenever one runs out would be slow.
            rounds = sum(lane.block_size for lane in lanes.values()) // sum(speeds.values()) or 1
            parts = {n: lane.take(rounds * speeds[n]) for n, lane in lanes.items()}
            read += sum(map(len, parts.values()))
            if pass_ == Pass():
                self._note_stage((start + read) // part.buffer * part.buffer, len(lanes))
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
        self, parts: dict[int, R], speeds: dict[int, int], rounds: int, stopped: set[int]
    ) -> R:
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


def _passes_of(rows: Rows) -> np.ndarray:
    if isinstance(rows, Records):
        return rows.places()[:, 0] >> PASS_SHIFT
    return origins_of_rows(rows)[:, origins.PASS]


def _in_buffers(feed: BlockFeed[R], lanes: Lanes, position: int) -> Iterator[R | Shuffler]:
    """Cuts a stream into what the buffer holds at a time."""
    while feed.ready():
        start, stop, nbytes = position, lanes.buffer_stop(position), 0
        while position < stop and nbytes < (lanes.max_bytes or UNCOUNTED) and feed.ready():
            rows = min(stop - position, feed.ready())
            if lanes.max_bytes:
                rows = _up_to(lanes.max_bytes - nbytes, feed.peek(rows))
                nbytes += feed.peek(rows).nbytes
            position += rows
            yield feed.take(rows)
        yield partial(lanes.shuffled, start)


def _up_to(nbytes: int, rows: Rows) -> int:
    """How many of the first rows to take, so that only the last may reach so many bytes."""
    if not isinstance(rows, Records):
        return 1
    return min(int(rows.places()[:, 3].cumsum().searchsorted(nbytes)) + 1, len(rows))


def _shuffled(parts: Iterator[R | Shuffler], concat: Callable[[list[R]], R]) -> Iterator[R]:
    """Fills the next window as fast as the present one frees memory, so one is held in all."""
    leaving, filling, owed, frees = deque[R](), list[R](), 0, False
    while True:
        while leaving and owed >= 0:
            owed -= frees * len(leaving[0])
            yield leaving.popleft()
        if (part := next(parts, None)) is None:
            break
        if not callable(part):
            filling.append(part)
            owed += len(part)
            del part
            continue
        while leaving:
            yield leaving.popleft()
        window, filling, owed = concat(filling), [], 0
        places = part(len(window))
        if frees := _is_freed_in_pieces(window):
            step = max(_PIECE_BYTES * len(window) // max(window.nbytes, 1), 1)
            leaving.extend(window.take(places[n : n + step]) for n in range(0, len(places), step))
        else:
            leaving.append(window.take(places))
        del window
    while leaving:
        yield leaving.popleft()


def _is_freed_in_pieces(window: Rows) -> bool:
    return not isinstance(window, Records) or window.are_apart
