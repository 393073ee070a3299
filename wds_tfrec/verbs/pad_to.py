"""`pad_to`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..features import Padding
from ..stages.meanings import Meaning, Meanings, is_within
from ..stages.tally import is_strict
from .base import ColumnPath, Step, Traits
from .each_item import Draws, EachItem


@dataclass(frozen=True)
class PadTo(EachItem):
    """Gives features a fixed length. The parser does it instead where it can."""

    name = "pad_to"
    padding: Padding

    @property
    def traits(self) -> Traits:
        return Traits(drops=not is_strict(self.handler), reorders=False, runs_user_code=False)

    def meaning_of(self, key: str, before: Meanings) -> Meaning:
        is_padded = any(is_within(name, key) for name in self.padding.lengths)
        return before(key)._replace(padded_by=self.name) if is_padded else before(key)

    def describe(self) -> str:
        return ""

    def take_columns(self, path: ColumnPath, step: Step) -> bool:
        if path.renamings or not (padded := path.parser.padded(self.padding)):
            return False
        path.parser = padded
        return True

    def apply(self, value: Any, draws: Draws) -> Any:
        return self.padding.apply(value)
