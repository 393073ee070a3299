"""Parsed records held as columns, so that batching costs no Python work per record."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch

from ..engine.samples import key_of, names_of
from ..features.parsers import WHOLE_SAMPLES
from ..features.ragged import Ragged
from ..format.recycling import empty
from .origins import ITEM, NO_ROWS, NUMBER, SHARD, SOURCE, joined
from .sizes import nbytes_of

_WIDE_ROW_BYTES = 256
_SMALL_BYTES = 4 << 10  # of a batch's tensor, which may then share a storage with its neighbours
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Columns:
    """Slices, adds and multiplies like the list of samples that it stands for."""

    __slots__ = ("origins", "values")

    def __init__(self, values: dict[str, Any], origins: np.ndarray) -> None:
        self.values, self.origins = values, origins

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def nbytes(self) -> int:
        return sum(nbytes_of(c) if type(c) is list else c.nbytes for c in self.values.values())

    def __getitem__(self, rows: slice) -> Columns:
        return Columns(
            {key: column[rows] for key, column in self.values.items()}, self.origins[rows]
        )

    def __add__(self, other: Columns) -> Columns:
        return Columns.concat([self, other])

    def __mul__(self, times: int) -> Columns:
        return self.take(np.tile(np.arange(len(self)), times))

    @staticmethod
    def concat(parts: list[Columns]) -> Columns:
        parts = [part for part in parts if len(part)]
        if len(parts) <= 1:
            return parts[0] if parts else Columns({}, NO_ROWS)
        if (joined := parts[0]._joined_without_copying(parts)) is not None:
            return joined
        layout = parts[0]._layout()
        if any(part._layout() != layout for part in parts[1:]):
            parts = [Columns({WHOLE_SAMPLES: part.unstacked()}, part.origins) for part in parts]
        values = {key: join_column([part.values[key] for part in parts]) for key in parts[0].values}
        return Columns(values, np.concatenate([part.origins for part in parts]))

    def take(self, places: np.ndarray) -> Columns:
        values = {key: _take(column, places) for key, column in self.values.items()}
        return Columns(values, self.origins[places])

    @staticmethod
    def interleaved(parts: list[Columns], places: list[np.ndarray]) -> Columns:
        """The rows of all parts by their rising places, with one copy if they can be."""
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate(places), kind="stable")
        if (joined := parts[0]._joined_without_copying(parts)) is not None:
            return joined.take(order)
        layout = parts[0]._layout()
        if any(part._layout() != layout for part in parts[1:]):
            return Columns.concat(parts).take(order)
        targets = np.split(np.argsort(order), np.cumsum([len(part) for part in parts[:-1]]))
        values = {key: _spread([p.values[key] for p in parts], targets, order) for key in layout}
        return Columns(values, np.concatenate([part.origins for part in parts])[order])

    @property
    def is_written(self) -> bool:
        """If not, asking for `values` does the work of making them."""
        return True

    @property
    def is_uneven(self) -> bool:
        """Whether the rows differ in their keys or shapes, so that `batch` does not apply."""
        return WHOLE_SAMPLES in self.values

    @property
    def is_of_one_form(self) -> bool:
        """Whether any of its batches have the same dtypes, which those of a list may not."""
        return not any(type(c) is list for key, c in self.values.items() if key != SOURCE)

    @property
    def is_stacked(self) -> bool:
        return not any(type(column) in (list, Ragged) for column in self.values.values())

    def samples(self, urls: Sequence[str]) -> Iterator[tuple[list[int], dict[str, Any]]]:
        for origin, row in zip(self.origins.tolist(), self.unstacked(), strict=True):
            yield origin, row | names_of(origin, urls, origin[ITEM])

    def batch(self, urls: Sequence[str], makes_tensors: bool = True) -> dict[str, Any]:
        """Its lists and `Ragged` columns are left to `batch_of_columns`, if they are kept."""
        return next(self.batches(len(self), urls, makes_tensors))

    def batches(
        self, size: int, urls: Sequence[str], makes_tensors: bool = True
    ) -> Iterator[dict[str, Any]]:
        """`batch` for each `size` rows, which must come out even. It cuts a column at a time."""
        count, keys = len(self) // size, (*self.values, "__url__", "__key__")
        columns = [_cut(column, count, makes_tensors) for column in self.values.values()]
        origins = [self.origins[start : start + size] for start in range(0, len(self), size)]
        names = (map(Names, origins, repeat(each)) for each in (urls, None))
        return map(dict, map(zip, repeat(keys), zip(*columns, *names, strict=True)))

    def unstacked(self) -> list[dict[str, Any]]:
        return self.values.get(WHOLE_SAMPLES) or [
            dict(zip(self.values, row, strict=True))
            for row in zip(*self.values.values(), strict=True)
        ]

    def _joined_without_copying(self, parts: list[Any]) -> Columns | None:
        return None

    def _layout(self) -> dict[str, Any]:
        return {key: _layout_of(column) for key, column in self.values.items()}


def origins_of_rows(rows: Any) -> np.ndarray:
    """Of `Columns`, or of a list of items."""
    return rows.origins if isinstance(rows, Columns) else joined([origin for origin, _ in rows])


def _layout_of(column: Any) -> Any:
    if isinstance(column, Ragged):
        return Ragged, _layout_of(column.values)
    return None if isinstance(column, list) else (column.dtype, column.shape[1:])


def _cut(column: Any, count: int, makes_tensors: bool) -> Iterable[Any]:
    """A column as so many batches."""
    size = len(column) // count
    if type(column) is not np.ndarray:
        return (column[start : start + size] for start in range(0, len(column), size))
    if makes_tensors and count > 2 and column.nbytes <= _SMALL_BYTES * count:
        # Half the cost of a tensor, most of it without the GIL. Unlike those of `split`, these
        # are independent for autograd.
        return torch.from_numpy(column).unsafe_split_with_sizes([size] * count)
    arrays = column.reshape(count, size, *column.shape[1:])
    return map(torch.from_numpy, arrays) if makes_tensors else arrays


def join_column(columns: list[Any]) -> Any:
    if isinstance(columns[0], Ragged):
        return Ragged.concat(columns)
    if isinstance(columns[0], list):
        return [value for column in columns for value in column]
    return torch.cat(columns) if isinstance(columns[0], torch.Tensor) else np.concatenate(columns)


def tensor_rows(values: torch.Tensor, places: np.ndarray) -> torch.Tensor:
    """`values[places]`, which torch itself refuses for the wider unsigned types."""
    if signed := _SIGNED.get(values.dtype):
        return values.view(signed)[torch.from_numpy(places)].view(values.dtype)
    return values[torch.from_numpy(places)]


def _take(column: Any, places: np.ndarray) -> Any:
    if isinstance(column, list):
        return [column[place] for place in places.tolist()]
    if isinstance(column, Ragged):
        return column.take(places)
    if isinstance(column, torch.Tensor):
        return tensor_rows(column, places)
    rows = empty((len(places), *column.shape[1:]), column.dtype)
    return np.take(column, places, axis=0, out=rows, mode="clip")  # "raise" would copy twice


def _spread(columns: list[Any], targets: list[np.ndarray], order: np.ndarray) -> Any:
    if type(first := columns[0]) is not np.ndarray or first[:1].nbytes < _WIDE_ROW_BYTES:
        return _take(join_column(columns), order)
    rows = empty((len(order), *first.shape[1:]), first.dtype)
    for column, places in zip(columns, targets, strict=True):
        rows[places] = column
    return rows


class Names(Sequence[str]):
    """A batch's keys or URLs, which are only spelled out if someone looks."""

    __slots__ = ("_origins", "_urls")

    _origins: np.ndarray
    _urls: Sequence[str] | dict[int, str] | None

    def __new__(cls, origins: Any, urls: Any = ...) -> Any:
        # Lightning, torch and others rebuild any sequence as `type(sequence)(items)`.
        if urls is ...:
            return list(origins)
        names = object.__new__(cls)
        names._origins, names._urls = origins, urls
        return names

    def __len__(self) -> int:
        return len(self._origins)

    def __iter__(self) -> Iterator[str]:
        if self._urls is None:
            return (key_of(*row) for row in self._origins[:, [SHARD, NUMBER, ITEM]].tolist())
        return map(self._urls.__getitem__, self._origins[:, 0].tolist())

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return list(Names(self._origins[rows], self._urls))
        return next(iter(Names(self._origins[[int(rows)]], self._urls)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (list, Names)) and list(self) == list(other)

    def __add__(self, other: Sequence[str]) -> list[str]:
        return [*self, *other]

    def __radd__(self, other: Sequence[str]) -> list[str]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        origins, urls = self._origins, self._urls
        if urls is not None:
            urls = {shard: urls[shard] for shard in set(origins[:, 0].tolist())}
        return Names, (origins, urls)
