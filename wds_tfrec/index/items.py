"""How many items each block of records gives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..plan.runs import COUNT, SHARD, Runs
from ..plan.seeds import derive


class ShardItems(NamedTuple):
    """The first two lists hold each block's start, and then the last one's end."""

    records: list[int]
    offsets: list[int]  # none in a compressed shard
    items: list[int]
    item_bytes: int  # about how much memory one takes
    left_out: dict[str, int] | None = None  # the counters of the blocks that gave no item


class ItemCounts:
    """For all shards of a catalog, and for the verbs that `made_by` describes."""

    def __init__(
        self, made_by: str, fingerprint: str | None, shards: Sequence[ShardItems], cure: str
    ) -> None:
        self.made_by, self.shards = made_by, list(shards)
        self.fingerprint = fingerprint  # of the functions that were counted, if they had one
        self.cure = cure  # for a block that gives another number
        self.edges = [np.cumsum([0, *shard.items], dtype=np.int64) for shard in shards]
        self.counts = np.array([edges[-1] for edges in self.edges], np.int64)
        self.digest = derive([(shard.records, shard.items) for shard in shards])
        # No plan leads to a block without items, so its counters go with the first item of its
        # shard, or else of a shard that has one.
        self.left_out = [Counter(shard.left_out) for shard in shards]
        for empty in np.flatnonzero(self.counts == 0) if self.counts.any() else ():
            self.left_out[self.counts.argmax()] += self.left_out[empty]

    def bytes_of(self, runs: Runs) -> float:
        """About how much memory these items would take."""
        item_bytes = np.array([shard.item_bytes for shard in self.shards])
        return float(item_bytes[runs[:, SHARD]] @ runs[:, COUNT])
