"""Items in a row, of which any stretch can be named without listing the others."""

from __future__ import annotations

import numpy as np

from .runs import COUNT, FIRST, NO_RUNS, Runs


class RunLine:
    """Runs laid end to end, rotated so that the line starts `rotation` items in."""

    def __init__(self, runs: Runs, rotation: int = 0) -> None:
        self._runs, counts = runs, runs[:, COUNT]
        self._starts = np.cumsum(counts) - counts
        self.size = int(counts.sum())
        self._rotation = rotation % (self.size or 1)

    def __call__(self, start: int, stop: int) -> Runs:
        if start == stop and self.size:
            return NO_RUNS
        start, stop = start + self._rotation, stop + self._rotation
        if stop <= self.size:
            return self._unrotated(start, stop)
        wrapped = self._unrotated(max(start - self.size, 0), stop - self.size)
        if start >= self.size:
            return wrapped
        return np.concatenate([self._unrotated(start, self.size), wrapped])

    def _unrotated(self, start: int, stop: int) -> Runs:
        # Empty shards are visited too: a reader without counts does, and their 0 may be wrong.
        first, last = np.searchsorted(self._starts, [start, stop]).tolist()
        if first and self._starts[first - 1] + self._runs[first - 1, COUNT] > start:
            first -= 1
        part = slice(first, None if stop == self.size else last)
        runs, starts = self._runs[part].copy(), self._starts[part]
        cut_off = np.maximum(start - starts, 0)
        runs[:, FIRST] += cut_off
        runs[:, COUNT] = np.minimum(stop - starts, runs[:, COUNT]) - cut_off
        return runs
