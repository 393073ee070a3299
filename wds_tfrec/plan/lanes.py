"""How a window is read without an index: from front to back, a few shards side by side."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .order import Order
from .runs import Visit, size
from .seeds import derive, permutation
from .steps import ceil_div

FEW_SHARDS = 128  # with so few, each of 8 ranks would draw on no more than 16 places
# Lanes that move in step are all at the same depth of their shards, where sorted data is alike.
_SPEEDS = (11, 4, 8, 6, 10, 5, 9, 7)


class Lane(NamedTuple):
    visits: list[Visit]
    speed: int  # the items that it gives in its turn


@dataclass(frozen=True)
class Lanes:
    """Takes items from each lane in turn, and shuffles that stream a buffer at a time.

    Of the result, items `lo` to `hi` are wanted. To start anywhere but at 0 takes counts.
    """

    lanes: list[Lane]
    buffer: int  # 1 for no shuffling
    max_bytes: int  # if not 0, a buffer ends early when it holds so many
    seed: int
    lo: int = 0
    hi: int | None = None

    @classmethod
    def of(cls, visits: list[Visit], order: Order, seed: int, lo: int, hi: int | None) -> Lanes:
        # Ten shards get 5 lanes and not 8, which would end on a long stretch of only two.
        count = ceil_div(len(visits), ceil_div(len(visits), order.lanes) or 1)
        if count == 1 or not order.shuffles:
            lanes = [Lane(visits[lane::count], 1) for lane in range(count)]
        else:
            lanes = _at_own_speeds(visits, count)
        seed = derive(order.seed, order.buffer_seed, seed)
        return cls(lanes, order.buffer, order.max_bytes, seed, lo, hi)

    @property
    def pass_number(self) -> int:
        return self.lanes[0].visits[0].pass_number if self.lanes else 0

    @property
    def start(self) -> int:
        """Where the buffer starts that holds `lo`."""
        return self.lo - self.lo % self.buffer

    def buffer_stop(self, position: int) -> int:
        """A resume can't know where `max_bytes` ended a buffer, so the others stay in place."""
        return position - position % self.buffer + self.buffer

    def shuffled(self, position: int, items: int) -> np.ndarray:
        return permutation(derive(self.seed, position), items)

    def lanes_from(self, position: int) -> tuple[int, list[Lane]]:
        """The start of the turns that hold a position, and what is left of the lanes then."""
        if not position:
            return 0, self.lanes
        sizes = [(size(lane.visits), lane.speed) for lane in self.lanes]

        def taken(turns: int) -> list[int]:
            return [min(items, turns * speed) for items, speed in sizes]

        done = taken(bisect_right(range(position + 1), position, key=lambda n: sum(taken(n))) - 1)
        rest = zip(self.lanes, done, strict=True)
        return sum(done), [Lane(after(visits, items), speed) for (visits, speed), items in rest]


def _at_own_speeds(visits: list[Visit], count: int) -> list[Lane]:
    """Each visit goes to the lane that will be free first, so that all end about together."""
    lanes = [Lane([], _SPEEDS[lane % len(_SPEEDS)]) for lane in range(count)]
    free = [(0.0, lane) for lane in range(count)]
    for visit in visits:
        time, lane = free[0]
        lanes[lane].visits.append(visit)
        heapq.heapreplace(free, (time + 1 / lanes[lane].speed, lane))
    return lanes


def after(visits: Sequence[Visit], items: int) -> list[Visit]:
    """What is left of visits that are laid end to end."""
    left = []
    for visit in visits:
        if items < len(visit.numbers) or items <= 0:
            left.append(visit._replace(numbers=visit.numbers[max(items, 0) :]))
        items -= len(visit.numbers)
    return left
