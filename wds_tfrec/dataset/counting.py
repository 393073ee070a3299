"""Gives the counter the work of a chain's head, and checks stored counts against that head."""

from __future__ import annotations

import contextlib
import multiprocessing
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ..backends.cores import cores_of_a_rank
from ..compile.compiler import compile_recipe
from ..compile.program import Head
from ..compile.recipe import Recipe
from ..engine.blocks import BlockReader
from ..errors import StaleError
from ..index import Catalog
from ..index.cache import Cache, name_for
from ..index.counter import Job, Stop, Workers, run
from ..index.counts_file import CountsFile, describe_counts
from ..index.items import ItemCounts, ShardItems
from ..index.scanning import wrongly_empty
from ..index.scattering import scattered
from ..index.versions import stamps_of
from ..plan.lanes import FEW_SHARDS
from ..plan.seeds import digest_of
from ..stages.tally import is_strict
from ..storage.urls import shown
from .fingerprint import fingerprint
from .items import ItemReader
from .measuring import count_part, count_shard, seed_in_counting
from .records import reader_of

_WORTH_PROCESSES = 4 << 20

_CURE_FOR_CHANCE = (
    "A filter that draws by chance, or changes during a run, can't be counted: end the chain in "
    "with_epoch, with no counted."
)


def count_head(recipe: Recipe) -> ItemCounts:
    """Of a chain that ends in `counted`."""
    head = compile_recipe(recipe).head
    assert head
    return item_counts(recipe, head)


def item_counts(recipe: Recipe, head: Head) -> ItemCounts:
    """Reads the head's counts, or takes them, together with all ranks that share a folder."""
    if head.mark.counts is None:
        url = head.mark.count_file
        head.mark.counts = _from_file(recipe, head, url) if url else _from_cache(recipe, head)
    counts = head.mark.counts
    return counts.as_records if head.runs_after_buffer else counts


def obstacle_to_blocks(catalog: Catalog, counts: ItemCounts) -> str:
    """Why a reader can't start at any counted block. This counts nothing."""
    if catalog.has_pipes:
        return catalog.obstacle_to_seeking
    if any(shard.items and not shard.borders for shard in counts.shards):
        return "the counts have no offsets"
    if not counts.are_compressed:
        return ""
    return catalog.obstacle_to_seeking if counts.seed is not None else _obstacle_to_points(catalog)


def find_points(recipe: Recipe, counts: ItemCounts) -> None:
    """Blocks of compressed shards need restart points, which are in the index of the records."""
    if counts.are_compressed and not obstacle_to_blocks(recipe.catalog, counts):
        _is_indexed(recipe)


def catalog_of_blocks(catalog: Catalog, counts: ItemCounts) -> Catalog:
    """For their reader. They say where to seek, so most need nothing of the records' index."""
    has_points = any(shard.points for shard in catalog.indexes or ())
    # Damage may shift the numbers of records, and scattered blocks were cut by the given ones.
    is_cut_by_it = counts.seed is not None and catalog.is_given
    return catalog if has_points or is_cut_by_it else catalog.uncounted()


def _obstacle_to_points(catalog: Catalog) -> str:
    """Without a manifest, each host would have to fetch all the data to find them."""
    if catalog.obstacle_to_seeking or catalog.has_index_at_hand or len(catalog.urls) <= FEW_SHARDS:
        return catalog.obstacle_to_seeking
    return "so many compressed shards need a manifest from `wds-tfrec index`"


def _is_indexed(recipe: Recipe) -> bool:
    """Finds the offsets of its records if it can, and says whether they are there."""
    catalog = recipe.catalog
    if not catalog.obstacle_to_seeking:
        recipe.count_records(to_seek=True)
    return not catalog.obstacle_to_seeking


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
    if counts := file.read(functions):
        _check_order(recipe, head, counts, url)
        _check_labels(head, counts, url)
        _check(recipe, head, counts, functions)
        return counts
    with file.being_counted() as cache:
        if counts := file.read(functions):  # another rank has just finished
            _check_order(recipe, head, counts, url)
            return counts
        cache = cache.within(_kind_of_count(recipe, head, functions))
        was_begun = cache.is_begun
        counts = _taken(recipe, head, functions, cache, file.cure)
        try:
            if was_begun:
                counts = replace(counts, is_current=functions is not None)
                _check(recipe, head, counts, functions)
        except StaleError:  # what stopped the last attempt may have been mended since
            cache.clear()
            counts = _taken(recipe, head, functions, cache, file.cure)
        return file.write_once(counts)


