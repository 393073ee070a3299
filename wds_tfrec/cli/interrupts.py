"""Lets Ctrl-C stop threads that are in the middle of long shards."""

from __future__ import annotations

import contextlib
import io
import signal
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from ..storage import Storage


class _StoppableStorage(Storage):
    def __init__(self, options: dict[str, Any] | None) -> None:
        super().__init__(storage_options=options)
        self._streams: weakref.WeakSet[io.RawIOBase] = weakref.WeakSet()
        self._lock, self.stopped = threading.RLock(), False

    def open(self, url: str, offset: int = 0, *, stop: int | None = None) -> io.RawIOBase:
        stream = super().open(url, offset, stop=stop)
        with self._lock:
            self._streams.add(stream)
            if self.stopped:
                stream.close()
        return stream

    def stop(self, *signal_arguments: object) -> None:
        with self._lock:
            self.stopped = True
            for stream in self._streams:
                stream.close()
        raise KeyboardInterrupt


@contextlib.contextmanager
def stoppable_storage(options: dict[str, Any] | None) -> Iterator[Storage]:
    """A thread pool waits for its running jobs, so they are made to fail by closing their files."""
    storage = _StoppableStorage(options)
    previous = signal.signal(signal.SIGINT, storage.stop)
    try:
        yield storage
    finally:
        signal.signal(signal.SIGINT, previous)
        # Python drops an interrupt that lands in a finalizer. The closed files are no damage.
        if storage.stopped:
            raise KeyboardInterrupt
