"""What `_loops.pyi` describes, in Python."""

from __future__ import annotations

from bisect import bisect_left, insort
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
    chunks: tuple[tuple[np.ndarray, ...], ...],
    owners: np.ndarray,
    numbers: np.ndarray,
    rows: np.ndarray,
    segments: np.ndarray,
    positions: np.ndarray,
    /,
) -> None:
    for row, (owner, number) in enumerate(zip(owners.tolist(), numbers.tolist(), strict=True)):
        values, starts, lengths, bounds, padding = chunks[owner]
        rows[row], segments[row], positions[row] = padding, 0, 0
        first, end = bounds[number : number + 2].tolist()
        used = 0
        for segment, piece in enumerate(range(first, end), 1):
            start, length = int(starts[piece]), int(lengths[piece])
            slots = row, slice(used, used + length)
            rows[slots] = values[start : start + length]
            segments[slots], positions[slots] = segment, np.arange(length)
            used += length
