"""Descriptions of the stages of a chain. `dataset.run` runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import webdataset as wds

from ..features import Padding
from ..plan.steps import ceil_div
from .collation import collate

Handler = Callable[[Exception], bool]


def is_strict(handler: Handler) -> bool:
    return handler in (wds.reraise_exception, wds.filters.reraise_exception)


@dataclass(frozen=True)
class EachItem:
    """One of webdataset's stages that gives at most one output per input, before the next."""

    name: str
    # Called with the inputs, which also offer `.handle(error)` and `.rng()` for the current one.
    apply: Callable[[Any], Iterator[Any]]
    handler: Handler = wds.reraise_exception
    user_code: bool = True
    filters: bool = False
    only_names: bool = False  # it moves values about, so a batch can be treated like a sample
    padding: Padding | None = None

    @property
    def may_drop(self) -> bool:
        return self.filters or not is_strict(self.handler)


@dataclass(frozen=True)
class Shuffle:
    size: int
    initial: int | None
    seed: int | None
    max_bytes: int | None


@dataclass(frozen=True)
class Batch:
    size: int
    collate: Callable[[list[Any]], Any] | None
    partial: bool
    pad: bool

    @property
    def user_code(self) -> bool:
        return self.collate not in (None, collate)

    def batches_of(self, items: int) -> int:
        return ceil_div(items, self.size) if self.partial else items // self.size


@dataclass(frozen=True)
class Unbatch:
    undoes: Batch | None


@dataclass(frozen=True)
class Compose:
    stage: Any


@dataclass(frozen=True)
class Epoch:
    items: int


@dataclass(frozen=True)
class Repeat:
    times: int | None  # None for ever


Stage = EachItem | Shuffle | Batch | Unbatch | Compose | Epoch | Repeat