def _check_order(recipe: Recipe, head: Head, counts: ItemCounts, url: str) -> None:
    """The rows of a file never change, whatever the chain says now."""
    if counts.seed is not None and not head.mark.scattering:
        raise ValueError(
            f"{shown(url)} was counted for documents that are shuffled before pack, and this chain "
            "keeps their order. Delete it to count again, or name another."
        )
    if counts.seed is not None:
        find_points(recipe, counts)
        if obstacle := recipe.catalog.obstacle_to_seeking:
            raise ValueError(
                f"{shown(url)} has rows of documents from all over the data, but {obstacle}. Read "
                "the shards from where they were counted, or count again under another name."
            )
    elif head.mark.scattering:
        warnings.warn(
            f"{shown(url)} has rows of stored neighbours, so the shuffle before pack moves only "
            "whole rows. Delete it to count again, on shards that can seek.",
            stacklevel=5,
        )


def _check_labels(head: Head, counts: ItemCounts, url: str) -> None:
    shards = counts.shards if head.groups else []
    if not all(each.groups and each.labels.max(initial=0) <= head.groups for each in shards):
        raise ValueError(f"{shown(url)} is damaged: it lacks buckets. Delete it to count again.")


def _from_cache(recipe: Recipe, head: Head) -> ItemCounts:
    functions, cache, cure = _fingerprint_of(recipe, head), Cache(), _CURE_FOR_CHANCE
    if functions:
        cache = Cache.of_host("items", _kind_of_count(recipe, head, functions))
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


def _kind_of_count(recipe: Recipe, head: Head, functions: str | None) -> str:
    """A function may look at a sample's `__url__`, so the names matter too."""
    catalog, blocks = recipe.catalog, (head.mark.scattering, head.mark.is_as_released)
    return name_for(functions, blocks, catalog.names, describe_counts(catalog))


def _taken(
    recipe: Recipe, head: Head, functions: str | None, cache: Cache, cure: str
) -> ItemCounts:
    workers, scattering = _workers_for(recipe, head), head.mark.scattering
    if scattering and _can_scatter(recipe):
        parts = run(_CountingParts(recipe, head, cache), workers)
        return ItemCounts(parts, functions, cure, scattering.seed)
    return ItemCounts(run(_CountingShards(recipe, head, cache), workers), functions, cure)


def _can_scatter(recipe: Recipe) -> bool:
    catalog = recipe.catalog
    obstacle = catalog.obstacle_to_seeking
    if not obstacle and catalog.is_compressed:
        obstacle = _obstacle_to_points(catalog)
    if obstacle or not _is_indexed(recipe):
        warnings.warn(
            "pack makes its rows of stored neighbours, and the shuffle before it moves only whole "
            f"rows, since {obstacle or catalog.obstacle_to_seeking}.",
            stacklevel=6,
        )
        return False
    assert catalog.marks
    return bool((catalog.subset.counts if catalog.subset else catalog.marks.records).any())


class _Counting(Job[ShardItems]):
    title = "Counting items"

    def from_json(self, task: int, stored: Any) -> ShardItems:
        return ShardItems(*stored)


class _CountingShards(_Counting):
    def __init__(self, recipe: Recipe, head: Head, cache: Cache) -> None:
        self._recipe, self._head, catalog = recipe, head, recipe.catalog
        # Counts that we took ourselves may not be at hand on every host, and must not matter.
        self._catalog = catalog if catalog.is_given or catalog.subset else catalog.uncounted()
        stamps = stamps_of(catalog.storage, catalog.urls)
        self.entries = [cache.entry(shard, stamp) for shard, stamp in enumerate(stamps)]

    def work(self, task: int, stop: Stop) -> ShardItems:
        return count_shard(self._recipe, self._head, self._catalog, stop, task)


class _CountingParts(_Counting):
    def __init__(self, recipe: Recipe, head: Head, cache: Cache) -> None:
        self._recipe, self._head, catalog = recipe, head, recipe.catalog
        catalog.check_empty_shards(recipe.handler)
        self._parts = scattered(catalog, head.mark.scattering)
        self._reader = BlockReader(
            reader_of(recipe, catalog), catalog.subset, head.mark.scattering.seed
        )
        stamp = name_for(stamps_of(catalog.storage, catalog.urls))
        self.entries = [
            cache.entry(("part", number), (stamp, digest_of(extents)))
            for number, extents in enumerate(self._parts.extents)
        ]

    def work(self, task: int, stop: Stop) -> ShardItems:
        extents, block_bytes = self._parts.extents[task], self._parts.block_bytes
        return count_part(self._recipe, self._head, self._reader, stop, extents, block_bytes)


