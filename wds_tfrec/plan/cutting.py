"""How large the blocks of a shuffle are."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from .blocks import Blocks
from .runs import NO_RUNS, Runs, places_within, table
from .steps import ceil_div
from .subsets import Subset

_MOST_BLOCKS = 1 << 18  # each pass permutes a list of them
_BLOCKS_A_WINDOW, _LEAST_PLACES = 512, 256
_CHEAP_TO_SKIP = 8 << 10  # bytes from a known offset to the start of a block
# A request to a bucket costs tens of milliseconds, so its blocks are larger, and so is its window.
_REMOTE_BLOCK_BYTES = 256 << 10, 1 << 20
_REMOTE_PLACES, _REMOTE_WINDOW_BYTES = 32, 64 << 20


def blocks_of_records(
    records: np.ndarray,
    strides: np.ndarray,
    record_bytes: np.ndarray,
    subset: Subset | None,
    bytes_of: Callable[[Runs], float],
    *,
    window: int,
    is_local: bool,
    block_bytes: int | None,
    max_bytes: int | None,
) -> Blocks:
    """From each shard's records, the stride of its offsets and its mean record size."""
    items = int((subset.counts if subset else records).sum())
    mean_bytes = max(float(records @ record_bytes) / max(int(records.sum()), 1), 1.0)
    window = min(window, items, int(max_bytes / mean_bytes) if max_bytes else window)
    lengths = np.full(len(records), max(window // _BLOCKS_A_WINDOW, 1))
    if not (is_local or block_bytes):
        nbytes = float(np.clip(items * mean_bytes / _LEAST_PLACES, *_REMOTE_BLOCK_BYTES))
        lengths = np.maximum(lengths, nbytes // record_bytes.clip(1)).astype(np.int64)
    if block_bytes:
        lengths = (block_bytes // record_bytes.clip(1)).clip(1).astype(np.int64)
    lengths = np.maximum(lengths, ceil_div(items, _MOST_BLOCKS))
    is_free = (lengths < strides) & (strides * record_bytes <= _CHEAP_TO_SKIP) & is_local
    lengths = np.where(is_free, lengths, np.maximum(lengths // strides, 1) * strides)
    runs = _runs(records, lengths, subset)
    if is_local:
        return Blocks(runs, bytes_of, 1 if block_bytes else _LEAST_PLACES)
    places = min(_REMOTE_PLACES * items // max(len(runs), 1), items // _REMOTE_PLACES)
    most = int(min(_REMOTE_WINDOW_BYTES, max_bytes or _REMOTE_WINDOW_BYTES) / mean_bytes)
    return Blocks(runs, bytes_of, least_window=max(min(places, most), 1))


def _runs(records: np.ndarray, lengths: np.ndarray, subset: Subset | None) -> Runs:
    """Blocks start at multiples of their length in the shard, since its offsets do."""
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


def blocks_of_items(
    shards: Sequence[tuple[Sequence[int], Sequence[int]]],
    bytes_of: Callable[[Runs], float],
    *,
    window: int,
    is_local: bool,
    block_bytes: int | None,
) -> Blocks:
    """From the items and the offsets of each shard's counted blocks, of which it joins some."""
    total = sum(sum(items) for items, _ in shards)
    least_items = max(min(window, total) // _BLOCKS_A_WINDOW, ceil_div(total, _MOST_BLOCKS))
    stored = sum(offsets[-1] - offsets[0] for _, offsets in shards if offsets)
    if not (is_local or block_bytes):
        block_bytes = int(np.clip(stored / _LEAST_PLACES, *_REMOTE_BLOCK_BYTES))
    parts = [NO_RUNS]
    for shard, (items, offsets) in enumerate(shards):
        edges = np.cumsum([0, *items])
        joined = (
            np.array(offsets[:-1], int) // block_bytes if block_bytes else edges[:-1] // least_items
        )
        edges = np.unique(np.append(edges[np.flatnonzero(np.diff(joined, prepend=-1))], edges[-1]))
        parts.append(table(shard, edges[:-1], np.diff(edges)))
    return Blocks(np.concatenate(parts), bytes_of)
