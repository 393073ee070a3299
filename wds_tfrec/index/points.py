"""The side file that holds restart points. It has a section for each shard that has any:

    "wds_tfrec points", a version | a row for each point | each point's primer

A shard's index says where its section lies, and has the checksum of all before the primers. Each
row has that of its primer. So a reader fetches only what it needs, and trusts nothing else.
"""

from __future__ import annotations

import contextlib
import struct
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..format.restart_points import BEGINNING, MOST_SKIPPED, WINDOW, Point
from ..storage.access import Access
from ..storage.staging import Draft, Staging, replace_file

if TYPE_CHECKING:
    from ..format.point_finder import Found

MAGIC, VERSION = b"wds_tfrec points", 1
_HEAD = struct.Struct("<16sI")
_ROW = np.dtype(
    [("offset", "<i8"), ("start", "<i8"), ("skip", "<u4"), ("size", "<u4"), ("check", "<u4")]
)
_MOST_POINTS, _MOST_PRIMER_BYTES = 1 << 24, 2 * WINDOW
_LONGEST_CODE = 8  # in bytes

# Finding a point takes as long as inflating some 100 KB, so large data gets fewer.
_POINTS_OF_A_DATASET = 1 << 13
CLOSEST, _FARTHEST = 48 << 10, 768 << 10


def spacing_for(stored_bytes: int | None, shards: int) -> int:
    """The least inflated bytes between points, for one of so many shards."""
    if stored_bytes is None:
        return _FARTHEST
    doublings = (stored_bytes * shards // _POINTS_OF_A_DATASET // CLOSEST).bit_length()
    return min(CLOSEST << doublings, _FARTHEST)


class Points(NamedTuple):
    """What an index says of a compressed shard's restart points. Its beginning is not one."""

    number: int
    stride: int  # nearly every record whose number is a multiple of this has one
    spacing: int  # that was asked for
    stored: int  # the shard's size
    is_whole: bool  # whether its compressed data has a proper end
    at: int  # where the section starts in the side file
    size: int
    check: int
    file: str | bytes = ""  # the side file's URL, or its content; this is not written

    @classmethod
    def of(cls, found: Found) -> Points:
        """With the section in memory."""
        rows = [(*point[:3], len(point.primer), zlib.crc32(point.primer)) for point in found.points]
        table = _HEAD.pack(MAGIC, VERSION) + np.array(rows, _ROW).tobytes() if rows else b""
        section = b"".join([table, *(point.primer for point in found.points)])
        facts = found.stride, found.spacing, found.stored, found.is_whole
        return cls(len(rows), *facts, 0, len(section), zlib.crc32(table), section)

    @classmethod
    def from_json(cls, fields: Any) -> Points | None:
        """None unless they are sound."""
        if not isinstance(fields, dict) or set(fields) != set(cls._fields[:-1]):
            return None
        points = cls(**fields)
        are_numbers = all(isinstance(n, int) and 0 <= n < 1 << 56 for n in fields.values())
        if not (are_numbers and points.stride and points.number <= _MOST_POINTS):
            return None
        return points if points.table_size <= points.size else None

    def to_json(self) -> dict[str, Any]:
        return dict(zip(self._fields[:-1], self, strict=False))

    @property
    def table_size(self) -> int:
        return self.number and _HEAD.size + self.number * _ROW.itemsize

    @property
    def table(self) -> tuple[int, int]:
        """Where all before the primers starts and stops in the side file."""
        return self.at, self.at + self.table_size

    def moved_to(self, path: Path | None, url: str) -> Points:
        """From memory, where it stays if it can't be written. It has bits of the shard at `url`."""
        assert isinstance(self.file, bytes)
        with contextlib.suppress(OSError):
            if path and self.number:
                path.parent.mkdir(parents=True, exist_ok=True)
                replace_file(path, self.file, access=Access.of_sources([url]))
                return self._replace(file=str(path))
        return self


def side_file_name(manifest: str) -> str:
    return manifest.removesuffix(".json") + ".points"


class SideFile:
    """Writes a manifest's side file, if there is anything to put in it."""

    def __init__(self, staging: Staging, manifest: str) -> None:
        self._staging, self.path = staging, side_file_name(manifest)
        self._draft: Draft | None = None
        self._size = 0

    def add(self, points: Points, section: bytes) -> Points:
        if section:
            self._draft = self._draft or self._staging.start(self.path)
            self._draft.write(section)
        self._size += len(section)
        return points._replace(at=self._size - len(section), file=self.path)

    def finish(self) -> None:
        if self._draft:
            self._draft.finish()


class Stretch(NamedTuple):
    """What must be read to inflate a range of a shard."""

    point: Point  # still without its primer
    stop: int  # in the stored bytes
    primer: tuple[int, int]  # its start and stop in the side file
    check: int


class PointTable:
    """Raises ValueError unless the bytes are those that the index names, and fit the shard."""

    def __init__(self, points: Points, end: int, content: bytes) -> None:
        """`end` is the shard's inflated size."""
        if len(content) != points.table_size or zlib.crc32(content) != points.check:
            raise ValueError("it is damaged, or belongs to another index")
        if content and (head := _HEAD.unpack_from(content)) != (MAGIC, VERSION):
            raise ValueError(f"it has format version {head[1]}, and this release reads {VERSION}")
        self._rows = rows = np.frombuffer(content[_HEAD.size :], _ROW)
        self._offsets, self._stored = rows["offset"].copy(), points.stored
        self._ends = points.at + len(content) + rows["size"].cumsum(dtype=np.int64)
        if len(rows) and not (
            _rises([0], self._offsets, [end + 1], by=1)
            and _rises([0], rows["start"], [points.stored], by=0)
            and 0 < rows["size"].min() <= rows["size"].max() <= _MOST_PRIMER_BYTES
            and rows["skip"].max() <= MOST_SKIPPED
            and self._ends[-1] == points.at + points.size
        ):
            raise ValueError("its numbers don't fit the shard")

    def stretch(self, start: int, stop: int) -> Stretch:
        """For these inflated offsets. Asking for more than is stored shows where a shard ends."""
        before, after = self._offsets.searchsorted((start + 1, stop)).tolist()
        last = self._stored if after == len(self._rows) else self._rows[after].item()[1]
        if not before:
            return Stretch(BEGINNING, last + _LONGEST_CODE, (0, 0), 0)
        *place, size, check = self._rows[before - 1].item()
        end = int(self._ends[before - 1])
        return Stretch(Point._make((*place, b"")), last + _LONGEST_CODE, (end - size, end), check)


def _rises(*parts: Any, by: int) -> bool:
    numbers = np.concatenate(parts)
    return bool(numbers.min() >= 0 and np.diff(numbers).min() >= by)