def _check(recipe: Recipe, head: Head, counts: ItemCounts, functions: str | None) -> None:
    _check_some(recipe, head, counts)
    catalog = recipe.catalog  # the file has the sizes of local shards
    if counts.seed is None and not (catalog.is_local or catalog.subset or catalog.has_pipes):
        pairs = zip(catalog.urls, counts.shards, strict=True)
        for error in wrongly_empty(catalog.storage, [u for u, s in pairs if not s.items]):
            raise StaleError(f"the shard has records, and had none. {counts.cure}", error.url)
    if not counts.is_current:
        run(_CheckingEmptyBlocks(recipe, head, counts, functions), _workers_for(recipe, head))


def _check_some(recipe: Recipe, head: Head, counts: ItemCounts) -> None:
    """A change that no fingerprint shows should fail now, and not an hour into the job."""
    # Scattered blocks are large, and any one of them is a fair test.
    places = (0, 0.5, 1) if counts.seed is None else () if counts.is_current else (0,)
    reader = _item_reader(recipe, head, counts)
    with contextlib.closing(reader.shards):
        for is_empty in False, True:
            shards = [n for n, shard in enumerate(counts.shards) if _blocks(shard, is_empty)]
            chosen = set()
            for part in places if shards else ():
                shard = shards[round(part * (len(shards) - 1))]
                blocks = _blocks(counts.shards[shard], is_empty)
                chosen.add(
                    (shard, blocks[round(part * (len(blocks) - 1)) * reader.can_seek(shard)])
                )
            for shard, block in sorted(chosen):
                reader.check(shard, [block])


class _CheckingEmptyBlocks(Job[bool]):
    """No plan leads to a block that gave nothing, so no read would show that it now gives some.

    Nor does it lead to items that are in no group.
    """

    title = "Checking counts"

    def __init__(
        self, recipe: Recipe, head: Head, counts: ItemCounts, functions: str | None
    ) -> None:
        self._reader = _item_reader(recipe, head, counts)
        self._unread = [_unread_blocks(head, counts, shard) for shard in range(len(counts.shards))]
        self._shards = [shard for shard, blocks in enumerate(self._unread) if blocks]
        cache = Cache()
        if functions and self._shards:
            kind = _kind_of_count(recipe, head, functions)
            cache = Cache.of_host("checked", kind, counts.digest)
        stamps = stamps_of(recipe.catalog.storage, recipe.catalog.urls if cache.folder else [])
        stamp = name_for(stamps)
        self.entries = [cache.entry(shard, stamp) for shard in self._shards]

    def work(self, task: int, stop: Stop) -> bool:
        shard = self._shards[task]
        return self._reader.check(shard, self._unread[shard])

    def to_json(self, result: bool) -> Any:
        return result or None  # some could not be fetched


def _item_reader(recipe: Recipe, head: Head, counts: ItemCounts) -> ItemReader:
    shards = reader_of(recipe, catalog_of_blocks(recipe.catalog, counts))
    seed_for = partial(seed_in_counting, recipe)
    return ItemReader(recipe, head, counts, shards, recipe.catalog.names, seed_for)


def _blocks(shard: ShardItems, are_empty: bool) -> list[int]:
    return [block for block, items in enumerate(shard.items) if (not items) == are_empty]


def _unread_blocks(head: Head, counts: ItemCounts, shard: int) -> list[int]:
    blocks = set(_blocks(counts.shards[shard], are_empty=True))
    if head.groups:
        left_out = np.flatnonzero(counts.all_labels[shard] == head.groups)
        blocks.update((counts.edges[shard].searchsorted(left_out, "right") - 1).tolist())
    return sorted(blocks)


def _workers_for(recipe: Recipe, head: Head) -> Workers:
    sizes = recipe.catalog.sizes
    is_small = sizes is not None and sum(sizes) <= _WORTH_PROCESSES
    if is_small or multiprocessing.current_process().daemon:
        return Workers(1)
    # Work for each sample holds the GIL, and a user's function may not bear threads.
    if isinstance(head.fast, str) or head.runs_user_code or not head.gives_columns:
        # A fork has none of torch's threads to wait for.
        return Workers(cores_of_a_rank(), prepare_fork=partial(torch.set_num_threads, 1))
    return Workers(cores_of_a_rank())
