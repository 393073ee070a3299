"""The folder of cached shards: its names, its size, and whole copies.

HASH.shard            a whole copy, which never changes
notes/HASH            which version that is, and when the source last confirmed it
partial/HASH.pieces   what has been fetched so far of one object (see pieces.py)
partial/RANDOM.part   a file that one process is preparing, and holds a lock on
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import io
import json
import math
import os
import re
import stat
import time
import warnings
from collections.abc import Iterator
from typing import NamedTuple

_WHOLE = re.compile(r"[0-9a-f]{64}\.shard")
_PIECES = re.compile(r"[0-9a-f]{64}\.pieces")
_DRAFT = re.compile(r"[0-9a-f]{32}\.part")

_IDLE_SECONDS = 3600  # after which a copy no longer counts as in use
_FULL_SECONDS = 10  # for which a full folder is not listed again


class Note(NamedTuple):
    version: str  # a digest, or empty if the source names none
    checked: float


def version_digest(version: str | None) -> bytes:
    return hashlib.sha256(ascii(version).encode()).digest() if version else b""


class Entry(NamedTuple):
    """The place of one object in a cache."""

    cache: Cache
    whole_path: str
    pieces_path: str

    @property
    def is_settled(self) -> bool:
        """Whether a whole copy may be used without a look at its note or its source."""
        return self.whole_path in self.cache.settled or self.cache.is_offline

    def remove(self) -> None:
        for path in (self.pieces_path, self.whole_path, _note_path(self.whole_path)):
            with contextlib.suppress(OSError):
                os.unlink(path)

    def read_note(self) -> Note | None:
        with contextlib.suppress(OSError, ValueError), open(_note_path(self.whole_path)) as file:
            match json.load(file):
                case [str(version), float(checked)]:
                    return Note(version, checked)
        return None

    def write_note(self, version: bytes) -> None:
        """Without a note, a copy is only compared by its size and its ends."""
        with contextlib.suppress(OSError), self.cache.new_draft() as draft:
            try:
                write_all(draft, json.dumps(Note(version.hex(), time.time())).encode())
                os.replace(draft.name, _note_path(self.whole_path))
            except OSError:
                os.unlink(draft.name)

    def publish(self, draft: io.FileIO, draft_path: str, version: bytes) -> None:
        """Makes a draft the whole copy."""
        # After a power cut, a copy that is short could end exactly between two records.
        os.fsync(draft.fileno())
        self.write_note(version)
        with contextlib.suppress(FileNotFoundError):  # the folder was emptied meanwhile
            os.replace(draft_path, self.whole_path)
            os.unlink(self.pieces_path)


class _Copy(NamedTuple):
    last_use: float
    size: int
    path: str


class Cache:
    """A folder that any number of processes share. Trouble with it never fails a read."""

    def __init__(self, folder: str | os.PathLike[str], size: float | None) -> None:
        if size is not None and not (isinstance(size, (int, float)) and size > 0):
            raise ValueError(
                f"cache_size is a number of bytes, or None for no limit, not {size!r}."
            )
        self.folder = os.path.abspath(os.path.expanduser(folder))
        self.size = math.inf if size is None else size
        self._partial = os.path.join(self.folder, "partial")
        self.created = time.time()
        self.settled: set[str] = set()
        self.is_offline = False
        self._full_until = 0.0

    def entry(self, location: str) -> Entry:
        name = hashlib.sha256(location.encode(errors="surrogatepass")).hexdigest()
        whole_path = os.path.join(self.folder, f"{name}.shard")
        return Entry(self, whole_path, os.path.join(self._partial, f"{name}.pieces"))

    def warn(self, cause: str, cure: str) -> None:
        warnings.warn(
            f"A shard can't be cached in {self.folder} ({cause}), so it is only streamed. {cure}",
            stacklevel=1,
        )

    def warn_of_disk(self, error: OSError) -> None:
        self.warn(str(error.strerror), "Free some space, lower cache_size or change cache_dir.")

    def admits(self, size: int) -> bool:
        """Whether a shard of this size could be kept at all. Warns if not."""
        if size > self.size:
            self.warn("it is larger than cache_size", "Raise that, or write smaller shards.")
        return size <= self.size

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps the processes of a host from adding or renaming copies at the same time."""
        self._make_folders()
        with contextlib.ExitStack() as stack:
            folder = os.open(self.folder, os.O_RDONLY)
            stack.callback(os.close, folder)
            with contextlib.suppress(OSError):  # without it, only the size is less exact
                stack.enter_context(holding_lock(folder, fcntl.LOCK_EX))
            yield

    def draft_path(self) -> str:
        return os.path.join(self._partial, f"{os.urandom(16).hex()}.part")

    def start_draft(self) -> io.FileIO:
        """Sweeps up what killed processes have left, and makes a new draft."""
        self._make_folders()
        for path in _paths(self._partial, _DRAFT):
            with contextlib.suppress(OSError), io.FileIO(path, "r+") as other:
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)
        return self.new_draft()

    def new_draft(self) -> io.FileIO:
        """Its lock lasts as long as its writer, which tells it from litter."""
        mode = self._make_folders() & 0o666
        draft = io.FileIO(self.draft_path(), "x", opener=functools.partial(os.open, mode=0o600))
        with contextlib.suppress(OSError):  # not every disk has modes
            os.fchmod(draft.fileno(), mode)
        with contextlib.suppress(OSError):  # where locks don't work, nothing is swept either
            fcntl.flock(draft, fcntl.LOCK_EX)
        return draft

    def make_room(self, size: int, *, for_whole_shard: bool) -> bool:
        """Removes the least recently used copies until `size` more bytes fit, if that is worth it.

        Runs come from all shards in turn. If each displaced a copy that is in use, a dataset that
        is larger than the cache would never get to fill one.
        """
        if self.size == math.inf:
            return True
        now = time.time()
        if now < self._full_until and not for_whole_shard:
            return False
        in_use_since = max(self.created, now - _IDLE_SECONDS)
        copies = sorted(self._copies())
        excess = sum(copy.size for copy in copies) + size - self.size
        doomed = []
        for copy in copies:
            is_whole = copy.path.endswith(".shard")
            if excess > 0 and (copy.last_use < in_use_since or (for_whole_shard and is_whole)):
                doomed.append(copy.path)
                excess -= copy.size
        if excess > 0:
            self._full_until = now + _FULL_SECONDS
            return False
        for path in doomed:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
                os.unlink(_note_path(path))
        return True

    def _make_folders(self) -> int:
        """Returns the mode for what goes in. Only those who may write to the folder share it."""
        os.makedirs(self.folder, mode=0o700, exist_ok=True)
        outer, mode = os.stat(self.folder).st_mode, stat.S_IRWXU
        if not outer & stat.S_ISVTX:  # as /tmp has, which nobody made for sharing shards
            mode |= stat.S_IRWXG if outer & stat.S_IWGRP else 0
            mode |= stat.S_IRWXO if outer & stat.S_IWOTH else 0
        for inner in self._partial, os.path.join(self.folder, "notes"):
            with contextlib.suppress(FileExistsError):
                os.mkdir(inner, mode)
                with contextlib.suppress(OSError):
                    os.chmod(inner, mode | outer & stat.S_ISGID)
        return mode

    def _copies(self) -> Iterator[_Copy]:
        for path in (*_paths(self.folder, _WHOLE), *_paths(self._partial, _PIECES)):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(path)
                yield _Copy(status.st_mtime, status.st_size, path)


