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

    def __init__(self, indexes: Sequence[ShardIndex], sizes: Sequence[int]) -> None:
        self.records = np.array([shard.records for shard in indexes], np.int64)
        self.strides = np.array([shard.stride for shard in indexes], np.int64)
        self.point_strides = np.array(
            [s.points.stride if s.points else 0 for s in indexes], np.int64
        )
        self.record_bytes = np.array(sizes) / self.records.clip(1)
        counts = np.array([len(shard.offsets) + 1 for shard in indexes])
        self._firsts, self._lasts = np.cumsum(counts) - counts, counts - 1
        offsets = array("q")
        for shard, size in zip(indexes, sizes, strict=True):
            offsets.extend(shard.offsets)  # which only copies memory, for those of a manifest
            offsets.append(size)
        self._offsets = np.frombuffer(offsets, np.int64)

    @classmethod
    def of(cls, indexes: Sequence[ShardIndex], sizes: Sequence[int] | None) -> Marks | None:
        """None if a shard lacks offsets, or if nothing tells how large records are."""
        if any(len(s.offsets) != -(-s.records // s.stride) for s in indexes):
            return None
        if sizes is not None:
            # No block would lead a reader to a shard whose count of 0 is wrong.
            pairs = zip(indexes, sizes, strict=True)
            is_doubtful = any(size > 64 and not shard.records for shard, size in pairs)
            return None if is_doubtful else cls(indexes, _inflated(indexes, sizes))
        nbytes = sum(s.offsets[-1] for s in indexes if s.offsets)
        records = sum((len(s.offsets) - 1) * s.stride for s in indexes if s.offsets)
        if not records and not any(shard.points for shard in indexes):
            return None
        guesses = [_guessed_size(shard, nbytes / (records or 1)) for shard in indexes]
        return cls(indexes, _inflated(indexes, guesses))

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


def _inflated(indexes: Sequence[ShardIndex], sizes: Sequence[int]) -> list[int]:
    return [(s.end or 0) if s.points else size for s, size in zip(indexes, sizes, strict=True)]


def _guessed_size(shard: ShardIndex, record_bytes: float) -> int:
    if not shard.offsets:
        return 0
    marked = (len(shard.offsets) - 1) * shard.stride
    each = shard.offsets[-1] / marked if marked else record_bytes
    return shard.offsets[-1] + int((shard.records - marked) * each)
