"""`with_epoch`."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from .base import ColumnPath, Count, Draft, Step
from .fill import Fill


@dataclass(frozen=True)
class WithEpoch(Fill):
    """Sets the epoch's length, as a quota for a rank. Each worker gets its part."""

    name = "with_epoch"
    shortage_is_normal: bool = True

    def output_count(self, inputs: Count) -> Count:
        return Count(self.quota)

    def for_statistics(self) -> None:
        return None

    def describe(self) -> str:
        return f"with_epoch({self.quota})"

    def add_to(self, draft: Draft) -> None:
        if any(step.label.startswith(self.name) for step in draft.steps):
            raise ValueError("A chain can have one with_epoch and one repeat.")
        draft.epoch, draft.quota = draft.append(self), self.quota
        draft.rows_per_item = prod(batcher.size for _, batcher in draft.batchers)

    def take_columns(self, path: ColumnPath, step: Step) -> bool:
        path.steps.append(step._replace(gives_columns=True))
        return True
