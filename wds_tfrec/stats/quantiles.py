"""Quantiles of a stream, by the deterministic scheme of Munro and Paterson."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


class QuantileSketch:
    """Takes blocks of components x `rows` values, and keeps at most one block for each level.

    A value of level h stands for 2**h values. Two blocks of a level are merged, and every other
    value goes on to the next. That moves any rank by at most 2**h, and happens at most
    n / rows / 2**(h + 1) times. So each level adds an error of at most n / (2 * rows) ranks.
    """

    def __init__(self) -> None:
        self._levels: dict[int, np.ndarray] = {}
        self._merges = 0

    def add(self, block: np.ndarray) -> None:
        level = 0
        while level in self._levels:
            both = np.concatenate([self._levels.pop(level), block], axis=1)
            both.sort(axis=1)
            # Taking odd and even places in turn lets most errors cancel.
            block = both[:, self._merges % 2 :: 2].copy()
            self._merges += 1
            level += 1
        self._levels[level] = block

    def quantiles(self, shares: Sequence[float], rest: np.ndarray) -> np.ndarray:
        """Shares x components, with a last and shorter block. It interpolates as NumPy does."""
        blocks = [(0, rest), *self._levels.items()]
        weights = np.concatenate([np.full(block.shape[1], 2**level) for level, block in blocks])
        ranks = np.array(shares) * (weights.sum() - 1)
        found = np.empty((len(shares), len(rest)))
        for component in range(len(rest)):
            values = np.concatenate([block[component] for _, block in blocks])
            order = values.argsort()
            ends = weights[order].cumsum()
            low, high = (
                values[order[ends.searchsorted(whole, "right")]]
                for whole in (np.floor(ranks), np.ceil(ranks))
            )
            found[:, component] = low + (high - low) * (ranks % 1)
        return found
