"""Counts the items of a chain's head, block by block."""

from __future__ import annotations

import contextlib
import hashlib
import multiprocessing
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from ..backends.cores import usable_cores
from ..compile.program import Head
from ..compile.recipe import Recipe
from ..format import Records
from ..format.frames import OVERHEAD
from ..index import Catalog
from ..index.counting import cache_folder, host_lock, with_progress
from ..index.items import ItemCounts, ShardItems
from ..plan.passes import Pass
from ..plan.runs import UNCOUNTED, Visit
from ..plan.seeds import derive
from ..reading.shards import ShardReader
from ..stages.columns import Columns
from ..stages.feeds import BlockFeed
from ..stages.tally import Tally, is_strict
from ..storage import Storage, local_path
from ..storage.urls import shown
from .fingerprint import fingerprint
from .head import make_block
from .items import ItemReader

T = TypeVar("T")

# These decide the blocks, and so the rows of `pack`: a change needs a new version of the file.
_ITEMS_A_BLOCK, _MOST_BLOCKS = 64, 1 << 18
_FIRST_RECORDS, _BYTES_A_BLOCK, _MOST_BYTES_A_BLOCK = 16, 1 << 20, 4 << 20

_WORTH_PROCESSES = 4 << 20
_forked_work: Callable[[int], Any]  # set in each process of a pool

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
    catalog, functions = recipe.catalog, _fingerprint_of(recipe, head)
    storage = Storage() if local_path(url) else catalog.storage
    cure = f"Delete {shown(url)} to count again. {_CURE_FOR_CHANCE}"
    with host_lock(_in_cache(os.path.abspath(local_path(url) or url), suffix=".lock")):
        counts = None
        with contextlib.suppress(FileNotFoundError):
            counts = ItemCounts.read(storage, url, catalog, head.made_by, cure)
        if counts is None:
            storage.check_writable(url)
            counts = _taken(recipe, head, functions, cure)
            counts.write(storage, url, catalog)
            return counts
    _check_some(recipe, head, counts)
    if functions is None or functions != counts.fingerprint:
        _check_empty_blocks(recipe, head, counts, functions)
    return counts


def _from_cache(recipe: Recipe, head: Head) -> ItemCounts:
    """The cache is only a saving, so nothing that is wrong with it is an error."""
    catalog, functions, storage = recipe.catalog, _fingerprint_of(recipe, head), Storage()
    if functions is None:
        counts = _taken(recipe, head, None, _CURE_FOR_CHANCE)
    else:
        path = _in_cache(functions, *_data_of(catalog), suffix=".json")
        cure = f"Delete {path} to count again."
        if head.runs_user_code:
            cure = f"{_CURE_FOR_CHANCE} If a function reads a file that has changed, delete {path}."
        with host_lock(path.with_suffix(".lock")):
            cached = None
            with contextlib.suppress(OSError, ValueError):
                cached = ItemCounts.read(storage, str(path), catalog, head.made_by, cure)
            counts = cached or _taken(recipe, head, functions, cure)
            if not cached:
                with contextlib.suppress(OSError):
                    counts.write(storage, str(path), catalog)
    if head.runs_user_code:
        _check_some(recipe, head, counts)
    return counts


def _fingerprint_of(recipe: Recipe, head: Head) -> str | None:
    """Of all that decides a count, but for the data. It is taken before the functions run."""
    reading = is_strict(recipe.handler), recipe.verify, recipe.max_record_size
    # On the fast path, a verb may have become part of the parser.
    parsers = [recipe.parser] + ([] if isinstance(head.fast, str) else [head.fast.parser])
    return fingerprint([reading, parsers, [step.verb for step in head.steps]])


def _data_of(catalog: Catalog) -> list[Any]:
    """A function may look at a sample's `__url__`, so the names matter too."""
    versions = []
    for url in catalog.urls:
        with contextlib.suppress(OSError):
            versions.append(catalog.storage.version(url))
    given = [extent.records for extent in catalog.extents or ()] if catalog.is_given else None
    return [catalog.fingerprint, catalog.names, versions, given]


def _in_cache(*facts: object, suffix: str) -> Path:
    name = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
    return cache_folder() / "items-1" / f"{name}{suffix}"


def _taken(recipe: Recipe, head: Head, functions: str | None, cure: str) -> ItemCounts:
    count, shards = partial(_count_shard, recipe, head), range(len(recipe.catalog.urls))
    counted = list(_for_shards(recipe, head, count, shards, "Counting items"))
    return ItemCounts(head.made_by, functions, counted, cure)


