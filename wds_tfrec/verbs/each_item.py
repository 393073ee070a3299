"""The verbs that make at most one output of each input, before they take the next."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import DataError, ParseError, describe_place
from ..features import paths
from ..plan.position import Lap
from ..plan.seeds import derive
from ..stages.masks import MaskWatch
from ..stages.origins import OFFSET, PASS, UNKNOWN, Item, Origin, as_rows, identity, located
from ..stages.tally import Handler
from .base import Count, Node, Opened, Verb

Draws = Callable[[], np.random.Generator]  # makes the generator of the item at hand
DROP = object()


@dataclass(frozen=True)
class EachItem(Verb):
    """A subclass says what becomes of one value. Origins, errors and masks are seen to here."""

    handler: Handler

    @abstractmethod
    def apply(self, value: Any, draws: Draws) -> Any:
        """The output, or DROP."""

    def output_count(self, inputs: Count) -> Count:
        return inputs

    def open(self, node: Node, lap: Lap, skip: int) -> Opened:
        skipped, items = node.inputs.open(lap, skip)
        return skipped, node.timed(self.outputs(node, lap, items))

    def outputs(self, node: Node, lap: Lap, items: Iterator[Item]) -> Iterator[Item]:
        tally, origin, is_filter = node.consumer.tally, None, bool(self.describe())

        def draws() -> np.random.Generator:
            rows = as_rows(origin)
            if (rows[:, OFFSET] == UNKNOWN).any():
                seed = node.consumer.own_seed(lap, node.label)
            else:
                seed = node.consumer.seed_for(lap, node.label)
            # One lap may hold the same record in many passes.
            if (rows[:, PASS] != lap.number).any() and not node.consumer.position.is_released_order:
                seed = derive(seed, rows[:, PASS].tolist())
            return np.random.default_rng(derive(seed, identity(rows)))

        for origin, value in items:
            watch = MaskWatch(self.name) if node.carries_mask else None
            try:
                result = self.apply(watch.given(value) if watch else value, draws)
            except Exception as error:
                if goes_on_after(error, origin, node, self.handler):
                    continue
                return
            if result is DROP:
                tally.remove("filtered", origin)
                tally.counts["removed"] += 1
                tally.counts["map_dropped"] += not is_filter
            else:
                yield origin, watch.checked(result, has_same_rows=True) if watch else result


def goes_on_after(error: Exception, origin: Origin, node: Node, handler: Handler) -> bool:
    """Names the record in an error, and asks the handler."""
    consumer = node.consumer
    url, record, offset = located(origin, consumer.names)
    if isinstance(error, ParseError):
        cause, error = error.__cause__, DataError(str(error), url, record, offset)
        error.__cause__ = cause
    elif url:
        # The user's error keeps its type. Tracebacks show notes from Python 3.11 on.
        note = f"In {node.verb.name}, for {describe_place(url, record, offset)}"
        error.__notes__ = [*getattr(error, "__notes__", ()), note]
    goes_on = consumer.tally.handle(handler, error)
    consumer.tally.remove("lost", origin)
    if not goes_on:
        consumer.stopped.add(node.label)
        consumer.tally.counts["stopped"] = 1  # `repeat` forgets it when it fills a quota
    return goes_on


def alternatives(keys: Any) -> Any:
    return keys.split(";") if isinstance(keys, str) else keys


def first_found(sample: Any, keys: Any, *, is_required: bool = True) -> Any:
    """The value of the first of some keys, given as a list or as "a;b"."""
    keys = alternatives(keys)
    for key in keys:
        if path := paths.find(sample, key):
            return paths.value_at(sample, path)
    if is_required:
        raise ValueError(f"didn't find {keys} in {list(sample.keys())}")
    return None
