"""One source as the old plan saw it: its blocks, its buffers, and what told it from others."""

from __future__ import annotations

import hashlib
from contextlib import closing, suppress
from itertools import islice
from math import ceil
from typing import NamedTuple

import numpy as np

from ...compile.compiler import compile_recipe
from ...dataset.counting import item_counts
from ...engine.shards import ShardReader
from ...errors import DataError
from ...forking import cached_property
from ...format import Records
from ...index.items import ItemCounts
from ...plan.runs import COUNT, UNCOUNTED, Runs, Visit
from ...plan.seeds import derive
from ...stages.tally import is_strict
from ...verbs.shuffle import Shuffle
from ..refusing import refuse
from .blocks import Blocks, blocks_of_items, blocks_of_records
from .chain import OldChain
from .legs import Place
from .lines import permutation, table

_LEAST_SHARED_WINDOW = 16
_MOST_REMOTE_LANES = 8


class Buffer(NamedTuple):
    """What a consumer could hold in order to shuffle."""

    window: int = 1
    lanes: int = 1
    max_bytes: int | None = None
    item_bytes: float = 0  # where known and needed, the mean

    def part(self, share: float) -> Buffer:
        window = max(ceil(self.window * share), min(self.window, _LEAST_SHARED_WINDOW))
        max_bytes = self.max_bytes and max(int(self.max_bytes * share), 1)
        return Buffer(window, max(ceil(self.lanes * share), 1), max_bytes, self.item_bytes)

    @property
    def items(self) -> int:
        """The window that is expected to fit."""
        if not (self.max_bytes and self.item_bytes):
            return self.window
        return max(min(self.window, int(self.max_bytes / self.item_bytes)), 1)


