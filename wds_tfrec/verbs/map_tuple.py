"""`map_tuple`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..stages.joins import Joins
from .each_item import Draws, EachItem


@dataclass(frozen=True)
class MapTuple(EachItem):
    """Replaces the first values of a tuple by what their functions return. None keeps one."""

    name = "map_tuple"
    functions: tuple[Callable[[Any], Any] | None, ...]

    def joins_after(self, joins: Joins) -> Joins:
        return joins

    def apply(self, value: Any, draws: Draws) -> Any:
        if not isinstance(value, (tuple, list)):
            raise TypeError(f"map_tuple needs tuples, not {type(value).__name__}: use to_tuple")
        pairs = zip(self.functions, value, strict=False)
        changed = [part if function is None else function(part) for function, part in pairs]
        return (*changed, *value[len(changed) :])
