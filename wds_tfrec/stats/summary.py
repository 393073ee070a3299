"""The statistics of one key, from its rows as they come."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .quantiles import QuantileSketch

BLOCK_ROWS = 1 << 14


class Summary:
    """Works in float64 on blocks of a fixed size, so the rows' grouping has no effect."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape  # of one row
        self._components = components = math.prod(shape)
        self._block, self._filled = np.empty((components, BLOCK_ROWS)), 0
        self._sketch = QuantileSketch()
        self._count = 0
        self._mean = np.zeros(components)
        self._squares = np.zeros(components)  # the sum of squared distances from the mean
        self._min, self._max = np.full(components, np.inf), np.full(components, -np.inf)

    def add(self, rows: np.ndarray) -> None:
        rows = rows.reshape(len(rows), self._components)
        while len(rows):
            part, rows = rows[: BLOCK_ROWS - self._filled], rows[BLOCK_ROWS - self._filled :]
            self._block[:, self._filled : self._filled + len(part)] = part.T
            self._filled += len(part)
            if self._filled == BLOCK_ROWS:
                self._take_in(self._block)
                self._sketch.add(self._block)
                self._block, self._filled = np.empty_like(self._block), 0

    def finish(self) -> dict[str, Any]:
        rest = self._block[:, : self._filled]
        if self._filled:
            self._take_in(rest)
        q01, q99 = self._sketch.quantiles([0.01, 0.99], rest)
        std = np.sqrt(self._squares / self._count)
        found = {"mean": self._mean, "std": std, "min": self._min, "max": self._max}
        found |= {"q01": q01, "q99": q99}
        lists = {name: values.reshape(self.shape).tolist() for name, values in found.items()}
        return {"count": self._count, **lists}

    def _take_in(self, block: np.ndarray) -> None:
        """Chan's update, which stays accurate where the mean is far larger than the spread."""
        rows, mean = block.shape[1], block.mean(axis=1)
        share, shift = rows / (self._count + rows), mean - self._mean
        self._squares += block.var(axis=1) * rows + shift**2 * self._count * share
        self._mean += shift * share
        self._count += rows
        self._min = np.minimum(self._min, block.min(axis=1))
        self._max = np.maximum(self._max, block.max(axis=1))
