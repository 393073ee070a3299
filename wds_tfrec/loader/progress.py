"""Every rule about where a pass starts and when an epoch ends."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from time import perf_counter
from typing import Any

from ..plan.position import Position
from ..stages.origins import digest
from ..stages.tally import COUNTERS, PACK_COUNTERS
from .parcels import Note


class Progress:
    """Counts what the training loop has received, never what was fetched ahead."""

    def __init__(self, epoch: int, workers: int) -> None:
        self._workers = workers
        self.move_to(Position(epoch))
        self._reset_stats()

    def move_to(self, position: Position) -> None:
        self.start = position  # of the next pass
        self._received = list(position.received or [0] * self._workers)
        self._last_origins: dict[int, Any] = {}
        self._dropped, self.map_dropped = position.dropped, position.map_dropped

    def set_epoch(self, epoch: int) -> None:
        self.move_to(self.start if epoch == self.start.epoch else self.start.at_epoch(epoch))

    @property
    def position(self) -> Position:
        last = dict(enumerate(self.start.last))
        last |= {worker: digest(origin) for worker, origin in self._last_origins.items()}
        is_whole = all(worker in last for worker, count in enumerate(self._received) if count)
        return replace(
            self.start,
            received=tuple(self._received),
            dropped=self._dropped,
            map_dropped=self.map_dropped,
            last=tuple(last.get(w, 0) for w in range(self._workers)) if is_whole else (),
        )

    @property
    def last_pass(self) -> Position:
        """As far as the pass in progress or the last one has got."""
        return replace(self._pass_start, received=tuple(self._pass_received))

    def begin_pass(self) -> int:
        """Returns how many batches an abandoned pass had delivered."""
        abandoned = sum(self._received) - sum(self.start.received)
        self.move_to(self.start)
        self._reset_stats()
        return abandoned

    def receive(self, note: Note) -> None:
        for each in (note, *note.following):
            if each.counts or each.seconds:
                self._latest[each.worker] = each
        if note.has_batch:
            self._received[note.worker] += 1
            if note.origin is not None:
                self._last_origins[note.worker] = note.origin
            self._batches += 1
            self._dropped |= any(map(note.counts.get, ("skips", "removed", "lost_in_replay")))
            self.map_dropped |= bool(note.counts.get("map_dropped"))
        self._last_arrival = perf_counter()
        if note.is_last:
            self.move_to(self.start.at_epoch(self.start.epoch + 1))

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
            "batches": self._batches,
            **{counter: self.total(counter) for counter in COUNTERS},
            "skips": self.total("skips") + self.total("counted_skips"),
            **{name: self.total(name) for name in PACK_COUNTERS if slots or self.total(name)},
            **({"token_share": self.total("tokens") / slots} if slots else {}),
            "stage_seconds": dict(seconds),
            "wait_seconds": self._waited,
            "wait_share": min(self._waited / elapsed, 1.0) if elapsed else 0.0,
        }

    def _reset_stats(self) -> None:
        self._latest: dict[int, Note] = {}
        self._pass_start, self._pass_received = self.start, self._received
        self._batches, self._waited = 0, 0.0
        self._began = self._last_arrival = perf_counter()
