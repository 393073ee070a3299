"""The new plan, on lines that begin with what the old passes had left."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ...compile.program import Program
from ...compile.recipe import Recipe
from ...dataset.schedule import Schedule
from ...dataset.source import Part, Source
from ...forking import cached_property
from ...plan.cursor import Cursor, Slice
from ...plan.lanes import Lanes
from ...plan.lines import RunLine
from ...plan.order import Order
from ...plan.runs import COUNT, FIRST, PASS, SHARD, Runs, places_within, visit_of
from ...plan.state import State
from ...plan.steps import Layout
from .legs import Place
from .lines import Line, joined, line_of
from .plan import OldPlan
from .sources import OldSource


class Arrears:
    """What must come until all items of a source have come equally often.

    Old ranks were in several passes at once, so it is a part of each of some passes. On the new
    line they lie end to end, from what has been delivered up to `stop`, a border of passes.
    """

    def __init__(self, old: OldPlan, source: OldSource, place: Place) -> None:
        self._old, self._source, self._place = old, source, place

    @property
    def start(self) -> int:
        return self._place.done

    @cached_property
    def stop(self) -> int:
        return self.start + sum(self._sizes)

    def between(self, start: int, stop: int) -> Runs:
        """In an order that no tuning of the new plan can change."""
        return joined(self._sizes, self._part)(start - self.start, stop - self.start)

    def _part(self, number: int) -> Line:
        (edges, times), source = self._owed, self._source
        is_owed = times >= len(self._sizes) - number
        bounds = edges[np.flatnonzero(np.diff(is_owed, prepend=False, append=False))]
        runs = _within(source.runs(0), bounds[::2], bounds[1::2], source.counts)
        runs[:, PASS] = self.stop // source.size - len(self._sizes) + number
        return line_of(runs)

    @cached_property
    def _owed(self) -> tuple[np.ndarray, np.ndarray]:
        """Edges among all items, and how often those between two edges are still to come."""
        runs, counts = self._old.runs_to_border(self._source, self._place), self._source.counts
        starts, stops = _ends(runs, counts)
        edges = np.unique(np.concatenate([starts, stops, [0, self._place.size]]))
        begun, ended = (np.searchsorted(np.sort(at), edges[:-1], "right") for at in (starts, stops))
        return edges, begun - ended - min(begun - ended, default=0)

    @cached_property
    def _sizes(self) -> list[int]:
        """Of the parts. The items that are furthest behind are in all of them."""
        edges, times = self._owed
        levels = reversed(range(max(times, default=0)))
        return [int(np.diff(edges)[times > level].sum()) for level in levels]


class SourceInArrears(Source):
    def __init__(self, source: Source, mix: Program | None, arrears: Arrears) -> None:
        super().__init__(source.name, source.program, source.layout, mix, source.first_shard)
        self._arrears, self._owed = arrears, dict[tuple[Order, int], RunLine]()

    def line(self, order: Order, start: int, stop: int) -> Runs:
        """Arrears come in the order of a new pass, so they are as well shuffled and as fast."""
        arrears, border = self._arrears, start - start % self.size
        if not arrears.start <= start < arrears.stop:
            return super().line(order, start, stop)
        first = max(border, arrears.start)
        if (order, first) not in self._owed:
            whole = super().line(order, border, border + self.size)
            owed, parts = arrears.between(first, border + self.size), []
            for number in np.unique(owed[:, PASS]).tolist():
                starts, stops = map(np.sort, _ends(owed[owed[:, PASS] == number], self.counts))
                parts.append(_within(whole, starts, stops, self.counts))
                parts[-1][:, PASS] = number
            self._owed = {(order, first): RunLine(np.concatenate(parts))}
        return self._owed[order, first](start - first, stop - first)

    def parts(self, part: Slice) -> Iterator[Part]:
        if part.order.strategy == "indexed" or part.start >= self._arrears.stop:
            return super().parts(part)
        # All rising runs of a shard are one visit, or it would be inflated for each of them.
        runs = self.line(part.order, part.start, part.stop)
        moves = np.diff(runs, axis=0)
        goes_on = (moves[:, SHARD] == 0) & (moves[:, PASS] == 0) & (moves[:, FIRST] > 0)
        edges = [0, *(np.flatnonzero(~goes_on) + 1).tolist(), len(runs)]
        visits = [visit_of(runs[start:stop]) for start, stop in pairwise(edges)]
        return iter([Lanes.of(visits, part.order, part.start, part.lo, part.hi)])


class ScheduleInArrears(Schedule):
    """A source that the state has no cursor for starts where its arrears do."""

    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        state: State,
        arrears: Mapping[str, Arrears],  # of the sources that are present
    ) -> None:
        super().__init__(recipe, layout, state)
        mix = self.program if recipe.members else None
        self.sources = [
            SourceInArrears(source, mix, arrears[source.key]) if source.key in arrears else source
            for source in self.sources
        ]
        cursors = {key: Cursor(each.start) for key, each in arrears.items()}
        cursors.update(state.start.cursors)
        self.state = replace(state, start=state.start._replace(cursors=cursors))
        # A cursor notes the order of the pass that it is within.
        for source, order in zip(self.sources, self._orders(self.state.start), strict=True):
            if source.key in arrears and source.key not in state.start.cursors:
                cursors[source.key] = Cursor().moved(arrears[source.key].start, source.size, order)


def _ends(runs: Runs, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run starts and stops, among the items of all shards."""
    starts = (np.cumsum(counts) - counts)[runs[:, SHARD]] + runs[:, FIRST]
    return starts, starts + runs[:, COUNT]


def _within(runs: Runs, starts: np.ndarray, stops: np.ndarray, counts: np.ndarray) -> Runs:
    """What lies of these runs, in their order, in some rising stretches of all items."""
    run_starts, run_stops = _ends(runs, counts)
    first = np.searchsorted(stops, run_starts, "right")
    each = np.searchsorted(starts, run_stops) - first
    run = np.repeat(np.arange(len(runs)), each)
    stretch, found = first[run] + places_within(each), runs[run]
    begins = np.maximum(run_starts[run], starts[stretch])
    found[:, FIRST] += begins - run_starts[run]
    found[:, COUNT] = np.minimum(run_stops[run], stops[stretch]) - begins
    return found[found[:, COUNT] > 0]
