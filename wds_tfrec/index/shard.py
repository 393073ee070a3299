"""What is known of one shard without reading it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..format.restart_points import TRAILERS
from .points import Points

# A dataset's offsets are kept as closely as this number allows, within these distances in bytes.
_MOST_MARKS = 1 << 18
_CLOSEST_MARKS, _FARTHEST_MARKS = 4 << 10, 4 << 20


class ShardIndex(NamedTuple):
    """Counts that a user gives fill only the first field."""

    records: int
    compression: str | None = None
    stride: int = 1
    offsets: Sequence[int] = ()  # of records 0, stride, 2 * stride, ...
    end: int | None = None  # of the last record; like the offsets, it counts inflated bytes
    version: str | None = None  # of the content that was counted: see versions.py
    points: Points | None = None  # without which no offset leads into a compressed shard

    @classmethod
    def of(
        cls,
        offsets: np.ndarray,
        end: int,
        compression: str | None,
        shards: int = 1,
        points: Points | None = None,
    ) -> ShardIndex:
        """From the offsets of all records, for one of so many shards."""
        if (compression not in (None, "none") and not points) or not len(offsets):
            return cls(len(offsets), compression, end=end)
        stride = _stride_for(len(offsets), end, shards)
        end = max(end, int(offsets[-1]) + 1)  # damage to compressed data may have no inflated byte
        return cls(len(offsets), compression, stride, offsets[::stride].tolist(), end, None, points)

    @property
    def lacks_points(self) -> bool:
        """Which it could have. An earlier release found none."""
        return self.compression in TRAILERS and self.records > 0 and not self.points

    @property
    def fault(self) -> str:
        """What shows, without a look at the shard, that these numbers can't describe it."""
        offsets = self.offsets
        if self.records < 0 or self.stride < 1:
            return "its count or its stride is too low"
        if self.end is not None and (self.end > 0) != (self.records > 0):
            return f"it has {self.records:,} records in {self.end:,} bytes"
        if self.points and not (self.compression in TRAILERS and self.end and len(offsets)):
            return "its restart points don't fit its compression or its offsets"
        if not len(offsets):
            return ""
        if self.compression not in (None, "none") and not self.points:
            return "it has offsets into compressed data, but no restart points"
        if len(offsets) != (due := -(-self.records // self.stride)):
            return (
                f"it has {len(offsets):,} offsets, and {self.records:,} records with a stride of "
                f"{self.stride:,} need {due:,}"
            )
        if offsets[0] or not all(map(operator.lt, offsets, offsets[1:])):
            return "its offsets don't rise from 0"
        if self.end is not None and offsets[-1] >= self.end:
            return "its offsets pass its end"
        return ""

    def thinned(self, shards: int) -> ShardIndex | None:
        """What `of` would give today, if this has the offsets for it."""
        if not self.offsets:
            return self
        stride = _stride_for(self.records, self.end or 0, shards)
        if stride % self.stride:
            return None
        return self._replace(stride=stride, offsets=self.offsets[:: stride // self.stride])

    def offset_from(self, number: int) -> int | None:
        """The first known offset of a record from `number` on."""
        mark = -(-number // self.stride)
        return self.offsets[mark] if mark < len(self.offsets) else None

    def mark_before(self, number: int) -> tuple[int, int]:
        """The last record up to `number` whose offset is known, and that offset."""
        mark = min(number // self.stride, len(self.offsets) - 1)
        return (mark * self.stride, self.offsets[mark]) if mark > 0 else (0, 0)


def _stride_for(records: int, size: int, shards: int) -> int:
    """A power of two, so that closer offsets can stand in. It decides the order of a shuffle."""
    closest = max(_CLOSEST_MARKS * records // max(size, 1) // 2, 1)
    farthest = max(_FARTHEST_MARKS * records // max(size, 1), 1)
    stride = min(max(closest, -(-records * shards // _MOST_MARKS)), farthest)
    return 1 << (stride - 1).bit_length()
