"""The fetched parts of one version of an object, in a sparse file that many processes fill.

The file holds the object's bytes in their places, then a map with one byte for each page, and then
the object's stamp. A page is marked in the map only once its bytes are on the disk. When all are
marked, the map and the stamp are cut off, which leaves a whole copy.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import math
import os
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from .cache import Entry, holding_lock, note_use, write_all
from .streams import Chunk

PAGE = 4 << 10

_STAMP = struct.Struct("<Q32s")
_MAP_STEP = 64 << 10


class Stamp(NamedTuple):
    """Tells one version of an object from another."""

    size: int
    digest: bytes

    @property
    def pages(self) -> int:
        return _pages_to(self.size)

    @property
    def file_size(self) -> int:
        return self.size + self.pages + _STAMP.size


class Span(NamedTuple):
    start: int
    stop: int
    data: bytes | None  # None where it has not been fetched


class Pieces:
    """Each call opens the file anew, so any thread may make it. `start` is the start of a page."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._path = entry, entry.pieces_path

    def read(self, start: int, stop: int) -> tuple[Stamp | None, list[Span]]:
        """Which version is held, and the range as spans that are there or missing in turn."""
        with contextlib.suppress(OSError), self._opened("r", fcntl.LOCK_SH) as file:
            if stamp := _stamp_of(file):
                note_use(self._path)
                return stamp, list(_spans(file, stamp, start, min(stop, stamp.size)))
        return None, []

    def is_confirmed(self, stamp: Stamp) -> bool:
        """Whether the source has named this version, to any process of this dataset."""
        cache, key = self._entry.cache, f"{self._path} {stamp}"
        note = key not in cache.settled and cache.read_note(self._path)
        if note and note.checked >= cache.created and note.version == _STAMP.pack(*stamp).hex():
            cache.settled.add(key)
        return key in cache.settled

    def confirm(self, stamp: Stamp) -> None:
        if not self.is_confirmed(stamp):
            self._entry.cache.write_note(self._path, _STAMP.pack(*stamp))
            self._entry.cache.settled.add(f"{self._path} {stamp}")

    def write(self, stamp: Stamp, start: int, chunks: list[Chunk], is_whole_read: bool) -> None:
        """Keeps the pages that the chunks fill, if there is room. Another version is dropped."""
        cache = self._entry.cache
        is_new = not self._is_held(stamp)
        if is_new and not self._create(stamp, is_whole_read):
            return
        # At any time the file may be evicted, completed, or replaced by that of another version.
        with contextlib.suppress(FileNotFoundError), self._opened("r+", fcntl.LOCK_SH) as file:
            if _stamp_of(file) != stamp:
                return
            self.confirm(stamp)
            # Where the bytes are counted, no listing may come between the charge and the write.
            with cache.locked() if cache.size < math.inf else contextlib.nullcontext():
                if not cache.make_room(sum(map(len, chunks)), for_whole_shard=is_whole_read):
                    if is_new:
                        cache.remove(self._path)
                    return
                file.seek(start)
                for chunk in chunks:
                    write_all(file, chunk)
            stop = file.tell()
            os.fsync(file.fileno())
            file.seek(stamp.size + start // PAGE)
            last = stamp.pages if stop == stamp.size else stop // PAGE
            write_all(file, b"\1" * (last - start // PAGE))
            if _is_complete(file, stamp):
                fcntl.flock(file, fcntl.LOCK_UN)
                fcntl.flock(file, fcntl.LOCK_EX)
                self._publish(file, stamp)

    @contextlib.contextmanager
    def _opened(self, mode: str, lock: int) -> Iterator[io.FileIO]:
        with io.FileIO(self._path, mode) as file, holding_lock(file, lock):
            yield file

    def _is_held(self, stamp: Stamp) -> bool:
        with contextlib.suppress(FileNotFoundError), io.FileIO(self._path) as file:
            return _stamp_of(file) == stamp
        return False

    def _create(self, stamp: Stamp, is_whole_read: bool) -> bool:
        cache = self._entry.cache
        with contextlib.suppress(FileNotFoundError), cache.locked():
            if self._is_held(stamp):
                return True
            if os.path.exists(self._entry.whole_path):
                return False
            cache.remove(self._path)
            if not cache.make_room(stamp.pages + 2 * PAGE, for_whole_shard=is_whole_read):
                return False
            with cache.start_draft() as draft:
                try:
                    draft.seek(stamp.size + stamp.pages)
                    write_all(draft, _STAMP.pack(*stamp))
                    os.replace(draft.name, self._path)
                except OSError:
                    os.unlink(draft.name)
                    raise
                fcntl.flock(draft, fcntl.LOCK_UN)
            return True
        return False

    def _publish(self, file: io.FileIO, stamp: Stamp) -> None:
        def is_at(path: str) -> bool:
            return os.path.samestat(os.fstat(file.fileno()), os.stat(path))

        with self._entry.cache.locked():
            # By way of a name of its own, where no other host can put another file in its place.
            draft_path = self._entry.cache.draft_path()
            if is_at(self._path):
                os.replace(self._path, draft_path)
                if is_at(draft_path):
                    file.truncate(stamp.size)
                    self._entry.publish(file, draft_path, stamp.digest)


def _pages_to(offset: int) -> int:
    return -(-offset // PAGE)


def _stamp_of(file: io.FileIO) -> Stamp | None:
    file_size = os.fstat(file.fileno()).st_size
    tail = os.pread(file.fileno(), _STAMP.size, max(file_size - _STAMP.size, 0))
    if len(tail) < _STAMP.size:
        return None
    stamp = Stamp(*_STAMP.unpack(tail))
    return stamp if stamp.file_size == file_size else None


def _spans(file: io.FileIO, stamp: Stamp, start: int, stop: int) -> Iterator[Span]:
    pages = _pages_to(stop) - start // PAGE if start < stop else 0
    marks = os.pread(file.fileno(), pages, stamp.size + start // PAGE)
    for run in re.finditer(b"(\1+)|[^\1]+", marks):
        first, last = start + run.start() * PAGE, min(start + run.end() * PAGE, stop)
        data = os.pread(file.fileno(), last - first, first) if run[1] else b""
        yield Span(first, last, data if len(data) == last - first else None)


def _is_complete(file: io.FileIO, stamp: Stamp) -> bool:
    for page in range(0, stamp.pages, _MAP_STEP):
        count = min(_MAP_STEP, stamp.pages - page)
        if os.pread(file.fileno(), count, stamp.size + page) != b"\1" * count:
            return False
    return True
