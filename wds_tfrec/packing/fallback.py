"""What `_loops.pyi` describes, in Python."""

from __future__ import annotations

from bisect import bisect_left, insort
from itertools import pairwise
from operator import le, sub

import numpy as np


def best_fit(lengths: np.ndarray, capacities: np.ndarray, rows: np.ndarray, /) -> None:
    openings = list[tuple[int, int, list[int]]]()  # the room of all keys, the row, that of each key
    for document, needs in enumerate(lengths.tolist()):
        for at in range(bisect_left(openings, (sum(needs),)), len(openings)):
            if all(map(le, needs, openings[at][2])):
                _, row, rooms = openings.pop(at)
                break
        else:
            row, rooms = len(openings), capacities.tolist()
        rooms = list(map(sub, rooms, needs))
        insort(openings, (sum(rooms), row, rooms))
        rows[document] = row


def fill_rows(
    values: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    bounds: np.ndarray,
    padding: np.ndarray,
    rows: np.ndarray,
    segments: np.ndarray,
    positions: np.ndarray,
    /,
) -> None:
    rows[:], segments[:], positions[:] = padding, 0, 0
    for row, (first, end) in enumerate(pairwise(bounds.tolist())):
        used = 0
        for segment, piece in enumerate(range(first, end), 1):
            start, length = int(starts[piece]), int(lengths[piece])
            slots = row, slice(used, used + length)
            rows[slots] = values[start : start + length]
            segments[slots], positions[slots] = segment, np.arange(length)
            used += length
