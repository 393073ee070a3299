"""Deals the extents of a dataset out at random, for blocks whose records come from all over it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..plan.runs import places_within
from ..plan.seeds import permutation
from ..plan.steps import ceil_div
from .catalog import Catalog
from .items import COUNT, FIRST, LENGTH, SHARD

_PLACES, _MOST_BLOCK_BYTES = 128, 32 << 20  # of a block
_DISK_BYTES, _REQUEST_BYTES = 16 << 10, 128 << 10  # of an extent, at least, unless data is small
_EXTENTS_OF_SMALL_DATA = 1024
_PART_BYTES, _BLOCKS_A_PART, _MOST_PARTS = 16 << 20, 4, 4096


class Scattering(NamedTuple):
    """What a `shuffle` before `pack` asks for."""

    seed: int
    max_bytes: int | None
    extent_bytes: int | None


class Parts(NamedTuple):
    extents: list[np.ndarray]  # of each part, in the order in which its blocks take them
    block_bytes: float


def scattered(catalog: Catalog, scattering: Scattering) -> Parts:
    """It needs the catalog's marks, and some records."""
    extents = _extents(catalog, scattering.extent_bytes)
    extents = extents[permutation(scattering.seed, len(extents))]
    nbytes = int(extents[:, LENGTH].sum())
    most = min(_MOST_BLOCK_BYTES, (scattering.max_bytes or np.inf) / 4)
    block_bytes = min(_PLACES * nbytes / len(extents), most)
    parts = min(nbytes // max(_PART_BYTES, _BLOCKS_A_PART * block_bytes), _MOST_PARTS, len(extents))
    return Parts(np.array_split(extents, max(int(parts), 1)), block_bytes)


def _extents(catalog: Catalog, wanted_bytes: int | None) -> np.ndarray:
    """Each starts and ends where a reader can. They cover the catalog, in the stored order."""
    marks, subset = catalog.marks, catalog.subset
    assert marks and catalog.indexes
    used = subset.counts if subset else marks.records
    usual = _DISK_BYTES if catalog.is_local else _REQUEST_BYTES
    wanted = wanted_bytes or min(usual, used @ marks.record_bytes / _EXTENTS_OF_SMALL_DATA)
    units = np.maximum(marks.strides, marks.point_strides)
    lengths = (wanted // (units * marks.record_bytes).clip(1)).clip(1).astype(np.int64) * units
    each = ceil_div(marks.records, lengths) * (used > 0)
    shards = np.repeat(np.arange(len(each)), each)
    firsts = places_within(each) * lengths[shards]
    stops = np.minimum(firsts + lengths[shards], marks.records[shards])
    offsets, ends = marks.before(shards, firsts)[1], marks.offsets_near(shards, stops)
    are_last = stops == marks.records[shards]
    known_ends = np.array([shard.end or 0 for shard in catalog.indexes])[shards]
    ends = np.where(are_last & (known_ends > 0), known_ends, ends)
    columns = shards, firsts, stops - firsts, offsets, (ends - offsets).clip(1), are_last
    extents = np.stack(columns, axis=1, dtype=np.int64)
    if subset is None:
        return extents
    shards, firsts, counts = extents[:, [SHARD, FIRST, COUNT]].T
    before, after = (subset.members_before(shards, at) for at in (firsts, firsts + counts))
    return extents[after > before]
