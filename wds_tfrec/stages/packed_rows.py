"""Packed rows that are planned, and only written out when their values are needed."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..packing import Chunk, written
from .columns import Columns


class PackedRows(Columns):
    """While they are shuffled and mixed they hold only their documents, and nothing is copied."""

    def __init__(self, chunks: np.ndarray, numbers: np.ndarray, origins: np.ndarray) -> None:
        """Each row has its `Chunk`, and its number in that. All chunks have one form."""
        self._chunks, self._numbers, self.origins = chunks, numbers, origins
        self._values: dict[str, Any] | None = None

    @classmethod
    def of(cls, chunk: Chunk, origins: np.ndarray) -> PackedRows:
        return cls(np.full(len(origins), chunk, object), np.arange(len(origins)), origins)

    @property
    def values(self) -> dict[str, Any]:  # type: ignore[override]
        if self._values is None:
            self._values = written(self._chunks.tolist(), self._numbers) if len(self) else {}
        return self._values

    @property
    def nbytes(self) -> int:
        """Once they are written."""
        return self._chunks[0].row_bytes * len(self) if len(self) else 0

    @property
    def is_written(self) -> bool:
        return self._values is not None

    def __getitem__(self, rows: Any) -> Columns:
        if self.is_written:
            return super().__getitem__(rows)
        return PackedRows(self._chunks[rows], self._numbers[rows], self.origins[rows])

    def take(self, places: np.ndarray) -> Columns:
        return super().take(places) if self.is_written else self[places]

    def _joined_without_copying(self, parts: list[Any]) -> Columns | None:
        if any(part.is_written for part in parts):
            return None
        if any(part._chunks[0].form != self._chunks[0].form for part in parts):
            return None
        columns = zip(*((p._chunks, p._numbers, p.origins) for p in parts), strict=True)
        return PackedRows(*map(np.concatenate, columns))
