"""Counts the items of a chain's head, block by block."""

from __future__ import annotations

import contextlib
import hashlib
import multiprocessing
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
import torch

from ..backends.cores import usable_cores
from ..format import Records
from ..format.frames import OVERHEAD
from ..manifest import Catalog
from ..manifest.counting import cache_folder, host_lock, with_progress
from ..manifest.items import ItemCounts, ShardItems
from ..plan.position import Lap
from ..plan.runs import UNCOUNTED, Visit
from ..plan.seeds import derive
from ..reading.shards import ShardReader
from ..stages.columns import Columns
from ..stages.feeds import BlockFeed
from ..stages.tally import Tally, is_strict
from ..storage import Storage, local_path
from .head import make_block
from .items import ItemReader
from .program import Head
from .recipe import Recipe

# These decide the blocks, and so the rows of `pack`: a change needs a new version of the file.
_ITEMS_A_BLOCK, _MOST_BLOCKS = 64, 1 << 18
_FIRST_RECORDS, _BYTES_A_BLOCK, _MOST_BYTES_A_BLOCK = 16, 1 << 20, 4 << 20

_WORTH_PROCESSES = 4 << 20
_forked_work: Callable[[int], ShardItems]  # set in each process of a pool


def item_counts(recipe: Recipe, head: Head) -> ItemCounts:
    """Reads the head's counts, or takes them: once for all ranks of a host."""
    if head.mark.counts is None:
        head.mark.counts = _read_or_taken(recipe, head)
    return head.mark.counts


def _read_or_taken(recipe: Recipe, head: Head) -> ItemCounts:
    catalog, is_own = recipe.catalog, head.mark.count_file is None
    url = head.mark.count_file or _cached_at(recipe, head)
    storage = Storage() if local_path(url) else catalog.storage
    name = hashlib.sha256(os.fsencode(os.path.abspath(local_path(url) or url))).hexdigest()[:32]
    with host_lock(cache_folder() / "items-1" / f"{name}.lock"):
        counts = None
        # Our own file is only a saving, so nothing that is wrong with it is an error.
        with contextlib.suppress(*(OSError, ValueError) if is_own else (FileNotFoundError,)):
            counts = ItemCounts.read(storage, url, catalog, head.made_by)
        if counts is None:
            storage.check_writable(url)
            counts = ItemCounts(url, head.made_by, list(_count_shards(recipe, head)))
            with contextlib.suppress(*(OSError,) if is_own else ()):
                counts.write(storage, catalog)
            return counts
    if not is_own:
        _check_some(recipe, head, counts)
    return counts


def _cached_at(recipe: Recipe, head: Head) -> str:
    """With no function of the user's in the head, its arguments and the files decide all."""
    catalog, versions = recipe.catalog, []
    for url in catalog.urls:
        with contextlib.suppress(OSError):
            versions.append(catalog.storage.version(url))
    facts = recipe.parser, head.steps, is_strict(recipe.handler), recipe.max_record_size
    digest = hashlib.sha256(
        cloudpickle.dumps(facts) + ascii([versions, catalog.fingerprint]).encode()
    )
    return str(cache_folder() / "items-1" / f"{digest.hexdigest()[:32]}.json")


def _check_some(recipe: Recipe, head: Head, counts: ItemCounts) -> None:
    """A changed function should fail now, and not an hour into the job."""
    reader = ItemReader(recipe, head, counts, recipe.catalog.names, partial(_seed_for, recipe))
    with contextlib.closing(reader.shards):
        for is_empty in False, True:  # no plan would lead to a block that gave nothing
            shards = [n for n, shard in enumerate(counts.shards) if _blocks(shard, is_empty)]
            for part in (0, 0.5, 1) if shards else ():
                shard = shards[round(part * (len(shards) - 1))]
                blocks = _blocks(counts.shards[shard], is_empty)
                can_seek = bool(counts.shards[shard].offsets)
                reader.check(shard, blocks[round(part * (len(blocks) - 1)) if can_seek else 0])


def _blocks(shard: ShardItems, are_empty: bool) -> list[int]:
    return [block for block, items in enumerate(shard.items) if (not items) == are_empty]


def _seed_for(recipe: Recipe, lap: Lap, *purpose: object) -> int:
    return derive(recipe.seed, "counting", *purpose)


def _count_shards(recipe: Recipe, head: Head) -> Iterator[ShardItems]:
    work: Callable[[int], ShardItems] = partial(_count_shard, recipe, head)
    shards = range(len(recipe.catalog.urls))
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
        yield from with_progress(results, "Counting items", len(shards))
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)


def _adopt(work: Callable[[int], ShardItems]) -> None:
    global _forked_work
    _forked_work = work
    torch.set_num_threads(1)  # the parent's threads are not there to wait for


def _do_forked(shard: int) -> ShardItems:
    return _forked_work(shard)


def _count_shard(recipe: Recipe, head: Head, shard: int) -> ShardItems:
    """Each block takes as many records as should give the items wanted, judging by the last."""
    catalog, tally = recipe.catalog, Tally(warnings.warn, recipe.max_skips)
    # Counts that we took ourselves may not be at hand on every host, and must not matter.
    known = catalog if catalog.is_given or catalog.subset else catalog.uncounted()
    reader = ShardReader(known, verify=recipe.verify, max_record_size=recipe.max_record_size)
    seed_for = partial(_seed_for, recipe)
    make = partial(make_block, recipe, head, lap=Lap(), names=catalog.names, seed_for=seed_for)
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
