"""`compose`."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, count, islice, tee
from typing import Any

import cloudpickle
import numpy as np
import torch
import webdataset as wds

from ..plan.passes import Pass
from ..stages.collation import column_lengths
from ..stages.draws import EarlierDraws
from ..stages.masks import MaskWatch, mask_of
from ..stages.origins import (
    IS_REPEAT,
    NO_ROWS,
    Item,
    Origin,
    joined,
    parts_of,
    recovered,
    repeats_in,
)
from ..stages.randomness import seeded_aside
from ..stages.surroundings import Surroundings, distant_epoch
from .base import Count, Node, Traits, Verb
from .streams import Opened

_COMPARED_OUTPUTS = 64


@dataclass(frozen=True)
class Compose(Verb):
    """Any function from an iterator to an iterator. Only a sample's key tells its origin."""

    name = "compose"
    stage: Any
    precedes_padding: bool = False  # set by compiling

    @property
    def traits(self) -> Traits:
        return Traits(drops=False, reorders=True, runs_user_code=True)

    def output_count(self, inputs: Count) -> Count:
        return Count(None)

    def describe(self) -> str:
        return "compose"

    @property
    def hides_count(self) -> bool:
        return True

    @property
    def row_tokens(self) -> int:
        return 0

    @property
    def obstacle_to_resuming(self) -> str:
        """The usual stage that can't be replayed, which is known without running it."""
        is_shuffle = getattr(self.stage, "f", None) is wds.shuffle.f
        options = getattr(self.stage, "kw", {})
        is_unseeded = is_shuffle and options.get("seed") is None and options.get("rng") is None
        return "wds.shuffle in compose has no seed" if is_unseeded else ""

    def before_padding(self) -> Compose:
        return replace(self, precedes_padding=True)

    def draws_after(self, draws: EarlierDraws, takes_batches: bool) -> EarlierDraws:
        return draws.after_hidden_stage()

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        consumer, items = node.consumer, node.inputs.open(pass_, 0)[1]
        if consumer.is_resume and node.label not in consumer.trusted:
            items, tried = tee(items)  # so that the trial reads nothing again
            self._check_repeatable(node, pass_, tried)
            consumer.trusted.add(node.label)
        return 0, node.timed(self._outputs(node, pass_, items))

    def _outputs(self, node: Node, pass_: Pass, items: Iterator[Item]) -> Iterator[Item]:
        watch, latest = MaskWatch("compose"), NO_ROWS

        def values() -> Iterator[Any]:
            nonlocal latest
            for origin, value in items:
                latest = origin
                if not pass_.is_spare and (repeats := repeats_in(origin)):
                    self._lose_sight_of(repeats, node)
                yield watch.given(value) if node.carries_mask else value

        serials = count()

        def row(value: Any) -> Origin:
            origin = recovered(value, next(serials), latest)
            origin[IS_REPEAT] = int(pass_.is_spare)
            return origin

        def origin_of(value: Any, like: Origin) -> Origin:
            """A row for each real sample that the value holds."""
            if _is_list_of_items(value, like):
                inner = next(iter(parts_of(like)), like)
                return joined([origin_of(item, inner) for item in value])
            if (keys := _keys_of_batch(value, like)) is None:
                return row(value)
            mask = mask_of(value) if node.carries_mask else None
            if mask is not None and len(mask) == len(keys):
                keys = list(compress(keys, mask.tolist()))
            return joined([row({"__key__": key}) for key in keys])

        for result in _run(self.stage, values(), node, pass_):
            value = watch.checked(result, has_same_rows=False)
            yield origin_of(value, latest), value

    def _lose_sight_of(self, repeats: int, node: Node) -> None:
        if self.precedes_padding:
            raise ValueError(
                "Repeats that fill an epoch pass through compose, so pad=True can't mask them. "
                "Put with_epoch after batched."
            )
        node.consumer.tally.counts["repeats"] += repeats

    def _check_repeatable(self, node: Node, pass_: Pass, inputs: Iterator[Item]) -> None:
        """Runs two copies of the stage on the same inputs, since a resume replays it."""
        try:
            pickled = cloudpickle.dumps(self.stage)
        except Exception:
            return  # running the stage itself could disturb a state that it keeps
        results: list[list[Any]] = []
        for items in tee(inputs):
            values = (copy.deepcopy(value) for _, value in items)  # the stage may change them
            with seeded_aside(node.consumer.seed_for(pass_, "trial")):
                outputs = _run(cloudpickle.loads(pickled), values, node, pass_)
                results.append([])
                for value in islice(outputs, _COMPARED_OUTPUTS):
                    results[-1].append(_mark(value))
                    node.consumer.progress += 1  # or a `repeat` would take its passes for idle
        if results[0] != results[1]:
            raise ValueError(
                "Can't resume exactly: a stage in compose gives other samples each time it runs. "
                "Seed it, use workers (which seed `random`, NumPy and torch), or use a verb such "
                "as .shuffle(n) in its place."
            )


def _run(stage: Any, values: Iterator[Any], node: Node, pass_: Pass) -> Iterator[Any]:
    epoch = node.consumer.inner_epoch
    surroundings = Surroundings(distant_epoch(epoch, pass_.number) if pass_.number else epoch)
    return surroundings.iterate(lambda: wds.DataPipeline().invoke(stage, values))


def _is_list_of_items(value: Any, like: Origin) -> bool:
    """Any other list is a sample, or the columns of a batch. `like` is the latest input's."""
    if not (isinstance(value, list) and value):
        return False
    if isinstance(like, list):
        return all(isinstance(item, dict) and item.get("__key__") for item in value)
    return all(isinstance(item, (dict, tuple, list)) for item in value)


def _keys_of_batch(value: Any, like: Origin) -> Sequence[Any] | None:
    """None for a sample. Without keys, only what came from a batch is taken for one."""
    keys = value.get("__key__") if isinstance(value, dict) else None
    if isinstance(keys, str):
        return None
    if isinstance(keys, Sequence) and not isinstance(keys, bytes):
        return keys
    if isinstance(like, list) or isinstance(value, (str, bytes)):
        return None
    try:
        [rows] = column_lengths(tuple(value) if isinstance(value, list) else value)
    except (TypeError, ValueError):  # it has no columns, or they differ in length
        return None
    return [None] * rows


def _mark(value: Any) -> Any:
    """What tells an item from others: its key, or else its content."""
    if isinstance(value, Mapping):
        key = value.get("__key__")
        return str(key) if key is not None else [_mark(part) for part in value.values()]
    if isinstance(value, (list, tuple)):
        return [_mark(part) for part in value]
    if isinstance(value, (np.ndarray, torch.Tensor)):
        flat = value.reshape(-1)
        return str(flat[:: len(flat) // 256 + 1].tolist())
    return str(value) if isinstance(value, (str, bytes, int, float, np.generic)) else None
