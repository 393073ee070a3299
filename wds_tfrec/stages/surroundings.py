"""The epoch, for a dataset of ours that lies hidden inside someone else's iterator."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..plan.seeds import derive
from ..plan.state import State

_thread = threading.local()


class Surroundings:
    """Known to all code that runs inside `iterate`."""

    def __init__(self, epoch: int) -> None:
        self._epoch, self._passes = epoch, Counter[int]()
        self._process = os.getpid()

    @property
    def sees_every_pass(self) -> bool:
        """A forked worker has a copy, which forgets its passes when the worker ends."""
        return self._process == os.getpid()

    def epoch_for(self, dataset: object) -> int:
        """A dataset that is started again within the epoch gets an order of its own."""
        earlier = self._passes[id(dataset)]
        self._passes[id(dataset)] += self.sees_every_pass
        return distant_epoch(self._epoch, earlier) if earlier else self._epoch

    def iterate(self, start: Callable[[], Iterable[Any]]) -> Iterator[Any]:
        items = self._within(lambda: iter(start()))
        while (item := self._within(next, items, self)) is not self:
            yield item

    def _within(self, work: Callable[..., Any], *arguments: Any) -> Any:
        before, _thread.surroundings = surroundings(), self
        try:
            return work(*arguments)
        finally:
            _thread.surroundings = before


def surroundings() -> Surroundings | None:
    return getattr(_thread, "surroundings", None)


def inner_epoch(state: State) -> int:
    return distant_epoch(state.epoch, "again", state.restarts) if state.restarts else state.epoch


def distant_epoch(*parts: object) -> int:
    return derive(*parts) >> 40
