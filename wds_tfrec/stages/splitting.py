"""The split of shards by rank, as a stage of webdataset."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ..backends.ranks import RankFinder


class SplitByCore:
    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._finder = RankFinder(rank, world_size)

    @property
    def finds_its_rank(self) -> bool:
        """If so, it splits among the ranks that a TFRecordDataset would find."""
        return self._finder.given is None

    def __call__(self, shards: Iterable[Any]) -> Iterator[Any]:
        rank, ranks = self._finder.find()
        yield from islice(shards, rank, None, ranks)
