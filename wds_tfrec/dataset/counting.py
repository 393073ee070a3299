"""Counts the items of a chain's head, block by block."""

from __future__ import annotations

import contextlib
import multiprocessing
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from ..backends.cores import usable_cores
from ..compile.program import Head
from ..compile.recipe import Recipe
from ..engine.lanes import Lane
from ..engine.shards import ShardReader
from ..errors import StaleError
from ..format import Records
from ..format.frames import OVERHEAD
from ..index import Catalog
from ..index.cache import Cache, name_for
from ..index.counter import Job, Stop, Workers, run
from ..index.counts_file import CountsFile, describe_counts
from ..index.items import ItemCounts, ShardItems
from ..index.versions import stamps_of
from ..plan.passes import Pass
from ..plan.runs import UNCOUNTED, Visit
from ..plan.seeds import derive
from ..stages.columns import Columns
from ..stages.feeds import BlockFeed
from ..stages.tally import Tally, is_strict
from .fingerprint import fingerprint
from .head import make_block
from .items import ItemReader

# These decide the blocks, and so the rows of `pack`: a change needs a new version of the file.
_ITEMS_A_BLOCK, _MOST_BLOCKS = 64, 1 << 18
_FIRST_RECORDS, _BYTES_A_BLOCK, _MOST_BYTES_A_BLOCK = 16, 1 << 20, 4 << 20

_WORTH_PROCESSES = 4 << 20

_CURE_FOR_CHANCE = (
    "A filter that draws by chance, or changes during a run, can't be counted: end the chain in "
    "with_epoch, with no counted."
)


def item_counts(recipe: Recipe, head: Head) -> ItemCounts:
    """Reads the head's counts, or takes them: once for all ranks of a host."""
    if head.mark.counts is None:
        url = head.mark.count_file
        head.mark.counts = _from_file(recipe, head, url) if url else _from_cache(recipe, head)
    return head.mark.counts


def forget_if_changed(recipe: Recipe, head: Head) -> None:
    """A filter that counts itself may keep other items from epoch to epoch."""
    counts = head.mark.counts
    is_own = counts and head.runs_user_code and not head.mark.count_file
    if is_own and counts.fingerprint != _fingerprint_of(recipe, head):
        head.mark.counts = None


def _from_file(recipe: Recipe, head: Head, url: str) -> ItemCounts:
    """A file must serve other machines, so another fingerprint is only a reason to check it."""
    functions = _fingerprint_of(recipe, head)
    file = CountsFile(url, recipe.catalog, head.made_by, _CURE_FOR_CHANCE)
    if counts := file.read():
        _check(recipe, head, counts, functions)
        return counts
    with file.being_counted() as cache:
        if counts := file.read():  # another rank has just finished
            return counts
        cache = cache.within(_kind_of_count(recipe, functions))
        was_begun = cache.is_begun
        counts = _taken(recipe, head, functions, cache, file.cure)
        try:
            if was_begun:
                _check(recipe, head, counts, functions)
        except StaleError:  # what stopped the last attempt may have been mended since
            cache.clear()
            counts = _taken(recipe, head, functions, cache, file.cure)
        return file.write_once(counts)


def _from_cache(recipe: Recipe, head: Head) -> ItemCounts:
    functions, cache, cure = _fingerprint_of(recipe, head), Cache(), _CURE_FOR_CHANCE
    if functions:
        cache = Cache.of_host("items", _kind_of_count(recipe, functions))
        cure += f" If a function reads a file that has changed, delete {cache.folder}."
        cure = cure if head.runs_user_code else f"Delete {cache.folder} to count again."
    counts = _taken(recipe, head, functions, cache, cure)
    if head.runs_user_code:
        _check_some(recipe, head, counts)
    return counts


def _fingerprint_of(recipe: Recipe, head: Head) -> str | None:
    """Of all that decides a count, but for the data. It is taken before the functions run."""
    reading = is_strict(recipe.handler), recipe.verify, recipe.max_record_size
    # On the fast path, a verb may have become part of the parser.
    parsers = [recipe.parser] + ([] if isinstance(head.fast, str) else [head.fast.parser])
    return fingerprint([reading, parsers, [step.verb for step in head.steps]])


