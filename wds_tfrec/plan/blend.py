"""Which source each position of a mix belongs to.

The sources are halved again and again. Of the first k positions of a group, its first half gets
its share of k, rounded. So a source is off its share by at most half an item for each halving.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

_SCALE = 1 << 44


def whole_weights(weights: Sequence[float]) -> tuple[int, ...]:
    """In the same proportions. Only a weight of 0 becomes 0."""
    total = sum(map(Fraction, weights))
    return tuple(max(round(Fraction(w) / total * _SCALE), int(w > 0)) for w in weights)


def count_before(weights: Sequence[int], source: int, position: Any) -> Any:
    """How many of the positions before one, or before each of an array, are this source's."""
    if len(weights) == 1:
        return position
    if isinstance(position, np.ndarray):
        position = position.astype(object)  # the products outgrow int64
    half, total = len(weights) // 2, sum(weights)
    first = (position * sum(weights[:half]) + total // 2) // (total or 1)
    if source < half:
        return count_before(weights[:half], source, first)
    return count_before(weights[half:], source - half, position - first)


def places_by_source(weights: Sequence[int], start: int, count: int) -> dict[int, np.ndarray]:
    """For each source that has any of `count` positions from `start`, their places among these."""
    found, waiting = {}, [(0, len(weights), start, np.arange(count))]
    while waiting:
        low, high, start, places = waiting.pop()
        if not len(places):
            continue
        if high - low == 1:
            found[low] = places
            continue
        middle = low + (high - low) // 2
        part, total = sum(weights[low:middle]), sum(weights[low:high])
        before, carried = divmod(start * part + total // 2, total)
        firsts = (carried + np.arange(len(places) + 1) * part) // total
        is_first = firsts[1:] != firsts[:-1]
        waiting.append((middle, high, start - before, places[~is_first]))
        waiting.append((low, middle, before, places[is_first]))
    return found
