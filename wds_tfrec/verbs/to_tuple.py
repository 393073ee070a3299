"""`to_tuple`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..stages.collation import offsets_of_one
from ..stages.joins import EndToEnd, Joins
from ..stages.masks import MASK
from .base import ColumnPath, Draft, Step
from .each_item import Draws, EachItem, alternatives, first_found


@dataclass(frozen=True)
class ToTuple(EachItem):
    """Picks values from a dict. It treats a batch like a sample, so it suits the fast path.

    A ragged value never loses its offsets: in a batch it is a pair with them, if they are not
    picked too. They may be picked before there is a batch.
    """

    name = "to_tuple"
    keeps_values = True
    runs_user_code = False
    keys: tuple[Any, ...]
    missing_is_error: bool
    none_is_error: bool
    joins: Joins  # of its inputs
    keeps_mask: bool = False  # as the last item

    def add_to(self, draft: Draft) -> None:
        draft.append(replace(self, keeps_mask=draft.carries_mask))

    def joins_after(self, joins: Joins) -> Joins:
        by_place, names = {}, list(map(alternatives, self.keys))
        for place, keys in enumerate(names):
            join = joins.first_of(keys)
            if isinstance(join, EndToEnd):
                places = (n for n, of in enumerate(names) if join.offsets in of)
                join = replace(join, offsets=next(places, None))
            if join:
                by_place[place] = join
        picked = joins.holding(by_place)
        filled = {join.offsets for join in picked.ragged.values()}
        for key, join in () if joins.depth else joins.ragged.items():
            if any(join.offsets in keys for n, keys in enumerate(names) if n not in filled):
                raise ValueError(
                    f"Before batched, to_tuple takes {join.offsets!r} once, and only with {key!r}."
                )
        return picked

    def take_columns(self, path: ColumnPath, step: Step) -> bool:
        path.renamings.append(self)
        return self.missing_is_error and not self.traits.drops

    def apply(self, value: Any, draws: Draws) -> Any:
        picked = self._with_offsets(value) if self.joins.by_place else self._picked(value)
        if self.none_is_error and any(part is None for part in picked):
            raise ValueError(f"to_tuple {self.keys} got {value.keys()}")
        if self.keeps_mask and MASK in value and MASK not in self.keys:
            picked.append(value[MASK])
        return tuple(picked)

    def _picked(self, value: Any) -> list[Any]:
        return [first_found(value, key, is_required=self.missing_is_error) for key in self.keys]

    def _with_offsets(self, value: Any) -> list[Any]:
        ragged = self.joins.ragged
        if not self.joins.depth:
            rows = {join.offsets: value[key] for key, join in ragged.items() if key in value}
            stand_ins = {key: offsets_of_one(row) for key, row in rows.items() if self._names(key)}
            return self._picked({**value, **stand_ins})
        pairs = {
            key: (value[key], value[join.offsets])
            for key, join in ragged.items()
            if key in value and join.offsets in value and not self._names(join.offsets)
        }
        return self._picked({**value, **pairs})

    def _names(self, key: Any) -> bool:
        return any(key in alternatives(each) for each in self.keys)