class WholeCopy:
    """Copies a stream that is read from its first byte, and keeps the copy if its last arrives."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._cache = entry, entry.cache
        self._draft: io.FileIO | None = None
        self._is_over = False

    def add(self, data: bytes | memoryview, *, is_last: bool, version: str | None = None) -> None:
        if self._is_over:
            return
        try:
            draft = self._draft = self._draft or self._cache.start_draft()
            if not self._cache.admits(size := draft.tell() + len(data)):
                self.end()
                return
            write_all(draft, data)
            if is_last:
                os.fsync(draft.fileno())  # now, while no other process waits for it
                with self._cache.locked():
                    self._entry.remove()
                    if self._cache.make_room(size, for_whole_shard=True):
                        self._entry.publish(draft, str(draft.name), version_digest(version))
                self.end()
        except OSError as error:
            self.end()
            self._cache.warn_of_disk(error)

    def end(self) -> None:
        self._is_over = True
        if self._draft:
            with contextlib.suppress(OSError), self._draft:
                os.unlink(self._draft.name)
            self._draft = None


@contextlib.contextmanager
def holding_lock(file: int | io.FileIO, kind: int) -> Iterator[None]:
    fcntl.flock(file, kind)
    try:
        yield
    finally:
        # Closing is not enough: a worker that was forked meanwhile would keep the lock.
        fcntl.flock(file, fcntl.LOCK_UN)


def write_all(file: io.FileIO, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def note_use(path: str) -> None:
    """A file's time is that of its last use, which decides what is evicted."""
    with contextlib.suppress(OSError):
        os.utime(path)


def _note_path(whole_path: str) -> str:
    folder, name = os.path.split(whole_path)
    return os.path.join(folder, "notes", name.removesuffix(".shard"))


def _paths(folder: str, pattern: re.Pattern[str]) -> list[str]:
    return [os.path.join(folder, name) for name in filter(pattern.fullmatch, os.listdir(folder))]
