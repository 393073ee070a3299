"""The order in which one consumer goes through its share.

Its visits to shards are dealt to a few lanes. It takes one record from each lane in turn, and
permutes consecutive windows of that stream. Given counts, every position can be found without
reading, which is what makes resuming cheap.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .seeds import derive, permutation
from .steps import ceil_div

UNCOUNTED = 1 << 62  # where a visit stops if the shard's count is not known


class Visit(NamedTuple):
    """Some records of one shard, by rising number."""

    shard: int
    numbers: range | np.ndarray


def size(visits: Sequence[Visit]) -> int:
    return sum(len(visit.numbers) for visit in visits)


def between(visits: Sequence[Visit], start: int, stop: int) -> list[Visit]:
    """Positions `start` to `stop` of visits that are laid end to end."""
    found = []
    for shard, numbers in visits:
        if stop <= 0:
            break
        if start < len(numbers) or start <= 0:
            found.append(Visit(shard, numbers[max(start, 0) : stop]))
        start, stop = start - len(numbers), stop - len(numbers)
    return found


@dataclass(frozen=True)
class Order:
    visits: list[Visit]
    interleave: int
    window: int  # 1 for no shuffling
    seed: int

    def shuffled(self, window_number: int, records: int) -> np.ndarray:
        return permutation(derive(self.seed, window_number), records)

    def lanes(self) -> list[list[Visit]]:
        # Ten shards get 5 lanes and not 8, which would end on a long stretch of only two.
        depth = ceil_div(len(self.visits), self.interleave)
        count = ceil_div(len(self.visits), depth or 1)
        return [self.visits[lane::count] for lane in range(count)]

    def lanes_from(self, position: int) -> list[list[Visit]]:
        """What is left of the lanes at a position of their stream, starting with the next due."""
        lanes = self.lanes()
        if not position:
            return lanes
        taken = _taken(lanes, position)
        rest = [between(lane, done, UNCOUNTED) for lane, done in zip(lanes, taken, strict=True)]
        due = min(range(len(lanes)), key=lambda lane: (not size(rest[lane]), taken[lane]))
        return rest[due:] + rest[:due]

    def delivered(self, start: int, stop: int) -> list[Visit]:
        """The records that come out of the shuffle at positions `start` to `stop`."""
        inner_start = min(ceil_div(start, self.window) * self.window, stop)
        inner_stop = max(stop - stop % self.window, inner_start)
        inner = self._stretch(inner_start, inner_stop)
        return [
            *self._part_of_window(start, inner_start),
            *(visit for lane, _ in inner for visit in lane if len(visit.numbers)),
            *self._part_of_window(inner_stop, stop),
        ]

    def _stretch(self, start: int, stop: int) -> list[tuple[list[Visit], range]]:
        """For each lane, its visits within a stretch of the stream, and the rounds they fill."""
        lanes = self.lanes()
        ends = zip(lanes, _taken(lanes, start), _taken(lanes, stop), strict=True)
        return [(between(lane, first, last), range(first, last)) for lane, first, last in ends]

    def _part_of_window(self, start: int, stop: int) -> list[Visit]:
        if start == stop:
            return []
        number, offset = divmod(start, self.window)
        stretch = self._stretch(start - offset, start - offset + self.window)
        visits = [visit for lane, _ in stretch for visit in lane]
        shards = np.repeat([v.shard for v in visits], [len(v.numbers) for v in visits])
        numbers = np.concatenate([np.asarray(v.numbers, np.int64) for v in visits])
        stream = np.argsort(np.concatenate([rounds for _, rounds in stretch]), kind="stable")
        chosen = stream[self.shuffled(number, len(stream))[offset : offset + stop - start]]
        shards, numbers = shards[chosen], numbers[chosen]
        return [Visit(int(s), np.sort(numbers[shards == s])) for s in np.unique(shards)]


def _taken(lanes: list[list[Visit]], position: int) -> list[int]:
    """How many records each lane has given once `position` were taken from all in turn."""
    sizes = [size(lane) for lane in lanes]
    taken = [0] * len(lanes)
    while position and (active := [i for i, count in enumerate(sizes) if taken[i] < count]):
        rounds = min(position // len(active), *(sizes[i] - taken[i] for i in active))
        for lane in active if rounds else active[:position]:
            taken[lane] += rounds or 1
            position -= rounds or 1
    return taken
