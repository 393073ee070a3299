"""Items that fall into groups, of which each step holds only one.

All groups share a pass's order of blocks. A cursor's positions count the items of a pass group
after group, so one cursor serves them all: within a pass, all that is still to come is pending.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from .blocks import Load
from .passes import STAND_IN
from .runs import COUNT, FIRST, NO_RUNS, SHARD, Runs, Visit, places_within, table, visit_of
from .seeds import permutation
from .steps import ceil_div

MOST_GROUPS = 255
_KEPT_LINES = 2
_NEIGHBOURS = 32  # about so many stand-ins are read in one go


class Groups:
    """`labels` has a byte for each item, in the stored order. The label `count` leaves it out."""

    def __init__(self, labels: np.ndarray, shard_sizes: np.ndarray, count: int) -> None:
        self.labels, self.count = labels, count
        self.shard_starts = np.cumsum([0, *shard_sizes], dtype=np.int64)
        self.sizes = [int(np.count_nonzero(labels == group)) for group in range(count + 1)]
        self.starts = np.cumsum([0, *self.sizes]).tolist()  # on the positions of a pass
        self.digest = hashlib.blake2b(labels.data, digest_size=8).hexdigest()
        self._lines: dict[Hashable, GroupLines] = {}

    def lines(self, key: Hashable, runs: Callable[[], Runs]) -> GroupLines:
        """For the runs of a whole pass. Each epoch and each saved state needs the latest again."""
        if (lines := self._lines.get(key)) is None:
            lines = GroupLines(self, runs())
            self._lines = dict([*self._lines.items(), (key, lines)][-_KEPT_LINES:])
        return lines

    def load_of(self, items: np.ndarray, pass_number: int) -> Load:
        """It gives these places in `labels`, in this order."""
        stored = np.argsort(items)
        places = np.empty_like(stored)
        places[stored] = np.arange(len(items))
        return Load(self._runs_of(items[stored], pass_number), lambda rows: places[places < rows])

    def _runs_of(self, items: np.ndarray, pass_number: int) -> Runs:
        """From their rising places in `labels`."""
        shards = self.shard_starts.searchsorted(items, "right") - 1
        goes_on = (np.diff(items) == 1) & (np.diff(shards) == 0)
        firsts = np.flatnonzero(np.concatenate([[True], ~goes_on]))
        numbers = items[firsts] - self.shard_starts[shards[firsts]]
        return table(shards[firsts], numbers, np.diff(firsts, append=len(items)), pass_number)

    def stand_ins(self, first: int, seed: int) -> Iterator[Visit]:
        """All items, a few neighbours at a time from random places: one group's, then the next."""
        for group in np.roll(range(self.count), -first).tolist():
            pieces = ceil_div(self.sizes[group], _NEIGHBOURS)
            for piece in permutation(seed, pieces):
                start, stop = (len(self.labels) * n // pieces for n in (piece, piece + 1))
                members = start + np.flatnonzero(self.labels[start:stop] == group)
                for items in np.split(members, [seed % (len(members) or 1)])[::-1]:
                    runs = self._runs_of(items, STAND_IN) if len(items) else NO_RUNS
                    for shard in np.unique(runs[:, SHARD]):
                        yield visit_of(runs[runs[:, SHARD] == shard])


class GroupLines:
    """Each group's items in the order of one pass. A *place* counts the items of all groups."""

    def __init__(self, groups: Groups, runs: Runs) -> None:
        runs, self._labels = runs[runs[:, COUNT] > 0], groups.labels
        self._firsts = groups.shard_starts[runs[:, SHARD]] + runs[:, FIRST]
        self._counts, stored = runs[:, COUNT], np.argsort(self._firsts)
        held = np.zeros((groups.count, len(runs) + 1), np.int64)
        for group in range(groups.count):
            in_group = self._labels == group
            held[group, stored + 1] = np.add.reduceat(in_group, self._firsts[stored], dtype=int)
        self._before = held.cumsum(axis=1)  # each group's items before each run
        self._places = self._before.sum(axis=0)

    def items(self, group: int, start: int, stop: int) -> np.ndarray:
        """The places in `labels` of a stretch of a group."""
        before = self._before[group]
        first, last = before.searchsorted([start, stop - 1], "right") - 1
        runs = first + np.flatnonzero(np.diff(before[first : last + 2]))
        items = self._firsts[runs].repeat(self._counts[runs]) + places_within(self._counts[runs])
        return items[self._labels[items] == group][start - before[first] : stop - before[first]]

    def places(self, group: int, numbers: np.ndarray) -> np.ndarray:
        """About where these items of a group lie."""
        return _between(numbers, self._before[group], self._places)

    def numbers(self, group: int, places: np.ndarray) -> np.ndarray:
        """About how many items of a group lie before these places."""
        return _between(places, self._places, self._before[group])


def _between(points: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """`np.interp` in whole numbers, which all hosts round alike."""
    at = (xs.searchsorted(points, "right") - 1).clip(0, len(xs) - 2)
    width = xs[at + 1] - xs[at]
    return ys[at] + (points - xs[at]).clip(0, width) * (ys[at + 1] - ys[at]) // width.clip(1)
