"""`decode` with a dict of `Image`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from ..backends.tensors import as_tensor
from ..errors import DataError, ParseError
from ..features.paths import own_holder, required, value_at
from ..images import Image
from ..plan.position import Lap
from ..plan.seeds import derive, record_seeds
from ..stages.masks import MASK
from ..stages.origins import OFFSET, UNKNOWN, Item, Origin, as_rows, located, seeds_of
from ..stages.pictures import decode_pictures, encoded_pictures
from ..stages.tally import Handler, is_strict
from .base import Count, Node, Opened, Traits, Verb
from .each_item import goes_on_after

_BATCHES_AHEAD = 2


class _Job(NamedTuple):
    item: Item
    nbytes: int = 1  # the pool's limit then counts batches


@dataclass(frozen=True)
class DecodeImages(Verb):
    """Decodes the pictures of a sample or of a batch, with a seed for each sample.

    Threads share the work on one input, and go on with the next batches where that is safe.
    """

    name = "decode_images"
    decodes_pictures = True
    handler: Handler
    images: Mapping[str, Image]
    looks_ahead: bool = False  # set by compiling: its inputs are our batches, and none is dropped

    def __post_init__(self) -> None:
        is_named = all(isinstance(key, str) for key in self.images)
        if not (
            self.images and is_named and all(isinstance(i, Image) for i in self.images.values())
        ):
            raise TypeError(
                f'decode takes a dict such as {{"image": wt.Image(224)}}; got {self.images!r}'
            )

    @property
    def traits(self) -> Traits:
        return Traits(drops=not is_strict(self.handler), reorders=False, runs_user_code=False)

    def output_count(self, inputs: Count) -> Count:
        return inputs

    def for_statistics(self) -> None:
        return None

    def describe(self) -> str:
        return ""

    def open(self, node: Node, lap: Lap, skip: int) -> Opened:
        skipped, items = node.inputs.open(lap, skip)
        return skipped, node.timed(self._outputs(node, lap, items))

    def _outputs(self, node: Node, lap: Lap, items: Iterator[Item]) -> Iterator[Item]:
        def decode(job: _Job) -> tuple[Origin, Any]:
            origin, value = job.item
            if not isinstance(value, Mapping):
                raise ValueError(
                    "decode with a dict of Image takes dicts: put it before to_tuple and listed."
                )
            try:
                for key in self.images:
                    value = self._decoded(key, value, origin, node, lap)
            except (ParseError, DataError) as error:
                return origin, error
            return origin, value

        # A worker seeds the user's functions for each step, so there they can't be run early.
        is_ahead = self.looks_ahead and not get_worker_info()
        jobs = map(_Job, items)
        results = (
            node.consumer.pool.map(decode, jobs, _BATCHES_AHEAD) if is_ahead else map(decode, jobs)
        )
        for origin, value in results:
            if not isinstance(value, Exception):
                yield origin, value
            elif not goes_on_after(value, origin, node, self.handler):
                return

    def _decoded(
        self, key: str, value: Mapping[str, Any], origin: Origin, node: Node, lap: Lap
    ) -> dict[str, Any]:
        is_batch, origins = _is_batch(origin, value), as_rows(origin)
        seeds, is_by_row = _seeds(origins, node, lap), True
        try:
            path = required(value, key)
            datas = encoded_pictures(key, value_at(value, path))
        except ParseError as error:
            raise _at(error, origins[:1], node) from None
        if is_batch:
            seeds, is_by_row = _seeds_by_row(seeds, datas.shape, MASK in value)
        each = datas.size // max(len(seeds), 1)
        try:
            columns = decode_pictures(
                self.images[key], key, datas, seeds.repeat(each), node.consumer.pool
            )
        except ParseError as error:
            row = min(error.row // max(each, 1), len(origins) - 1)
            raise _at(error, origins[row:] if is_by_row else origins[:0], node) from None
        if is_batch:
            columns = {name: as_tensor(column) for name, column in columns.items()}
        decoded = dict(value)
        own_holder(decoded, path)[path[-1]] = columns.pop(key)
        if taken := sorted(columns.keys() & decoded.keys()):
            raise ValueError(f"decode would overwrite {taken}; rename that first.")
        return decoded | columns


def _is_batch(origin: Origin, value: Mapping[str, Any]) -> bool:
    key = value.get("__key__")  # after `compose`, nothing else tells
    has_many_keys = isinstance(key, Sequence) and not isinstance(key, str | bytes)
    return isinstance(origin, np.ndarray) or has_many_keys


def _seeds(origins: np.ndarray, node: Node, lap: Lap) -> np.ndarray:
    seeds = seeds_of(node.consumer.seed_for(lap, node.label), origins)
    is_unknown = origins[:, OFFSET] == UNKNOWN
    if is_unknown.any():  # then other consumers have the same origins for other samples
        seeds[is_unknown] = seeds_of(node.consumer.own_seed(lap, node.label), origins[is_unknown])
    return seeds


def _seeds_by_row(
    seeds: np.ndarray, shape: tuple[int, ...], is_padded: bool
) -> tuple[np.ndarray, bool]:
    """A seed for each sample of a batch, and whether these are still those of its origins."""
    rows = shape[0] if shape else 1
    if is_padded and 0 < len(seeds) <= rows:
        return np.pad(seeds, (0, rows - len(seeds)), "edge"), True
    # A batch of batches has its samples along several axes.
    if any(math.prod(shape[:axes]) == len(seeds) for axes in range(1, len(shape) + 1)):
        return seeds, True
    return record_seeds(derive(seeds.tolist()), np.zeros(rows), np.arange(rows)), False


def _at(error: ParseError, origins: np.ndarray, node: Node) -> DataError:
    """Names the record of the first origin, if there is one."""
    origin = origins[0].tolist() if len(origins) else None
    return DataError(str(error), *located(origin, node.consumer.names))
