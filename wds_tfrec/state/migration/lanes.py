"""The old order of a consumer that read its shards from front to back, a few side by side."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

import numpy as np

from ...forking import cached_property
from ...plan.lanes import Lane, Lanes
from ...plan.runs import Visit
from ...plan.seeds import derive
from ...plan.steps import ceil_div
from .lines import Line, permutation, runs_of

_SPEEDS = (11, 4, 8, 6, 10, 5, 9, 7)


@dataclass(frozen=True)
class LaneOrder:
    """Takes items from each lane in turn, and permutes consecutive windows of that stream."""

    visits: list[Visit]
    interleave: int
    window: int  # 1 for no shuffling
    seed: int
    is_in_step: bool  # whether all lanes have one speed
    max_bytes: int | None

    @cached_property
    def lanes(self) -> list[Lane]:
        depth = ceil_div(len(self.visits), self.interleave)
        count = ceil_div(len(self.visits), depth or 1)
        if self.is_in_step or count == 1:
            return [Lane(self.visits[lane::count], 1) for lane in range(count)]
        lanes = [Lane([], _SPEEDS[lane % len(_SPEEDS)]) for lane in range(count)]
        free = [(0.0, lane) for lane in range(count)]  # a visit goes to the first that is
        for visit in self.visits:
            time, lane = free[0]
            lanes[lane].visits.append(visit)
            heapq.heapreplace(free, (time + 1 / lanes[lane].speed, lane))
        return lanes

    def part(self, skip: int) -> Lanes:
        """For reading, after so many items."""
        kind = _UnalignedLanes if self.max_bytes and self.is_in_step else _AlignedLanes
        return kind(self.lanes, self.window, self.max_bytes or 0, self.seed, skip)

    def rest(self, done: int, line: Line) -> Line:
        """The items that have yet to come out of the shuffle. The visits hold all of `line`."""
        return lambda start, stop: runs_of(self._delivered(done + start, done + stop))

    def _delivered(self, start: int, stop: int) -> list[Visit]:
        inner_start = min(ceil_div(start, self.window) * self.window, stop)
        inner_stop = max(stop - stop % self.window, inner_start)
        inner = self._stretch(inner_start, inner_stop)
        return [
            *self._part_of_window(start, inner_start),
            *(visit for visits, _ in inner for visit in visits if len(visit.numbers)),
            *self._part_of_window(inner_stop, stop),
        ]

    def _stretch(self, start: int, stop: int) -> list[tuple[list[Visit], range]]:
        """Each lane's visits within a stretch of the stream, and their places in the lane."""
        places = map(range, self._taken(start), self._taken(stop))
        return [(_at(lane.visits, at), at) for lane, at in zip(self.lanes, places, strict=True)]

    def _part_of_window(self, start: int, stop: int) -> list[Visit]:
        if start == stop:
            return []
        window, offset = divmod(start, self.window)
        stretch = self._stretch(start - offset, start - offset + self.window)
        visits = [visit for own, _ in stretch for visit in own]
        homes = np.repeat(
            [(v.pass_number, v.shard) for v in visits], [len(v.numbers) for v in visits], 0
        )
        numbers = np.concatenate([np.asarray(v.numbers, np.int64) for v in visits])
        pairs = zip(self.lanes, stretch, strict=True)
        rounds = np.concatenate(
            [np.array(places, int) // lane.speed for lane, (_, places) in pairs]
        )
        stream = np.argsort(rounds, kind="stable")
        shuffled = stream[permutation(derive(self.seed, window), len(stream))]
        chosen = shuffled[offset : offset + stop - start]
        homes, numbers = homes[chosen], numbers[chosen]
        return [
            Visit(shard, np.sort(numbers[(homes == (number, shard)).all(axis=1)]), number)
            for number, shard in np.unique(homes, axis=0).tolist()
        ]

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.array([sum(len(visit.numbers) for visit in lane.visits) for lane in self.lanes])

    def _taken(self, position: int) -> list[int]:
        """How many items each lane has given once `position` were taken from all in turn."""
        speeds = np.array([lane.speed for lane in self.lanes])
        rounds, most = 0, position
        while rounds < most:
            middle = (rounds + most + 1) // 2
            if np.minimum(self._sizes, middle * speeds).sum() <= position:
                rounds = middle
            else:
                most = middle - 1
        taken = np.minimum(self._sizes, rounds * speeds)
        more = np.minimum(self._sizes - taken, speeds)  # in the round under way
        left = position - taken.sum() - (np.cumsum(more) - more)
        return (taken + np.clip(left, 0, more)).tolist()


class _AlignedLanes(Lanes):
    """A window that `max_bytes` ended early did not move the others."""

    def shuffled(self, position: int, items: int) -> np.ndarray:
        name = position if self.max_bytes else position // self.buffer
        return permutation(derive(self.seed, name), items)


@dataclass(frozen=True)
class _UnalignedLanes(Lanes):
    """Each window began where `max_bytes` had ended the last, so reading starts with the first."""

    numbers: dict[int, int] = field(default_factory=dict)  # of the windows so far, by position

    @property
    def start(self) -> int:
        return 0

    def buffer_stop(self, position: int) -> int:
        return position + self.buffer

    def shuffled(self, position: int, items: int) -> np.ndarray:
        number = self.numbers.setdefault(position, len(self.numbers))
        return permutation(derive(self.seed, number), items)


def _at(visits: list[Visit], places: range) -> list[Visit]:
    """Those places of visits that are laid end to end."""
    found, start, stop = [], places.start, places.stop
    for visit in visits:
        if stop <= 0:
            break
        if start < len(visit.numbers) or start <= 0:
            found.append(visit._replace(numbers=visit.numbers[max(start, 0) : stop]))
        start, stop = start - len(visit.numbers), stop - len(visit.numbers)
    return found
