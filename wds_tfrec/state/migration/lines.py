"""The old plan's lines: items in a row, of which any stretch can be named without the others."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ...plan.runs import COUNT, FIRST, PASS, Runs, Visit

Line = Callable[[int, int], Runs]  # from a start and a stop
ENDLESS = 1 << 61

# These runs have a fifth column, which is 1 where a run is part of the visit before it.
JOINS = 4
NO_RUNS = np.empty((0, 5), np.int64)


def table(shards: Any, firsts: Any, counts: Any, passes: int = 0) -> Runs:
    return np.stack(np.broadcast_arrays(shards, firsts, counts, passes, 0), axis=1, dtype=np.int64)


def runs_of(visits: list[Visit]) -> Runs:
    parts = [NO_RUNS]
    for shard, numbers, pass_number in visits:
        if isinstance(numbers, range):
            parts.append(table([shard], numbers.start, len(numbers), pass_number))
        else:
            parts.append(table(shard, numbers, 1, pass_number))
            parts[-1][1:, JOINS] = 1
    return np.concatenate(parts)


def visits_of(runs: Runs) -> list[Visit]:
    visits = []
    for start, stop in pairwise([*np.flatnonzero(runs[:, JOINS] == 0).tolist(), len(runs)]):
        shard, first, count, pass_number, _ = runs[start].tolist()
        numbers = range(first, first + count) if stop == start + 1 else runs[start:stop, FIRST]
        visits.append(Visit(shard, numbers, pass_number))
    return visits


def permutation(seed: int, size: int) -> np.ndarray:
    return np.random.RandomState(np.random.PCG64(seed)).permutation(size)


def line_of(runs: Runs, rotation: int = 0) -> Line:
    """The runs end to end, starting `rotation` items in."""
    starts, size = np.cumsum(runs[:, COUNT]) - runs[:, COUNT], int(runs[:, COUNT].sum())
    rotation %= size or 1

    def unrotated(start: int, stop: int) -> Runs:
        # Empty shards count too, since each took a turn in a lane.
        first, last = np.searchsorted(starts, [start, stop]).tolist()
        if first and starts[first - 1] + runs[first - 1, COUNT] > start:
            first -= 1
        part = slice(first, None if stop == size else last)
        found, cut_off = runs[part].copy(), np.maximum(start - starts[part], 0)
        found[:, FIRST] += cut_off
        found[:, COUNT] = np.minimum(stop - starts[part], found[:, COUNT]) - cut_off
        return found

    def between(start: int, stop: int) -> Runs:
        if start == stop and size:
            return NO_RUNS
        start, stop = start + rotation, stop + rotation
        if stop <= size:
            return unrotated(start, stop)
        wrapped = unrotated(max(start - size, 0), stop - size)
        return wrapped if start >= size else np.concatenate([unrotated(start, size), wrapped])

    return between


def passes(size: int, line_of_pass: Callable[[int], Line], *, with_whole: bool = True) -> Line:
    """Passes of `size` items each, for ever. Unless `with_whole`, whole ones are left out."""
    line_of_pass = lru_cache(2)(line_of_pass)

    def between(start: int, stop: int) -> Runs:
        if not size:
            return line_of_pass(0)(0, 0)
        parts = [NO_RUNS]
        while start < stop:
            number, first = divmod(start, size)
            count = min(stop - start, size - first)
            if count == size and not with_whole:
                start = stop - stop % size
                continue
            parts.append(line_of_pass(number)(first, first + count))
            parts[-1][:, PASS] = number
            start += count
        return np.concatenate(parts)

    return between


def joined(sizes: list[int], line_of_part: Callable[[int], Line]) -> Line:
    """Lines of these sizes, end to end. Each is only made when it is needed."""
    starts, line_of_part = np.cumsum([0, *sizes]), lru_cache(4)(line_of_part)

    def between(start: int, stop: int) -> Runs:
        parts = [NO_RUNS]
        while start < stop:
            part = int(np.searchsorted(starts, start, side="right")) - 1
            first, count = start - int(starts[part]), min(stop, int(starts[part + 1])) - start
            parts.append(line_of_part(part)(first, first + count))
            start += count
        return np.concatenate(parts)

    return between


def onwards(line: Line, position: int) -> Line:
    return lambda start, stop: line(position + start, position + stop)
