"""Runs one rank's loader, of whatever kind, and notes each sample that arrives."""

from __future__ import annotations

import copy
import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from ..backends.agreement import unwatched
from ..backends.collectives import as_loaded
from ..dataset import TFRecordDataset
from ..dataset.schedule import Schedule, schedule_of
from ..forking import cached_property
from ..loader import Loader
from ..plan.passes import STAND_IN
from ..plan.state import State
from ..plan.steps import ceil_div
from ..stages.origins import IS_REPEAT, ITEM, NUMBER, PASS, SHARD, UNKNOWN, as_rows
from ..stages.tally import COUNTERS
from .endless import RoundWatch, steps_of_one_pass

IdFunction = Callable[[Any], Any]

# The columns of a sighting: a 128-bit id; the record's position if it is known; a word for which
# item of which source it is; the pass that the plan gave it; whether it only fills a row that
# another has left; and the worker.
ID, POSITION, KIND, TURN, FILLS, WORKER, WIDTH = slice(0, 2), slice(2, 4), 4, 5, 6, 7, 8
ID_IN_PASS = [0, 1, TURN]  # a sample may come once in each pass that was planned
_SOURCE_STEP = 1 << 40


def words_of(text: str) -> list[int]:
    digest = hashlib.blake2b(text.encode("utf-8", "backslashreplace"), digest_size=16).digest()
    return np.frombuffer(digest, np.int64).tolist()


class Observation:
    def __init__(self, loader: Any, id_fn: IdFunction | None, num_iters: int | None) -> None:
        self._id_fn = id_fn
        self._rows = array("q")
        self._labels: list[str | None] = []
        self.counts: Counter[str] = Counter()
        self.steps = 0
        self.was_stopped = False  # since it went round and round
        self.dataset: TFRecordDataset | None = None
        self.schedule: Schedule | None = None
        self._url_words: list[int] = []
        self._latest_pass = 0

        # MpDeviceLoader only moves batches, and would hide an error of the loader inside it.
        if type(loader).__name__ == "MpDeviceLoader":
            loader = loader._loader
        regroup = None
        if (
            isinstance(loader, DataLoader)
            and isinstance(loader.dataset, TFRecordDataset)
            and not id_fn
        ):
            # Only our Loader carries each sample's origin past `to_tuple`. The split is the same.
            regroup = loader.batch_size and (loader.batch_size, loader.drop_last)
            names = ("num_workers", "multiprocessing_context", "worker_init_fn")
            loader = Loader(loader.dataset, **{name: getattr(loader, name) for name in names})
            num_iters = num_iters and num_iters * (regroup[0] if regroup else 1)
        elif isinstance(loader, TFRecordDataset):
            loader = Loader(loader)
        if num_iters is None and isinstance(loader, Loader) and (recipe := loader._recipe()):
            schedule = schedule_of(recipe, loader._layout(), State())
            num_iters = steps_of_one_pass(schedule) if schedule.program.is_endless else None

        with unwatched(), closing(self._arrivals(loader)) as arrivals:
            self._watch(arrivals, num_iters)
            self.is_whole_epoch = next(arrivals, None) is None
        self.sightings = np.frombuffer(self._rows, np.int64).reshape(-1, WIDTH)
        if regroup:
            self._regroup(*regroup)

    def label(self, row: int) -> str:
        return self._labels[row] or self.record_name(row) or ""

    def record_name(self, row: int) -> str | None:
        word, number, kind = self.sightings[row, POSITION.start : KIND + 1].tolist()
        if self.dataset is None or number == UNKNOWN:
            return None
        recipe, (source, item) = self.dataset._recipe, divmod(kind, _SOURCE_STEP)
        name = f"{recipe.catalog.names[self._url_words.index(word)]} record {number}"
        name += f" item {item - 1}" if item else ""
        return f"{name} of the source {recipe.members[source][0]!r}" if recipe.members else name

    def _watch(self, arrivals: Iterator[tuple[Any, Any, int]], num_iters: int | None) -> None:
        """Takes so many steps or else an epoch, and finds an end for one that has none."""
        watch = RoundWatch()
        for batch, origin, worker in islice(arrivals, num_iters):
            self._note(as_loaded(batch), origin, worker)
            self.steps += 1
            if num_iters is None and not self._is_known_to_end and watch.is_due(len(self._labels)):
                rows = np.array(self._rows).reshape(-1, WIDTH)
                if watch.goes_round(rows[:, [*ID_IN_PASS, WORKER]]):
                    self.was_stopped = True
                    return

    @property
    def _is_known_to_end(self) -> bool:
        return self.schedule is not None and self.schedule.program.count.items is not None

    def _arrivals(self, loader: Any) -> Any:
        if isinstance(loader, Loader):
            return self._from_ours(loader)
        if not isinstance(loader, DataLoader):
            return ((batch, None, UNKNOWN) for batch in loader)
        loader = copy.copy(loader)
        loader.collate_fn, loader._iterator = _WithWorker(loader.collate_fn), None
        return ((batch, None, worker) for batch, worker in loader)

    def _from_ours(self, loader: Loader) -> Iterator[tuple[Any, Any, int]]:
        if isinstance(loader.dataset, TFRecordDataset):
            self.dataset = loader.dataset
            self._url_words = [words_of(url)[0] for url in self.dataset._recipe.catalog.urls]
        with loader._progress.aside() as progress:  # training starts where it would have
            if recipe := loader._recipe():
                self.schedule = schedule_of(recipe, loader._layout(), progress.start)
            try:
                for batch, note in loader._parcels():
                    yield batch, note.origin, note.worker
            finally:
                for name in (*COUNTERS, "evened", "cut_short"):
                    self.counts[name] += progress.total(name)
                loader._end_pass()

    def _note(self, batch: Any, origin: Any, worker: int) -> None:
        rows = None if origin is None else as_rows(origin)
        if rows is not None and not len(rows):
            return  # only padding, or the repeat that evens out ranks
        shards = len(self._url_words)
        if rows is None or not 0 <= rows[:, SHARD].min() <= rows[:, SHARD].max() < shards:
            labels = _labels_of(batch, self._id_fn or _keys, None)
            for label in labels:
                self._rows.extend([*words_of(label), 0, UNKNOWN, 0, 0, 0, worker])
            self._labels += [label[:200] for label in labels]
            return
        places = self._places(rows)
        if self._id_fn is None:
            for place in places:
                word, number, kind = place[:3]
                self._rows.extend([word ^ kind, number, *place, worker])
            self._labels += [None] * len(places)
            return
        labels = _labels_of(batch, self._id_fn, not isinstance(origin, np.ndarray))
        if len(labels) < len(places):
            raise ValueError(f"id_fn gave {len(labels)} ids for a batch of {len(places)} samples.")
        for label, place in zip(labels, places, strict=False):  # padding comes last
            self._rows.extend([*words_of(label), *place, worker])
            self._labels.append(label[:200])

    def _places(self, rows: np.ndarray) -> list[list[int]]:
        assert self.schedule
        sources = self.schedule.sources_of(rows[:, SHARD])
        words = np.array([self._url_words[shard] for shard in rows[:, SHARD].tolist()])
        kinds = sources * _SOURCE_STEP + rows[:, ITEM] + 1
        # A stand-in is of no pass, and repeats a sample of the one under way.
        is_own = rows[:, PASS] != STAND_IN
        self._latest_pass = int(rows[is_own, PASS].max(initial=self._latest_pass))
        turns = np.where(is_own, rows[:, PASS], self._latest_pass) * self.plans_passes
        columns = [words, rows[:, NUMBER], kinds, turns, rows[:, IS_REPEAT]]
        return np.stack(columns, axis=1).tolist()

    @cached_property
    def plans_passes(self) -> bool:
        """Not so where `with_epoch` alone asks for more than there is."""
        schedule = self.schedule
        assert schedule
        goes_round = bool(schedule.program.times != 1 or schedule.recipe.members)
        return goes_round or (
            schedule.program.continues and schedule.partition.records <= schedule.total
        )

    def _regroup(self, size: int, drop_last: bool) -> None:
        """Counts steps as a DataLoader does that batches each worker's samples itself."""
        keep, self.steps = np.ones(len(self.sightings), bool), 0
        for worker in np.unique(self.sightings[:, WORKER]):
            rows = np.flatnonzero(self.sightings[:, WORKER] == worker)
            steps = len(rows) // size if drop_last else ceil_div(len(rows), size)
            keep[rows[steps * size :]] = False
            self.steps += steps
        self.counts["dropped"] += int((~keep).sum())
        self.sightings = self.sightings[keep]
        self._labels = [label for label, kept in zip(self._labels, keep, strict=True) if kept]


