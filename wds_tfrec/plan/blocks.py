"""The order of a consumer that can seek: it fills each window from blocks all over the data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .lines import Line, RunLine, joined, onwards
from .runs import COUNT, FIRST, TURN, Runs, one_by_one, stored_order
from .seeds import derive, digest_of, permutation
from .steps import ceil_div, dealt


@dataclass(frozen=True)
class Blocks:
    """A source's items in the runs that each pass permutes."""

    runs: Runs  # in the stored order, and none is empty
    bytes_of: Callable[[Runs], float]  # about how much memory these would take
    places: int = 1  # so many blocks are read side by side, if they don't fit a window
    least_window: int = 1

    @cached_property
    def digest(self) -> str:
        return digest_of(self.runs[:, COUNT])

    @cached_property
    def mean_size(self) -> int:
        return ceil_div(int(self.runs[:, COUNT].sum()), len(self.runs) or 1)


class Window(NamedTuple):
    """Items that are read together, and given out in a random order."""

    start: int  # its position in the consumer's share
    runs: Runs  # in the stored order
    seed: int

    @property
    def size(self) -> int:
        return int(self.runs[:, COUNT].sum())

    def shuffled(self, items: int) -> np.ndarray:
        """There are fewer items than its size if some were lost."""
        places = permutation(self.seed, items)
        if items and self.runs[0, TURN] != self.runs[-1, TURN]:  # a pass ends before the next
            turns = np.repeat(self.runs[:, TURN], self.runs[:, COUNT])
            places = places[np.argsort(turns[places], kind="stable")]
        return places


@dataclass(frozen=True)
class BlockOrder:
    """Cuts a share into even groups, and deals the runs of each group to one window or several.

    Each of several gets a slice of every run. So a window reaches many places even if the blocks
    are large, and holds no more than `max_bytes` even if the items are.
    """

    line: Line
    size: int
    blocks: Blocks
    window: int
    seed: int
    max_bytes: int | None = None

    def windows(self, position: int) -> Iterator[Window]:
        """From the one that holds this position."""
        for group in range(self._group_at(position), self._groups):
            start, runs, hands = self._group(group)
            items = self._group_start(group + 1) - start
            for hand in range(hands):
                stop = start + dealt(items, hand, hands)
                if stop > position:
                    own = _slices(runs, hand, hand + 1, hands)
                    yield Window(start, own[stored_order(own)], derive(self.seed, start))
                start = stop

    def rest(self, done: int) -> Line:
        """The items that have yet to come, as far as possible in whole runs and in line order."""
        if not done:
            return self.line
        group, window = self._group_at(done), next(self.windows(done))
        start, runs, hands = self._group(group)
        end, hand = self._group_start(group + 1), 0
        while (start := start + dealt(end - self._group_start(group), hand, hands)) <= done:
            hand += 1
        items = one_by_one(_slices(runs, hand, hand + 1, hands))
        waiting = stored_order(items)[window.shuffled(len(items))[done - window.start :]]
        near = RunLine(np.vstack([items[np.sort(waiting)], _slices(runs, hand + 1, hands, hands)]))
        far = onwards(self.line, end)
        return joined([near.size, self.size - end], lambda part: far if part else near)

    @cached_property
    def _groups(self) -> int:
        places = min(self.blocks.places, self.window)
        windows = max((places - 1) * self.blocks.mean_size // self.window + 1, 1)
        return ceil_div(self.size, windows * self.window)

    def _group_start(self, group: int) -> int:
        return self.size * group // self._groups

    def _group_at(self, position: int) -> int:
        return ((position + 1) * self._groups - 1) // self.size if self.size else 0

    def _group(self, group: int) -> tuple[int, Runs, int]:
        """Its start, its runs and the number of its windows."""
        start, stop = self._group_start(group), self._group_start(group + 1)
        runs, hands = self.line(start, stop), ceil_div(stop - start, self.window)
        if self.max_bytes:
            hands = max(hands, ceil_div(int(self.blocks.bytes_of(runs)), self.max_bytes))
        return start, runs, min(hands, stop - start)


def _slices(runs: Runs, first: int, stop: int, hands: int) -> Runs:
    """The part of each run that goes to the hands from `first` to before `stop`."""
    if hands == stop - first:
        return runs
    rounds, extra = np.divmod(np.concatenate([[0], np.cumsum(runs[:, COUNT])]), hands)
    # A hand gets as many items of a run as it would if all were dealt out one by one.
    starts, stops = (np.diff(rounds * hand + np.minimum(extra, hand)) for hand in (first, stop))
    slices = runs.copy()
    slices[:, FIRST] += starts
    slices[:, COUNT] = stops - starts
    return slices[stops > starts]
