"""Values of many lengths in one array."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..format.recycling import empty

_LONG_ROW = 256  # from here on, a copy for each row is quicker than a mask of all places


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row i is `values[starts[i]:][:lengths[i]]`. Rows lie in order, but may leave gaps."""

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @staticmethod
    def end_to_end(values: np.ndarray, lengths: np.ndarray) -> Ragged:
        return Ragged(values, np.cumsum(lengths) - lengths, lengths)

    @staticmethod
    def of(rows: Sequence[np.ndarray]) -> Ragged:
        return Ragged.end_to_end(_joined(rows), np.array([len(row) for row in rows], np.int64))

    @staticmethod
    def concat(parts: Sequence[Ragged]) -> Ragged:
        """No part may be without rows."""
        spans = [part._span() for part in parts]
        starts, offset = [], 0
        for part, span in zip(parts, spans, strict=True):
            starts.append(part.starts - part.starts[0] + offset)
            offset += len(span)
        lengths = np.concatenate([part.lengths for part in parts])
        return Ragged(_joined(spans), np.concatenate(starts), lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: int | slice | np.ndarray) -> Any:
        """Takes a row's number, a slice or a mask, and shares the values."""
        if isinstance(rows, int):
            return self.values[self.starts[rows] :][: self.lengths[rows]]
        return Ragged(self.values, self.starts[rows], self.lengths[rows])

    def __iter__(self) -> Iterator[np.ndarray]:
        """Copies, so that a row that is kept does not keep the others alive."""
        rows = map(slice, self.starts.tolist(), (self.starts + self.lengths).tolist())
        return map(np.ndarray.copy, map(self.values.__getitem__, rows))

    @property
    def nbytes(self) -> int:
        return self._span().nbytes

    def take(self, places: np.ndarray) -> Ragged:
        return _gathered(self.values, self.starts[places], self.lengths[places])

    def truncated(self, length: int) -> Ragged:
        lengths = np.minimum(self.lengths, length)
        if 2 * lengths.sum() >= len(self.values):
            return Ragged(self.values, self.starts, lengths)
        return _gathered(self.values, self.starts, lengths)  # or a few rows keep much else alive

    def flat(self) -> tuple[np.ndarray, np.ndarray]:
        """The values with no gaps, and the n + 1 borders of their rows."""
        offsets = np.zeros(len(self) + 1, np.int64)
        np.cumsum(self.lengths, out=offsets[1:])
        if len(values := self._span()) != offsets[-1]:
            values = _gathered(self.values, self.starts, self.lengths).values
        return values, offsets

    def padded(self, length: int, filler: np.ndarray) -> np.ndarray:
        """One array, with each row filled up to a length that none exceeds."""
        rows = empty((len(self), length, *self.values.shape[1:]), self.values.dtype)
        rows.fill(filler)
        if length < _LONG_ROW:
            rows[np.arange(length) < self.lengths[:, None]] = self.flat()[0]
            return rows
        for row, start, size in zip(rows, self.starts.tolist(), self.lengths.tolist(), strict=True):
            row[:size] = self.values[start : start + size]
        return rows

    def _span(self) -> np.ndarray:
        if not len(self):
            return self.values[:0]
        return self.values[self.starts[0] : self.starts[-1] + self.lengths[-1]]


def _gathered(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Ragged:
    """A copy of these rows, end to end."""
    new_starts = np.cumsum(lengths) - lengths
    places = np.repeat(starts - new_starts, lengths) + np.arange(lengths.sum())
    return Ragged(values[places], new_starts, lengths)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Empty arrays have no say in the dtype and the shape, unless all are empty."""
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    if len(arrays) == 1:
        return np.ascontiguousarray(arrays[0])
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    return np.concatenate(arrays, out=empty(shape, arrays[0].dtype), casting="no")
