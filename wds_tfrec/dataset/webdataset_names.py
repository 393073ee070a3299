"""The rest of what `wds.WebDataset` takes and offers. Each works, or its error gives our way."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import webdataset as wds
from torch.utils.data import IterableDataset

from ..stages.splitting import SplitByCore
from ..verbs.base import Verb
from ..verbs.map import Map
from ..verbs.select import Select
from ..verbs.unbatched import Unlisted

Dataset = TypeVar("Dataset", bound="WebDatasetNames")

_RESAMPLING = (
    "Ranks get equal steps without it. For a stream with no end, use .shuffle(n).repeat(), which "
    "goes through all the records in a new order each time; .with_epoch(n) cuts it into epochs."
)
# These change nothing here: shuffling is always seeded, and a worker may have an empty share.
_ALWAYS_MET = ("detshuffle", "empty_check", "verbose")
# The values that ask for what we do anyway, and our way for any other.
_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "resampled": ((False, None), _RESAMPLING),
    "mode": ((None,), _RESAMPLING),
    "repeat": ((False, None), "Use .repeat()."),
    "nodesplitter": (
        (wds.split_by_node, wds.single_node_only),
        "The split by rank is built in, so leave it out. Use rank=0, world_size=1 to give every "
        "rank all the data, or shard_selection= to choose a rank's shards.",
    ),
    "workersplitter": (
        (wds.split_by_worker,),
        "The split by worker is built in, so leave it out. Use shard_shuffle= to choose a "
        "worker's shards.",
    ),
    "select_files": ((None,), "Use features= to name the features that are parsed."),
    "rename_files": ((None,), 'Use .rename(new="old").'),
    "url_to_name": (
        (wds.cache.pipe_cleaner,),
        "The cache names its own files, so leave it out. Use cache_dir= to say where they go.",
    ),
}


def check_options(options: Mapping[str, Any]) -> None:
    """For the constructor's keywords that are not our own."""
    for name, value in options.items():
        is_our_split = isinstance(value, SplitByCore) and value.finds_its_rank
        if name in _ALWAYS_MET or (name == "nodesplitter" and is_our_split):
            continue
        if name not in _OPTIONS:
            raise TypeError(f"TFRecordDataset() got an unexpected keyword argument {name!r}")
        accepted, our_way = _OPTIONS[name]
        if value not in accepted:
            raise ValueError(f"TFRecordDataset can't take {name}={value!r}. {our_way}")


class _Absent:
    """An attribute that does not exist, for `hasattr` too, and says what to use in its place."""

    def __init__(self, our_way: str) -> None:
        self._our_way = our_way

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, dataset: object, owner: type) -> NoReturn:
        raise AttributeError(f"TFRecordDataset has no {self._name}. {self._our_way}")


_NO_STAGE_LIST = "A chain is not a list of stages. Use print(dataset) to see it."
_NO_SAMPLE_CACHE = (
    "Cached samples would keep one epoch's order and share. Use cache_dir= to keep remote shards "
    "on disk; the system keeps local ones in memory."
)


class WebDatasetNames(IterableDataset[Any]):
    """The base of `TFRecordDataset`. What works here is made of its verbs, with their promises."""

    append = _Absent("A chain never changes. Use dataset = dataset.compose(stage).")
    pipeline = _Absent(_NO_STAGE_LIST)
    stage = _Absent(_NO_STAGE_LIST)
    invoke = _Absent("Use .compose(stage) to run a stage on its samples.")
    iterator1 = _Absent("Use iter(dataset), on the chain without its .repeat().")
    create_url_iterator = _Absent("Use urls, shard_selection= or shard_shuffle= to choose shards.")
    update_cache_info = _Absent("Use cache_dir= and cache_size=.")
    mcached = _Absent(_NO_SAMPLE_CACHE)
    lmdb_cached = _Absent(_NO_SAMPLE_CACHE)
    log_keys = _Absent(
        'Use .map(f) with a function that logs sample["__key__"] and returns the sample, or '
        "wds_tfrec.check_uniqueness to compare what the ranks get."
    )
    xdecode = _Absent("Use .decode(...), or .map_dict(key=function) for a decoder of your own.")

    @abstractmethod
    def _then(self: Dataset, *verbs: Verb) -> Dataset: ...

    def rsample(self: Dataset, p: float = 0.5) -> Dataset:
        """Keeps each sample with probability `p`, drawn from the seed, the epoch and the record."""
        if not 0 <= p <= 1:
            raise ValueError(f"rsample takes a probability from 0 to 1, not {p!r}")
        return self._then(Select(wds.reraise_exception, partial(_is_drawn, p), True))

    def unlisted(self: Dataset) -> Dataset:
        """Gives the items of lists, whatever they are."""
        return self._then(Unlisted())

    def rename_keys(self: Dataset, /, *pairs: tuple[str, str], **options: Any) -> Dataset:
        """webdataset's own, which matches patterns with what follows a key's last slash."""
        return self._on_each(wds.filters.rename_keys(*pairs, **options))

    def extract_keys(self: Dataset, *patterns: Any, **options: bool) -> Dataset:
        """webdataset's own: `to_tuple` with patterns for keys."""
        return self._on_each(wds.filters.extract_keys(*patterns, **options))

    def iterator(self) -> Iterator[Any]:
        return iter(self)

    def close(self) -> None:
        """A dataset holds nothing open: each iterator closes its own files."""

    def __enter__(self: Dataset) -> Dataset:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _on_each(self: Dataset, stage: Callable[[Iterable[Any]], Iterator[Any]]) -> Dataset:
        """Unlike `compose`, this keeps `len`, equal steps and the record's name in errors."""
        return self._then(Map(wds.reraise_exception, lambda sample: next(stage([sample])), False))


def _is_drawn(probability: float, sample: Any, generator: np.random.Generator) -> bool:
    return generator.random() < probability
