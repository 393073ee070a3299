"""How the old plan shared out an epoch, in legs of one layout each, and what they left."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...plan.steps import ceil_div, dealt

TAILS = "drop", "fill", "short", "free"  # what became of records that fill no step on every rank
LAP_ENDS = "runs on", "kept", "dropped"  # and of the short last batch of a lap of `repeat`

_MOST_LAPS_BEHIND = 1000
_WEIGHT_SCALE = 1 << 44


def whole_weights(weights: Sequence[float]) -> tuple[int, ...]:
    total = sum(map(Fraction, weights))
    return tuple(max(round(Fraction(w) / total * _WEIGHT_SCALE), int(w > 0)) for w in weights)


def count_before(weights: Sequence[int], source: int, position: Any) -> Any:
    """How many of a mix's positions before one, or before each of an array, are this source's."""
    if len(weights) == 1:
        return position
    if isinstance(position, np.ndarray):
        position = position.astype(object)  # the products outgrow int64
    half, total = len(weights) // 2, sum(weights)
    first = (position * sum(weights[:half]) + total // 2) // (total or 1)
    if source < half:
        return count_before(weights[:half], source, first)
    return count_before(weights[half:], source - half, position - first)


def sources_at(weights: Sequence[int], start: int, count: int) -> np.ndarray:
    """The source of each of `count` positions, which must be 65,536 at most."""
    sources = np.zeros(count, int)
    if len(weights) > 1 and count:
        half, total = len(weights) // 2, sum(weights)
        before, carried = divmod(start * sum(weights[:half]) + total // 2, total)
        is_first = np.diff((carried + np.arange(count + 1) * sum(weights[:half])) // total) > 0
        firsts = int(is_first.sum())
        sources[is_first] = sources_at(weights[:half], before, firsts)
        sources[~is_first] = half + sources_at(weights[half:], start - before, count - firsts)
    return sources


class Partition(NamedTuple):
    """Records, cut into one range for each rank, and these into whole batches for each worker."""

    records: int
    ranks: int
    workers: int
    batch: int
    tail: str

    @property
    def kept(self) -> int:
        return self.records - self.records % (self.ranks * self.batch) * (self.tail == "drop")

    def steps(self, rank: int) -> int:
        rank = rank if self.tail == "free" else 0
        return ceil_div(dealt(self.kept, rank, self.ranks), self.batch)

    def quota(self, rank: int, worker: int) -> int:
        return dealt(self.steps(rank), worker, self.workers)

    def taken(self, rank: int, worker: int, batches: int) -> int:
        """The records in a worker's first `batches` batches."""
        steps = self.steps(rank)
        lack = steps * self.batch - dealt(self.kept, rank, self.ranks)
        # A last step that would be empty takes half of the one before it.
        moved = self.batch // 2 if self.tail == "short" and lack == self.batch else 0
        own = range(worker, steps, self.workers)[:batches]
        return (
            len(own) * self.batch - (steps - 2 in own) * moved - (steps - 1 in own) * (lack - moved)
        )

    def size(self, rank: int, worker: int) -> int:
        return self.taken(rank, worker, self.records)

    def span(self, rank: int, worker: int) -> tuple[int, int]:
        each, extra = divmod(self.kept, self.ranks)
        start = rank * each + min(rank, extra) + sum(self.size(rank, w) for w in range(worker))
        return start, start + self.size(rank, worker)


