"""The public dataset and its verbs."""

from __future__ import annotations

import copy
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import webdataset as wds
from torch.utils.data import get_worker_info

from ..backends.agreement import Agreement
from ..backends.pickling import pickled
from ..backends.ranks import Rank, RankFinder
from ..compile.compiler import compile_recipe, counted_after, counts_itself, earlier_draws, joins_of
from ..compile.hooks import Hook, places_chosen
from ..compile.recipe import Recipe
from ..features import Padding, make_parser
from ..format import MAX_RECORD_SIZE
from ..images import Image
from ..index import Catalog
from ..index.catalog import CURES
from ..plan.runs import UNCOUNTED
from ..plan.state import State
from ..plan.steps import Layout
from ..plan.subsets import Fold, Narrowing, Slice
from ..stages.collation import collate
from ..stages.decoding import Decoder, SampleDecoder, split_specs
from ..stages.surroundings import surroundings
from ..stages.tally import Handler
from ..storage import Storage
from ..verbs.base import Verb
from ..verbs.batched import Batched
from ..verbs.batched_groups import BatchedGroups
from ..verbs.bucketed import Bucketed, as_limits
from ..verbs.compose import Compose
from ..verbs.decode import Decode
from ..verbs.decode_images import DecodeImages
from ..verbs.flat_map import FlatMap
from ..verbs.frames import Frames
from ..verbs.grouped import for_each_group, is_list
from ..verbs.map import Map
from ..verbs.map_dict import MapDict
from ..verbs.map_tuple import MapTuple
from ..verbs.pack import Pack
from ..verbs.pad_groups import PadGroups
from ..verbs.pad_to import PadTo
from ..verbs.rename import Rename
from ..verbs.repeat import Repeat
from ..verbs.select import Select
from ..verbs.shuffle import Shuffle
from ..verbs.to_tuple import ToTuple
from ..verbs.unbatched import Unbatched
from ..verbs.with_epoch import WithEpoch
from .common_facts import common_facts, kind_of
from .counting import count_head
from .grouped import check_length_key, with_groups
from .places import LOOK_BATCHES, OnePass, Places, WatchedPass
from .promises import check_repeats, check_shapes, check_stock_batches, length_of, why_no_batch
from .run import Run
from .schedule import schedule_of
from .summary import summarise
from .webdataset_names import WebDatasetNames, check_options

_RAISE = wds.reraise_exception


