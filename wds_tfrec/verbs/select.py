"""`select`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..stages.joins import Joins
from ..stages.meanings import Meaning, Meanings
from .base import Count, Traits
from .each_item import DROP, Draws, EachItem


@dataclass(frozen=True)
class Select(EachItem):
    """Keeps the items for which the predicate holds."""

    name = "select"
    predicate: Callable[..., Any]
    takes_rng: bool

    @property
    def traits(self) -> Traits:
        return Traits(drops=True, reorders=False, runs_user_code=True)

    @property
    def hides_count(self) -> bool:
        return True

    @property
    def counts_itself(self) -> bool:
        return not self.takes_rng

    def output_count(self, inputs: Count) -> Count:
        return inputs._replace(is_filtered=True)

    def describe(self) -> str:
        return "select"

    def meaning_of(self, key: str, before: Meanings) -> Meaning:
        return before(key)

    def joins_after(self, joins: Joins) -> Joins:
        return joins

    def apply(self, value: Any, draws: Draws) -> Any:
        is_kept = self.predicate(value, draws()) if self.takes_rng else self.predicate(value)
        return value if is_kept else DROP