class Leg(NamedTuple):
    """How one layout shared out an epoch: as stretches of the line, one for each lap."""

    epoch: int
    number: int  # of the legs before it in its epoch
    partition: Partition  # of one stretch, in which each position stands `rounds` times
    rounds: int
    laps: int | None  # None for ever
    batch: int
    lap_end: str
    phase: int  # the position of the mix at which it starts
    weights: tuple[int, ...]
    received: tuple[int, ...] = ()  # the batches that each worker of a rank has delivered

    @property
    def size(self) -> int:
        return self.partition.records // self.rounds

    def share(self, source: int) -> float:
        return self.weights[source] / (sum(self.weights) or 1)

    def span(self, rank: int, worker: int, lap: int) -> tuple[int, int]:
        start, stop = self.partition.span(rank, worker)
        return self.position(start, lap), self.position(stop, lap)

    def position(self, edge: Any, lap: Any) -> Any:
        """Where an edge of the partition falls in a lap."""
        return lap * self.size + ceil_div(edge - (lap if self.rounds > 1 else 0), self.rounds)

    def items_before(self, source: int, position: Any) -> Any:
        """How many of the leg's positions before this one are a source's."""
        before = count_before(self.weights, source, self.phase)
        return count_before(self.weights, source, self.phase + position) - before

    def items_taken(self, rank: int, worker: int) -> int:
        """Over all laps."""
        cut, batches = self.partition, self.received[worker]
        if self.lap_end == "runs on":
            return cut.taken(rank, worker, batches) if self.laps else batches * self.batch
        size = cut.size(rank, worker)
        each = size // self.batch if self.lap_end == "dropped" else cut.quota(rank, worker)
        laps, batches = divmod(batches, each) if each else (0, 0)
        return laps * size + cut.taken(rank, worker, batches)


@lru_cache(4)
def _shares(leg: Leg) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """The first lap under way, and where shares start, have been reached, and stop.

    These have a row for each lap under way, and a column for each consumer and for the tail.
    """
    cut = leg.partition
    consumers = [(rank, worker) for rank in range(cut.ranks) for worker in range(cut.workers)]
    sizes = np.array([cut.size(*consumer) for consumer in consumers])
    taken = np.array([leg.items_taken(*consumer) for consumer in consumers])
    laps = np.arange(leg.rounds)
    if leg.rounds == 1 and leg.size and sizes.any():
        last = max(int(ceil_div(taken[sizes > 0], sizes[sizes > 0]).max()), 1) - 1
        last = min(last, leg.laps - 1) if leg.laps else last
        first = min(int((taken[sizes > 0] // sizes[sizes > 0]).min()), last)
        laps = np.arange(max(first, last - _MOST_LAPS_BEHIND), last + 1)
    edges = leg.position(np.array([0, *np.cumsum(sizes), cut.records]), laps[:, None])
    each = np.diff(edges)
    taken = np.append(taken - laps[0] * sizes, 0)
    done = np.clip(taken - (np.cumsum(each, axis=0) - each), 0, each)
    return int(laps[0]), edges[:, :-1], edges[:, :-1] + done, edges[:, 1:]


class Stint(NamedTuple):
    """One source's part in a leg that ended early. What it left went to the front of the line."""

    leg: Leg
    source: int  # its place among the leg's weights
    start: int  # where on its line the leg began
    end: int  # and where the laps ended that it had begun
    left: int  # the items between these that were not delivered

    @classmethod
    def of(cls, leg: Leg, source: int, start: int) -> Stint:
        _, _, reached, stops = cls(leg, source, start, 0, 0).shares()
        return cls(leg, source, start, int(stops[-1, -1]), int((stops - reached).sum()))

    def shares(self) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
        """As positions on the source's line."""
        first_lap, *positions = _shares(self.leg)
        starts, reached, stops = (
            self.start + self.leg.items_before(self.source, each).astype(np.int64)
            for each in positions
        )
        return first_lap, starts, reached, stops


class Place(NamedTuple):
    """Where one source stands: `start` items into the line that its stints have left."""

    data: str  # what tells the source from others
    line: str  # and what tells its order from others
    size: int  # of a pass
    done: int = 0  # the items behind it
    start: int = 0
    stints: tuple[Stint, ...] = ()

    @property
    def border(self) -> int:
        """One of passes, by which all that the stints left has been delivered."""
        past_stints = self.done + sum(stint.left for stint in self.stints)
        return ceil_div(past_stints, self.size or 1) * self.size

    def moved_on(self, items: int) -> Place:
        """A stint is forgotten once all that it left has been passed."""
        start, stints = self.start + items, self.stints
        while stints and start >= stints[-1].left:
            start, stints = start - stints[-1].left + stints[-1].end, stints[:-1]
        return self._replace(done=self.done + items, start=start, stints=stints)

    def after(self, leg: Leg, source: int) -> Place:
        """Once this leg has ended early."""
        stint = Stint.of(leg, source, self.start)
        done = self.done + stint.end - self.start - stint.left
        return self._replace(done=done, start=0, stints=(*self.stints, stint)).moved_on(0)