class _WithWorker:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> tuple[Any, int]:
        worker = get_worker_info()
        return self._collate(samples), worker.id if worker else 0


def _has_mask(batch: Any) -> bool:
    return isinstance(batch, Mapping) and "__mask__" in batch


def _keys(batch: Any) -> Any:
    if not isinstance(batch, Mapping) or batch.get("__key__") is None:
        raise ValueError(
            "These batches don't say which samples they hold. Keep `__key__` in them, or pass "
            "id_fn=, a function from a batch to its ids."
        )
    keys, urls = batch["__key__"], batch.get("__url__")
    if urls is None:
        return keys
    return (
        f"{urls} {keys}"
        if isinstance(keys, str)
        else [f"{u} {k}" for u, k in zip(urls, keys, strict=True)]
    )


def _labels_of(batch: Any, id_fn: IdFunction, is_one: bool | None) -> list[str]:
    ids = _plain(id_fn(batch))
    if is_one or not isinstance(ids, list):
        ids = [ids]
    elif _has_mask(batch):
        ids = [
            each for each, is_real in zip(ids, batch["__mask__"].tolist(), strict=True) if is_real
        ]
    return [each if isinstance(each, str) else repr(each) for each in ids]


def _plain(value: Any) -> Any:
    """Python values, whose `repr` is whole and exact, unlike an array's."""
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, (str, bytes, Mapping)) or not hasattr(value, "__iter__"):
        return value
    return [_plain(each) for each in value]
