"""A program on one layout at one position: its plan, its quotas and its length."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ..manifest.catalog import CURES
from ..plan.order import size
from ..plan.position import Lap, Position
from ..plan.sharing import Sharing
from ..plan.steps import Layout, Partition, Tail
from ..stages.tally import is_strict
from ..verbs.base import Count
from .compiler import compile_recipe
from .hooks import shuffled_by
from .program import Step
from .quotas import fill_quotas, output_count
from .recipe import Recipe


class Schedule:
    """What one consumer must deliver in an epoch. It is fixed before any stage runs."""

    def __init__(self, recipe: Recipe, layout: Layout, position: Position) -> None:
        if recipe.split_by == "records" and not recipe.by_records:
            raise ValueError(
                'split_by="records" works without shard_selection and shard_shuffle, and needs '
                f"counts. {CURES}."
            )
        self.recipe, self.layout, self.position = recipe, layout, position
        self.program = compile_recipe(recipe, position.is_released_order)

    def is_equal_by_counts(self, ranks: int) -> bool:
        """Whether the counts decide the steps of all ranks."""
        recipe, program = self.recipe, self.program
        has_own_length = program.is_endless or program.epoch
        return ranks > 1 and recipe.equal_steps and recipe.can_count and not has_own_length

    @property
    def has_fixed_quotas(self) -> bool:
        """Whether all ranks take the same steps, whatever the data and the stages do."""
        if self.program.is_endless:
            return True
        if self.program.epoch or self.is_equal_by_counts(self.layout.ranks):
            return self._keeps_count and (self.recipe.equal_steps or not self.program.may_drop)
        return False

    def check(self) -> list[str]:
        """Raises where ranks could end up with unequal steps, or returns what to warn of."""
        recipe, notices = self.recipe, list[str]()
        if self.layout.ranks == 1:
            return notices
        if recipe.selected is not None and len(set(recipe.selected)) == len(recipe.catalog.urls):
            notices.append(
                f"shard_selection returned every shard, so each of the {self.layout.ranks} ranks "
                "gets all the data. Return this rank's part, or leave the hook out."
            )
        if self.has_fixed_quotas or not recipe.equal_steps:
            return notices
        cure = "end the chain with with_epoch(steps), or pass equal_steps=False"
        if recipe.can_count or self.program.epoch:
            raise ValueError(
                "compose, or unbatched without its batched, may change the number of items, and a "
                f"rank that runs out makes the others hang: {cure}."
            )
        problem = (
            f"The shards' counts are unknown, so ranks may get unequal steps. {CURES}, {cure}."
        )
        if not recipe.has_hook:
            raise ValueError(problem)
        return [*notices, problem]

    @cached_property
    def counts(self) -> np.ndarray | None:
        """None where they can't be had, or where a lone consumer can start without them."""
        recipe, position = self.recipe, self.position
        if not recipe.can_count:
            return None
        is_lone = self.layout.consumers == 1 and not position.earlier
        must_seek = not is_lone or self._rotates or any(position.received)
        needed = self.is_equal_by_counts(self.layout.ranks) or (recipe.by_records and must_seek)
        return self._count() if needed or recipe.catalog.extents is not None else None

    @cached_property
    def sharing(self) -> Sharing:
        recipe, program, window = self.recipe, self.program, self.program.window
        urls, is_resume = recipe.catalog.urls, any(self.position.received)
        return Sharing(
            seed=recipe.seed,
            position=self.position,
            layout=self.layout,
            shards=len(urls),
            counts=self.counts,
            by_records=recipe.by_records,
            shuffles_shards=program.shuffles_shards,
            rotates=self._rotates,
            lanes=program.lanes,
            window=window.size if window else 1,
            window_seed=window.seed if window else None,
            rounds=program.rounds,
            partition_of=self.partition_of,
            selected=recipe.selected,
            hook=recipe.shard_shuffle
            and partial(shuffled_by, recipe.shard_shuffle, urls, is_resume),
        )

    def partition_of(self, records: int, ranks: int, workers: int) -> Partition:
        program, batcher = self.program, self.program.batcher
        tail: Tail = "free"
        if self.is_equal_by_counts(ranks):
            tail = "fill" if not batcher or batcher.pad else "short" if batcher.partial else "drop"
        # Batches run on from one pass into the next, so there even shares beat whole batches.
        flows_on = program.is_endless and not program.epoch
        batch = 1 if flows_on and program.repeat_place < program.batcher_place else program.batch
        return Partition(records * program.rounds, ranks, workers, batch, tail)

    def steps(self, worker: int) -> list[Step]:
        """The program's steps, with the nodes that keep this worker to its quotas."""
        layout, is_equal = replace(self.layout, worker=worker), self.recipe.equal_steps
        partition = self.sharing.partition if self.is_equal_by_counts(layout.ranks) else None
        keeps_in_step = layout.ranks > 1 and is_equal and not self.program.is_endless
        return fill_quotas(self.program, layout, partition, keeps_in_step and self.has_fixed_quotas)

    def planned_rows(self) -> int | None:
        """The rows that this consumer's share holds, in one pass of an endless `repeat`."""
        program, laps = self.program, [Lap()]
        if self.counts is None:
            return None
        if program.repeat and program.repeat.times:
            laps = list(program.repeat.laps(program.steps[program.repeat_place].label, Lap()))
        return sum(size(self.sharing.visits(lap)) for lap in laps)

    def length(self) -> int:
        cure = "Use with_epoch(steps) to fix it, or with_length(n) to declare it."
        if self.program.is_endless:
            raise TypeError(f"A dataset that repeats for ever has no length. {cure}")
        if not self._keeps_count:
            raise TypeError(f"The length is not known after compose or unbatched. {cure}")
        items = [self._items(worker) for worker in range(self.layout.workers)]
        if None not in items:
            return sum(filter(None, items))
        if self.recipe.has_hook:
            raise TypeError(
                f"The length is not known with shard_selection or shard_shuffle. {cure}"
            )
        raise TypeError(f"The length is not known without the shards' counts. {CURES}. {cure}")

    def _items(self, worker: int) -> int | None:
        recipe, program, layout = self.recipe, self.program, replace(self.layout, worker=worker)
        if program.epoch or self.is_equal_by_counts(layout.ranks):
            return output_count(self.steps(worker), Count(0)).items
        # By shards, each pass deals them anew, so only the first one's size is known here.
        if not recipe.can_count or recipe.has_hook or (program.repeat and not recipe.by_records):
            return None
        self.counts = self._count()  # which a lone consumer would otherwise do without
        steps = self.steps(worker)
        if not recipe.by_records:
            rows = size(replace(self.sharing, layout=layout).visits(Lap()))
            return output_count(steps, Count(rows)).items
        if program.repeat and program.rounds > 1:  # each round has its own share, and its own tail
            sharing, place = replace(self.sharing, layout=layout), program.repeat_place
            laps = program.repeat.laps(steps[place].label, Lap())
            rounds = [output_count(steps[:place], Count(size(sharing.visits(n)))) for n in laps]
            return output_count(steps[place + 1 :], Count(sum(n.items or 0 for n in rounds))).items
        return output_count(steps, Count(self.sharing.partition.size(layout.rank, worker))).items

    @property
    def _keeps_count(self) -> bool:
        """Whether the number of items can be followed through all stages."""
        return output_count(self.program.steps, Count(0)).items is not None

    def _count(self) -> np.ndarray:
        strict, limit = is_strict(self.recipe.handler), self.recipe.max_record_size
        return self.recipe.catalog.count(strict=strict, max_record_size=limit)

    @property
    def _rotates(self) -> bool:
        """Whether the line starts at a random record, so that shares and dropped tails vary."""
        program, layout = self.program, self.layout
        ranks, workers, _ = (*self.position.earlier, (layout.ranks, layout.workers, 0))[0]
        drops_tail = program.epoch or (program.batcher and not program.batcher.partial)
        # A lone consumer has no share to vary, and is spared the counting in its first epoch.
        matters = ranks * workers > 1 or (drops_tail and self.position.epoch)
        return bool(program.shuffles_shards and matters)
