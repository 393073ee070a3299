"""`decode` with a dict of `Image`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from ..engine.executor import Job
from ..errors import DataError, ParseError
from ..images import Image, seeds_drawn_by
from ..plan.passes import Pass
from ..plan.seeds import derive, record_seeds
from ..stages.draws import EarlierDraws
from ..stages.masks import MASK
from ..stages.origins import (
    DRAW,
    OFFSET,
    UNKNOWN,
    Item,
    Origin,
    as_rows,
    located,
    picture_seeds,
    seeds_of,
)
from ..stages.pictures import decode_pictures, encoded_pictures, has_many_keys, with_pictures
from ..stages.sizes import nbytes_of
from ..stages.tally import Handler, is_strict, may_stop
from .base import Draft, Node, OneToOne, Traits
from .each_item import goes_on_after
from .streams import Opened

_BATCHES_AHEAD = 3


@dataclass(frozen=True)
class DecodeImages(OneToOne):
    """Decodes the pictures of a sample or of a batch, with a seed for each sample.

    Threads share the work on one input, and go on with the next batches where that is safe.
    """

    name = "decode_images"
    is_one_by_one = keeps_values = decodes_pictures = True
    handler: Handler
    images: Mapping[str, Image]
    earlier: EarlierDraws
    looks_ahead: bool = False  # set by compiling: its inputs are our batches, and none is dropped

    def __post_init__(self) -> None:
        for key, image in self.images.items():
            if image.random and image.seed in self.earlier.lost:
                raise ValueError(
                    f"{key!r} can't get the crop and flip of the pictures that are decoded "
                    "earlier: a stage between them hides which sample is which. Decode them all "
                    "on one side of it. If they need not match, give its Image another seed than "
                    f"{image.seed}."
                )

    @property
    def picture_seeds(self) -> frozenset[int]:
        return seeds_drawn_by(self.images.values())

    @property
    def traits(self) -> Traits:
        return Traits(drops=not is_strict(self.handler), reorders=False, runs_user_code=False)

    def for_statistics(self) -> None:
        return None

    @property
    def hides_count(self) -> bool:
        return may_stop(self.handler)

    @property
    def may_follow_batching(self) -> bool:
        return not self.traits.drops  # it then decodes straight into the batch

    def add_to(self, draft: Draft) -> None:
        verbs = [step.verb for step in draft.steps]
        keeps_all = not any(verb.traits.drops for verb in verbs)
        draft.append(replace(self, looks_ahead=bool(verbs) and verbs[-1].collates and keeps_all))

    def draws_after(self, draws: EarlierDraws, takes_batches: bool) -> EarlierDraws:
        return draws.after_decoding(self.picture_seeds)

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        skipped, items = node.inputs.open(pass_, skip)
        return skipped, node.timed(self._outputs(node, pass_, items))

    def _outputs(self, node: Node, pass_: Pass, items: Iterator[Item]) -> Iterator[Item]:
        consumer = node.consumer
        decoded_bytes = consumer.budget.filled  # until that is known, one goes at a time

        def decode(item: Item) -> tuple[Origin, Any]:
            origin, value = item
            if not isinstance(value, Mapping):
                raise ValueError(
                    "decode with a dict of Image takes dicts: put it before to_tuple and listed."
                )
            try:
                for key in self.images:
                    value = self._decoded(key, value, origin, node)
            except (ParseError, DataError) as error:
                return origin, error
            return origin, value

        results: Iterator[Item] = map(decode, items)
        # A worker seeds the user's functions for each step, so there they can't be run early.
        if self.looks_ahead and consumer.executor.threads > 1 and not get_worker_info():
            jobs = (Job(partial(decode, item), decoded_bytes) for item in items)
            results = consumer.executor.ahead(jobs, consumer.budget.filled)
        for origin, value in results:
            # All threads share each batch, so more than a few would gain nothing.
            decoded_bytes = max(nbytes_of(value), consumer.budget.filled / _BATCHES_AHEAD)
            if not isinstance(value, Exception):
                yield origin, value
            elif goes_on_after(value, origin, node, self.handler):
                yield from node.in_place_of(origin, pass_)
            else:
                return

    def _decoded(
        self, key: str, value: Mapping[str, Any], origin: Origin, node: Node
    ) -> dict[str, Any]:
        image, origins = self.images[key], as_rows(origin)
        is_batch = isinstance(origin, np.ndarray) or has_many_keys(value)
        follows_record = image.seed in self.earlier.for_records
        seeds, is_by_row = _seeds(origins, node, follows_record), True
        try:
            datas = encoded_pictures(value, key)
        except ParseError as error:
            raise _at(error, origins[:1], node) from None
        if is_batch:
            seeds, is_by_row = _seeds_by_row(seeds, datas.shape, MASK in value)
        each = datas.size // max(len(seeds), 1)
        try:
            columns = decode_pictures(image, key, datas, seeds, node.consumer.executor)
        except ParseError as error:
            row = min(error.row // max(each, 1), len(origins) - 1)
            raise _at(error, origins[row:] if is_by_row else origins[:0], node) from None
        return with_pictures(value, key, columns, is_batch=is_batch)


def _seeds(origins: np.ndarray, node: Node, by_record: bool) -> np.ndarray:
    seeds = picture_seeds(origins, by_record=by_record)
    is_unknown = origins[:, OFFSET] == UNKNOWN
    if is_unknown.any():  # then other consumers have the same origins for other samples
        own, rows = np.uint64(node.consumer.own_seed(Pass(), "pictures")), origins[is_unknown]
        seeds[is_unknown] = seeds_of(rows[:, DRAW].astype(np.uint64) ^ own, rows)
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
