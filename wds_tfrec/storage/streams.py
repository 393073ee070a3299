"""Streams that one thread may close while another reads."""

from __future__ import annotations

import io
import os
import select
import stat
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from .cache import Entry, WholeCopy, note_use
from .urls import shown
from .versions import Versions, hold, hold_file

T = TypeVar("T")
Chunk = bytes | memoryview
Ends = tuple[int, bytes, bytes]  # a size, the first bytes and the last

AHEAD_BYTES = 8 << 20  # for a caller that names no amount
POLL_MILLISECONDS = 50  # how soon a read that waits for a pipe notices a close


class RangesUnsupportedError(OSError):
    """`fetch` can't serve this object, and `open` can."""


class Stream(io.RawIOBase):
    """Keeps its descriptors open until the read that is under way has ended.

    A descriptor that was closed under a read could be given to the next file that is opened, and
    the read would then take that file's bytes. `close` never waits: the reader cleans up instead.
    """

    def __init__(self, url: str, ahead: int = AHEAD_BYTES) -> None:
        self._url, self._ahead = url, ahead
        self._in_use = threading.Lock()

    @property
    def size(self) -> int | None:
        """Of the whole content, from its first byte. None as long as it is not known."""
        return None

    @property
    def ahead(self) -> int:
        """The bytes that a remote stream keeps requested or held. Any thread may set it."""
        return self._ahead

    @ahead.setter
    def ahead(self, count: int) -> None:
        self._ahead = count
        self._ahead_changed()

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

    def _ahead_changed(self) -> None:
        pass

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

    def __init__(
        self, file: io.FileIO, offset: int, url: str = "", versions: Versions | None = None
    ) -> None:
        super().__init__(url or str(file.name))
        self._file = file
        self._is_seekable = file.seekable()
        status = os.fstat(file.fileno())
        self._size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self._versions = None if self._size is None else versions
        hold_file(self._versions, self._url, status)
        if offset:
            file.seek(offset)

    @property
    def size(self) -> int | None:
        return self._size

    def seekable(self) -> bool:
        return self._is_seekable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._guarded(self._file.seek, offset, whence)

    def ends(self, count: int) -> Ends | None:
        if (size := self._size) is None:
            return None
        file = self._file.fileno()
        return size, os.pread(file, count, 0), os.pread(file, count, max(size - count, 0))

    def read_chunks(self, count: int) -> list[Chunk]:
        """Of a copy. Unlike `read`, it takes no second buffer."""
        chunks, count = list[Chunk](), min(count, self._size or 0)
        while count > 0 and (chunk := self._guarded(self._file.read, count)):
            chunks.append(chunk)
            count -= len(chunk)
        return chunks

    def _read(self, buffer: Any) -> int:
        if not self._is_seekable:
            poll = select.poll()
            poll.register(self._file, select.POLLIN)
            while not poll.poll(POLL_MILLISECONDS):
                self._check_open()
        count = self._file.readinto(buffer)
        if self._versions is not None:  # afterwards, since a write sets the time before the bytes
            hold_file(self._versions, self._url, os.fstat(self._file.fileno()))
        return count

    def _release(self) -> None:
        self._file.close()


def open_copy(entry: Entry, url: str, offset: int, versions: Versions | None) -> FileStream | None:
    """The whole copy, unless it has just been removed."""
    try:
        file = io.FileIO(entry.whole_path)
    except OSError:
        return None
    copy, note = FileStream(file, offset), entry.cache.read_note(entry.whole_path)
    # Another process may have put a newer version there. Its note is not about this file.
    if not os.fstat(file.fileno()).st_nlink:
        copy.close()
        return None
    hold(versions, url, copy.size, (note and note.version) or None)
    note_use(entry.whole_path)
    return copy
