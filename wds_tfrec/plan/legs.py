"""A job goes along each source's endless line of passes, in legs of one layout and one mix.

When a leg ends early, what it had not delivered is put at the front of the line.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from .blend import count_before
from .steps import Partition, ceil_div

# Uneven shares of a tiny dataset drift apart under an endless `repeat`, and never catch up.
_MOST_LAPS_BEHIND = 1000

# Whether batches run on into the next lap, or else what becomes of a lap's short last batch.
LapEnd = Literal["runs on", "kept", "dropped"]


class Leg(NamedTuple):
    """How one layout shares out an epoch: as stretches of the line, one for each lap."""

    epoch: int
    number: int  # of the legs before it in its epoch
    partition: Partition  # of one stretch, in which each position stands `rounds` times
    rounds: int
    laps: int | None  # None for ever
    batch: int
    lap_end: LapEnd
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


class Shares(NamedTuple):
    """Positions in a leg, with a row for each lap under way and a column for each consumer.

    The last column is the tail that the leg gives to no one.
    """

    first_lap: int
    starts: np.ndarray
    reached: np.ndarray
    stops: np.ndarray


@lru_cache(4)
def _shares(leg: Leg) -> Shares:
    cut = leg.partition
    consumers = [(rank, worker) for rank in range(cut.ranks) for worker in range(cut.workers)]
    sizes = np.array([cut.size(*consumer) for consumer in consumers])
    taken = np.array([_items_taken(leg, *consumer) for consumer in consumers])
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
    return Shares(int(laps[0]), edges[:, :-1], edges[:, :-1] + done, edges[:, 1:])


def _items_taken(leg: Leg, rank: int, worker: int) -> int:
    """Over all laps."""
    cut, batches = leg.partition, leg.received[worker]
    if leg.lap_end == "runs on":
        return cut.taken(rank, worker, batches) if leg.laps else batches * leg.batch
    size = cut.size(rank, worker)
    each = size // leg.batch if leg.lap_end == "dropped" else cut.quota(rank, worker)
    laps, batches = divmod(batches, each) if each else (0, 0)
    return laps * size + cut.taken(rank, worker, batches)


class Stint(NamedTuple):
    """One source's part in a leg that ended early."""

    leg: Leg
    source: int  # its place among the leg's weights
    start: int  # where on its line the leg began
    end: int  # and where the laps ended that it had begun
    left: int  # the items between these that were not delivered

    def shares(self) -> Shares:
        """As positions on the source's line."""
        first_lap, *positions = _shares(self.leg)
        items = (self.leg.items_before(self.source, each).astype(np.int64) for each in positions)
        return Shares(first_lap, *(self.start + each for each in items))


class Place(NamedTuple):
    """Where one source stands: `start` items into the line that its stints have left."""

    data: str  # what tells the source from others
    line: str  # and what tells its order from others
    size: int  # of a pass
    done: int = 0  # the items behind it
    start: int = 0
    stints: tuple[Stint, ...] = ()

    def moved_on(self, items: int) -> Place:
        """A stint is forgotten once all that it left has been passed."""
        start, stints = self.start + items, self.stints
        while stints and start >= stints[-1].left:
            start, stints = start - stints[-1].left + stints[-1].end, stints[:-1]
        return self._replace(done=self.done + items, start=start, stints=stints)

    def after(self, leg: Leg, source: int) -> Place:
        stint = Stint(leg, source, self.start, 0, 0)
        _, _, reached, stops = stint.shares()
        stint = stint._replace(end=int(stops[-1, -1]), left=int((stops - reached).sum()))
        done = self.done + stint.end - self.start - stint.left
        return self._replace(done=done, start=0, stints=(*self.stints, stint)).moved_on(0)


class Trail(NamedTuple):
    """Where all sources stood when the present leg began, or would have in its `epoch`."""

    epoch: int
    places: Mapping[str, Place]  # by name, also of sources that have left the mix
    continues: bool  # whether the next epoch goes on along the same lines
    phase: int = 0
    steps: int = 0  # that each rank took in the earlier legs of this epoch
    delivered: int = 0  # the items of those steps, over all ranks

    def after(self, leg: Leg, names: Sequence[str]) -> Trail:
        """Once this leg has ended early."""
        moved = {name: self.places[name].after(leg, at) for at, name in enumerate(names)}
        items = sum(place.done - self.places[name].done for name, place in moved.items())
        return self._replace(
            places={**self.places, **moved},
            phase=leg.phase + int(_shares(leg).stops[-1, -1]),
            steps=self.steps + sum(leg.received),
            delivered=self.delivered + items,
        )
