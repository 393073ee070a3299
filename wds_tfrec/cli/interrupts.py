"""Lets Ctrl-C and SIGTERM stop threads that are in the middle of long shards, and clean up."""

from __future__ import annotations

import contextlib
import signal
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from ..storage import Storage
from ..storage.staging import STOP_SIGNALS
from ..storage.streams import Stream


class _StoppableStorage(Storage):
    def __init__(self, options: dict[str, Any] | None) -> None:
        super().__init__(storage_options=options)
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._lock = threading.RLock()
        self.stopped: BaseException | None = None

    def open(self, url: str, offset: int = 0, **limits: Any) -> Stream:
        stream = super().open(url, offset, **limits)
        with self._lock:
            self._streams.add(stream)
            if self.stopped:
                stream.close()
        return stream

    def stop(self, number: int, frame: object) -> None:
        with self._lock:
            is_ctrl_c = number == signal.SIGINT
            self.stopped = KeyboardInterrupt() if is_ctrl_c else SystemExit(128 + number)
            for stream in self._streams:
                stream.close()
        raise self.stopped


@contextlib.contextmanager
def stoppable_storage(options: dict[str, Any] | None) -> Iterator[Storage]:
    """A thread pool waits for its running jobs, so they are made to fail by closing their files."""
    storage = _StoppableStorage(options)
    # nohup has a program ignore SIGHUP, and that must hold.
    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    numbers = [n for n in STOP_SIGNALS if not (n == signal.SIGHUP and is_under_nohup)]
    previous = {number: signal.signal(number, storage.stop) for number in numbers}
    try:
        yield storage
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        # Python drops an interrupt that lands in a finalizer. The closed files are no damage.
        if storage.stopped:
            raise storage.stopped
