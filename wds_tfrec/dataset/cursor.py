"""Carries each item's origin around the webdataset stages, which only know its value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import DataError, ParseError, describe_place
from ..plan.seeds import derive
from ..stages.verbs import EachItem
from .tally import Tally

# Where an item came from. For a sample it is [shard, record number, byte offset, size], and for
# a batch an array with one such row for each real sample.
Tag = Any
Item = tuple[Tag, Any]

UNKNOWN = -1  # as the shard or the offset, after a stage that we can't see into
NO_ROWS = np.empty((0, 4), np.int64)


def rows_in(tag: Tag) -> int:
    return len(tag) if isinstance(tag, np.ndarray) else 1


def joined(tags: Sequence[Tag]) -> np.ndarray:
    if any(isinstance(tag, np.ndarray) for tag in tags[:1]):
        return np.vstack(tags)
    return np.array(tags, np.int64).reshape(-1, 4)


def located(tag: Tag, names: list[str]) -> tuple[str | None, int | None, int | None]:
    """A sample's URL, record number and byte offset, as far as they are known."""
    if not isinstance(tag, list) or not 0 <= tag[0] < len(names):
        return None, None, None
    return names[tag[0]], tag[1], None if tag[2] == UNKNOWN else tag[2]


def digest(tag: Tag) -> int:
    return derive(np.asarray(tag).tolist()) >> 32


def recovered(value: Any, serial: int) -> Tag:
    """The origin as far as a sample's key still tells it. `serial` keeps its seed apart."""
    key = value.get("__key__") if isinstance(value, dict) else None
    shard, _, number = key.partition(":") if isinstance(key, str) else ("", "", "")
    if shard.isdecimal() and number.isdecimal() and len(key or "") < 19:
        return [int(shard), int(number), UNKNOWN, serial]
    return [UNKNOWN, UNKNOWN, UNKNOWN, serial]


class Cursor:
    """The inputs of a stage. Whatever it gives or raises belongs to the input it took last."""

    def __init__(
        self,
        stage: EachItem,
        items: Iterator[Item],
        tally: Tally,
        names: list[str],
        seeds: tuple[int, int],
    ) -> None:
        self._stage, self._items, self._tally, self._names = stage, items, tally, names
        self._record_seed, self._consumer_seed = seeds
        self._tag: Tag = None
        self._is_settled = True

    def outputs(self) -> Iterator[Item]:
        for value in self._stage.apply(self):
            self._is_settled = True
            yield self._tag, value

    def __iter__(self) -> Iterator[Any]:
        for tag, value in self._items:
            self._tag, self._is_settled = tag, False
            yield value
            if not self._is_settled:
                self._tally.counts["filtered"] += rows_in(self._tag)
                self._tally.counts["map_dropped"] += not self._stage.filters

    def rng(self) -> np.random.Generator:
        rows = np.reshape(self._tag, (-1, 4))
        seed = self._consumer_seed if (rows[:, 2] == UNKNOWN).any() else self._record_seed
        return np.random.default_rng(derive(seed, rows.tolist()))

    def handle(self, error: Exception) -> bool:
        self._is_settled = True
        url, record, offset = located(self._tag, self._names)
        if isinstance(error, ParseError):
            cause, error = error.__cause__, DataError(str(error), url, record, offset)
            error.__cause__ = cause
        elif url:
            # The user's error keeps its type. Tracebacks show notes from Python 3.11 on.
            note = f"In {self._stage.name}, for {describe_place(url, record, offset)}"
            error.__notes__ = [*getattr(error, "__notes__", ()), note]
        return self._tally.handle(self._stage.handler, error)
