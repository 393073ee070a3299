"""`rename`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..stages.tally import is_strict
from .base import Traits
from .each_item import Draws, EachItem, first_found


@dataclass(frozen=True)
class Rename(EachItem):
    """Moves values to new keys. It treats a batch like a sample, so it suits the fast path."""

    name = "rename"
    names: Mapping[str, Any]  # for each new key, the old ones to try
    keeps_others: bool

    @property
    def traits(self) -> Traits:
        return Traits(drops=not is_strict(self.handler), reorders=False, runs_user_code=False)

    def describe(self) -> str:
        return ""

    def apply(self, value: Any, draws: Draws) -> Any:
        moved = {new: first_found(value, old) for new, old in self.names.items()}
        if not self.keeps_others:
            return moved
        tried = [old.split(";") if isinstance(old, str) else old for old in self.names.values()]
        gone = set().union(*tried)
        return {key: part for key, part in value.items() if key not in gone} | moved
