"""How large the blocks of a shuffle are, and how many of them make a window."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .order import Order
from .runs import NO_RUNS, Runs, places_within, table
from .steps import ceil_div
from .subsets import Subset

_MOST_BLOCKS = 1 << 18  # each pass permutes a list of them
_BLOCKS_A_BUFFER, _LEAST_PLACES = 512, 256
_CHEAP_TO_SKIP = 8 << 10  # bytes from a known offset to the start of a block
# A request to a bucket costs tens of milliseconds, so its blocks are larger, and so is its buffer.
_REMOTE_BLOCK_BYTES = 256 << 10, 1 << 20
_REMOTE_PLACES, _REMOTE_BUFFER_BYTES = 32, 64 << 20


def block_size(
    items: int, stored: float, buffer: int, block_bytes: int | None, is_local: bool
) -> tuple[int, int]:
    """An order's `block` and `block_bytes`, for so many items that take so many bytes."""
    least = ceil_div(items, _MOST_BLOCKS)
    if block_bytes:
        return least, block_bytes
    remote = 0 if is_local else int(np.clip(stored / _LEAST_PLACES, *_REMOTE_BLOCK_BYTES))
    return max(min(buffer, items) // _BLOCKS_A_BUFFER, least), remote


def spread_window(buffer: int, block: int) -> int:
    """A window of several buffers, so that each reads from many places. Small reads are cheap."""
    return buffer * ((min(_LEAST_PLACES, buffer) - 1) * block // buffer + 1)


def remote_buffer(items: int, blocks: int, item_bytes: float, max_bytes: int | None) -> int:
    """The least buffer that holds enough blocks of a store's records to mix them."""
    places = min(_REMOTE_PLACES * items // blocks, items // _REMOTE_PLACES)
    return min(places, int(min(_REMOTE_BUFFER_BYTES, max_bytes or np.inf) / max(item_bytes, 1)))


def blocks_of_records(
    order: Order,
    records: np.ndarray,
    strides: np.ndarray,
    record_bytes: np.ndarray,
    subset: Subset | None,
    is_local: bool,
) -> Runs:
    """From each shard's records, the stride of its offsets and its mean record size."""
    lengths = np.maximum(order.block_bytes // record_bytes.clip(1), order.block).astype(np.int64)
    is_free = (lengths < strides) & (strides * record_bytes <= _CHEAP_TO_SKIP) & is_local
    lengths = np.where(is_free, lengths, np.maximum(lengths // strides, 1) * strides)
    # Blocks start at multiples of their length in the shard, since its offsets do.
    starts, stops = np.zeros_like(records), records
    if subset:
        shards, counts = np.arange(len(records)), subset.counts
        starts = np.where(counts > 0, subset.record_numbers(shards, starts), 0)
        stops = np.where(counts > 0, subset.record_numbers(shards, counts - 1) + 1, 0)
    each = ceil_div(stops, lengths) - starts // lengths
    shards = np.repeat(np.arange(len(records)), each)
    firsts = (places_within(each) + (starts // lengths)[shards]) * lengths[shards]
    ends = np.minimum(firsts + lengths[shards], stops[shards])
    if subset:
        firsts, ends = subset.members_before(shards, firsts), subset.members_before(shards, ends)
    return table(shards, firsts, ends - firsts)[ends > firsts]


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
