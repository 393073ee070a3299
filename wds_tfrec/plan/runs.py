"""Names items by their shard and their number in it. An item is a record, unless it is counted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

UNCOUNTED = 1 << 62  # where a visit stops if the shard's count is not known

# Runs of neighbouring items are a table with these columns, since a buffer holds hundreds of them.
# PASS is the pass over the data.
Runs = np.ndarray
SHARD, FIRST, COUNT, PASS = range(4)
NO_RUNS = np.empty((0, 4), np.int64)


class Visit(NamedTuple):
    """Some items of one shard, by rising number."""

    shard: int
    numbers: range | np.ndarray
    pass_number: int = 0


def size(visits: Sequence[Visit]) -> int:
    return sum(len(visit.numbers) for visit in visits)


def table(
    shards: np.ndarray | int,
    firsts: np.ndarray | int,
    counts: np.ndarray | int,
    passes: np.ndarray | int = 0,
) -> Runs:
    return np.stack(np.broadcast_arrays(shards, firsts, counts, passes), axis=1, dtype=np.int64)


def visits_of(runs: Runs) -> list[Visit]:
    return [
        Visit(shard, range(first, first + n), number) for shard, first, n, number in runs.tolist()
    ]


def places_within(counts: np.ndarray) -> np.ndarray:
    """0, 1, ... up to each of the counts, end to end."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def one_by_one(runs: Runs) -> Runs:
    """A run for each item."""
    items = np.repeat(runs, runs[:, COUNT], axis=0)
    items[:, FIRST] += places_within(runs[:, COUNT])
    items[:, COUNT] = 1
    return items


def visit_of(runs: Runs) -> Visit:
    """Of rising runs in one shard."""
    shard, first, _, pass_number = runs[0].tolist()
    numbers = range(first, int(runs[-1, FIRST] + runs[-1, COUNT]))
    is_whole = runs[:, COUNT].sum() == len(numbers)
    return Visit(shard, numbers if is_whole else one_by_one(runs)[:, FIRST], pass_number)


def stored_order(runs: Runs) -> np.ndarray:
    """The places of the runs as they are best read: pass by pass, through each shard."""
    return np.lexsort((runs[:, FIRST], runs[:, SHARD], runs[:, PASS]))
