"""A pipeline as the user wrote it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..features import Parser
from ..index import Catalog
from ..plan.lanes import FEW_SHARDS
from ..stages.tally import Handler, is_strict
from ..verbs.base import Verb
from .hooks import Hook


@dataclass(frozen=True)
class Recipe:
    """The dataset's arguments and its verbs. It is the same on every rank, but for `selected`."""

    catalog: Catalog
    parser: Parser
    parser_is_user_code: bool
    shardshuffle: bool | None
    seed: int
    handler: Handler
    split_by: str
    equal_steps: bool
    interleave: int | None
    verify: bool
    max_record_size: int
    max_skips: int
    length: int | None = None
    selected: tuple[int, ...] | None = None  # what shard_selection chose
    shard_shuffle: Hook | None = None
    verbs: tuple[Verb, ...] = ()
    members: tuple[tuple[str | int, Recipe], ...] = ()  # of a mix, whose catalog has all shards
    weights: tuple[float, ...] | None = None
    # What compiling made of it, by whether a filter counts itself.
    programs: dict[bool, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def has_hook(self) -> bool:
        return self.selected is not None or self.shard_shuffle is not None

    @property
    def grouped(self) -> Any:
        """Its `Grouped`, if each of its steps holds items of one group."""
        return next((verb for verb in self.verbs if verb.groups_items), None)

    @property
    def can_count(self) -> bool:
        is_counted = any(verb.count_file for verb in self.verbs)
        catalog = self.catalog
        return is_counted or catalog.has_counts or catalog.is_on_disk or self._is_worth_an_index

    @property
    def _is_worth_an_index(self) -> bool:
        """Remote shards are read once more for it, if they are too few for lanes to mix them."""
        shuffles = self.shardshuffle is not False and any(verb.shuffles for verb in self.verbs)
        is_free = self.split_by != "shards" and not (self.has_hook or self.catalog.has_pipes)
        return shuffles and is_free and len(self.catalog.urls) <= FEW_SHARDS

    @property
    def by_records(self) -> bool:
        return self.split_by != "shards" and self.can_count and not self.has_hook

    def count_records(self, *, to_seek: bool = False) -> np.ndarray:
        """Of each shard. `to_seek` also finds their offsets."""
        strict, limit = is_strict(self.handler), self.max_record_size
        return self.catalog.count(strict=strict, max_record_size=limit, to_seek=to_seek)
