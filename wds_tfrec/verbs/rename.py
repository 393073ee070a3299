"""`rename`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..features import paths
from ..stages.tally import is_strict
from .base import Traits
from .each_item import Draws, EachItem, alternatives, first_found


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
        others = dict(value.items())
        for old in self.names.values():
            for key in alternatives(old):
                if path := paths.find(others, key):
                    del paths.own_holder(others, path)[path[-1]]
        return others | moved
