"""`repeat`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from typing import Any

from ..plan.position import Lap
from .base import Count, Node, Opened, Traits, Verb
from .laps import EMPTY, in_a_row, open_not_empty

_IDLE_LAPS = 3


@dataclass(frozen=True)
class Repeat(Verb):
    """Opens its inputs again and again, each time by a fresh plan."""

    name = "repeat"
    times: int | None  # None for ever
    moved_ahead: frozenset[str] = frozenset()  # the stages that were written after it
    patience: int | None = None  # the records that later stages may take without giving an item

    @property
    def traits(self) -> Traits:
        return Traits(drops=False, reorders=False, runs_user_code=False)

    def output_count(self, inputs: Count) -> Count:
        if self.times is None or inputs.items is None:
            return Count(None)
        contents = inputs.contents and self.output_count(inputs.contents)
        return Count(inputs.items * self.times, contents)

    def for_statistics(self) -> None:
        return None

    def describe(self) -> str:
        return f"repeat({self.times or ''})"

    def laps(self, label: str, lap: Lap) -> Iterator[Lap]:
        for number in range(self.times) if self.times else count():
            yield lap.again(label, number)._replace(number=number)

    def open(self, node: Node, lap: Lap, skip: int) -> Opened:
        laps = self._while_wanted(node, self.laps(node.label, lap))
        if self.times is None:
            return in_a_row(laps, partial(open_not_empty, node.inputs), skip)
        skipped, items = in_a_row(laps, node.inputs.open, skip)

        def checked() -> Iterator[Any]:
            if (first := next(items, None)) is not None:
                yield from chain([first], items)
            elif not skipped:  # an empty share is fine, but an empty dataset raises
                open_not_empty(node.inputs, lap._replace(fills=lap), 0)

        return skipped, checked()

    def _while_wanted(self, node: Node, laps: Iterator[Lap]) -> Iterator[Lap]:
        consumer, counts = node.consumer, node.consumer.tally.counts
        consumer.stopped -= self.moved_ahead
        progress, idle_laps, read_before = consumer.progress, 0, counts["records"]
        for lap in laps:
            yield lap
            if consumer.stopped & self.moved_ahead:
                return
            idle_laps += 1
            if consumer.progress != progress:
                progress, idle_laps, read_before = consumer.progress, 0, counts["records"]
            read = counts["records"] - read_before
            if self.patience and idle_laps >= _IDLE_LAPS and read > self.patience:
                raise ValueError(f"{EMPTY} {idle_laps} passes over the data gave nothing.")