class OldSource:
    """It counts and looks at the data only when it is asked."""

    def __init__(
        self, name: str | int, chain: OldChain, mix: OldChain | None, *, may_seek: bool
    ) -> None:
        self.name, self.chain, self.recipe, self._mix = name, chain, chain.recipe, mix
        self.key = f"#{name}" if isinstance(name, int) else name  # in a state
        self.title = f"the source {name!r}" if mix else "the dataset"
        self.seed = derive(self.recipe.seed, name) if mix else self.recipe.seed
        self.shuffles_shards = chain.shuffles_shards
        if mix and self.recipe.shardshuffle is None:
            self.shuffles_shards |= mix.shuffles_shards
        self._chains = [chain, mix] if mix else [chain]
        shuffles = [each.buffer for each in self._chains if each.buffer]
        self._shuffle = max(shuffles, key=lambda shuffle: shuffle.size, default=None)
        may_seek &= chain.by_records and not self.recipe.interleave
        self._may_seek = may_seek and self.shuffles_shards and bool(shuffles)

    @cached_property
    def items(self) -> ItemCounts | None:
        head = compile_recipe(self.recipe).head
        return head and item_counts(self.recipe, head)

    @cached_property
    def counts(self) -> np.ndarray:
        """Of each shard."""
        if self.items:
            return self.items.counts
        strict, limit = is_strict(self.recipe.handler), self.recipe.max_record_size
        catalog = self.recipe.catalog
        return catalog.count(strict=strict, max_record_size=limit, to_seek=self._had_offsets)

    @property
    def _had_offsets(self) -> bool:
        """Given counts got offsets only on a disk, and a compressed shard never had any."""
        catalog = self.recipe.catalog
        has_some = any(extent.offsets for extent in catalog.given)
        if not self._may_seek or (catalog.lacks_offsets and (has_some or not catalog.is_on_disk)):
            return False
        with suppress(OSError, DataError):
            return not catalog.is_compressed
        return True

    @property
    def size(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def blocks(self) -> Blocks | None:
        """None where a shuffle made do with lanes."""
        catalog, shuffle = self.recipe.catalog, self._shuffle
        if not (self._may_seek and shuffle and self.size):
            return None
        if self.items:
            return blocks_of_items(catalog, self.items, self._window(shuffle), shuffle.block_bytes)
        return blocks_of_records(catalog, shuffle) if self._had_offsets else None

    def runs(self, seed: int) -> Runs:
        """The blocks or the shards of one pass."""
        runs = self.blocks.runs if self.blocks else table(range(len(self.counts)), 0, self.counts)
        return runs[permutation(seed, len(runs))] if self.shuffles_shards else runs

    @property
    def is_limited_in_bytes(self) -> bool:
        """If so, only reading tells where its windows ended."""
        limits = [each.window.max_bytes for each in self._chains if each.window]
        return any(limits) and not (self.blocks or self.items) and bool(self.size)

    def buffer(self, share: float, is_in_step: bool) -> Buffer:
        """Its own, or its part of the mix's if that is no smaller."""
        own = self._buffer(self.chain, is_in_step)
        shared = self._mix and self._buffer(self._mix, is_in_step).part(share)
        return shared if shared and shared.window >= own.window else own

    @property
    def data(self) -> str:
        """What told it from other sources."""
        return f"{derive(self.recipe.catalog.fingerprint, self.recipe.seed):016x}"

    def check_data(self, place: Place) -> None:
        if place.data != self.data:
            refuse(
                f"{self.title} has other data or another seed now. A new source needs a new name"
            )

    @cached_property
    def line(self) -> str:
        """All else that gave a position on its line a meaning."""
        blocks, items = self.blocks, self.items
        sizes = blocks.runs[:, COUNT] if blocks else self.counts
        facts = [
            self.shuffles_shards,
            self._mix and self.chain.describe(2),
            [(c.buffer.describe(), self._window(c.buffer)) for c in self._chains if c.buffer],
            [(each.window is None, each.lanes) for each in self._chains if not blocks],
            items and (self.chain.made_by, derive([(s.records, s.items) for s in items.shards])),
            hashlib.blake2b(sizes.astype("<i8").tobytes(), digest_size=8).hexdigest(),
        ]
        return f"{derive(facts):016x}"

    def _buffer(self, chain: OldChain, is_in_step: bool) -> Buffer:
        shuffle = chain.buffer if self.blocks else chain.window
        most = chain.lanes if self.recipe.catalog.is_local else _MOST_REMOTE_LANES
        lanes = self.recipe.interleave or min(chain.lanes, most)
        if shuffle is None:
            return Buffer(lanes=lanes)
        buffer = Buffer(self._window(shuffle), lanes, shuffle.max_bytes)
        if not shuffle.max_bytes or (is_in_step and not self.items):
            return buffer
        buffer = buffer._replace(item_bytes=self._item_bytes)
        if self.items and not self.blocks:  # only records know their own size
            return Buffer(buffer.items, max(min(lanes, buffer.items // 256), 1))
        return buffer

    def _window(self, shuffle: Shuffle) -> int:
        """A shuffle that was written before the items were made held that many records' items."""
        if not (self.items and self.chain.window_holds_records and shuffle is self.chain.window):
            return shuffle.size
        records = sum(shard.records[-1] - shard.records[0] for shard in self.items.shards)
        return shuffle.size * max(round(self.size / (records or 1)), 1)

    @cached_property
    def _item_bytes(self) -> float:
        if self.blocks:
            return self.blocks.bytes_of(self.blocks.runs) / self.size
        if self.items:
            return max(shard.item_bytes for shard in self.items.shards)
        catalog = self.recipe.catalog
        with closing(ShardReader(catalog.uncounted())) as reader:
            visits = [Visit(shard, range(UNCOUNTED)) for shard in range(len(catalog.urls))]
            pieces = (p for visit in visits for p in islice(reader.start(visit), 1))
            first = next((piece for piece in pieces if isinstance(piece, Records)), None)
        return first[:1].nbytes if first else 0
