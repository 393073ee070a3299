"""One source of a schedule: how many items it has, and how they can be reached."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import numpy as np

from ..format import Records
from ..manifest.items import ItemCounts
from ..manifest.marks import Marks
from ..plan.blocks import Blocks
from ..plan.cutting import blocks_of_items, blocks_of_records
from ..plan.runs import COUNT, FIRST, SHARD, UNCOUNTED, Runs, Visit
from ..plan.seeds import derive, digest_of
from ..plan.sharing import Buffer
from ..plan.subsets import Subset
from ..reading.shards import ShardReader
from ..stages.tally import is_strict
from ..verbs.shuffle import Shuffle
from .counting import item_counts
from .program import Program


class Stock:
    """It counts and looks at the data only when it is asked."""

    def __init__(
        self,
        name: str | int,
        program: Program,
        *,
        mix: Program | None = None,
        first_shard: int = 0,
        keeps_to_lanes: bool = False,
    ) -> None:
        self.name, self.program, self.recipe = name, program, program.recipe
        self.first_shard, self._mix = first_shard, mix
        self.seed = derive(self.recipe.seed, name) if mix else self.recipe.seed
        self.shuffles_shards = program.shuffles_shards
        if mix and self.recipe.shardshuffle is None:
            self.shuffles_shards |= mix.shuffles_shards
        shuffles = [each.buffer for each in (program, mix) if each and each.buffer]
        self._shuffle = max(shuffles, key=lambda shuffle: shuffle.size, default=None)
        self._may_seek = bool(self._shuffle and self.shuffles_shards and self.recipe.by_records)
        self._may_seek &= not (keeps_to_lanes or self.recipe.interleave)

    @property
    def key(self) -> str:
        """Its name in a state."""
        return f"#{self.name}" if isinstance(self.name, int) else self.name

    @cached_property
    def items(self) -> ItemCounts | None:
        return self.program.head and item_counts(self.recipe, self.program.head)

    @cached_property
    def counts(self) -> np.ndarray:
        """Of each shard."""
        if self.items:
            return self.items.counts
        strict, limit = is_strict(self.recipe.handler), self.recipe.max_record_size
        catalog = self.recipe.catalog
        return catalog.count(strict=strict, max_record_size=limit, to_seek=self._may_seek)

    @property
    def size(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def blocks(self) -> Blocks | None:
        """None where a shuffle must make do with lanes."""
        if not (self._may_seek and self._shuffle and self.size):
            return None
        cuts, key = (
            self.recipe.catalog.cuts,
            (self._shuffle, self._window(self._shuffle), self.items),
        )
        if key not in cuts:
            cuts[key] = self._cut(self._shuffle)
        return cuts[key]

    def _cut(self, shuffle: Shuffle) -> Blocks | None:
        catalog = self.recipe.catalog
        window, block_bytes = self._window(shuffle), shuffle.block_bytes
        if items := self.items:
            if catalog.has_pipes or any(s.items and not s.offsets for s in items.shards):
                return None
            return blocks_of_items(
                [(s.items, s.offsets) for s in items.shards],
                partial(_bytes_of_items, np.array([shard.item_bytes for shard in items.shards])),
                window=window,
                is_local=catalog.is_local,
                block_bytes=block_bytes,
            )
        if (marks := catalog.marks) is None:
            return None
        return blocks_of_records(
            marks.records,
            marks.strides,
            marks.record_bytes,
            catalog.subset,
            partial(_bytes_of_records, marks, catalog.subset),
            window=window,
            is_local=catalog.is_local,
            block_bytes=block_bytes,
            max_bytes=shuffle.max_bytes,
        )

    def buffers(self, is_released: bool) -> tuple[Buffer, Buffer | None]:
        """Its own, and the one that it shares with the other sources of a mix."""
        own = self._buffer(self.program, is_released)
        return own, self._buffer(self._mix, is_released) if self._mix else None

    @cached_property
    def data(self) -> str:
        """What tells it from other sources."""
        return f"{derive(self.recipe.catalog.fingerprint, self.recipe.seed):016x}"

    @cached_property
    def line(self) -> str:
        """All else that gives a position on its line a meaning."""
        blocks, head = self.blocks, self.program.head
        programs = [each for each in (self.program, self._mix) if each]
        facts = [
            self.shuffles_shards,
            self._mix and self.program.describe_order(2),
            [
                (each.buffer.describe(), self._window(each.buffer))
                for each in programs
                if each.buffer
            ],
            [(each.window is None, each.lanes) for each in programs if not blocks],
            head and (head.made_by, self.items and self.items.digest),
            blocks.digest if blocks else digest_of(self.counts),
        ]
        return f"{derive(facts):016x}"

    def _buffer(self, program: Program, is_released: bool) -> Buffer:
        # A later shuffle mixes by itself what lanes give, but blocks need a window to be cut by.
        shuffle = program.buffer if self.blocks else program.window
        lanes = program.lanes if self.recipe.catalog.is_local else min(program.lanes, 8)
        lanes = self.recipe.interleave or lanes
        if shuffle is None:
            return Buffer(lanes=lanes)
        buffer = Buffer(self._window(shuffle), lanes, shuffle.max_bytes)
        if not shuffle.max_bytes or (is_released and not self.items):
            return buffer
        buffer = replace(buffer, item_bytes=self._item_bytes)
        if self.items and not self.blocks:  # only records know their own size
            return Buffer(buffer.items, max(min(lanes, buffer.items // 256), 1))
        return buffer

    def _window(self, shuffle: Shuffle) -> int:
        """A shuffle that was written before the items were made holds that many records' items."""
        head = self.program.head
        if not (self.items and head and head.follows_shuffle and shuffle is self.program.window):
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


def _bytes_of_items(item_bytes: np.ndarray, runs: Runs) -> float:
    return float(item_bytes[runs[:, SHARD]] @ runs[:, COUNT])


def _bytes_of_records(marks: Marks, subset: Subset | None, runs: Runs) -> float:
    shards, firsts, lasts = runs[:, SHARD], runs[:, FIRST], runs[:, FIRST] + runs[:, COUNT] - 1
    if subset:
        firsts, lasts = subset.record_numbers(shards, firsts), subset.record_numbers(shards, lasts)
    spanned = marks.offsets_near(shards, lasts + 1) - marks.offsets_near(shards, firsts)
    return float(np.sum(spanned * (runs[:, COUNT] / (lasts + 1 - firsts))))
