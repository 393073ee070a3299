"""The order of a consumer that reads its shards from front to back, a few side by side."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .lines import Line
from .runs import UNCOUNTED, Visit, runs_of, size
from .seeds import derive, permutation
from .steps import ceil_div

# Lanes that move in step are all at the same depth of their shards, where sorted data is alike.
_SPEEDS = (11, 4, 8, 6, 10, 5, 9, 7)


class Lane(NamedTuple):
    visits: list[Visit]
    speed: int  # the items that it gives in a round


@dataclass(frozen=True)
class LaneOrder:
    """Takes items from each lane in turn, and permutes consecutive windows of that stream.

    Given counts, every position can be found without reading.
    """

    visits: list[Visit]
    interleave: int
    window: int  # 1 for no shuffling
    seed: int
    is_released: bool = True  # if so, lanes move in step
    max_bytes: int | None = None  # a window ends early when it holds so many

    @property
    def size(self) -> int:
        return size(self.visits)

    def shuffled(self, window_number: int, items: int) -> np.ndarray:
        return permutation(derive(self.seed, window_number), items)

    @cached_property
    def lanes(self) -> list[Lane]:
        # Ten shards get 5 lanes and not 8, which would end on a long stretch of only two.
        depth = ceil_div(len(self.visits), self.interleave)
        count = ceil_div(len(self.visits), depth or 1)
        if self.is_released or count == 1:
            return [Lane(self.visits[lane::count], 1) for lane in range(count)]
        lanes = [Lane([], _SPEEDS[lane % len(_SPEEDS)]) for lane in range(count)]
        # Each visit goes to the lane that will be free first, so that all end about together.
        free = [(0.0, lane) for lane in range(count)]
        for visit in self.visits:
            time, lane = free[0]
            lanes[lane].visits.append(visit)
            heapq.heapreplace(free, (time + 1 / lanes[lane].speed, lane))
        return lanes

    def lanes_from(self, position: int) -> tuple[int, list[Lane]]:
        """The start of the round that holds a position, and what is left of the lanes then."""
        if not position:
            return 0, self.lanes
        taken = self._taken_in(self._rounds_before(position))
        rest = zip(self.lanes, taken, strict=True)
        return sum(taken), [Lane(_between(v, done, UNCOUNTED), s) for (v, s), done in rest]

    def rest(self, done: int) -> Line:
        """The items that have yet to come out of the shuffle."""
        return lambda start, stop: runs_of(self._delivered(done + start, done + stop))

    def _delivered(self, start: int, stop: int) -> list[Visit]:
        inner_start = min(ceil_div(start, self.window) * self.window, stop)
        inner_stop = max(stop - stop % self.window, inner_start)
        inner = self._stretch(inner_start, inner_stop)
        return [
            *self._part_of_window(start, inner_start),
            *(visit for lane, _ in inner for visit in lane.visits if len(visit.numbers)),
            *self._part_of_window(inner_stop, stop),
        ]

    def _stretch(self, start: int, stop: int) -> list[tuple[Lane, range]]:
        """Each lane's visits within a stretch of the stream, and their places in the lane."""
        ends = zip(self.lanes, self._taken(start), self._taken(stop), strict=True)
        return [
            (Lane(_between(visits, first, last), speed), range(first, last))
            for (visits, speed), first, last in ends
        ]

    def _part_of_window(self, start: int, stop: int) -> list[Visit]:
        if start == stop:
            return []
        number, offset = divmod(start, self.window)
        stretch = self._stretch(start - offset, start - offset + self.window)
        visits = [visit for lane, _ in stretch for visit in lane.visits]
        homes = np.repeat([(v.turn, v.shard) for v in visits], [len(v.numbers) for v in visits], 0)
        numbers = np.concatenate([np.asarray(v.numbers, np.int64) for v in visits])
        rounds = np.concatenate([np.array(places, int) // lane.speed for lane, places in stretch])
        stream = np.argsort(rounds, kind="stable")
        chosen = stream[self.shuffled(number, len(stream))[offset : offset + stop - start]]
        homes, numbers = homes[chosen], numbers[chosen]
        return [
            Visit(shard, np.sort(numbers[(homes == (turn, shard)).all(axis=1)]), turn)
            for turn, shard in np.unique(homes, axis=0).tolist()
        ]

    @cached_property
    def _sizes(self) -> list[int]:
        return [size(lane.visits) for lane in self.lanes]

    def _taken_in(self, rounds: int) -> list[int]:
        return [
            min(n, rounds * lane.speed) for n, lane in zip(self._sizes, self.lanes, strict=True)
        ]

    def _rounds_before(self, position: int) -> int:
        least, most = 0, position
        while least < most:
            middle = (least + most + 1) // 2
            if sum(self._taken_in(middle)) <= position:
                least = middle
            else:
                most = middle - 1
        return least

    def _taken(self, position: int) -> list[int]:
        """How many items each lane has given once `position` were taken from all in turn."""
        rounds = self._rounds_before(position)
        taken = self._taken_in(rounds)
        left = position - sum(taken)
        for lane, after_round in enumerate(self._taken_in(rounds + 1)):
            more = min(after_round - taken[lane], left)
            taken[lane] += more
            left -= more
        return taken


def _between(visits: Sequence[Visit], start: int, stop: int) -> list[Visit]:
    """Positions `start` to `stop` of visits that are laid end to end."""
    found = []
    for visit in visits:
        if stop <= 0:
            break
        if start < len(visit.numbers) or start <= 0:
            found.append(visit._replace(numbers=visit.numbers[max(start, 0) : stop]))
        start, stop = start - len(visit.numbers), stop - len(visit.numbers)
    return found
