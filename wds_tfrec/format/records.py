"""Encoded records as a table of spans, with no Python object for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import overload

import numpy as np

from .core import loops
from .frames import OVERHEAD
from .recycling import empty

# A row says where a record lies in its shard, and where its payload lies in a chunk.
SHARD, NUMBER, OFFSET, SIZE, CHUNK, START = range(WIDTH := 6)
Chunk = bytes | np.ndarray

LEAD = 16  # unused bytes at the start of an array, as the parser's loads may begin before a payload
_LARGE = 32 << 10  # for such a record, an object of its own costs nothing worth saving
_BYTE = np.dtype(np.uint8)


class Records:
    """An immutable sequence of payloads. A chunk is freed once no `Records` has a row in it."""

    __slots__ = ("_nbytes", "chunks", "table")

    def __init__(self, table: np.ndarray, chunks: list[Chunk]) -> None:
        self.table, self.chunks, self._nbytes = table, chunks, -1

    @classmethod
    def of(cls, payloads: list[bytes], shard: int = 0, number: int = 0, offset: int = 0) -> Records:
        """Payloads that follow each other in a shard, from the given place on."""
        rows = []
        for place, payload in enumerate(payloads):
            rows.append((shard, number + place, offset, len(payload), place, 0))
            offset += len(payload) + OVERHEAD
        return cls(np.array(rows, np.int64).reshape(-1, WIDTH), list(payloads))

    @staticmethod
    def concat(parts: Sequence[Records]) -> Records:
        if len(parts) <= 1:
            return parts[0] if parts else Records.of([])
        table, chunks, start = np.empty((sum(map(len, parts)), WIDTH), np.int64), list[Chunk](), 0
        for part in parts:
            stop = start + len(part.table)
            loops.copy_table(part.table, part.chunks, table[start:stop], chunks)
            start = stop
        return Records(table, chunks)

    def take(self, places: np.ndarray) -> Records:
        table, chunks = np.empty((len(places), WIDTH), np.int64), list[Chunk]()
        places = np.ascontiguousarray(places, np.int64)
        loops.copy_table(self.table, self.chunks, table, chunks, places)
        return Records(table, chunks)

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[bytes]:
        step = max(len(self) * (1 << 18) // max(self.nbytes, 1), 1)  # few are held twice at a time
        for start in range(0, len(self), step):
            yield from loops.payloads(self[start : start + step])

    @overload
    def __getitem__(self, rows: int) -> bytes: ...
    @overload
    def __getitem__(self, rows: slice) -> Records: ...
    def __getitem__(self, rows: int | slice) -> bytes | Records:
        if rows == slice(0, len(self.table)):
            return self
        if isinstance(rows, slice):
            return Records(np.ascontiguousarray(self.table[rows]), self.chunks)
        return loops.payloads(Records(self.table[rows][None], self.chunks))[0]

    @property
    def nbytes(self) -> int:
        if self._nbytes < 0:
            self._nbytes = loops.payload_bytes(self.table)
        return self._nbytes

    @property
    def held_bytes(self) -> int:
        return sum(map(len, self.chunks))

    @property
    def are_apart(self) -> bool:
        """Whether each has a chunk of its own, so that memory is freed record by record."""
        return len(self.chunks) >= len(self)

    def places(self) -> np.ndarray:
        """One row for each record: shard, number, offset of the frame, payload size."""
        return self.table[:, :CHUNK]

    def compacted(self) -> Records:
        """Large records get a chunk each, and small ones leave chunks of which they use little."""
        nbytes, count = self.nbytes, len(self)
        are_large = nbytes >= _LARGE * count
        if not are_large and 2 * (nbytes + OVERHEAD * count) >= self.held_bytes:
            return self
        table, payloads = self.table.copy(), loops.payloads(self)
        if are_large:
            table[:, CHUNK], table[:, START] = np.arange(count), 0
            return Records(table, list(payloads))
        table[:, CHUNK], table[:, START] = 0, np.cumsum(table[:, SIZE]) - table[:, SIZE]
        return Records(table, [b"".join(payloads)])


def new_chunk(size: int) -> np.ndarray:
    """With room for so many bytes after `LEAD`."""
    return empty((LEAD + size,), _BYTE)