def _check_some(recipe: Recipe, head: Head, counts: ItemCounts) -> None:
    """A change that no fingerprint shows should fail now, and not an hour into the job."""
    for is_empty in False, True:
        shards = [n for n, shard in enumerate(counts.shards) if _blocks(shard, is_empty)]
        for part in (0, 0.5, 1) if shards else ():
            shard = shards[round(part * (len(shards) - 1))]
            blocks = _blocks(counts.shards[shard], is_empty)
            can_seek = bool(counts.shards[shard].offsets)
            block = blocks[round(part * (len(blocks) - 1)) if can_seek else 0]
            _check(recipe, head, counts, shard, [block])


def _check_empty_blocks(
    recipe: Recipe, head: Head, counts: ItemCounts, functions: str | None
) -> None:
    """No plan leads to a block that gave nothing, so no read would show that it now gives some."""

    def check(shard: int) -> bool:
        return _check(recipe, head, counts, shard, _blocks(counts.shards[shard], are_empty=True))

    if not (shards := [number for number, shard in enumerate(counts.shards) if 0 in shard.items]):
        return
    catalog = recipe.catalog
    facts = functions, counts.digest, catalog.fingerprint, catalog.names
    passed = _in_cache(*facts, suffix=".passed") if functions else None
    with host_lock(passed and passed.with_suffix(".lock")):
        if passed and os.path.exists(passed):
            return
        were_fetched = list(_for_shards(recipe, head, check, shards, "Checking counts"))
        if passed and all(were_fetched):
            with contextlib.suppress(OSError):
                passed.touch()


def _check(recipe: Recipe, head: Head, counts: ItemCounts, shard: int, blocks: list[int]) -> bool:
    reader = ItemReader(recipe, head, counts, recipe.catalog.names, partial(_seed_for, recipe))
    with contextlib.closing(reader.shards):
        return reader.check(shard, blocks)


def _blocks(shard: ShardItems, are_empty: bool) -> list[int]:
    return [block for block, items in enumerate(shard.items) if (not items) == are_empty]


def _seed_for(recipe: Recipe, pass_: Pass, *purpose: object) -> int:
    return derive(recipe.seed, "counting", *purpose)


def _for_shards(
    recipe: Recipe, head: Head, work: Callable[[int], T], shards: Sequence[int], title: str
) -> Iterator[T]:
    cores, sizes = min(usable_cores(), len(shards)), recipe.catalog.sizes
    is_large = sizes is None or sum(sizes) > _WORTH_PROCESSES
    pool: Executor | None = None
    if cores > 1 and is_large and not multiprocessing.current_process().daemon:
        # Work for each sample holds the GIL, and a user's function may not bear threads.
        if isinstance(head.fast, str) or head.runs_user_code or not head.gives_columns:
            context = multiprocessing.get_context("fork")
            pool, work = ProcessPoolExecutor(cores, context, _adopt, (work,)), _do_forked
        else:
            pool = ThreadPoolExecutor(cores)
    try:
        results = pool.map(work, shards) if pool else map(work, shards)
        yield from with_progress(results, title, len(shards))
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)


def _adopt(work: Callable[[int], Any]) -> None:
    global _forked_work
    _forked_work = work
    torch.set_num_threads(1)  # the parent's threads are not there to wait for


def _do_forked(shard: int) -> Any:
    return _forked_work(shard)


def _count_shard(recipe: Recipe, head: Head, shard: int) -> ShardItems:
    """Each block takes as many records as should give the items wanted, judging by the last."""
    catalog, tally = recipe.catalog, Tally(warnings.warn, recipe.max_skips)
    # Counts that we took ourselves may not be at hand on every host, and must not matter.
    known = catalog if catalog.is_given or catalog.subset else catalog.uncounted()
    reader = ShardReader(known, verify=recipe.verify, max_record_size=recipe.max_record_size)
    seed_for = partial(_seed_for, recipe)
    make = partial(make_block, recipe, head, pass_=Pass(), names=catalog.names, seed_for=seed_for)
    starts, items, end, nbytes, wanted_records = list[list[int]](), list[int](), [0, 0], 0, 0
    left_out = Counter[str]()
    with contextlib.closing(reader):
        feed = BlockFeed(_sound_records(recipe, known, reader, shard, tally), Records.concat)
        total, records = 0, _take(feed, _FIRST_RECORDS, _BYTES_A_BLOCK // 4)
        while len(records):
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
    return ShardItems(numbers, offsets, items, nbytes // (total or 1), dict(left_out) or None)


def _sound_records(
    recipe: Recipe, catalog: Catalog, reader: ShardReader, shard: int, tally: Tally
) -> Iterator[Records]:
    count = catalog.subset.counts[shard] if catalog.subset else UNCOUNTED
    if catalog.extents and not catalog.subset:
        count = catalog.extents[shard].records
    for piece in reader.lane([Visit(shard, range(count))], UNCOUNTED):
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
