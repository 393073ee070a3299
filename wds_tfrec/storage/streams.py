"""Streams that one thread may close while another reads."""

from __future__ import annotations

import io
import os
import select
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from .cache import Entry, WholeCopy
from .urls import shown

T = TypeVar("T")

MAX_RUN_BYTES = 20 << 20  # a run with a known stop is one request, up to this size
POLL_MILLISECONDS = 50  # how soon a read that waits for a pipe notices a close


class Stream(io.RawIOBase):
    """Keeps its descriptors open until the read that is under way has ended.

    A descriptor that was closed under a read could be given to the next file that is opened, and
    the read would then take that file's bytes. `close` never waits: the reader cleans up instead.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._in_use = threading.Lock()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._guarded(self._read, buffer)

    def close(self) -> None:
        super().close()
        self._wake()
        self._release_unless_in_use()

    def _read(self, buffer: Any) -> int:
        raise NotImplementedError

    def _wake(self) -> None:
        """Makes a waiting read end soon. Any thread may call it, at any time."""

    def _release(self) -> None:
        """Closes the descriptors. No read is under way, but it may be called again."""
        raise NotImplementedError

    def _check_open(self) -> None:
        if self.closed:
            raise OSError(f"{shown(self._url)}: the stream was closed")

    def _guarded(self, action: Callable[..., T], *arguments: Any) -> T:
        try:
            with self._in_use:
                self._check_open()
                return action(*arguments)
        finally:
            if self.closed:
                self._release_unless_in_use()

    def _release_unless_in_use(self) -> None:
        if self._in_use.acquire(blocking=False):
            try:
                self._release()
            finally:
                self._in_use.release()


class SourceStream(Stream):
    """A download or a command. It belongs to the process that opened it, and may be copied."""

    def __init__(self, url: str, entry: Entry | None) -> None:
        super().__init__(url)
        self._owner = os.getpid()
        self._copy = WholeCopy(entry) if entry else None

    def readinto(self, buffer: Any) -> int:
        if os.getpid() != self._owner:
            raise OSError(f"{shown(self._url)}: the stream was opened in another process")
        return super().readinto(buffer)

    def _release(self) -> None:
        if self._copy and os.getpid() == self._owner:
            self._copy.end()


class FileStream(Stream):
    """A local file or named pipe."""

    def __init__(self, file: io.FileIO, offset: int) -> None:
        super().__init__(str(file.name))
        self._file = file
        self._is_seekable = file.seekable()
        if offset:
            file.seek(offset)

    def seekable(self) -> bool:
        return self._is_seekable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._guarded(self._file.seek, offset, whence)

    def _read(self, buffer: Any) -> int:
        if not self._is_seekable:
            poll = select.poll()
            poll.register(self._file, select.POLLIN)
            while not poll.poll(POLL_MILLISECONDS):
                self._check_open()
        return self._file.readinto(buffer)

    def _release(self) -> None:
        self._file.close()
