"""Scores each sample once, and joins the ranks' results in the stored order.

Each rank keeps its results until the pass has ended. Then whole batches travel, so nothing needs to
be known of what a collator or a model has made of the samples.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from accelerate.utils import recursively_apply

from ..backends import gather
from ..backends.collectives import peers
from ..dataset import TFRecordDataset
from ..loader import Loader
from ..stages.origins import ITEM, NUMBER, PASS, SHARD, as_rows
from .arguments import has_verb


class _Batch(NamedTuple):
    places: list[tuple[int, ...]]  # of its samples, which sort into the stored order
    results: dict[str, Any]


class Evaluation:
    """A pass in which all ranks take the same steps, and the collator gets only real samples."""

    def __init__(
        self, dataset: TFRecordDataset, size: int, collate: Callable[..., Any], **options: Any
    ) -> None:
        batches = dataset.batched(size, _as_samples, pad=True)
        self._loader = Loader(batches.map(partial(_collate_real_samples, collate)), **options)
        # Without a shuffle or buckets, the items of a record come in their order, and so do packed
        # rows, which have no one record.
        self._order = [PASS, SHARD, NUMBER, ITEM]
        if not (has_verb(dataset, "shuffle") or dataset._recipe.grouped):
            self._order = [PASS, SHARD] if has_verb(dataset, "pack") else [PASS, SHARD, NUMBER]
        self._places: list[list[tuple[int, ...]]] = []  # for each step

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._places, rank = [], peers().rank
        for step, ((inputs, count), note) in enumerate(self._loader._agreed_parcels()):
            origins = as_rows(note.origin)[:count, self._order].tolist()
            arrival = rank, note.worker, step
            self._places.append([(*each, *arrival, row) for row, each in enumerate(origins)])
            yield inputs

    def results(self, **by_step: list[Any] | None) -> Results:
        """Takes lists with this rank's result for each step. Every rank must call it."""
        own = [
            _Batch(places, {name: values[step] for name, values in by_step.items() if values})
            for step, places in enumerate(self._places)
            if places
        ]
        return Results(own if peers().ranks == 1 else gather(own))


class Results:
    """Those of all ranks."""

    def __init__(self, batches: list[_Batch]) -> None:
        self._batches = sorted(batches, key=lambda batch: batch.places[0])
        places = [place for batch in self._batches for place in batch.places]
        self.samples = len(places)
        # Sorting the batches is not enough after a shuffle, or where shards are read side by side.
        self._rows = None
        if places != sorted(places):
            self._rows = np.array(sorted(range(len(places)), key=places.__getitem__))

    def losses(self) -> list[np.ndarray]:
        """For each batch, its loss once for each of its samples."""
        return [
            np.repeat(batch.results["losses"], len(batch.places))
            for batch in self._batches
            if batch.results.get("losses") is not None
        ]

    def values(self, *, are_joined: bool, must_be_in_order: bool) -> dict[str, Any]:
        """Each kind of result as one value, or else as a list with that of each batch."""
        first = self._batches[0].results if self._batches else {}
        names = [name for name in first if name != "losses"]
        values = {name: [batch.results[name] for batch in self._batches] for name in names}
        if losses := self.losses():
            values["losses"] = losses
        can_sort = are_joined and all(map(self._has_a_row_for_each_sample, values.values()))
        if must_be_in_order and self._rows is not None and not can_sort:
            raise ValueError(
                "These samples did not arrive in the stored order, and results can be sorted only "
                "if they are joined and have a row for each sample. Leave shuffle out, and "
                "bucketed too, and read the shards through a manifest."
            )
        if not are_joined:
            return values
        if self._rows is None or not can_sort:
            return {name: _joined(each) for name, each in values.items()}
        return {name: _joined(each, self._rows) for name, each in values.items()}

    def _has_a_row_for_each_sample(self, values: list[Any]) -> bool:
        """Scalars, such as a second loss, belong to their batch and are never sorted."""
        return all(
            not array.ndim or len(array) == len(batch.places)
            for value, batch in zip(values, self._batches, strict=True)
            for array in _arrays_in(value)
        )


def _as_samples(samples: list[Any]) -> dict[str, Any]:
    return {"samples": samples}


def _collate_real_samples(collate: Callable[..., Any], batch: dict[str, Any]) -> tuple[Any, int]:
    """The model's inputs, and the number of real samples. With none, it gets a stand-in."""
    count = int(batch["__mask__"].sum())
    return collate(batch["samples"][: max(count, 1)]), count


def _arrays_in(value: Any) -> list[np.ndarray]:
    arrays: list[np.ndarray] = []
    recursively_apply(arrays.append, value, test_type=lambda part: isinstance(part, np.ndarray))
    return arrays


def _joined(batches: list[Any], rows: np.ndarray | None = None) -> Any:
    """As Trainer joins them: along the first axis, with -100 where the second is shorter."""
    first = batches[0]
    if isinstance(first, Mapping):
        return {key: _joined([each[key] for each in batches], rows) for key in first}
    if isinstance(first, (list, tuple)):
        if len(set(map(len, batches))) > 1:
            raise ValueError(
                "The batches' results hold lists of different lengths, such as one with an entry "
                "for each sample, which joining would cut. Pass eval_do_concat_batches=False."
            )
        return type(first)(_joined(list(each), rows) for each in zip(*batches, strict=True))
    if not first.ndim:
        return np.stack(batches)
    if first.ndim == 1 or len({each.shape[1] for each in batches}) == 1:
        joined = np.concatenate(batches)
    else:
        shape = sum(map(len, batches)), max(each.shape[1] for each in batches), *first.shape[2:]
        joined, start = np.full_like(first, -100, shape=shape), 0
        for each in batches:
            joined[start : start + len(each), : each.shape[1]] = each
            start += len(each)
    return joined if rows is None else joined[rows]
