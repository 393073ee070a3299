"""The verbs that make at most one output of each input, before they take the next."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import DataError, ParseError, describe_place
from ..features import paths
from ..plan.passes import Pass
from ..plan.seeds import derive
from ..stages.masks import MaskWatch
from ..stages.origins import (
    OFFSET,
    PASS,
    UNKNOWN,
    Item,
    Origin,
    as_rows,
    identity,
    located,
    rows_in,
)
from ..stages.tally import Handler, is_strict, may_stop
from .base import Node, OneToOne, Traits
from .streams import Opened

Draws = Callable[[], np.random.Generator]  # makes the generator of the item at hand
DROP, _LOST = object(), object()


@dataclass(frozen=True)
class EachItem(OneToOne):
    """A subclass says what becomes of one value. Origins, errors and masks are seen to here."""

    is_one_by_one = True
    runs_user_code = True  # unless a subclass says that it does not
    handler: Handler

    @abstractmethod
    def apply(self, value: Any, draws: Draws) -> Any:
        """The output, or DROP."""

    @property
    def traits(self) -> Traits:
        drops = not is_strict(self.handler)
        return Traits(drops=drops, reorders=False, runs_user_code=self.runs_user_code)

    @property
    def hides_count(self) -> bool:
        return may_stop(self.handler)

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        skipped, items = node.inputs.open(pass_, skip)
        return skipped, node.timed(self.outputs(node, pass_, items))

    def outputs(self, node: Node, pass_: Pass, items: Iterator[Item]) -> Iterator[Item]:
        tally, origin = node.consumer.tally, None

        def draws() -> np.random.Generator:
            return generator_for(origin, node, pass_)

        for origin, value in items:
            watch = MaskWatch(self.name) if node.carries_mask else None
            try:
                result = self.apply(watch.given(value) if watch else value, draws)
            except Exception as error:
                if not goes_on_after(error, origin, node, self.handler):
                    return
                result = _LOST
            if result is DROP:
                tally.remove("filtered", origin)
                tally.counts["map_filled"] += rows_in(origin) * node.keeps_rows
            if result is DROP or result is _LOST:
                yield from node.in_place_of(origin, pass_)
            else:
                yield origin, watch.checked(result, has_same_rows=True) if watch else result


def generator_for(origin: Origin, node: Node, pass_: Pass) -> np.random.Generator:
    """What a function with `rng=True` draws from."""
    rows = as_rows(origin)
    if (rows[:, OFFSET] == UNKNOWN).any():
        seed = node.consumer.own_seed(pass_, node.label)
    else:
        seed = node.consumer.seed_for(pass_, node.label)
    # An epoch may hold the same record in many passes.
    if (rows[:, PASS] != pass_.number).any():
        seed = derive(seed, rows[:, PASS].tolist())
    return np.random.default_rng(derive(seed, identity(rows)))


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
        consumer.stop(node.label, error)
        consumer.tally.close_up(node.label)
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
