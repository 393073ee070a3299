"""`pad_to`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..features import Padding
from ..plan.passes import Pass
from ..stages.joins import Joins, ToLongest
from ..stages.meanings import Meaning, Meanings, is_within
from ..stages.origins import Item
from .base import ColumnPath, Node, Step
from .each_item import Draws, EachItem


@dataclass(frozen=True)
class PadTo(EachItem):
    """Gives features a fixed length. The parser does it instead where it can.

    For "longest" it only adds the length, and leaves the padding to `batched`.
    """

    name = "pad_to"
    runs_user_code = False
    padding: Padding
    empties: dict[str, Any] = field(default_factory=dict)  # each run has its own

    def meaning_of(self, key: str, before: Meanings) -> Meaning:
        is_padded = any(is_within(name, key) for name in self.padding.lengths)
        return before(key)._replace(padded_by=self.name) if is_padded else before(key)

    def joins_after(self, joins: Joins) -> Joins:
        lengths = self.padding.lengths
        longest = {key: ToLongest(self.padding, key) for key in lengths if not lengths[key]}
        if joins.depth and longest:
            raise ValueError('pad_to({key: "longest"}) pads samples, so put it before batched.')
        if joins.depth:
            return joins
        others = {key: join for key, join in joins.by_place.items() if key not in lengths}
        return joins.holding(others | longest)

    def take_columns(self, path: ColumnPath, step: Step) -> bool:
        if path.renamings or any(map(self.padding.lengths.get, path.measured)):
            return False
        if not (padded := path.parser.padded(self.padding)):
            return False
        path.parser = padded
        return True

    def outputs(self, node: Node, pass_: Pass, items: Iterator[Item]) -> Iterator[Item]:
        return EachItem.outputs(replace(self, empties={}), node, pass_, items)

    def apply(self, value: Any, draws: Draws) -> Any:
        return self.padding.apply(value, self.empties)
