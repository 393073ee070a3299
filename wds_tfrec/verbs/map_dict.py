"""`map_dict`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..features import paths
from ..stages.meanings import Meaning, Meanings, either, is_within
from .each_item import Draws, EachItem


@dataclass(frozen=True)
class MapDict(EachItem):
    """Replaces some values of a dict by what their functions return."""

    name = "map_dict"
    functions: Mapping[str, Callable[[Any], Any]]

    def meaning_of(self, key: str, before: Meanings) -> Meaning:
        changed = [name for name in self.functions if is_within(key, name)]
        return either(map(before, [key, *changed])).after_function() if changed else before(key)

    def apply(self, value: Any, draws: Draws) -> Any:
        if not isinstance(value, Mapping):
            raise TypeError(f"map_dict needs dict samples, not {type(value).__name__}")
        value = value if isinstance(value, dict) else dict(value)
        for key, function in self.functions.items():
            if not (path := paths.find(value, key)):
                raise KeyError(key)
            holder = paths.own_holder(value, path)
            holder[path[-1]] = function(holder[path[-1]])
        return value