class TFRecordDataset(WebDatasetNames):
    """TFRecord shards as a stream that gives each record of an epoch to one rank and worker.

    Every verb returns a new dataset. docs/api.md describes the arguments.
    """

    def __init__(
        self,
        urls: Any,
        *,
        features: Any = None,
        parse: Any = "example",
        shardshuffle: bool | int | None = None,
        seed: int = 0,
        handler: Handler = _RAISE,
        rank: int | None = None,
        world_size: int | None = None,
        counts: Any = None,
        index: Any = None,
        split_by: str = "auto",
        equal_steps: bool = True,
        shard_selection: Hook | None = None,
        shard_shuffle: Hook | None = None,
        length: int | None = None,
        interleave: int | None = None,
        verify: bool = True,
        max_record_size: float = MAX_RECORD_SIZE,
        max_skips: int = 1000,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: float | None = None,
        timeout: float = 15.0,
        retries: int = 8,
        **webdataset_options: Any,
    ) -> None:
        check_options(webdataset_options)
        if seed is None:
            raise TypeError("Ranks must agree on the order. Use a whole number as the seed.")
        if split_by not in ("auto", "records", "shards"):
            raise ValueError(f'split_by must be "auto", "records" or "shards", not {split_by!r}')
        if not callable(handler):
            raise TypeError(f"handler must be a function like wds.warn_and_continue: {handler!r}")
        if not isinstance(urls, Catalog):
            storage = Storage(
                storage_options=storage_options,
                cache_dir=cache_dir,
                cache_size=None if cache_size == -1 else cache_size,  # webdataset's "no limit"
                timeout=timeout,
                retries=retries,
            )
            urls = Catalog.build(storage, urls, counts, index)
        self._recipe = Recipe(
            catalog=urls,
            parser=make_parser(features, parse),
            parser_is_user_code=not isinstance(parse, str),
            shardshuffle=None if shardshuffle is None else bool(shardshuffle),
            seed=operator.index(seed),
            handler=handler,
            split_by=split_by,
            equal_steps=equal_steps,
            interleave=None if interleave is None else at_least(1, interleave, "interleave"),
            verify=verify,
            max_record_size=int(max_record_size),
            max_skips=at_least(0, max_skips, "max_skips"),
            length=None if length is None else at_least(0, length, "length"),
            shard_shuffle=shard_shuffle,
        )
        self._ranks = RankFinder(rank, world_size)
        self._places, self._agreement = Places(), Agreement(kind_of(urls))
        self.shard_selection = shard_selection

    def shuffle(
        self,
        size: int,
        *,
        initial: int | None = None,
        seed: int | None = None,
        max_bytes: float | None = None,
        block_bytes: float | None = None,
        rng: None = None,
        handler: Handler | None = None,  # webdataset takes one and never calls it
    ) -> TFRecordDataset:
        """Shuffles through a buffer of `size` samples and, if given, of at most `max_bytes`.

        Larger `block_bytes` mean fewer reads or requests, and fewer places in the buffer.
        """
        if rng is not None:
            raise ValueError("A shuffle with rng= could not be resumed. Use seed= in its place.")
        if size < 1:
            return copy.copy(self)
        limit = None if max_bytes is None else at_least(1, int(max_bytes), "max_bytes")
        seed = None if seed is None else operator.index(seed)
        block = None if block_bytes is None else at_least(1, int(block_bytes), "block_bytes")
        return self._then(Shuffle(operator.index(size), initial, seed, limit, block))

    def decode(
        self,
        *specs: str | Decoder | Mapping[str, Image],
        pre: list[Decoder] | None = None,
        post: list[Decoder] | None = None,
        only: str | Iterable[str] | None = None,
        partial: bool = True,
        handler: Handler = _RAISE,
    ) -> TFRecordDataset:
        """Decodes images by their content, and `json`, `txt`, `npy` and the like by their key.

        Given a dict of `Image`, it applies those to their keys instead.
        """
        images, others = split_specs(specs, pre, post, only)
        if images:
            return self._then(DecodeImages(handler, images, earlier_draws(self._recipe)))
        decoder = SampleDecoder(others, pre, post, only, partial)
        custom = bool(pre or post) or not all(isinstance(spec, str) for spec in specs)
        return self._then(Decode(handler, decoder, custom))

    def map(
        self, f: Callable[..., Any], handler: Handler = _RAISE, *, rng: bool = False
    ) -> TFRecordDataset:
        """With `rng`, calls `f(sample, generator)`, seeded by seed, epoch and record."""
        return self._then(Map(handler, f, rng))

    def map_dict(
        self, /, handler: Handler = _RAISE, **functions: Callable[[Any], Any]
    ) -> TFRecordDataset:
        return self._then(MapDict(handler, functions))

    def map_tuple(
        self, *functions: Callable[[Any], Any] | None, handler: Handler = _RAISE
    ) -> TFRecordDataset:
        return self._then(MapTuple(handler, functions))

    def select(self, predicate: Callable[..., Any], *, rng: bool = False) -> TFRecordDataset:
        """With `rng`, calls `predicate(sample, generator)`, as `map` does."""
        return self._then(Select(_RAISE, predicate, rng))

    def rename(
        self, /, *, handler: Handler = _RAISE, keep: bool = True, **names: str
    ) -> TFRecordDataset:
        return self._then(Rename.after(joins_of(self._recipe), handler, names, keep))

    def to_tuple(
        self,
        *keys: str,
        handler: Handler = _RAISE,
        missing_is_error: bool = True,
        none_is_error: bool | None = None,
    ) -> TFRecordDataset:
        keys = tuple(keys[0].split()) if len(keys) == 1 and isinstance(keys[0], str) else keys
        none_is_error = missing_is_error if none_is_error is None else none_is_error
        joins = joins_of(self._recipe)
        return self._then(ToTuple(handler, keys, missing_is_error, none_is_error, joins))

    def pad_to(
        self,
        lengths: Mapping[str, Any],
        *,
        value: Any = 0,
        overflow: str = "error",
        axis: int = 0,
        multiple_of: int = 1,
    ) -> TFRecordDataset:
        """Pads to a length, to a list's length for the bucket, or to the batch's "longest".

        The true one is in `key + "/length"`.
        """
        options = {"value": value, "overflow": overflow, "axis": axis, "multiple_of": multiple_of}
        handler = self._recipe.handler
        if isinstance(lengths, Mapping) and any(map(is_list, lengths.values())):
            return self._then(PadGroups.of(handler, self._recipe.grouped, lengths, **options))
        return self._then(PadTo(handler, Padding(lengths, **options)))

    def flat_map(
        self, f: Callable[..., Iterable[Any]], *, handler: Handler = _RAISE, rng: bool = False
    ) -> TFRecordDataset:
        """`f(sample)` gives any number of items. `rng` is as for `map`."""
        return self._then(FlatMap(handler, f, rng))

    def pack(
        self,
        lengths: Mapping[str, int],
        *,
        split: bool = False,
        value: Any = 0,
        overflow: str = "error",
    ) -> TFRecordDataset:
        """Rows of fixed length that each hold several samples, with their segments."""
        return self._then(
            Pack(self._recipe.handler, lengths, split, value, overflow)
        )._self_counted()

    def frames(self, offsets: Mapping[str, Any], *, keep: str | None = None) -> TFRecordDataset:
        """One item for each step of an episode, with each key's values at these offsets."""
        return self._then(Frames(self._recipe.handler, offsets, keep))._self_counted()

    def counted(self, path: str | os.PathLike[str]) -> TFRecordDataset:
        """Counts the items so far, now, and keeps the counts in `path`. Later runs read them."""
        dataset = self._then(counted_after(self._recipe, self._recipe.verbs, os.fspath(path)))
        count_head(dataset._recipe)
        return dataset

    def bucketed(
        self,
        length: str | Callable[[Any], float],
        limits: Sequence[float],
        *,
        overflow: str = "error",
        counts: str | os.PathLike[str] | None = None,
    ) -> TFRecordDataset:
        """Puts each sample in the first bucket whose limit it fits. A batch then holds one bucket.

        `length` is a function, or the key of a number or a sequence. The lengths are counted now,
        and kept in the file `counts` if there is one. Later runs read them.
        """
        marked = self._then(Bucketed(_RAISE, length, as_limits(limits), overflow))
        if counts is None and not counts_itself(marked._recipe):
            raise ValueError(
                "bucketed counts the lengths by itself only on local shards, with no function of "
                'yours. Name a file to keep them in, such as counts="lengths.json".'
            )
        if isinstance(length, str):
            check_length_key(self._recipe, length)
        path = None if counts is None else os.fspath(counts)
        return marked._then(*with_groups(marked._recipe, path))

    def slice(self, start: int | None, stop: Any = ...) -> TFRecordDataset:
        """`slice(stop)` or `slice(start, stop)`: those records of the stored order, for the job."""
        start, stop = (0, start) if stop is ... else (start, stop)
        start = at_least(0, 0 if start is None else start, "slice's start")
        stop = UNCOUNTED if stop is None else at_least(start, stop, "slice's stop")
        return self._narrowed("slice", Slice(min(start, UNCOUNTED), min(stop, UNCOUNTED)))

    def fold(self, k: int, *, of: int, seed: int = 0) -> tuple[TFRecordDataset, TFRecordDataset]:
        """All records but the k-th of `of` even folds, and that fold."""
        k, of = at_least(0, k, "the fold's number"), at_least(2, of, "of")
        if k >= of:
            raise ValueError(f"The folds of {of} are numbered from 0 to {of - 1}, not {k}.")
        rest = Fold(k, of, operator.index(seed), is_rest=True)
        return self._narrowed("fold", rest), self._narrowed("fold", rest._replace(is_rest=False))

    def batched(
        self,
        batchsize: int | Sequence[int],
        collation_fn: Callable[[list[Any]], Any] | None = collate,
        partial: bool = True,
        *,
        pad: bool = False,
    ) -> TFRecordDataset:
        """`pad` fills batches with copies of a real sample, and adds a mask of the real ones.

        After `bucketed`, a list gives the size for each bucket.
        """
        if pad and not partial:
            raise ValueError(
                "pad=True keeps the last records and partial=False drops them: choose one."
            )
        options = collation_fn, partial, pad, joins_of(self._recipe)
        grouped = self._recipe.grouped
        if not (grouped or is_list(batchsize)):
            return self._then(Batched(at_least(1, batchsize, "the batch size"), *options))
        given = for_each_group(grouped, batchsize, "batched")
        sizes = tuple(at_least(1, size, "the batch size") for size in given)
        return self._then(BatchedGroups(max(sizes), *options, sizes=sizes, cure=grouped.cure))

    def listed(self, batchsize: int | Sequence[int], partial: bool = True) -> TFRecordDataset:
        return self.batched(batchsize, None, partial)

    def unbatched(self) -> TFRecordDataset:
        return self._then(Unbatched(joins_of(self._recipe)))

    def compose(self, *stages: Any) -> TFRecordDataset:
        """Appends webdataset stages, or functions from an iterator to an iterator."""
        return self._then(*map(Compose, stages))

    def with_epoch(self, nsamples: int = -1, nbatches: int = -1) -> TFRecordDataset:
        """Makes an epoch so many items per rank, counted at this place in the chain."""
        return self._then(WithEpoch(at_least(1, max(nsamples, nbatches), "with_epoch's count")))

    def with_length(self, n: int, silent: bool = True) -> TFRecordDataset:
        """Sets `len`, and nothing else."""
        if not silent:
            warnings.warn("with_length only sets len; with_epoch changes an epoch.", stacklevel=2)
        return self._with(replace(self._recipe, length=at_least(0, n, "the length")))

    def repeat(self, nepochs: int = -1, nbatches: int = -1) -> TFRecordDataset:
        """Goes over the data `nepochs` times in an epoch, or for ever."""
        repeated = self._then(Repeat(operator.index(nepochs) if nepochs > 0 else None))
        return repeated.with_epoch(nbatches) if nbatches > 0 else repeated

    @property
    def shard_selection(self) -> Hook | None:
        """Chooses this rank's shards. It runs once, when it is set."""
        return self._selection

    @shard_selection.setter
    def shard_selection(self, hook: Hook | None) -> None:
        urls = self._recipe.catalog.urls
        selected = None if hook is None else tuple(places_chosen(hook, urls, range(len(urls))))
        self._recipe, self._selection = replace(self._recipe, selected=selected), hook

    @property
    def shard_shuffle(self) -> Hook | None:
        """Orders or chooses a worker's shards. It runs in each worker, every epoch."""
        return self._recipe.shard_shuffle

    @shard_shuffle.setter
    def shard_shuffle(self, hook: Hook | None) -> None:
        self._recipe = replace(self._recipe, shard_shuffle=hook)
        self._agreement = Agreement(kind_of(self._recipe.catalog))  # it is another chain now

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass, in persistent workers too."""
        self._ranks.refuse_second_split()
        self._places.set_epoch(at_least(0, epoch, "the epoch"))

    def __iter__(self) -> Iterator[Any]:
        return self._items(self._places.new_pass())

    def _watched_pass(self) -> WatchedPass:
        """For an MpDeviceLoader or a stock DataLoader that has begun to read this chain."""
        return WatchedPass(self._places)

    def _items(self, one_pass: OnePass) -> Iterator[Any]:
        layout, outer = current_layout(self._ranks.find()), surroundings()
        if outer and not self._places.told[1]:  # whoever iterates the holder keeps the place
            one_pass = Places(outer.epoch_for(self), is_private=True).new_pass()
        check_shapes(self._recipe, layout.ranks)
        wrapping = self._places.caller()[1]
        check_stock_batches(self._recipe, wrapping.batch)
        state = one_pass.begin()
        run = self._run(layout, state)
        run.schedule.count_changed_filter()
        counts, workers = run.tally.counts, layout.workers

        def total(counter: str) -> int:
            return counts[counter] * workers  # the others can't be asked

        facts = partial(common_facts, run.schedule, keeps_its_place=not outer)
        rank = Rank(layout.rank, layout.ranks)
        watched = self._agreement.watched(run, rank, facts, LOOK_BATCHES, wrapping)
        for step, (_, item) in enumerate(watched, 1):
            if counts["repeats"] and (notice := check_repeats(run.schedule, total, step * workers)):
                run.tally.warn(notice)
            one_pass.count_item()
            yield item
        if one_pass.finish() and not (state.is_within_epoch or (outer and layout.workers > 1)):
            warnings.warn(why_no_batch(run.schedule, counts["records"]), stacklevel=2)

    def __len__(self) -> int:
        """The items that this rank gets in an epoch."""
        if self._recipe.length is not None:
            return self._recipe.length
        state = State(self._places.told[0])
        return length_of(schedule_of(self._recipe, Layout(*self._ranks.find()), state))

    def __bool__(self) -> bool:
        return True  # or `if dataset:` would count the shards

    def __repr__(self) -> str:
        return summarise(type(self).__name__, compile_recipe(self._recipe))

    def _run(self, layout: Layout, state: State, **options: Any) -> Run:
        return Run(schedule_of(self._recipe, layout, state), **options)

    def _then(self, *verbs: Verb) -> TFRecordDataset:
        recipe = replace(self._recipe, verbs=(*self._recipe.verbs, *verbs))
        compile_recipe(recipe)  # a chain that can't run fails where it is written
        return self._with(recipe)

    def _self_counted(self) -> TFRecordDataset:
        recipe = self._recipe
        mark = counted_after(recipe, recipe.verbs, None)
        return self._then(mark) if counts_itself(recipe) else self

    def _narrowed(self, name: str, narrowing: Narrowing) -> TFRecordDataset:
        recipe = self._recipe
        if recipe.verbs or recipe.members:
            raise ValueError(
                f"{name} chooses among the stored records, so it comes first in a chain, and "
                "before a mix. To end an epoch after so many items, use with_epoch."
            )
        if not (recipe.catalog.has_counts or recipe.catalog.is_local):
            raise ValueError(f"{name} needs the shards' counts. {CURES}.")
        recipe.count_records()
        return self._with(replace(recipe, catalog=recipe.catalog.narrowed(narrowing)))

    def _with(self, recipe: Recipe) -> TFRecordDataset:
        dataset = copy.copy(self)
        dataset._recipe = recipe
        return dataset

    def __copy__(self) -> TFRecordDataset:
        dataset = object.__new__(type(self))
        vars(dataset).update(vars(self))
        dataset._places = Places(*self._places.told)
        dataset._agreement = Agreement(kind_of(self._recipe.catalog))
        return dataset

    def __getstate__(self) -> dict[str, Any]:
        # The selection has run already, and may hold things that only its own process can use.
        return {
            **vars(self),
            "_recipe": pickled(replace(self._recipe)),
            "_selection": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _recipe=cloudpickle.loads(state["_recipe"]))


def current_layout(rank: Rank) -> Layout:
    worker = get_worker_info()
    return Layout(*rank, worker.id, worker.num_workers) if worker else Layout(*rank)


def at_least(minimum: int, value: Any, name: str) -> int:
    if not hasattr(value, "__index__") or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return operator.index(value)
