"""Encoded records as a table of spans, with no Python object for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, compress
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
        table = np.concatenate([part.table for part in parts])
        firsts = [*accumulate((len(part.chunks) for part in parts[:-1]), initial=0)]
        table[:, CHUNK] += np.array(firsts).repeat([len(part.table) for part in parts])
        return _with_used_chunks(table, [chunk for part in parts for chunk in part.chunks])

    def take(self, places: np.ndarray) -> Records:
        return _with_used_chunks(self.table.take(places, axis=0), self.chunks)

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
            self._nbytes = int(np.add.reduce(self.table[:, SIZE]))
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


def _with_used_chunks(table: np.ndarray, chunks: list[Chunk]) -> Records:
    """Changes the table."""
    is_used = np.zeros(len(chunks), bool)
    is_used[table[:, CHUNK]] = True
    if np.count_nonzero(is_used) < len(chunks):
        table[:, CHUNK] = (is_used.cumsum() - 1)[table[:, CHUNK]]
        chunks = list(compress(chunks, is_used.tolist()))
    return Records(table, chunks)