def _kind_of_count(recipe: Recipe, functions: str | None) -> str:
    """A function may look at a sample's `__url__`, so the names matter too."""
    return name_for(functions, recipe.catalog.names, describe_counts(recipe.catalog))


def _taken(
    recipe: Recipe, head: Head, functions: str | None, cache: Cache, cure: str
) -> ItemCounts:
    counted = run(_Counting(recipe, head, cache), _workers_for(recipe, head))
    return ItemCounts(head.made_by, functions, counted, cure)


class _Counting(Job[ShardItems]):
    title = "Counting items"

    def __init__(self, recipe: Recipe, head: Head, cache: Cache) -> None:
        self._recipe, self._head, catalog = recipe, head, recipe.catalog
        # Counts that we took ourselves may not be at hand on every host, and must not matter.
        self._catalog = catalog if catalog.is_given or catalog.subset else catalog.uncounted()
        stamps = stamps_of(catalog.storage, catalog.urls)
        self.entries = [cache.entry(shard, stamp) for shard, stamp in enumerate(stamps)]

    def work(self, task: int, stop: Stop) -> ShardItems:
        return _count_shard(self._recipe, self._head, self._catalog, stop, task)

    def from_json(self, task: int, stored: Any) -> ShardItems:
        return ShardItems(*stored)


def _check(recipe: Recipe, head: Head, counts: ItemCounts, functions: str | None) -> None:
    _check_some(recipe, head, counts)
    if functions is None or functions != counts.fingerprint:
        run(_CheckingEmptyBlocks(recipe, head, counts, functions), _workers_for(recipe, head))


def _check_some(recipe: Recipe, head: Head, counts: ItemCounts) -> None:
    """A change that no fingerprint shows should fail now, and not an hour into the job."""
    for is_empty in False, True:
        shards = [n for n, shard in enumerate(counts.shards) if _blocks(shard, is_empty)]
        for part in (0, 0.5, 1) if shards else ():
            shard = shards[round(part * (len(shards) - 1))]
            blocks = _blocks(counts.shards[shard], is_empty)
            can_seek = bool(counts.shards[shard].offsets)
            block = blocks[round(part * (len(blocks) - 1)) if can_seek else 0]
            _check_blocks(recipe, head, counts, shard, [block])


class _CheckingEmptyBlocks(Job[bool]):
    """No plan leads to a block that gave nothing, so no read would show that it now gives some."""

    title = "Checking counts"

    def __init__(
        self, recipe: Recipe, head: Head, counts: ItemCounts, functions: str | None
    ) -> None:
        self._recipe, self._head, self._counts = recipe, head, counts
        self._shards = [number for number, shard in enumerate(counts.shards) if 0 in shard.items]
        cache = Cache()
        if functions and self._shards:
            kind = _kind_of_count(recipe, functions)
            cache = Cache.of_host("checked", kind, counts.digest, recipe.catalog.fingerprint)
        self.entries = [cache.entry(shard) for shard in self._shards]

    def work(self, task: int, stop: Stop) -> bool:
        shard = self._shards[task]
        blocks = _blocks(self._counts.shards[shard], are_empty=True)
        return _check_blocks(self._recipe, self._head, self._counts, shard, blocks)

    def to_json(self, result: bool) -> Any:
        return result or None  # some could not be fetched


def _check_blocks(
    recipe: Recipe, head: Head, counts: ItemCounts, shard: int, blocks: list[int]
) -> bool:
    options: Any = {"verify": recipe.verify, "max_record_size": recipe.max_record_size}
    shards, names = ShardReader(recipe.catalog.uncounted(), **options), recipe.catalog.names
    reader = ItemReader(recipe, head, counts, shards, names, partial(_seed_for, recipe))
    with contextlib.closing(reader.shards):
        return reader.check(shard, blocks)


