"""Items in a row, of which any stretch can be named without listing the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from .runs import COUNT, FIRST, NO_RUNS, TURN, Runs

Line = Callable[[int, int], Runs]  # from a start and a stop
ENDLESS = 1 << 61  # the length of a line that has no end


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


def passes(size: int, line_of: Callable[[int], Line]) -> Line:
    """Passes of `size` items each, end to end for ever."""
    line_of = lru_cache(2)(line_of)

    def between(start: int, stop: int) -> Runs:
        if not size:
            return line_of(0)(0, 0)
        parts = [NO_RUNS]
        while start < stop:
            turn, first = divmod(start, size)
            count = min(stop - start, size - first)
            parts.append(line_of(turn)(first, first + count))
            parts[-1][:, TURN] = turn
            start += count
        return np.concatenate(parts)

    return between


def joined(sizes: Sequence[int] | np.ndarray, line_of: Callable[[int], Line]) -> Line:
    """Lines of these sizes, end to end. Each is only made when it is needed."""
    starts, line_of = np.concatenate([[0], np.cumsum(sizes)]), lru_cache(4)(line_of)

    def between(start: int, stop: int) -> Runs:
        parts = [NO_RUNS]
        while start < stop:
            part = int(np.searchsorted(starts, start, side="right")) - 1
            first, count = start - int(starts[part]), min(stop, int(starts[part + 1])) - start
            parts.append(line_of(part)(first, first + count))
            start += count
        return np.concatenate(parts)

    return between


def onwards(line: Line, position: int) -> Line:
    return lambda start, stop: line(position + start, position + stop)
