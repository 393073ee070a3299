"""The folder of cached shards: its names, its size, and whole copies.

HASH.shard            a whole copy, which never changes
notes/HASH            which version that is, and when the source last confirmed it
partial/HASH.pieces   what has been fetched so far of one object (see pieces.py)
notes/HASH-partial    the same note for those
partial/total         the bytes in the folder, if it has a limit (see room.py)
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

from .room import Room

_WHOLE = re.compile(r"[0-9a-f]{64}\.shard")
_PIECES = re.compile(r"[0-9a-f]{64}\.pieces")
_DRAFT = re.compile(r"[0-9a-f]{32}\.part")


class Note(NamedTuple):
    version: str  # a digest, or empty if the source names none
    checked: float


class Entry(NamedTuple):
    """The place of one object in a cache."""

    cache: Cache
    whole_path: str
    pieces_path: str

    @property
    def is_settled(self) -> bool:
        """Whether a whole copy may be used without a look at its note or its source."""
        cache, path = self.cache, self.whole_path
        return path not in cache.stale and (path in cache.settled or cache.is_offline)

    def remove(self) -> None:
        for path in self.pieces_path, self.whole_path:
            with contextlib.suppress(OSError):
                self.cache.remove(path)

    def publish(self, draft: io.FileIO, draft_path: str, version: bytes) -> None:
        """Makes a draft the whole copy."""
        # After a power cut, a copy that is short could end exactly between two records.
        os.fsync(draft.fileno())
        self.cache.write_note(self.whole_path, version)
        with contextlib.suppress(FileNotFoundError):  # the folder was emptied meanwhile
            os.replace(draft_path, self.whole_path)
        self.cache.remove(self.pieces_path)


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
        # What this process has found out about the copies, for this dataset.
        self.settled: set[str] = set()
        self.stale: set[str] = set()  # and they can't be removed
        self.is_offline = False
        self._room = Room(self.size, self.created)
        self._drafts_until_sweep = 0

    def entry(self, location: str) -> Entry:
        name = hashlib.sha256(location.encode(errors="surrogatepass")).hexdigest()
        whole_path = os.path.join(self.folder, f"{name}.shard")
        return Entry(self, whole_path, os.path.join(self._partial, f"{name}.pieces"))

    def read_note(self, copy_path: str) -> Note | None:
        with (
            contextlib.suppress(OSError, ValueError),
            io.FileIO(self._note_path(copy_path)) as file,
        ):
            match json.loads(file.read(1 << 10)):
                case [str(version), float(checked)]:
                    return Note(version, checked)
        return None

    def write_note(self, copy_path: str, version: bytes) -> None:
        """Without a note, a whole copy is only compared by its size and its ends."""
        with contextlib.suppress(OSError), self.new_draft() as draft:
            try:
                write_all(draft, json.dumps(Note(version.hex(), time.time())).encode())
                os.replace(draft.name, self._note_path(copy_path))
            except OSError:
                os.unlink(draft.name)

    def remove(self, copy_path: str) -> None:
        for path in copy_path, self._note_path(copy_path):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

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
        self._drafts_until_sweep -= 1
        if self._drafts_until_sweep >= 0:
            return self.new_draft()
        self._drafts_until_sweep = len(os.listdir(self._partial)) // 16  # so the cost is linear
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
        """Charges the folder with `size` more bytes, if they can be made to fit. Hold its lock."""

        def copies() -> list[str]:
            return _paths(self.folder, _WHOLE) + _paths(self._partial, _PIECES)

        if self.size == math.inf:
            return True
        path = os.path.join(self._partial, "total")
        if not os.path.exists(path):
            with self.new_draft() as draft:  # which has the mode that lets the others write
                os.replace(draft.name, path)
        with io.FileIO(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+") as total:
            return self._room.take(
                size, total, copies, self.remove, for_whole_shard=for_whole_shard
            )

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

    def _note_path(self, copy_path: str) -> str:
        name = os.path.basename(copy_path).removesuffix(".shard").replace(".pieces", "-partial")
        return f"{self.folder}/notes/{name}"


class WholeCopy:
    """Copies a stream that is read from its first byte, and keeps the copy if its last arrives."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._cache = entry, entry.cache
        self._draft: io.FileIO | None = None
        self._is_over = False

    def add(self, data: bytes | memoryview, *, is_last: bool, version: bytes = b"") -> None:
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
                        self._entry.publish(draft, str(draft.name), version)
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


def _paths(folder: str, pattern: re.Pattern[str]) -> list[str]:
    return [os.path.join(folder, name) for name in filter(pattern.fullmatch, os.listdir(folder))]