def _blocks(shard: ShardItems, are_empty: bool) -> list[int]:
    return [block for block, items in enumerate(shard.items) if (not items) == are_empty]


def _seed_for(recipe: Recipe, pass_: Pass, *purpose: object) -> int:
    return derive(recipe.seed, "counting", *purpose)


def _workers_for(recipe: Recipe, head: Head) -> Workers:
    sizes = recipe.catalog.sizes
    is_small = sizes is not None and sum(sizes) <= _WORTH_PROCESSES
    if is_small or multiprocessing.current_process().daemon:
        return Workers(1)
    # Work for each sample holds the GIL, and a user's function may not bear threads.
    if isinstance(head.fast, str) or head.runs_user_code or not head.gives_columns:
        # A fork has none of torch's threads to wait for.
        return Workers(usable_cores(), prepare_fork=partial(torch.set_num_threads, 1))
    return Workers(usable_cores())


def _count_shard(recipe: Recipe, head: Head, known: Catalog, stop: Stop, shard: int) -> ShardItems:
    """Each block takes as many records as should give the items wanted, judging by the last."""
    catalog, tally = recipe.catalog, Tally(warnings.warn, recipe.max_skips)
    reader = ShardReader(known, verify=recipe.verify, max_record_size=recipe.max_record_size)
    seed_for = partial(_seed_for, recipe)
    make = partial(make_block, recipe, head, pass_=Pass(), names=catalog.names, seed_for=seed_for)
    starts, items, end, nbytes, wanted_records = list[list[int]](), list[int](), [0, 0], 0, 0
    left_out = Counter[str]()
    with stop.closing(reader):
        feed = BlockFeed(_sound_records(recipe, known, reader, shard, tally), Records.concat)
        total, records = 0, _take(feed, _FIRST_RECORDS, _BYTES_A_BLOCK // 4)
        while len(records):
            stop.check()
            made, its_tally = make([records])
            wanted = max(head.least_items * 3 // 2, _ITEMS_A_BLOCK)
            each = max(len(made), 1) / len(records)
            if len(made) < head.least_items and feed.ready():
                more = min(int(wanted / each), 64 * len(records)) - len(records)
                records = Records.concat([records, feed.take(max(more, 1))])
                continue
            tally.add_block(its_tally)
            if not len(made):
                left_out += its_tally.losses
            first, last = records[:1].places()[0].tolist(), records[-1:].places()[0].tolist()
            starts.append(first[1:3])
            items.append(len(made))
            end = [last[1] + 1, last[2] + last[3] + OVERHEAD]
            total, nbytes = total + len(made), nbytes + _memory(made, records.nbytes)
            # Blocks grow along the shards of a large dataset, so that the file stays small.
            grown = total * len(catalog.urls) // _MOST_BLOCKS
            wanted_records = min(int(max(wanted, grown) / each), 4 * len(records))
            most = _MOST_BYTES_A_BLOCK if grown > wanted else _BYTES_A_BLOCK
            records = _take(feed, wanted_records, UNCOUNTED if head.least_items else most)
    numbers, offsets = map(list, zip(*starts, end, strict=True))
    offsets = [] if reader.inflates else offsets
    stop.check()  # a reader that is closed just ends
    return ShardItems(numbers, offsets, items, nbytes // (total or 1), dict(left_out) or None)


def _sound_records(
    recipe: Recipe, catalog: Catalog, reader: ShardReader, shard: int, tally: Tally
) -> Iterator[Records]:
    count = catalog.subset.counts[shard] if catalog.subset else UNCOUNTED
    if catalog.extents and not catalog.subset:
        count = catalog.extents[shard].records
    for piece in Lane(reader, [Visit(shard, range(count))]):
        if isinstance(piece, OSError):  # it may pass, and would leave a wrong count for good
            raise piece
        if isinstance(piece, Exception) and not tally.handle(recipe.handler, piece):
            raise piece
        if isinstance(piece, Records):
            yield piece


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
