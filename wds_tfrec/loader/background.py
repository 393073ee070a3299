"""Makes a rank's batches on a thread of their own, ahead of the training loop."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from time import perf_counter

from ..stages.sizes import nbytes_of
from .parcels import Parcel

_MOST_BATCHES, _MOST_BYTES = 32, 32 << 20  # unless prefetch_factor asks for more
_WEIGHED_EVERY = 8
_PATIENCE_SECONDS = 0.1, 2.0  # before a thread's sources are closed under it, and after

_running: weakref.WeakSet[Background] = weakref.WeakSet()


class Background:
    """Runs one pass. Its thread holds nothing of the loader, so that one can still be collected."""

    def __init__(
        self, parcels: Generator[Parcel, None, None], interrupt: Callable[[], None], depth: int
    ) -> None:
        self._interrupt, self._depth, self._process = interrupt, depth, os.getpid()
        self._ready: deque[Parcel | BaseException | None] = deque()  # None is the end
        self._room, self._is_closed, self._is_full = depth, False, False
        self._changed = threading.Condition(threading.Lock())
        self._began, self._idle_seconds = perf_counter(), 0.0
        self.has_ended = False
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

    def __iter__(self) -> Iterator[Parcel]:
        with closing(self):
            while (parcel := self._take()) is not None:
                if isinstance(parcel, BaseException):
                    raise parcel
                yield parcel

    def close(self) -> None:
        if self._process != os.getpid():
            return
        self._is_closed = True
        if threading.current_thread() is self._thread:  # as the garbage collector may be
            return
        with self._changed:
            self._ready.clear()
            self._changed.notify_all()
        self._thread.join(_PATIENCE_SECONDS[0])
        if self._thread.is_alive():
            self._interrupt()
            self._thread.join(_PATIENCE_SECONDS[1])

    def _take(self) -> Parcel | BaseException | None:
        if self._process != os.getpid():
            raise RuntimeError("This pass was begun in another process. Begin a new one here.")
        if len(self._ready) > self._room // 2 + 1:  # no one waits, and no one is to be woken
            with suppress(IndexError):  # unless another thread has just closed it
                return self._ready.popleft()
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._is_closed)
            parcel = self._ready.popleft() if self._ready else None
            # Waking the thread costs as much as taking many batches, so it makes several at a time.
            if self._is_full and len(self._ready) <= self._room // 2:
                self._is_full = False
                self._changed.notify()
        return parcel

    def _fill(self, parcels: Generator[Parcel, None, None]) -> None:
        end: BaseException | None = None
        try:
            with closing(parcels):
                for number, parcel in enumerate(parcels):
                    if number % _WEIGHED_EVERY == 0:
                        fitting = min(_MOST_BYTES // max(nbytes_of(parcel[0]), 1), _MOST_BATCHES)
                        self._room = max(fitting, self._depth)
                    self._put(parcel)
                    del parcel
                    if self._is_closed:
                        break
        except BaseException as error:
            end = error
        self.has_ended = True
        with self._changed:
            self._ready.append(end)
            self._changed.notify()

    def _put(self, parcel: Parcel) -> None:
        with self._changed:
            self._ready.append(parcel)
            self._changed.notify()
            if len(self._ready) >= self._room:
                self._is_full, start = True, perf_counter()
                self._changed.wait_for(lambda: not self._is_full or self._is_closed)
                self._idle_seconds += perf_counter() - start


@atexit.register
def _close_all() -> None:
    """A thread that is inside torch when the interpreter ends can abort the process."""
    for background in list(_running):
        background.close()
