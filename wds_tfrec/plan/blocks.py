"""How an indexed window is read: from blocks all over the data, a buffer at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from .cursor import Slice
from .lines import RunLine
from .runs import COUNT, FIRST, Runs, stored_order
from .seeds import derive, permutation
from .steps import ceil_div, dealt


class Load(NamedTuple):
    """What the shuffle buffer holds at one time."""

    runs: Runs  # in the stored order
    shuffled: Callable[[int], np.ndarray]  # from the number of its items to those due, in turn


def loads(
    part: Slice, runs: Runs, bytes_of: Callable[[Runs], float], slices_runs: bool = True
) -> Iterator[Load]:
    """Those that hold a slice, from the runs of its window.

    Each load gets a piece of every run. So it reaches many places even if the blocks are large,
    and holds no more than `max_bytes` even if the items are. Counted blocks can only be made
    whole, so without `slices_runs` each load gets the next runs.
    """
    order, size = part.order, part.stop - part.start
    count = ceil_div(size, order.buffer)
    if order.max_bytes:
        count = min(max(count, ceil_div(int(bytes_of(runs)), order.max_bytes)), size)
    start = 0
    for number in range(count):
        stop = start + dealt(size, number, count)
        if start < part.hi and stop > part.lo:
            own = _pieces(runs, number, count) if slices_runs else RunLine(runs)(start, stop)
            seed = derive(order.seed, order.buffer_seed, part.start + start)
            wanted = slice(max(part.lo - start, 0), part.hi - start)
            yield Load(own[stored_order(own)], partial(_shuffled, seed, wanted))
        start = stop


def _shuffled(seed: int, wanted: slice, items: int) -> np.ndarray:
    return permutation(seed, items)[wanted]


def _pieces(runs: Runs, number: int, count: int) -> Runs:
    """One of `count` loads gets as many items of each run as if all were dealt one by one."""
    if count == 1:
        return runs
    rounds, extra = np.divmod(np.concatenate([[0], np.cumsum(runs[:, COUNT])]), count)
    starts, stops = (np.diff(rounds * n + np.minimum(extra, n)) for n in (number, number + 1))
    pieces = runs.copy()
    pieces[:, FIRST] += starts
    pieces[:, COUNT] = stops - starts
    return pieces[stops > starts]
