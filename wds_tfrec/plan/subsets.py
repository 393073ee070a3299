"""Some of a dataset's records, numbered anew within each shard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .seeds import derive, record_seeds


class Slice(NamedTuple):
    start: int
    stop: int

    def count_before(self, places: np.ndarray) -> np.ndarray:
        return np.clip(places, self.start, self.stop) - self.start

    def places(self, members: np.ndarray) -> np.ndarray:
        return members + self.start


class Fold(NamedTuple):
    """Of each `of` neighbours, a random one goes to each fold."""

    number: int
    of: int
    seed: int
    is_rest: bool  # all folds but that one

    def count_before(self, places: np.ndarray) -> np.ndarray:
        groups, within = np.divmod(places, self.of)
        in_fold = groups + (self._chosen(groups) < within)
        return places - in_fold if self.is_rest else in_fold

    def places(self, members: np.ndarray) -> np.ndarray:
        if not self.is_rest:
            return members * self.of + self._chosen(members)
        groups, within = np.divmod(members, self.of - 1)
        return groups * self.of + within + (within >= self._chosen(groups))

    def _chosen(self, groups: np.ndarray) -> np.ndarray:
        # At random, or shards that were dealt in turn would give each fold classes of its own.
        draws = record_seeds(derive("fold", self.seed), np.zeros_like(groups), groups)
        return ((draws % np.uint64(self.of)).astype(np.int64) + self.number) % self.of


Narrowing = Slice | Fold


class Subset:
    """A range of each shard's records, all laid end to end, and then narrowed."""

    def __init__(self, parts: Sequence[range], narrowings: Sequence[Narrowing] = ()) -> None:
        self.parts, self.narrowings = list(parts), tuple(narrowings)
        self._firsts = np.array([part.start for part in parts], np.int64)
        self._edges = np.cumsum([0, *map(len, parts)], dtype=np.int64)
        self._member_edges = self._narrowed(self._edges)
        self.counts = np.diff(self._member_edges)

    @property
    def has_gaps(self) -> bool:
        return any(isinstance(narrowing, Fold) for narrowing in self.narrowings)

    def narrowed(self, narrowing: Narrowing) -> Subset:
        return Subset(self.parts, (*self.narrowings, narrowing))

    def record_numbers(self, shards: np.ndarray | int, members: np.ndarray) -> np.ndarray:
        places = self._member_edges[shards] + members
        for narrowing in reversed(self.narrowings):
            places = narrowing.places(places)
        return places - self._edges[shards] + self._firsts[shards]

    def members_before(self, shards: np.ndarray | int, numbers: np.ndarray) -> np.ndarray:
        """How many of a shard's records before this number belong."""
        start, stop = self._edges[shards], self._edges[shards + 1]
        places = np.clip(start + numbers - self._firsts[shards], start, stop)
        return self._narrowed(places) - self._member_edges[shards]

    def holds(self, shard: int, numbers: np.ndarray) -> np.ndarray:
        return self.members_before(shard, numbers + 1) > self.members_before(shard, numbers)

    def _narrowed(self, places: np.ndarray) -> np.ndarray:
        for narrowing in self.narrowings:
            places = narrowing.count_before(places)
        return places
