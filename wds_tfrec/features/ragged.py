"""Values of many lengths in one array, and the parser that gives declared features so."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..format import NATIVE, Records, columns
from ..format.core import loops
from ..format.recycling import empty
from . import dtypes
from .feature import default_value
from .field import Field, array_kind
from .parsers import Parser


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

    def __getitem__(self, rows: slice | np.ndarray) -> Ragged:
        """Takes a slice or a mask, and shares the values."""
        return Ragged(self.values, self.starts[rows], self.lengths[rows])

    @property
    def nbytes(self) -> int:
        return self._span().nbytes

    def truncated(self, length: int) -> Ragged:
        lengths = np.minimum(self.lengths, length)
        if 2 * (kept := int(lengths.sum())) >= len(self.values):
            return Ragged(self.values, self.starts, lengths)
        # A copy, so that a few short rows don't keep much else alive.
        starts = np.cumsum(lengths) - lengths
        places = np.repeat(self.starts - starts, lengths) + np.arange(kept)
        return Ragged(self.values[places], starts, lengths)

    def _span(self) -> np.ndarray:
        if not len(self):
            return self.values[:0]
        return self.values[self.starts[0] : self.starts[-1] + self.lengths[-1]]


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Empty arrays have no say in the dtype and the shape, unless all are empty."""
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    if len(arrays) == 1:
        return np.ascontiguousarray(arrays[0])
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    return np.concatenate(arrays, out=empty(shape, arrays[0].dtype), casting="no")


class RaggedParser(Parser):
    """Gives a `Ragged` for each of `fields`, for all of which `pads_natively` holds.

    `whole` parses all declared features: it takes over where the compiled core declines or is
    absent, and words the errors. `others` parses those that are not among `fields`, only so that
    the same records are bad on every path.
    """

    batchable = True

    def __init__(self, whole: Parser, fields: list[Field], others: Parser | None) -> None:
        self._whole, self._fields, self._others = whole, fields, others
        self._schema = loops.Schema(tuple(map(_plan_column, fields))) if NATIVE else None
        self._makers = tuple(partial(_new_values, field) for field in fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return RaggedParser, (self._whole, self._fields, self._others)

    def sample(self, payload: bytes, seed: int) -> dict[str, Any]:
        return self._whole.sample(payload, seed)

    def columns(self, records: Records, seeds: np.ndarray | None) -> dict[str, Any]:
        results = self._schema.fill(records, self._makers) if self._schema else None
        if results is None:
            lists = self._whole.columns(records, seeds)
            return {
                field.key: Ragged.of(lists[field.key] or [_new_values(field, 0)])[: len(records)]
                for field in self._fields
            }
        if self._others:
            self._others.columns(records, seeds)
        return {
            field.key: Ragged.end_to_end(*result)
            for field, result in zip(self._fields, results, strict=True)
        }


def _step_shape(field: Field) -> tuple[int, ...]:
    assert field.feature.shape is not None
    return field.feature.shape[1:]


def _new_values(field: Field, length: int) -> np.ndarray:
    return empty((length, *_step_shape(field)), np.dtype(field.feature.dtype))


def _plan_column(field: Field) -> columns.Column:
    feature = field.feature
    column = field.column._replace(
        kind=array_kind(feature),
        itemsize=np.dtype(feature.dtype).itemsize,
        unit=math.prod(_step_shape(field)),
        is_ragged=True,
    )
    if column.kind == columns.INTS:
        low, high = dtypes.integer_range(feature.dtype)
        column = column._replace(low=low, high=min(high, column.high))
    if feature.default is None:
        return column
    default = default_value(feature)
    return column._replace(
        size=default.size, fallback=default.tobytes(), fallback_length=len(default)
    )
