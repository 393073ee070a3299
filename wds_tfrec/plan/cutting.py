"""How large the blocks of a shuffle are, and how many of them make a buffer and a window.

A buffer should hold records from some 256 places. On a disk, a small read is cheap, so blocks are
made small enough for that. In a store each block costs a request, and in a compressed shard a
restart point. There speed, mixing and memory trade against each other, and memory yields.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .bundles import MOST_BUNDLES
from .order import Order
from .runs import NO_RUNS, Runs, table
from .steps import ceil_div
from .subsets import Subset

_PLACES, _BLOCKS_A_BUFFER = 256, 512
_CHEAP_TO_SKIP = 8 << 10  # bytes from a known offset to the start of a block
_LEAST_BYTES, _INFLATED_BYTES, _REQUEST_BYTES = 8 << 10, 128 << 10, 1 << 20  # of a block
_BUFFERS_OF_A_RANK = 256 << 20  # in bytes; a lone consumer holds one while it fills another
_SMALL_DATA = 256 << 20  # on a disk, it may be inflated several times
_READ_BY_A_RESUME, _BUFFERS_OF_A_RESUME = 64 << 20, 6  # whichever is more


class Data(NamedTuple):
    """What the sizes depend on. Bytes are counted after inflating."""

    items: int
    item_bytes: float
    is_local: bool
    point_bytes: float = 0  # from one restart point to the next, if it is compressed

    @property
    def has_cheap_reads(self) -> bool:
        return self.is_local and not self.point_bytes

    @property
    def is_cheap_to_inflate(self) -> bool:
        """If so, a block may start between two restart points."""
        return self.is_local and self.items * self.item_bytes <= _SMALL_DATA


def block_size(data: Data, buffer: int, ranks: int, quota: int, max_bytes: int) -> tuple[int, int]:
    """An order's `block` and `block_bytes`. `quota` is a rank's items in a short epoch, or 0."""
    if data.has_cheap_reads:
        return max(min(buffer, data.items) // _BLOCKS_A_BUFFER, 1), 0
    # A window can't be larger than what a rank takes in an epoch.
    share = min(data.items // ranks, quota or data.items)
    usual = _INFLATED_BYTES if data.is_local else _REQUEST_BYTES
    most = np.clip(max_bytes // _PLACES, usual // 4, usual) if max_bytes else usual
    nbytes = np.clip(share * data.item_bytes / _PLACES, _LEAST_BYTES, most)
    if share * data.item_bytes > data.point_bytes * _PLACES / 2:  # they lie close enough
        nbytes = max(nbytes, data.point_bytes)
    return max(min(buffer, share) // _BLOCKS_A_BUFFER, 1), int(nbytes)


def least_buffer(data: Data, block: int, workers: int, max_bytes: int) -> int:
    """That mixes blocks of so many items, where smaller ones would cost too much."""
    nbytes = min(_BUFFERS_OF_A_RANK / max(workers, 2), max_bytes or np.inf)
    return min(_PLACES * block, int(nbytes / max(data.item_bytes, 1)), data.items)


def spread_window(data: Data, buffer: int, block: int) -> int:
    """A window of several buffers, each of which takes a slice of every block.

    So each reaches many places, though offsets lie far apart. But a resume must read each block
    up to its slice.
    """
    buffers = (min(_PLACES, buffer) - 1) * block // buffer + 1
    affordable = int(_READ_BY_A_RESUME / max(buffer * data.item_bytes, 1))
    return buffer * min(buffers, max(affordable, _BUFFERS_OF_A_RESUME))


class Shards(NamedTuple):
    """Each has an entry for each shard."""

    records: np.ndarray
    record_bytes: np.ndarray  # the mean
    strides: np.ndarray  # the records from one offset to the next
    point_strides: np.ndarray  # and from one restart point to the next; 0 in a plain shard


class RecordBlocks:
    """Each starts where a reader can start, so at a multiple of its length in its shard."""

    def __init__(self, order: Order, data: Data, shards: Shards, subset: Subset | None) -> None:
        self._lengths, self._subset = _lengths(order, data, shards), subset
        starts, self._stops = np.zeros_like(shards.records), shards.records
        if subset:
            numbers, counts = np.arange(len(starts)), subset.counts
            starts = np.where(counts > 0, subset.record_numbers(numbers, starts), 0)
            self._stops = np.where(counts > 0, subset.record_numbers(numbers, counts - 1) + 1, 0)
        stop_blocks = ceil_div(self._stops, self._lengths)
        self._ends = np.cumsum(stop_blocks - starts // self._lengths)
        self._shifts = stop_blocks - self._ends  # from a block's number to that in its shard

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, numbers: np.ndarray) -> Runs:
        shards = self._ends.searchsorted(numbers, side="right")
        firsts = (numbers + self._shifts[shards]) * self._lengths[shards]
        ends = np.minimum(firsts + self._lengths[shards], self._stops[shards])
        if subset := self._subset:
            firsts, ends = (subset.members_before(shards, each) for each in (firsts, ends))
        return table(shards, firsts, ends - firsts)


def _lengths(order: Order, data: Data, shards: Shards) -> np.ndarray:
    """Of each shard's blocks, in records."""
    records, record_bytes, strides, point_strides = shards
    lengths = np.maximum(order.block_bytes // record_bytes.clip(1), order.block).astype(np.int64)
    is_between_points = (2 * lengths <= point_strides) & data.is_cheap_to_inflate
    units = np.where(is_between_points, strides, np.maximum(strides, point_strides))
    is_free = (lengths < units) & (units * record_bytes <= _CHEAP_TO_SKIP) & data.has_cheap_reads
    shortest = np.minimum(ceil_div(int(records.sum()), MOST_BUNDLES), units)
    return np.where(is_free, np.maximum(lengths, shortest), np.maximum(lengths // units, 1) * units)


def blocks_of_items(order: Order, shards: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Runs:
    """From the items and the offsets of each shard's counted blocks, of which it joins some."""
    parts = [NO_RUNS]
    for shard, (items, offsets) in enumerate(shards):
        edges = np.cumsum([0, *items])
        joined = edges[:-1] // order.block
        if order.block_bytes:
            joined = np.array(offsets[:-1], int) // order.block_bytes
        edges = np.unique(np.append(edges[np.flatnonzero(np.diff(joined, prepend=-1))], edges[-1]))
        parts.append(table(shard, edges[:-1], np.diff(edges)))
    return np.concatenate(parts)
