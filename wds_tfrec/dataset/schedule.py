"""A program on one layout in one state: its plan, its quotas and its length."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from ..compile.compiler import compile_recipe
from ..compile.hooks import shuffled_by
from ..compile.program import output_count
from ..compile.quotas import with_passes, with_quotas
from ..compile.recipe import Recipe
from ..forking import cached_property
from ..index.catalog import CURES
from ..plan.blend import shares_of, whole_weights
from ..plan.cursor import Cursor
from ..plan.epoch import ENDLESS, Epoch
from ..plan.lanes import Lanes
from ..plan.order import Order
from ..plan.passes import Pass
from ..plan.runs import UNCOUNTED, Visit, size
from ..plan.seeds import derive
from ..plan.shards import in_order, records_of_worker, rotated, share_of_shards
from ..plan.state import Start, State
from ..plan.steps import Layout, Partition, Tail
from ..verbs.base import Count, Step
from .counting import forget_if_changed
from .shares import Share, dealt_share, stand_ins
from .source import Source

_BUFFERS_A_SHARD = 8  # a guess, for shards that are not counted


def schedule_of(recipe: Recipe, layout: Layout, state: State) -> Schedule:
    if not recipe.grouped:
        return (state.planner or Schedule)(recipe, layout, state)
    if state.planner:
        raise ValueError(
            "A bucketed chain can't finish a pass that an earlier release began. Load no state, "
            f"and call set_epoch({state.epoch})."
        )
    return recipe.grouped.planner(recipe, layout, state)


class Schedule:
    """What one consumer must deliver in an epoch. It is fixed before any stage runs."""

    inherited: Any = None  # what a saved state must keep of an earlier release's

    def __init__(self, recipe: Recipe, layout: Layout, state: State) -> None:
        if recipe.split_by == "records" and not recipe.by_records:
            raise ValueError(
                'split_by="records" works without shard_selection and shard_shuffle, and needs '
                f"counts. {CURES}."
            )
        self.recipe, self.layout, self.state = recipe, layout, state
        self.program = written = compile_recipe(recipe)
        self.keeps_in_step = layout.ranks > 1 and recipe.equal_steps
        has_own_length = written.quota or written.is_endless
        self.is_equal_by_counts = self.keeps_in_step and recipe.can_count and not has_own_length
        if self.is_equal_by_counts and written.count.is_filtered:
            self.program = compile_recipe(recipe, counts_filter=True)

    # The sources.

    def count_changed_filter(self) -> None:
        """Before an epoch begins, and before anything else is asked."""
        if self.program.head and not self.state.is_within_epoch:
            forget_if_changed(self.recipe, self.program.head)

    @cached_property
    def sources(self) -> list[Source]:
        if not (members := self.program.members):
            return [Source("", self.program, self.layout)]
        pairs = zip(members, self.first_shards, strict=True)
        return [
            Source(name, program, self.layout, self.program, first)
            for (name, program), first in pairs
        ]

    @property
    def first_shards(self) -> list[int]:
        """Where each source's shards start among those of a mix."""
        return list(accumulate([0, *(len(r.catalog.urls) for _, r in self.recipe.members[:-1])]))

    def sources_of(self, shards: np.ndarray) -> np.ndarray:
        """In a mix. A shard that is unknown, or made up, has the place after the last source."""
        return self._ends_of_sources.searchsorted(shards.view(np.uint64), "right")

    @cached_property
    def _ends_of_sources(self) -> np.ndarray:
        return np.array([*self.first_shards[1:], len(self.recipe.catalog.urls)], np.uint64)

    @cached_property
    def total(self) -> int:
        """The items of all sources."""
        return sum(source.size for source in self.sources)

    @cached_property
    def needs_counts(self) -> bool:
        """Local shards are counted only if that changes who reads what, or when."""
        recipe, program = self.recipe, self.program
        if recipe.catalog.has_counts or program.head:
            return True
        if not recipe.by_records:
            return recipe.can_count and (self.keeps_in_step or program.is_fresh_sample)
        is_stored_order = not (program.shuffles_shards or program.window) and program.lanes == 1
        is_one_pass = program.times == 1 and not (program.quota or self.state.start.cursors)
        return not (is_stored_order and is_one_pass and self.layout.consumers == 1)

    @cached_property
    def is_counted(self) -> bool:
        may_seek = self.recipe.by_records and any(self.state.received)
        return self.needs_counts or may_seek or self.recipe.catalog.indexes is not None

    # The plan.

    @cached_property
    def start(self) -> Start:
        """Where the sources stand as this layout's part of the epoch begins."""
        start, ahead = self.state.start, self.state.ahead
        if not (ahead and self.program.continues):
            return Start() if ahead else start
        return self._after_epochs(self._after_epochs(start, 1), ahead - 1)  # the first may be begun

    @cached_property
    def orders(self) -> list[Order]:
        return self._orders(self.start)

    @cached_property
    def weights(self) -> tuple[int, ...]:
        return self._weights(self.start)

    @cached_property
    def partition(self) -> Partition:
        tail: Tail = self.program.equal_tail if self.is_equal_by_counts else "free"
        return self._partition(self._items(self.start), tail)

    @property
    def dropped(self) -> int:
        """The items that the plan gives to no rank."""
        return self.partition.dropped if self.is_equal_by_counts and self.recipe.by_records else 0

    @cached_property
    def epoch(self) -> Epoch:
        cursors = [self.start.cursor(source.key) for source in self.sources]
        return self._epoch(self.partition, self.start.phase, cursors)

    def cursors_after(
        self, batch: Any, items: int | None, tail: Tail, weights: Mapping[str, int]
    ) -> list[Cursor] | None:
        """Once the received steps are delivered, or None if the epoch had no more than those.

        The arguments are those of the saved job, whose batches and mix may have been others.
        """
        start, received = self.state.start, self.state.received
        if not isinstance(batch, int):
            raise ValueError("only groups have a list of sizes")
        items = self.total if items is None else items
        partition = Partition(items, self.layout.ranks, len(received), batch, tail)
        if items > ENDLESS or self._has_taken(partition.steps(0)):
            return None
        cursors = [start.cursors[key] for key in weights]
        orders = [start.orders[key] for key in weights]
        sizes = [start.sizes.get(key, self.total) for key in weights]
        epoch = Epoch(partition, start.phase, list(weights.values()), sizes, cursors, orders)
        return epoch.after(received)

    def _has_taken(self, steps: int) -> bool:
        """Whether all of them were received, and any masked ones that follow."""
        masked = self.program.quota * self.program.is_evaluation
        return sum(self.state.received) >= max(steps, masked, 1)

    def share(self, pass_: Pass) -> Share:
        layout, program = self.layout, self.program
        if (seed := pass_.stand_in) is not None:
            may_seek = self.needs_counts or (self.recipe.by_records and self.state.keeps_len)
            return stand_ins(self.sources, self._own_shards(), self.is_counted, may_seek, seed)
        if pass_.is_spare or program.times is None:
            # The shares go round, so that one that is empty or small does not stay so.
            turn = (layout.rank * layout.workers + layout.worker + pass_.number) % layout.consumers
            layout = replace(layout, rank=turn // layout.workers, worker=turn % layout.workers)
        if not (self.recipe.by_records and self.is_counted):
            return self._whole_shards(pass_.number, layout)
        if not (pass_.number or program.goes_by_passes):
            return dealt_share(self.epoch, self.sources, layout.rank, layout.worker)
        # A rare source must come in some epoch, so a mix goes on from the last one.
        phase = (self.state.epoch + self.state.restarts) * self.total * bool(self.recipe.weights)
        before = shares_of(self.weights, phase, pass_.number * self.total)
        partition, cursors = self._partition(self.total, "free"), [Cursor(n) for n in before]
        epoch = self._epoch(partition, phase + pass_.number * self.total, cursors)
        return dealt_share(epoch, self.sources, layout.rank, layout.worker)

    def _epoch(self, partition: Partition, phase: int, cursors: list[Cursor]) -> Epoch:
        sizes = [source.size for source in self.sources]
        return Epoch(partition, phase, self.weights, sizes, cursors, self.orders)

    def _partition(self, items: int, tail: Tail) -> Partition:
        batch = max(self.program.batch, self.program.draft.rows_per_item)
        return Partition(items, self.layout.ranks, self.layout.workers, batch, tail)

    def _items(self, start: Start) -> int:
        """How many this layout's part of the epoch has, for all ranks."""
        program, ranks = self.program, self.layout.ranks
        if not program.continues:
            return ENDLESS if program.times is None else sum(self._left(start))
        if program.quota:
            return ranks * self._quota(start.quota) * program.draft.rows_per_item
        items = max(self.total * (program.times or 1) - start.items, 0)
        return items - items % (ranks * program.batch) * program.drops_tail  # it opens the next

    @property
    def _quota_left(self) -> int:
        return self._quota(0 if self.state.ahead else self.state.start.quota)

    def _quota(self, taken: int) -> int:
        """What is left of `with_epoch`'s, less any rows that would only be dropped."""
        program = self.program
        left = program.quota - taken
        is_rounded = program.counts_rows and program.drops_tail and program.continues
        return left - left % program.batch * is_rounded

    def _left(self, start: Start) -> list[int]:
        """Of each source, in an epoch of whole passes."""
        done = [start.cursor(source.key).delivered for source in self.sources]
        times = self.program.times or 1
        return [max(s.size * times - n, 0) for s, n in zip(self.sources, done, strict=True)]

    def _weights(self, start: Start) -> tuple[int, ...]:
        if not self.recipe.members:
            return (1,)
        if (weights := self.recipe.weights) is None:
            is_each_once = self.program.times and not self.program.continues
            return tuple(self._left(start) if is_each_once else (s.size for s in self.sources))
        for source, weight in zip(self.sources, weights, strict=True):
            if weight and not source.size:
                raise ValueError(f"The source {source.name!r} has no items. Give it the weight 0.")
        return whole_weights(weights)

    def _after_epochs(self, start: Start, epochs: int) -> Start:
        return self._moved(start, epochs * self._items(start))

    def _moved(self, start: Start, items: int) -> Start:
        """The start of the epoch that begins so many items later."""
        taken, cursors = shares_of(self._weights(start), start.phase, items), dict(start.cursors)
        for source, order, count in zip(self.sources, self._orders(start), taken, strict=True):
            cursors[source.key] = start.cursor(source.key).moved(count, source.size, order)
        return Start(cursors, start.data, start.sizes, start.phase + items)

    def _orders(self, start: Start) -> list[Order]:
        weights, orders = self._weights(start), []
        for source, weight in zip(self.sources, weights, strict=True):
            share, seed = weight / (sum(weights) or 1), self.seed_of_line(source)
            order = source.order(seed, self._rotates(source), share, self.needs_counts)
            if self.program.is_fresh_sample and order.shuffles:
                # More lanes would read only the heads of their shards.
                shard = (
                    source.counts.mean() if self.needs_counts else _BUFFERS_A_SHARD * order.buffer
                )
                rows = self.program.quota * self.program.draft.rows_per_item * share
                lanes = int(rows / max(shard, 1) / self.layout.workers / 2)
                order = order._replace(lanes=max(min(order.lanes, lanes), 1))
            orders.append(start.orders.get(source.key, order))
        return orders

    def _rotates(self, source: Source) -> bool:
        """Whether a pass starts at a random item, so that shares and unread rests vary."""
        program = self.program
        if source.shuffles:
            is_lone_and_whole = self.layout.consumers == 1 and not program.drops_tail
            return bool(program.quota or self.recipe.weights) or not is_lone_and_whole
        leaves_a_rest = program.is_fresh_sample or (self.recipe.weights and not program.continues)
        return bool(leaves_a_rest and (self.state.epoch or self.state.restarts))

    def _whole_shards(self, pass_number: int, layout: Layout) -> Share:
        [order], visits = self.orders, self._visits(pass_number, layout)
        seed = derive(pass_number, layout.rank, layout.worker)
        if self.needs_counts and (order.shuffles or self.state.epoch or self.state.restarts):
            quota = self.is_equal_by_counts and self.partition.size(layout.rank, layout.worker)
            if size(visits) > quota and (quota or self.program.is_fresh_sample):
                visits = rotated(visits, derive(order.seed, seed))
        lanes = Lanes.of(visits, order, seed, 0, None)
        rows = size(visits) if self.is_counted else None
        return Share(rows, self.needs_counts, lambda _, skip: iter([replace(lanes, lo=skip)]))

    def _visits(self, pass_number: int, layout: Layout) -> list[Visit]:
        recipe, urls = self.recipe, self.recipe.catalog.urls
        counts = self.sources[0].counts if self.is_counted else [UNCOUNTED] * len(urls)
        shards = list(range(len(urls)) if recipe.selected is None else recipe.selected)
        shards = in_order(shards, self.orders[0], pass_number)
        visits = {shard: Visit(shard, range(counts[shard]), pass_number) for shard in shards}
        if not recipe.has_hook:
            return share_of_shards(list(visits.values()), layout)
        chosen = shards = shards[layout.rank :: layout.ranks] if recipe.selected is None else shards
        if hook := recipe.shard_shuffle:
            seed = self.seed_for(Pass(pass_number), "hook", layout.rank, layout.worker)
            chosen = shuffled_by(hook, urls, any(self.state.received), shards, shards, seed)
            if sorted(chosen) != sorted(shards):
                return [visits[shard] for shard in chosen]
        own = [visits[shard] for shard in shards]
        if self.is_equal_by_counts:  # each worker then has a quota, which whole shards would miss
            own = records_of_worker(own, self.partition, layout)
        else:
            own = own[layout.worker :: layout.workers]
        turn = {shard: place for place, shard in enumerate(chosen)}
        return sorted(own, key=lambda visit: turn[visit.shard]) if hook else own

    def _own_shards(self) -> list[list[int]]:
        """Of each source. What a hook or a weight of 0 leaves out stands in for nothing."""
        visits = self._visits(0, self.layout) if self.recipe.has_hook else []
        if own := [visit.shard for visit in visits] or self.recipe.selected:
            return [list(own)]
        weights = self.recipe.weights or [1] * len(self.sources)
        pairs = zip(self.sources, weights, strict=True)
        return [list(range(source.shards * bool(weight))) for source, weight in pairs]

    def passes_reached(self) -> list[float | None]:
        """How far all ranks together have got through each source, if the steps tell."""
        if not self.program.is_seekable:
            return [None] * len(self.sources)
        partition, steps = self.partition, sum(self.state.received)
        items = min(
            steps * partition.batch * partition.ranks, partition.records - partition.dropped
        )
        cursors = self._moved(self.start, items).cursors
        return [cursors[source.key].delivered / (source.size or 1) for source in self.sources]

    # The seeds.

    def seed_for(self, pass_: Pass, *purpose: object) -> int:
        again = (self.state.restarts, pass_.number) if self.state.restarts or pass_.number else ()
        return derive(self.recipe.seed, self.state.epoch, again, *purpose)

    def seed_of_line(self, source: Source) -> int:
        """Only a line that goes on from epoch to epoch is the same in each."""
        epoch = None if self.program.continues else (self.state.epoch, self.state.restarts)
        return derive(source.seed, epoch)

    def seed_of_block(self, source: Source, pass_: Pass, *purpose: object) -> int:
        """A counted block is the same for all who make it, also in the next epoch of its pass."""
        return derive(self.seed_of_line(source), pass_.number, *purpose)

    def seed_of_step(self, step: int) -> int:
        layout = self.layout
        return self.seed_for(Pass(), "step", self.start.items, layout.rank, layout.worker, step)

    # The steps.

    @property
    def has_fixed_quotas(self) -> bool:
        """Whether all ranks take the same steps and rows, whatever the data and the stages do."""
        program = self.program
        if not self.recipe.equal_steps and (program.may_drop or program.runs_user_code):
            return False
        count = program.count
        is_known = count.items is not None and (program.is_masked or not count.is_filtered)
        return program.is_endless or (is_known and bool(program.quota or self.is_equal_by_counts))

    @property
    def can_seek(self) -> bool:
        """Whether the state after any number of steps follows without taking them."""
        program = self.program
        is_in_turn = program.quota or program.is_endless or self.recipe.by_records
        may_close_up = program.may_drop and not self.keeps_rows(-1)
        return bool(is_in_turn) and not (program.replays or may_close_up or self.state.closed_up)

    def keeps_rows(self, place: int) -> bool:
        """Whether a repeat takes the place of what a step loses. The sources have the place -1."""
        program, state = self.program, self.state
        if program.last_place(len(program.steps)) >= max(place, 0):
            return False  # it is replayed in any case
        if self.keeps_in_step or state.keeps_len:
            return True
        is_promised = place > program.place(program.draft.epoch) or not program.goes_by_passes
        return bool(program.quota) and is_promised

    def steps(self, worker: int) -> list[Step]:
        """The program's steps, with the nodes that keep this worker to its quotas."""
        program = self.program
        steps = [
            step._replace(keeps_rows=self.keeps_rows(n)) for n, step in enumerate(program.steps)
        ]
        return with_quotas(
            program,
            with_passes(program, steps),
            replace(self.layout, worker=worker),
            quota=self._quota_left,
            partition=self.partition if self.is_equal_by_counts else None,
            keeps_in_step=self.keeps_in_step and self.has_fixed_quotas and not program.is_endless,
        )

    def steps_of(self, worker: int) -> int | None:
        """How many items a worker gives, if no loss closes up. None if that can't be known."""
        recipe, program, rows = self.recipe, self.program, 0
        if not (program.quota or self.is_equal_by_counts):
            is_dealt_anew = program.times != 1 and not recipe.by_records
            if is_dealt_anew or recipe.has_hook or not recipe.can_count:
                return None
            own = schedule_of(recipe, replace(self.layout, worker=worker), self.state)
            rows = (own.total and own.share(Pass()).size) or 0
        count = output_count(self.steps(worker), Count(rows))
        return None if count.is_filtered or program.is_endless else count.items
