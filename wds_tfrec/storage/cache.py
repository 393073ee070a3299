"""Copies of shards on a local disk, made while they are streamed."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import io
import math
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

from .streams import FileStream, Stream

_COPY = re.compile(r"[0-9a-f]{64}\.shard")
_PARTIAL_COPY = re.compile(r"[0-9a-f]{32}\.part")


class Cache:
    """A folder that any number of processes share. Trouble with it never fails a read."""

    def __init__(self, folder: str | os.PathLike[str], size: float | None) -> None:
        if size is not None and not (isinstance(size, (int, float)) and size > 0):
            raise ValueError(
                f"cache_size is a number of bytes, or None for no limit, not {size!r}."
            )
        self.folder = os.path.abspath(os.path.expanduser(folder))
        self.size = math.inf if size is None else size

    def path_of(self, location: str) -> str:
        name = hashlib.sha256(location.encode(errors="surrogatepass")).hexdigest()
        return os.path.join(self.folder, f"{name}.shard")

    def open(self, location: str, offset: int, source: Callable[[], io.RawIOBase]) -> io.RawIOBase:
        path = self.path_of(location)
        try:
            copy = io.FileIO(path)
        except OSError:
            return source() if offset else _CopyingStream(source(), self, path)
        with contextlib.suppress(OSError):
            os.utime(path)  # the time of last use, which decides what is evicted
        return FileStream(copy, offset)

    def start_copy(self) -> io.FileIO:
        """A new partial copy. Its lock lasts as long as its writer, which tells it from litter."""
        folder = os.path.join(self.folder, "partial")
        os.makedirs(folder, exist_ok=True)
        for name in filter(_PARTIAL_COPY.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError), io.FileIO(os.path.join(folder, name), "r+") as other:
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(other.name)
        partial = io.FileIO(os.path.join(folder, f"{os.urandom(16).hex()}.part"), "x")
        with contextlib.suppress(OSError):  # where locks don't work, nothing is swept either
            fcntl.flock(partial, fcntl.LOCK_EX)
        return partial

    def publish(self, partial: io.FileIO, path: str) -> None:
        # After a power cut, a copy that is short could end exactly between two records.
        os.fsync(partial.fileno())
        with contextlib.suppress(FileNotFoundError):  # swept in the instant before it was locked
            os.replace(partial.name, path)
        if self.size < math.inf:
            self._evict()

    def _evict(self) -> None:
        copies = []
        for name in filter(_COPY.fullmatch, os.listdir(self.folder)):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(path := os.path.join(self.folder, name))
                copies.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(copies, reverse=True):
            total += size
            if total > self.size:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)


class _CopyingStream(Stream):
    def __init__(self, source: Any, cache: Cache, path: str) -> None:
        super().__init__(path)
        self._source, self._cache, self._path = source, cache, path
        self._partial: io.FileIO | None = None
        self._copying = True
        self._owner = os.getpid()

    def _read(self, buffer: Any) -> int:
        count = self._source.readinto(buffer)
        try:
            if self._copying:
                self._copy(memoryview(buffer).cast("B")[:count])
        except OSError as error:
            self._stop_copying()
            warnings.warn(
                f"A shard can't be cached in {self._cache.folder} ({error.strerror}), so it "
                "is only streamed. Free some space, lower cache_size or change cache_dir.",
                stacklevel=1,
            )
        return count

    def _wake(self) -> None:
        self._source.close()

    def _release(self) -> None:
        if os.getpid() == self._owner:
            self._stop_copying()

    def _copy(self, data: memoryview) -> None:
        self._partial = self._partial or self._cache.start_copy()
        if self._partial.tell() + len(data) > self._cache.size:
            self._stop_copying()
            return
        while data:
            data = data[self._partial.write(data) :]
        if self._source.exhausted:
            self._cache.publish(self._partial, self._path)
            self._stop_copying()

    def _stop_copying(self) -> None:
        self._copying = False
        if self._partial:
            with contextlib.suppress(OSError), self._partial:
                os.unlink(self._partial.name)
            self._partial = None
