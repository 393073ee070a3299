"""`repeat`."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count

from ..plan.passes import Pass
from .base import ColumnPath, Count, Draft, Node, Step, Traits, Verb
from .streams import Opened, in_a_row
from .with_epoch import WithEpoch

_APART = 1 << 20  # the passes between two openings of an endless one


@dataclass(frozen=True)
class Repeat(Verb):
    """Lengthens the epoch. It only runs where the plan can't tell how long that is."""

    name = "repeat"
    is_planned = passes_on = keeps_values = True
    times: int | None  # None for ever
    goes_on: bool = False  # with spare passes, for a quota that follows

    @property
    def traits(self) -> Traits:
        return Traits(drops=False, reorders=False, runs_user_code=False)

    def output_count(self, inputs: Count) -> Count:
        if self.times is None or self.goes_on or inputs.items is None:
            return Count(None)
        contents = inputs.contents and self.output_count(inputs.contents)
        return Count(inputs.items * self.times, contents, None, inputs.is_filtered)

    def for_statistics(self) -> None:
        return None

    def describe(self) -> str:
        return f"repeat({self.times or ''})"

    def add_to(self, draft: Draft) -> None:
        if draft.times != 1 or draft.repeat:
            raise ValueError("A chain can have one with_epoch and one repeat.")
        draft.times = self.times
        if not draft.epoch:
            draft.repeat = draft.append(self)
        elif self.times:
            draft.quota *= self.times
            draft.rewrite(draft.epoch, WithEpoch(draft.quota))
        else:  # epochs without end are one endless epoch
            draft.rewrite(draft.epoch, self)
            draft.repeat, draft.epoch, draft.quota, draft.rows_per_item = draft.epoch, None, 0, 1

    def take_columns(self, path: ColumnPath, step: Step) -> bool:
        path.steps.append(step._replace(gives_columns=True))
        return True

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        if pass_.stand_in is not None:
            return node.inputs.open(pass_, skip)
        due = self.times or _APART**3
        first = pass_.number * (_APART if self.goes_on else self.times or _APART)
        numbers = count() if self.goes_on else range(due)
        passes = (Pass(first + n, pass_.is_spare or n >= due) for n in numbers)
        return in_a_row(node.inputs, node.consumer, passes, skip)
