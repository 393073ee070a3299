"""The rest of an old epoch on the layout that began it: the old order, with the old seeds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...compile.compiler import compile_recipe
from ...compile.program import Program, output_count
from ...compile.quotas import with_quotas
from ...dataset.schedule import Schedule
from ...dataset.shares import Share
from ...dataset.source import Part, Source
from ...forking import cached_property
from ...plan.blocks import Load
from ...plan.passes import Pass
from ...plan.runs import size
from ...plan.seeds import derive
from ...plan.state import State
from ...plan.steps import Layout, Partition, ceil_div
from ...verbs.base import Count, Step
from .blocks import Window
from .lanes import LaneOrder
from .laps import REPEAT, Lap, OldFill, OldRepeat
from .legs import sources_at
from .lines import JOINS
from .origins import with_origins_of_version_1
from .plan import OldPlan

_EPOCH = "with_epoch 0"  # its label


class Replay(Schedule):
    def __init__(self, old: OldPlan, layout: Layout, state: State, inherited: Any) -> None:
        super().__init__(old.recipe, layout, state)
        self._old, self.inherited = old, inherited
        self.program = compile_recipe(old.recipe)  # in which no filter counts itself
        self.is_equal_by_counts = old.is_equal_by_counts(layout.ranks)
        self.keeps_in_step &= old.has_fixed_quotas

    @cached_property
    def partition(self) -> Partition:
        cut: tuple[Any, ...] = self._old.leg.partition
        return Partition(*cut)

    def share(self, pass_: Pass) -> Share:
        if pass_.stand_in is not None:
            return super().share(pass_)
        old, lap = self._old, Lap.of(pass_)
        parts = partial(self._parts, lap)
        if not old.chain.by_records:
            order = old.order(0, lap, self.layout, self.is_counted)
            assert isinstance(order, LaneOrder)
            return Share(size(order.visits) if self.is_counted else None, False, parts)
        leg, (first, last) = old.leg, old.span(lap, self.layout.rank, self.layout.worker)

        def counts(rows: int) -> list[int]:
            before, numbers = leg.items_before, range(len(leg.weights))
            return [before(number, first + rows) - before(number, first) for number in numbers]

        def sources(start: int, stop: int) -> np.ndarray:
            return sources_at(leg.weights, leg.phase + first + start, stop - start)

        return Share(last - first, False, parts, counts, sources)

    def _parts(self, lap: Lap, source: int, skip: int) -> Iterator[Part]:
        order = self._old.order(source, lap, self.layout, self.is_counted)
        if isinstance(order, LaneOrder):
            yield order.part(skip)
            return
        for window in order.windows(skip):
            yield Load(window.runs[:, :JOINS], partial(_shuffled, window, skip))

    def passes_reached(self) -> list[float | None]:
        if not self.program.is_seekable:
            return [None] * len(self.sources)
        places = self._old.places_after(self.state.received)
        return [places[source.key].done / (source.size or 1) for source in self.sources]

    def seed_for(self, pass_: Pass, *purpose: object) -> int:
        return derive(self.recipe.seed, self.state.epoch, Lap.of(pass_).path, *purpose)

    def seed_of_block(self, source: Source, pass_: Pass, *purpose: object) -> int:
        epoch = None if self._old.continues else self.state.epoch
        return derive(source.seed, epoch, pass_.number, *purpose)

    def seed_of_step(self, step: int) -> int:
        legs, layout = len(self._old.state.earlier), self.layout
        return self.seed_for(Pass(), "step", legs, layout.rank, layout.worker, step)

    @property
    def has_fixed_quotas(self) -> bool:
        return self._old.has_fixed_quotas

    @property
    def can_seek(self) -> bool:
        return False

    def keeps_rows(self, place: int) -> bool:
        """Losses closed up. Only if there has been none may those to come keep their rows."""
        old = self._old
        has_lost_none = old.chain.keeps_order and not (old.chain.may_drop or old.state.dropped)
        return has_lost_none and super().keeps_rows(place)

    def steps(self, worker: int) -> list[Step]:
        old, program = self._old, self._as_written
        quota = old.chain.epoch.quota if old.chain.epoch else 0
        steps = with_quotas(
            program,
            list(program.steps),
            replace(self.layout, worker=worker),
            quota=quota - old.quota_of(old.state.earlier_steps),
            partition=self.partition if self.is_equal_by_counts else None,
            keeps_in_step=self.keeps_in_step and not program.is_endless,
        )
        labels = {"fill": program.batcher_label, "end": "end 0"}  # which seed the repeats
        for place, step in enumerate(steps):
            if step.verb.name in ("fill", "with_epoch"):
                label = labels.get(step.label) or step.label
                steps[place] = step._replace(verb=OldFill(**vars(step.verb)), label=label)
        return with_origins_of_version_1(steps) if old.state.is_from_version_1 else steps

    def steps_of(self, worker: int) -> int | None:
        """At most, and None if that is not known."""
        old, rows = self._old, None
        if old.chain.by_records:
            rows = ceil_div(self.partition.size(self.layout.rank, worker), old.leg.rounds)
        return output_count(self.steps(worker), Count(rows)).items

    @cached_property
    def _as_written(self) -> Program:
        """With `repeat` and `with_epoch` as stages, at their old places."""
        chain, program = self._old.chain, self.program
        steps = [
            step._replace(keeps_rows=self.keeps_rows(place))
            for place, step in enumerate(program.steps)
            if step.label != REPEAT
        ]
        if chain.repeat:
            later = chain.labels[chain.repeat_place + 1 + len(chain.moved_past) :]
            place = next((n for n, step in enumerate(steps) if step.label in later), len(steps))
            laps = self._old.leg.laps if chain.by_records else chain.times
            steps.insert(
                place, Step(OldRepeat(laps, moved_past=frozenset(chain.moved_past)), REPEAT)
            )
        draft = replace(program.draft, epoch=_EPOCH if chain.epoch else None)
        return replace(program, draft=draft, steps=tuple(steps))


def _shuffled(window: Window, skip: int, items: int) -> np.ndarray:
    return window.shuffled(items)[max(skip - window.start, 0) :]
