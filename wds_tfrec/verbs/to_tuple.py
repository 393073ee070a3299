"""`to_tuple`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..stages.masks import MASK
from ..stages.tally import is_strict
from .base import ColumnPath, Draft, Step, Traits
from .each_item import Draws, EachItem, first_found


@dataclass(frozen=True)
class ToTuple(EachItem):
    """Picks values from a dict. It treats a batch like a sample, so it suits the fast path."""

    name = "to_tuple"
    keeps_values = True
    keys: tuple[Any, ...]
    missing_is_error: bool
    none_is_error: bool
    keeps_mask: bool = False  # as the last item

    @property
    def traits(self) -> Traits:
        return Traits(drops=not is_strict(self.handler), reorders=False, runs_user_code=False)

    def describe(self) -> str:
        return ""

    def add_to(self, draft: Draft) -> None:
        draft.append(replace(self, keeps_mask=draft.carries_mask))

    def take_columns(self, path: ColumnPath, step: Step) -> bool:
        path.renamings.append(self)
        return self.missing_is_error and not self.traits.drops

    def apply(self, value: Any, draws: Draws) -> Any:
        picked = [first_found(value, key, is_required=self.missing_is_error) for key in self.keys]
        if self.none_is_error and any(part is None for part in picked):
            raise ValueError(f"to_tuple {self.keys} got {value.keys()}")
        if self.keeps_mask and MASK in value and MASK not in self.keys:
            picked.append(value[MASK])
        return tuple(picked)
