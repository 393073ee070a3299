"""The schedule of a chain whose items fall into groups, so that a step's size is not fixed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from ..compile.compiler import counted_after
from ..compile.quotas import with_passes, with_quotas
from ..compile.recipe import Recipe
from ..features import paths
from ..forking import cached_property
from ..index.items import ItemCounts
from ..plan.cursor import Cursor
from ..plan.epoch import ENDLESS
from ..plan.groups import GroupLines, Groups
from ..plan.order import Order
from ..plan.passes import Pass
from ..plan.state import Start, State
from ..plan.steps import Layout, Partition, dealt
from ..plan.turns import GroupedEpoch, Terms
from ..verbs.base import Step, Verb
from ..verbs.grouped import Grouped
from ..verbs.streams import EMPTY
from .counting import count_head
from .run import Run
from .schedule import Schedule
from .shares import Share, in_one_lane

_SAMPLES_TO_TELL = 10_000  # lists from numbers; the first mostly does


class GroupedSchedule(Schedule):
    """It has one source, which is indexed. Its shares count steps, and not rows."""

    needs_counts = True

    @property
    def _groups(self) -> Groups:
        return self.program.draft.grouped.groups

    @cached_property
    def _turns(self) -> GroupedEpoch:
        return self._epoch_from(self.start, self._steps_from(self.start), self.program.batch_sizes)

    @cached_property
    def partition(self) -> Partition:
        """Only of how many items the epoch moves the cursor on."""
        program, done = self.program, self._cursor(self.start).delivered
        items = ENDLESS if program.times is None else self.total * program.times - done
        if program.continues:
            items = self._turns.after(self._turns.steps).delivered - done
        return self._partition(items, "free")

    @property
    def dropped(self) -> int:
        return self._turns.left_out

    def cursors_after(self, batch: Any, *_: Any) -> list[Cursor] | None:
        if np.shape(batch) != np.shape(self.program.batch_sizes):
            raise ValueError("each group has one size")
        epoch = self._epoch_from(self.start, self._steps_from(self.start), batch)
        return None if self._has_taken(epoch.steps) else [epoch.after(sum(self.state.received))]

    def share(self, pass_: Pass) -> Share:
        if (seed := pass_.stand_in) is not None:
            visits = self._groups.stand_ins(pass_.group, seed)
            return Share(None, False, lambda *_: (in_one_lane([visit]) for visit in visits))
        rank, worker = self.layout.rank, self.layout.worker
        steps = dealt(self._turns.steps, worker, self.layout.workers)
        return Share(steps, True, lambda _, skip: self._turns.loads(rank, worker, skip))

    def keeps_rows(self, place: int) -> bool:
        """Or later rows would move into a batch of another group."""
        return True

    def steps(self, worker: int) -> list[Step]:
        program, layout = self.program, replace(self.layout, worker=worker)
        if layout.ranks > 1 and not program.batcher:
            raise ValueError(
                "On several ranks, the steps after bucketed must be batches. Add .batched(...), or "
                "give the Loader a batch_size."
            )
        if (program.continues or program.is_endless) and self._turns.has_empty_passes:
            raise ValueError(EMPTY)
        steps = [step._replace(keeps_rows=True) for step in program.steps]
        if (place := program.place(program.batcher_label)) >= 0:
            batcher: Any = steps[place].verb
            turns = partial(self._turns.turns, layout.rank, worker)
            count = dealt(self._turns.steps, worker, layout.workers)
            steps[place] = steps[place]._replace(verb=replace(batcher, turns=turns, steps=count))
        quota, steps = self._quota_left, with_passes(program, steps)
        return with_quotas(program, steps, layout, quota=quota, partition=None, keeps_in_step=False)

    def steps_of(self, worker: int) -> int | None:
        if self.program.is_endless:
            return None
        steps = self._quota_left if self.program.quota else self._turns.steps
        return dealt(steps, worker, self.layout.workers)

    def _cursor(self, start: Start) -> Cursor:
        return start.cursor(self.sources[0].key)

    def _steps_from(self, start: Start) -> int | None:
        """None for whole passes."""
        if self.program.continues:
            return self._quota(start.quota)
        return ENDLESS if self.program.is_endless else None

    def _epoch_from(self, start: Start, steps: int | None, batch: int | list[int]) -> GroupedEpoch:
        program, layout, [order] = self.program, self.layout, self._orders(start)
        tail = program.equal_tail
        batches = [batch] * self._groups.count if isinstance(batch, int) else batch
        terms = Terms(self._groups, self._lines, order, layout.ranks, layout.workers, batches, tail)
        return GroupedEpoch(terms, self._cursor(start), steps, program.times or 1)

    def _after_epochs(self, start: Start, epochs: int) -> Start:
        steps = epochs * self._quota(start.quota)
        cursor = self._epoch_from(start, steps, self.program.batch_sizes).after(steps)
        phase = start.phase + cursor.delivered - self._cursor(start).delivered
        return Start({**start.cursors, self.sources[0].key: cursor}, start.data, start.sizes, phase)

    def _orders(self, start: Start) -> list[Order]:
        """A window is held whole, and permuted if the chain has a shuffle."""
        [source], [order] = self.sources, super()._orders(start)
        if source.size and order.strategy != "indexed":
            raise ValueError(
                f"bucketed must seek in the shards, and can't, since {source.strategy[1]}. Use "
                "files or URLs in place of pipes. Remote compressed shards need a manifest from "
                "`wds-tfrec index`."
            )
        if source.key not in start.orders:
            buffer = order.buffer if self.program.window else 1
            order = order._replace(window=order.buffer, buffer=buffer)
        return [order]

    def _lines(self, order: Order, number: int) -> GroupLines:
        [source] = self.sources
        runs = partial(source.line, order, number * source.size, (number + 1) * source.size)
        return self._groups.lines((order, number), runs)


def check_length_key(recipe: Recipe, key: str) -> None:
    """A number that is not declared comes as a list of one, and would pass for that length."""
    if recipe.parser.declared_shape(key) not in (None, (1,)):
        return
    verbs = tuple(verb for verb in recipe.verbs if not verb.is_planned)
    in_order = replace(recipe, verbs=verbs, shardshuffle=False, split_by="auto")
    seen = 0
    for _, sample in islice(Run(Schedule(in_order, Layout(), State())), _SAMPLES_TO_TELL):
        path = paths.find(sample, key) if isinstance(sample, Mapping) else None
        if not path or getattr(paths.value_at(sample, path), "shape", None) != (1,):
            return
        seen += 1
    if seen:
        raise ValueError(
            f"bucketed can't tell whether {key!r} is a length or a list, since it holds one number "
            'in each sample. Declare it in features=, as Feature("int64") for a length, or with '
            "the shape (-1,) for a list. Or give a function for the length."
        )


def with_groups(recipe: Recipe, count_file: str | None) -> tuple[Verb, ...]:
    """Counts the groups that a chain's last verb makes, and gives the marks that must follow it."""
    mark = counted_after(recipe, recipe.verbs, count_file)
    counts = count_head(replace(recipe, verbs=(*recipe.verbs, mark)))
    groups = Groups(np.concatenate(counts.all_labels), counts.counts, recipe.verbs[-1].group_count)
    grouped = Grouped(groups, GroupedSchedule, counts.cure)
    return (grouped,) if _are_the_records(recipe, counts) else (mark, grouped)


def _are_the_records(recipe: Recipe, counts: ItemCounts) -> bool:
    """If each record is one item, they are read as in any chain, which is faster."""
    is_one_to_one = all(
        not (verb.ends_head or verb.hides_count) and (verb.is_one_by_one or verb.is_planned)
        for verb in recipe.verbs
    )
    if not (is_one_to_one and recipe.catalog.has_index_at_hand):
        return False
    return np.array_equal(recipe.count_records(), counts.counts)
