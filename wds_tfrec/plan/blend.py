"""Which source each row of a mix comes from.

The items of an epoch are laid out source after source. Each step takes evenly spaced ones, and each
rank evenly spaced ones of those. So the global batch and each rank's batch hold every source's
share to within a row. From step to step the comb moves on by the golden ratio.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, count, pairwise
from math import gcd

import numpy as np

from .steps import Partition, dealt

_SCALE = 1 << 44
_GOLDEN = Fraction(0.6180339887498949)


def whole_weights(weights: Sequence[float]) -> tuple[int, ...]:
    """In the same proportions. Only a weight of 0 becomes 0."""
    total = sum(map(Fraction, weights))
    return tuple(max(round(Fraction(w) / total * _SCALE), int(w > 0)) for w in weights)


def shares_of(weights: Sequence[int], start: int, items: int) -> list[int]:
    """How many each source has of so many items of a mix, after its first `start`."""
    if len(weights) == 1:
        return [items]
    # By halves, since rounding each share by itself could make one shrink as the whole grows.
    half, total = len(weights) // 2, sum(weights)
    first, last = (
        (n * sum(weights[:half]) + total // 2) // (total or 1) for n in (start, start + items)
    )
    return [
        *shares_of(weights[:half], first, last - first),
        *shares_of(weights[half:], start - first, items - (last - first)),
    ]


class Blend:
    """Spreads so many items of each source over the rows of a partition."""

    def __init__(self, totals: Sequence[int], partition: Partition, seed: int) -> None:
        self._partition, self._seed = partition, seed
        self._steps, tail = divmod(sum(totals), partition.ranks * partition.batch)
        # A last step that is not full has a comb of its own.
        self._tail_ends = [end * tail // (sum(totals) or 1) for end in accumulate(totals)]
        self._ends = [
            end - own for end, own in zip(accumulate(totals), self._tail_ends, strict=True)
        ]
        self._spacing = partition.ranks * self._steps or 1  # between two rows of a rank's batch
        self._move = _stride(self._steps) + self._steps * int(partition.ranks * _GOLDEN)

    def sources(self, rank: int, worker: int, start: int, stop: int) -> np.ndarray:
        """The source of each of a consumer's rows from `start` to `stop`."""
        ranks, batch = self._partition.ranks, self._partition.batch
        steps, rows = np.divmod(self._partition.rows(rank, worker, start, stop), batch)
        distinct, which = np.unique(steps, return_inverse=True)
        combs = [self._comb(rank, step) % self._spacing for step in distinct.tolist()]
        places = rows * _stride(batch) % batch * self._spacing + np.array(combs, np.int64)[which]
        return np.where(
            steps < self._steps,
            np.searchsorted(self._ends, places, side="right"),
            np.searchsorted(self._tail_ends, rows * ranks + rank, side="right"),
        )

    def counts(self, rank: int, worker: int, rows: int) -> list[int]:
        """How many of a consumer's first rows each source has."""
        if len(self._ends) == 1:
            return [rows]
        workers, batch, spacing = self._partition.workers, self._partition.batch, self._spacing
        steps = min(rows // batch, dealt(self._steps, worker, workers))
        comb, move = self._comb(rank, worker), self._move * workers
        # Of a step's rows, ceil((end - comb % spacing) / spacing) lie before a source's end.
        before = [_floor_sum(steps, -move, end - comb - 1, spacing) for end in (0, *self._ends)]
        counts = np.array([stop - start for start, stop in pairwise(before)])
        rest = self.sources(rank, worker, steps * batch, rows)
        return (counts + np.bincount(rest, minlength=len(counts))).tolist()

    def _comb(self, rank: int, step: int) -> int:
        return self._seed + step * self._move + rank * self._steps


def _stride(size: int) -> int:
    """A step that visits all of so many places, and keeps those that it has visited even."""
    return next(n for n in count(round(size * _GOLDEN)) if gcd(n, size or 1) == 1)


def _floor_sum(terms: int, slope: int, start: int, divisor: int) -> int:
    """The sum of (start + slope * n) // divisor for n below `terms`, by Euclid's algorithm."""
    total = 0
    while terms:
        total += slope // divisor * (terms * (terms - 1) // 2) + start // divisor * terms
        slope, start = slope % divisor, start % divisor
        # The points under the line are as many as those beside it, counted the other way.
        terms, start = divmod(slope * terms + start, divisor)
        slope, divisor = divisor, slope
    return total
