"""Cuts records into blocks, and runs a chain's head on each to see how many items it gives."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from ..compile.program import Head
from ..compile.recipe import Recipe
from ..engine.blocks import BlockReader
from ..engine.lanes import Lane
from ..engine.shards import Piece
from ..format import Records
from ..format.frames import OVERHEAD
from ..index import Catalog
from ..index.counter import Stop
from ..index.items import COUNT, LENGTH, ShardItems, check_of, kept_as_text, labels_as_text
from ..plan.passes import Pass
from ..plan.runs import UNCOUNTED, Visit
from ..plan.seeds import derive
from ..stages.columns import Columns
from ..stages.feeds import BlockFeed
from ..stages.tally import Tally
from .head import Made, groups_of, make_block, record_numbers
from .records import reader_of

# These decide the rows of `pack` where it counts by itself, which stored states rest on.
_ITEMS_A_BLOCK, _MOST_BLOCKS = 64, 1 << 18
_FIRST_RECORDS, _BYTES_A_BLOCK, _MOST_BYTES_A_BLOCK = 16, 1 << 20, 4 << 20


def seed_in_counting(recipe: Recipe, pass_: Pass, *purpose: object) -> int:
    return derive(recipe.seed, "counting", *purpose)


def count_shard(recipe: Recipe, head: Head, catalog: Catalog, stop: Stop, shard: int) -> ShardItems:
    """Each block takes as many neighbours as should give the items wanted, judging by the last."""
    reader = reader_of(recipe, catalog)
    blocks, starts, end = _Blocks(recipe, head, stop), list[list[int]](), [0, 0]
    with stop.closing(reader):
        feed = BlockFeed(blocks.sound(Lane(reader, [_whole(catalog, shard)])), Records.concat)
        records = _take(feed, _FIRST_RECORDS, _BYTES_A_BLOCK // 4)
        while len(records):
            made = blocks.make(records)
            each, most = max(len(made.items), 1) / len(records), _BYTES_A_BLOCK
            if head.least_items:  # the limit only keeps very long documents apart
                most = max(int(2 * blocks.wanted / each * records.nbytes / len(records)), most)
                most = UNCOUNTED if head.mark.is_as_released else most
            if len(made.items) < head.least_items and feed.ready():
                more = min(int(blocks.wanted / each), 64 * len(records)) - len(records)
                records = Records.concat([records, _take(feed, more, most)])
                continue
            blocks.add(made, records)
            first, last = records[:1].places()[0].tolist(), records[-1:].places()[0].tolist()
            starts.append(first[1:3])
            end = [last[1] + 1, last[2] + last[3] + OVERHEAD]
            # Blocks grow along the shards of a large dataset, so that the file stays small.
            grown = blocks.total * len(catalog.urls) // _MOST_BLOCKS
            if grown > blocks.wanted and most != UNCOUNTED:
                most = most * grown // blocks.wanted if head.least_items else _MOST_BYTES_A_BLOCK
            count = min(int(max(blocks.wanted, grown) / each), 4 * len(records))
            records = _take(feed, count, most)
    stop.check()  # a reader that is closed just ends
    numbers, offsets = map(list, zip(*starts, end, strict=True))
    return blocks.counted(numbers, offsets, reader.inflates)


def count_part(
    recipe: Recipe, head: Head, reader: BlockReader, stop: Stop, extents: np.ndarray, least: float
) -> ShardItems:
    """Each block takes the next extents: `least` bytes, or as many as its items need."""
    blocks, tables, nbytes = _Blocks(recipe, head, stop), list[np.ndarray](), least
    while len(extents):
        ends = extents[:, LENGTH].cumsum()
        size = int(ends.searchsorted(nbytes)) + 1
        if size >= len(extents) or ends[-1] - ends[size - 1] < nbytes / 2:  # too little is left
            size = len(extents)
        pieces = reader.read_scattered(extents[:size])
        records = Records.concat([piece for piece in pieces if isinstance(piece, Records)])
        for error in (piece for piece in pieces if isinstance(piece, OSError)):
            raise error  # or the block would grow in vain
        made, taken = blocks.make(records), int(ends[size - 1])
        nbytes = max(min(blocks.wanted * taken / max(len(made.items), 1), 8 * taken), least)
        if len(made.items) >= head.least_items or size == len(extents):
            list(blocks.sound(pieces))  # only now, so that the handler meets damage once
            blocks.add(made, records)
            tables.append(extents[:size])
            extents = extents[size:]
    numbers, offsets = (
        list(accumulate((int(table[:, column].sum()) for table in tables), initial=0))
        for column in (COUNT, LENGTH)
    )
    counted = blocks.counted(numbers, offsets, reader.fetcher.inflates)
    return counted._replace(extents=[table.ravel().tolist() for table in tables])


class _Blocks:
    """Adds up what the blocks of one shard or part have given."""

    def __init__(self, recipe: Recipe, head: Head, stop: Stop) -> None:
        self._recipe, self._head, self._stop = recipe, head, stop
        self.wanted, self.total = max(head.least_items * 3 // 2, _ITEMS_A_BLOCK), 0  # items
        self._items, self._nbytes, self._left_out = list[int](), 0, Counter[str]()
        self._kept, self._checks = list[np.ndarray](), list[int]()
        self._labels = list[np.ndarray]()
        self._tally = Tally(warnings.warn, recipe.max_skips)

    def sound(self, pieces: Iterable[Piece]) -> Iterator[Records]:
        """Takes damage to the handler."""
        for piece in pieces:
            if isinstance(piece, OSError):  # it may pass, and would leave a wrong count for good
                raise piece
            if isinstance(piece, Exception) and not self._tally.handle(self._recipe.handler, piece):
                raise piece
            if isinstance(piece, Records):
                yield piece

    def make(self, records: Records) -> Made:
        self._stop.check()
        recipe, seed_for = self._recipe, partial(seed_in_counting, self._recipe)
        return make_block(recipe, self._head, [records], Pass(), recipe.catalog.names, seed_for)

    def add(self, made: Made, records: Records) -> None:
        items, tally = made
        self._tally.add_block(tally)
        if not len(items):
            self._left_out += tally.losses
        if self._head.is_filter:
            self._kept.append(record_numbers(items))
            self._checks.append(check_of(records))
        if self._head.groups:
            self._labels.append(groups_of(items))
        self._items.append(len(items))
        self.total += len(items)
        self._nbytes += _memory(items, records.nbytes)

    def counted(self, records: list[int], offsets: list[int], are_inflated: bool) -> ShardItems:
        item_bytes, left_out = self._nbytes // (self.total or 1), dict(self._left_out) or None
        counted = ShardItems(records, offsets, self._items, item_bytes, left_out)
        if are_inflated:
            counted = counted._replace(offsets=[], inflated=offsets)
        if self._head.groups:
            counted = counted._replace(groups=labels_as_text(self._labels))
        # A handler must meet each error again when it is read, so then the head must run.
        if self._kept and not self._tally.counts["counted_skips"]:
            kept = kept_as_text(records, np.concatenate(self._kept))
            return counted._replace(kept=kept, checks=self._checks)
        return counted


def _whole(catalog: Catalog, shard: int) -> Visit:
    if catalog.subset:
        return Visit(shard, range(catalog.subset.counts[shard]))
    return Visit(shard, range(catalog.indexes[shard].records if catalog.indexes else UNCOUNTED))


def _take(feed: BlockFeed, count: int, most_bytes: int) -> Records:
    """At least one record, and none after the one that brings them to `most_bytes`."""
    if most_bytes == UNCOUNTED:
        return feed.take(max(count, 1))
    parts, count = [], max(count, 1)
    while count and most_bytes > 0 and feed.ready():
        sizes = np.cumsum(feed.peek(count).places()[:, 3])
        parts.append(feed.take(min(int(np.searchsorted(sizes, most_bytes)) + 1, len(sizes))))
        count, most_bytes = count - len(parts[-1]), most_bytes - parts[-1].nbytes
    return Records.concat(parts)


def _memory(items: Any, stored: int) -> int:
    """The first item stands for all. Those that share their record's bytes take no more than it."""
    if isinstance(items, Columns):
        return items.nbytes if len(items) else 0
    return stored + len(items) * _array_bytes(items[0][1]) if len(items) else 0


def _array_bytes(value: Any) -> int:
    if isinstance(value, (Mapping, list, tuple)):
        return sum(map(_array_bytes, value.values() if isinstance(value, Mapping) else value))
    return getattr(value, "nbytes", 0)
