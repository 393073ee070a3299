"""The known offsets of all shards, to look many of them up at once."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np

from ..forking import cached_property
from ..plan.runs import COUNT, FIRST, SHARD, Runs
from ..plan.subsets import Subset
from .shard import ShardIndex


class Marks:
    """Each shard has a mark at every `stride`-th record, and at its end, which may be a guess."""

    def __init__(self, extents: Sequence[ShardIndex], sizes: Sequence[int]) -> None:
        self.records = np.array([extent.records for extent in extents], np.int64)
        self.strides = np.array([extent.stride for extent in extents], np.int64)
        self.point_strides = np.array(
            [e.points.stride if e.points else 0 for e in extents], np.int64
        )
        self.record_bytes = np.array(sizes) / self.records.clip(1)
        counts = np.array([len(extent.offsets) + 1 for extent in extents])
        self._firsts, self._lasts = np.cumsum(counts) - counts, counts - 1
        offsets = array("q")
        for extent, size in zip(extents, sizes, strict=True):
            offsets.extend(extent.offsets)  # which only copies memory, for those of a manifest
            offsets.append(size)
        self._offsets = np.frombuffer(offsets, np.int64)

    @classmethod
    def of(cls, extents: Sequence[ShardIndex], sizes: Sequence[int] | None) -> Marks | None:
        """None if a shard lacks offsets, or if nothing tells how large records are."""
        if any(len(e.offsets) != -(-e.records // e.stride) for e in extents):
            return None
        if sizes is not None:
            # No block would lead a reader to a shard whose count of 0 is wrong.
            pairs = zip(extents, sizes, strict=True)
            is_doubtful = any(size > 64 and not extent.records for extent, size in pairs)
            return None if is_doubtful else cls(extents, _inflated(extents, sizes))
        nbytes = sum(e.offsets[-1] for e in extents if e.offsets)
        records = sum((len(e.offsets) - 1) * e.stride for e in extents if e.offsets)
        if not records and not any(extent.points for extent in extents):
            return None
        guesses = [_guessed_size(extent, nbytes / (records or 1)) for extent in extents]
        return cls(extents, _inflated(extents, guesses))

    @cached_property
    def point_bytes(self) -> float:
        """The mean inflated bytes from one restart point to the next; 0 if there are none."""
        have = self.point_strides > 0
        stretches = -(-self.records[have] // self.point_strides[have])
        return float(self.records[have] @ self.record_bytes[have]) / max(int(stretches.sum()), 1)

    def before(self, shards: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number and the offset of the last mark up to each of these records."""
        strides = self.strides[shards]
        marks = numbers // strides
        return marks * strides, self._offsets[self._firsts[shards] + marks]

    def offsets_near(self, shards: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Exact at a mark, and in proportion between two."""
        strides, first = self.strides[shards], self._firsts[shards]
        marks = np.minimum(numbers // strides, self._lasts[shards] - 1)
        start, stop = self._offsets[first + marks], self._offsets[first + marks + 1]
        between = np.minimum(strides, self.records[shards] - marks * strides)
        return start + ((stop - start) * ((numbers - marks * strides) / between)).astype(np.int64)

    def bytes_of(self, runs: Runs, subset: Subset | None) -> float:
        """About how much memory these records would take."""
        shards, firsts = runs[:, SHARD], runs[:, FIRST]
        lasts = firsts + runs[:, COUNT] - 1
        if subset:
            firsts, lasts = (subset.record_numbers(shards, ends) for ends in (firsts, lasts))
        spanned = self.offsets_near(shards, lasts + 1) - self.offsets_near(shards, firsts)
        return float(np.sum(spanned * (runs[:, COUNT] / (lasts + 1 - firsts))))


def _inflated(extents: Sequence[ShardIndex], sizes: Sequence[int]) -> list[int]:
    return [(e.end or 0) if e.points else size for e, size in zip(extents, sizes, strict=True)]


def _guessed_size(extent: ShardIndex, record_bytes: float) -> int:
    if not extent.offsets:
        return 0
    marked = (len(extent.offsets) - 1) * extent.stride
    each = extent.offsets[-1] / marked if marked else record_bytes
    return extent.offsets[-1] + int((extent.records - marked) * each)
