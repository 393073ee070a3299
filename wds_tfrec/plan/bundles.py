"""Keeps a pass cheap to permute, however many blocks the data has.

Beyond some number, blocks are permuted in *bundles*. With 3 bundles, the first holds the blocks 0,
3, 6, ..., so it is drawn from all over the data too.
"""

from __future__ import annotations

from typing import Protocol

import numpy as np

from .runs import COUNT, FIRST, SHARD, Runs, table

MOST_BUNDLES = 1 << 18


class Blocks(Protocol):
    """In the stored order. A table of runs is one, but they need not be listed."""

    def __len__(self) -> int: ...

    def __getitem__(self, numbers: np.ndarray, /) -> Runs: ...


class Bundles:
    """`runs` is what a pass permutes. It has a run for each block, or else for each bundle."""

    def __init__(self, blocks: Blocks, *, may_bundle: bool = True) -> None:
        self.blocks = len(blocks)
        if self.blocks <= MOST_BUNDLES or not may_bundle:
            self.runs, self._bundled = blocks[np.arange(self.blocks)], None
            return
        counts = np.zeros(MOST_BUNDLES, np.int64)
        for first in range(0, self.blocks, MOST_BUNDLES):
            numbers = np.arange(first, min(first + MOST_BUNDLES, self.blocks))
            counts[: len(numbers)] += blocks[numbers][:, COUNT]
        self.runs, self._bundled = table(np.arange(MOST_BUNDLES), 0, counts), blocks

    def in_shards(self, runs: Runs) -> Runs:
        """The same items as some parts of `self.runs`."""
        if self._bundled is None:
            return runs
        numbers = runs[:, [SHARD]] + np.arange(0, self.blocks, MOST_BUNDLES)
        blocks = self._bundled[numbers.clip(max=self.blocks - 1).ravel()]
        counts = blocks[:, COUNT].reshape(numbers.shape) * (numbers < self.blocks)
        wanted = runs[:, [FIRST]] - (counts.cumsum(axis=1) - counts)  # from each block's start
        starts, stops = wanted.clip(0, counts), (wanted + runs[:, [COUNT]]).clip(0, counts)
        blocks[:, FIRST] += starts.ravel()
        blocks[:, COUNT] = (stops - starts).ravel()
        return blocks[blocks[:, COUNT] > 0]
