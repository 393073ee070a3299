"""The mark after which each step of a chain holds items of one group."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..plan.groups import Groups
from ..plan.passes import Pass
from .base import Draft, Node, OneToOne
from .streams import Opened


@dataclass(frozen=True, eq=False)
class Grouped(OneToOne):
    """An earlier verb writes each item's GROUP into its origin, and `groups` has counted these."""

    name = "grouped"
    is_planned = keeps_values = groups_items = True
    groups: Groups
    planner: Any  # the class of the chain's schedules
    cure: str  # for an item that is in another group than was counted

    def for_statistics(self) -> None:
        return None

    def add_to(self, draft: Draft) -> None:
        """It is no step. The plan must know the order, so it does any shuffle itself."""
        if draft.late_shuffle:
            draft.window, draft.late_shuffle = replace(draft.late_shuffle, initial=None), None
            draft.steps[:] = [step for step in draft.steps if not step.verb.shuffles]
        draft.grouped = self

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        return node.inputs.open(pass_, skip)


def is_list(sizes: Any) -> bool:
    return isinstance(sizes, (list, tuple, range)) or getattr(sizes, "ndim", 0) > 0


def for_each_group(grouped: Grouped | None, sizes: Any, verb: str) -> list[Any]:
    """From a list of sizes, or from one for all."""
    if grouped is None:
        raise ValueError(f"{verb} takes a list of sizes only after bucketed; got {sizes!r}")
    count = grouped.groups.count
    if is_list(sizes) and len(sizes) != count:
        raise ValueError(f"{verb} needs a size for each of the {count} buckets; got {sizes!r}")
    return list(sizes) if is_list(sizes) else [sizes] * count
