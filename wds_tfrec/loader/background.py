"""Finished batches ahead of the training loop, in a queue of so many bytes.

The thread that fills it makes the batches, or fetches them from the workers, and pins them.
"""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from time import perf_counter
from typing import Any

from .parcels import Note, Parcel

_BATCHES_A_WAKING = 16  # since waking the thread costs as much as taking many batches
_EXIT_SECONDS = 2.0

_running: weakref.WeakSet[Background] = weakref.WeakSet()


class Background:
    """Runs one pass. Its thread holds nothing of the loader, so that one can still be collected.

    It makes only the first batch until that is taken. After `close`, `hurry` is to end the thread.
    """

    def __init__(
        self,
        parcels: Generator[Parcel, None, None],
        hurry: Callable[[Background], None],
        most_bytes: float,
        most_batches: int,
        is_urgent: threading.Event | None = None,
    ) -> None:
        """`is_urgent` is set from when the queue runs low until it is full again."""
        self._is_urgent, self._low_bytes = is_urgent or threading.Event(), 0.0
        self._is_urgent.set()
        self._hurry, self._process = hurry, os.getpid()
        self._most_bytes, self._most_batches, self._room = most_bytes, most_batches, 0.0
        # Each side writes its own total, so the lock is needed only to sleep and to wake.
        self._ready = deque[tuple[Parcel | BaseException | None, int]]()  # None is the end
        self._bytes_made = self._bytes_taken = 0
        self._wake_at: float | None = None  # the bytes taken, while the thread sleeps
        self._is_awaited = self._is_closed = False
        self.last_note: Note | None = None  # once the whole pass has been made
        self._changed = threading.Condition(threading.Lock())
        self._began, self._idle_seconds = perf_counter(), 0.0
        # A daemon, since one that waits on a stalled source must not hold up the exit.
        self._thread = threading.Thread(
            target=self._fill, args=(parcels,), name="wds_tfrec_pipeline", daemon=True
        )
        _running.add(self)
        self._thread.start()

    @property
    def has_time_to_spare(self) -> bool:
        """Whether it has mostly waited for the training loop."""
        return self._idle_seconds > (perf_counter() - self._began) / 2

    def parcels(self) -> Generator[Parcel, None, None]:
        """Closing them closes the pass, even before the first."""
        self._room = self._most_bytes
        next(parcels := self._taken())
        return parcels

    def _taken(self) -> Generator[Any, None, None]:
        ready = self._ready
        with closing(self):
            yield
            while not self._is_closed:
                if self._process != os.getpid():
                    raise RuntimeError("This pass was begun in another process. Begin a new one.")
                if not ready:
                    self._wait_for_a_parcel()
                try:
                    parcel, self._bytes_taken = ready.popleft()
                except IndexError:  # another thread has closed it
                    return
                if (wake_at := self._wake_at) is not None and self._bytes_taken >= wake_at:
                    self._notify()
                if parcel is None:
                    return
                if isinstance(parcel, BaseException):
                    raise parcel
                yield parcel

    def close(self) -> None:
        if self._process != os.getpid() or self._is_closed:
            return
        self._is_closed = True
        if threading.current_thread() is not self._thread:  # as the garbage collector may be
            self._ready.clear()
            self._notify()
            self._hurry(self)

    def join(self, seconds: float | None = None) -> bool:
        """Whether the thread has ended by then."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _wait_for_a_parcel(self) -> None:
        if not self._is_urgent.is_set():
            self._is_urgent.set()
        with self._changed:
            self._is_awaited = True
            self._changed.wait_for(lambda: self._ready or self._is_closed)
            self._is_awaited = False

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _fill(self, parcels: Generator[Parcel, None, None]) -> None:
        end: BaseException | None = None
        try:
            with closing(parcels):
                for parcel in parcels:
                    nbytes = parcel[1].nbytes + 1  # so that the totals tell all parcels apart
                    self._put(parcel, nbytes)
                    note = parcel[1]
                    del parcel
                    if note.is_last:
                        self.last_note = note
                    else:
                        self._wait_for_room(nbytes)
                    if self._is_closed:
                        break
        except BaseException as error:
            end = error
        self._is_urgent.set()  # a thread that rests would never end
        self._put(end, 0)

    def _put(self, parcel: Parcel | BaseException | None, nbytes: int) -> None:
        self._bytes_made += nbytes
        if not self._is_closed:
            self._ready.append((parcel, self._bytes_made))
        if self._is_awaited:
            self._notify()

    def _wait_for_room(self, nbytes: int) -> None:
        """For two more such batches: one is in hand, to see whether it is the last."""
        held = self._bytes_made - self._bytes_taken
        if held + 2 * nbytes <= self._room and len(self._ready) < self._most_batches:
            if held < self._low_bytes and not self._is_urgent.is_set():
                self._is_urgent.set()
            return
        self._low_bytes = held / 4
        self._is_urgent.clear()
        excess = held + 2 * nbytes - self._room
        wanted = min(max(excess, min(held / 2, _BATCHES_A_WAKING * nbytes)), held)
        wake_at, start = self._bytes_made - held + wanted, perf_counter()
        with self._changed:
            self._wake_at = wake_at
            self._changed.wait_for(lambda: self._bytes_taken >= wake_at or self._is_closed)
            self._wake_at = None
        self._idle_seconds += perf_counter() - start


@atexit.register
def _close_all() -> None:
    """A thread that is inside torch when the interpreter ends can abort the process."""
    for background in list(_running):
        background.close()
        background.join(_EXIT_SECONDS)
