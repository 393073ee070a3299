"""Parsed records held as columns, so that batching costs no Python work per record."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..features.parsers import WHOLE_SAMPLES
from .collation import collate


def key_of(shard: int, number: int) -> str:
    return f"{shard}:{number}"


def origin(place: list[int], urls: Sequence[str]) -> dict[str, str]:
    return {"__url__": urls[place[0]], "__key__": key_of(place[0], place[1])}


class Columns:
    """Slices, adds and multiplies like the list of samples that it stands for."""

    __slots__ = ("places", "values")

    def __init__(self, values: dict[str, Any], places: np.ndarray) -> None:
        self.values, self.places = values, places

    def __len__(self) -> int:
        return len(self.places)

    @property
    def nbytes(self) -> int:
        return sum(map(_nbytes, self.values.values()))

    def __getitem__(self, rows: slice) -> Columns:
        return Columns(
            {key: column[rows] for key, column in self.values.items()}, self.places[rows]
        )

    def __add__(self, other: Columns) -> Columns:
        return Columns.concat([self, other])

    def __mul__(self, times: int) -> Columns:
        return Columns.concat([self] * times)

    @staticmethod
    def concat(parts: list[Columns]) -> Columns:
        parts = [part for part in parts if len(part)]
        if len(parts) <= 1:
            return parts[0] if parts else Columns({}, np.empty((0, 4), np.int64))
        layout = parts[0]._layout()
        if any(part._layout() != layout for part in parts[1:]):
            parts = [Columns({WHOLE_SAMPLES: part._rows()}, part.places) for part in parts]
        values = {key: _join([part.values[key] for part in parts]) for key in parts[0].values}
        return Columns(values, np.concatenate([part.places for part in parts]))

    @property
    def is_uneven(self) -> bool:
        """Whether the rows differ in their keys or shapes, so that `batch` does not apply."""
        return WHOLE_SAMPLES in self.values

    def samples(self, urls: Sequence[str]) -> Iterator[tuple[list[int], dict[str, Any]]]:
        for place, row in zip(self.places.tolist(), self._rows(), strict=True):
            yield place, row | origin(place, urls)

    def batch(self, urls: Sequence[str]) -> dict[str, Any]:
        """What `collate` makes of the same samples."""
        batch = {
            key: torch.from_numpy(column) if type(column) is np.ndarray else _collate(column, key)
            for key, column in self.values.items()
        }
        batch["__url__"] = Names(self.places, urls)
        batch["__key__"] = Names(self.places, None)
        return batch

    def _rows(self) -> list[dict[str, Any]]:
        return self.values.get(WHOLE_SAMPLES) or [
            dict(zip(self.values, row, strict=True))
            for row in zip(*self.values.values(), strict=True)
        ]

    def _layout(self) -> dict[str, Any]:
        return {
            key: None if isinstance(column, list) else (column.dtype, column.shape[1:])
            for key, column in self.values.items()
        }


def _collate(column: Any, key: str) -> Any:
    return collate(column, f"[{key!r}]") if isinstance(column, list) else column


def _nbytes(column: Any) -> int:
    if isinstance(column, list):  # the first row stands for all
        return getattr(column[0], "nbytes", 0) * len(column)
    return column.nbytes


def _join(columns: list[Any]) -> Any:
    if isinstance(columns[0], list):
        return [value for column in columns for value in column]
    return torch.cat(columns) if isinstance(columns[0], torch.Tensor) else np.concatenate(columns)


class Names(Sequence[str]):
    """A batch's keys or URLs, which are only spelled out if someone looks."""

    __slots__ = ("_places", "_urls")

    def __new__(cls, places: Any, *urls: Any) -> Any:
        # Lightning, torch and others rebuild any sequence as `type(sequence)(items)`.
        return super().__new__(cls) if urls else list(places)

    def __init__(self, places: np.ndarray, urls: Sequence[str] | dict[int, str] | None) -> None:
        self._places, self._urls = places, urls

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[str]:
        if self._urls is None:
            return (key_of(shard, number) for shard, number in self._places[:, :2].tolist())
        return map(self._urls.__getitem__, self._places[:, 0].tolist())

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return list(Names(self._places[rows], self._urls))
        return next(iter(Names(self._places[[int(rows)]], self._urls)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (list, Names)) and list(self) == list(other)

    def __add__(self, other: Sequence[str]) -> list[str]:
        return [*self, *other]

    def __radd__(self, other: Sequence[str]) -> list[str]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        places, urls = self._places[:, :2], self._urls
        if urls is not None:
            urls = {shard: urls[shard] for shard in set(places[:, 0].tolist())}
        return Names, (places, urls)
