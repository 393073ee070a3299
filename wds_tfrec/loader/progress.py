"""Where a Loader's pass starts, how far it has got, and when its epoch ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any

from ..dataset.places import LOOK_BATCHES, Place
from ..plan.state import State
from ..stages.origins import digest
from ..stages.tally import COUNTERS, PACK_COUNTERS
from .parcels import Note


class Progress:
    """Counts what the training loop has received, never what was fetched ahead."""

    def __init__(self, place: Place, workers: int, tell_chain: Callable[[Place], None]) -> None:
        self._workers, self._tell_chain = workers, tell_chain
        self.is_len_trusted = False  # by a trainer
        self.defer: Callable[[Note], None] | None = None  # for a wrapper that calls `count` later
        self._stand_at(place)
        self._reset_stats()

    def _stand_at(self, place: Place) -> None:
        self._place, self._taken, self._allowance = place, 0, 0
        self._received = list(place.state.received or [0] * self._workers)
        self._last_origins: dict[int, Any] = {}
        self._closed_up = place.state.closed_up

    def _reset_stats(self) -> None:
        self._latest: dict[int, Note] = {}
        self._pass_start, self._pass_received = self.start, self._received
        self.batches, self._waited = 0, 0.0
        self._began = self._last_arrival = perf_counter()

    @property
    def start(self) -> State:
        """Of the pass in progress, or else of the next one."""
        state = self._place.state
        return (
            replace(state, keeps_len=True) if self.is_len_trusted and not state.closed_up else state
        )

    @property
    def position(self) -> State:
        last = dict(enumerate(self.start.last))
        last |= {worker: digest(origin) for worker, origin in self._last_origins.items()}
        is_whole = all(worker in last for worker, count in enumerate(self._received) if count)
        return replace(
            self.start,
            received=tuple(self._received),
            closed_up=self._closed_up,
            last=tuple(last.get(w, 0) for w in range(self._workers)) if is_whole else (),
        )

    @property
    def last_pass(self) -> State:
        """As far as the pass in progress or the last one has got."""
        return replace(self._pass_start, received=tuple(self._pass_received))

    @property
    def was_a_look(self) -> bool:
        return not self._place.after(self._taken, self._allowance).is_left

    @property
    def next_start(self) -> State:
        """Of a pass that began now."""
        return self._place.after(self._taken, self._allowance).begun().state

    def move_to(self, state: State) -> None:
        self._stand_at(Place(state))

    def set_epoch(self, epoch: int) -> None:
        self.move_to(self._place.start.at_epoch(epoch))

    def begin_pass(self, allowance: int) -> None:
        """A wrapper may take so many batches that the loop never sees."""
        self._stand_at(self._place.after(self._taken, self._allowance).begun())
        self._allowance = allowance
        self._reset_stats()

    @contextmanager
    def aside(self) -> Iterator[Progress]:
        """For a whole pass of the library's own, which moves nothing."""
        place, tell_chain = self._place.after(self._taken, self._allowance), self._tell_chain
        start, self._tell_chain = place.state, lambda place: None
        self.move_to(start.whole_epoch())
        try:
            yield self
        finally:
            self._stand_at(place)
            self._tell_chain = tell_chain

    def receive(self, note: Note) -> None:
        for each in (note, *note.following) if note.following else (note,):
            if each.counts or each.seconds:
                self._latest[each.worker] = each
        self.batches += note.has_batch
        self._last_arrival = perf_counter()
        (self.defer or self.count)(note)

    def count(self, note: Note) -> None:
        if note.has_batch:
            self._received[note.worker] += 1
            if note.origin is not None:
                self._last_origins[note.worker] = note.origin
            self._taken += 1
            if note.closed_up:
                self._closed_up |= note.closed_up
            if self._taken in (1, LOOK_BATCHES + self._allowance + 1):
                self._tell_chain(self._place.after(self._taken, self._allowance))
        if note.is_last:
            self._stand_at(self._place.finished())
            self._tell_chain(self._place)

    def add_wait(self, seconds: float) -> None:
        self._waited += seconds

    def total(self, counter: str) -> int:
        return sum(note.counts.get(counter, 0) for note in self._latest.values())

    def stats(self) -> dict[str, Any]:
        seconds: Counter[str] = Counter()
        for note in self._latest.values():
            seconds.update(note.seconds)
        elapsed, slots = self._last_arrival - self._began, self.total("slots")
        return {
            "batches": self.batches,
            **{counter: self.total(counter) for counter in COUNTERS},
            "skips": self.total("skips") + self.total("counted_skips"),
            "filtered": self.total("filtered") + self.total("counted_filtered"),
            **{name: self.total(name) for name in PACK_COUNTERS if slots or self.total(name)},
            **({"token_share": self.total("tokens") / slots} if slots else {}),
            "stage_seconds": dict(seconds),
            "wait_seconds": self._waited,
            "wait_share": min(self._waited / elapsed, 1.0) if elapsed else 0.0,
        }
