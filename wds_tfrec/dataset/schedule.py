"""How many items each worker must deliver, fixed before any stage runs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..manifest.catalog import CURES
from ..plan.steps import Cut, Layout, Tail
from ..stages.verbs import Batch, Compose, Epoch, Repeat, Unbatch, is_strict
from .recipe import Recipe
from .sharing import Lap, Sharing


class Stint(NamedTuple):
    """A part of an epoch that ran on another layout."""

    ranks: int
    workers: int
    steps: int


@dataclass(frozen=True)
class Position:
    epoch: int
    earlier: tuple[Stint, ...] = ()
    received: tuple[int, ...] = ()  # by the training loop, from each worker
    dropped: bool = False  # whether a sample was lost on the way here
    map_dropped: bool = False  # whether that was by a `map` that returned None
    is_own: bool = True  # if not, these two speak of another rank
    last: tuple[int, ...] = ()  # a digest of each worker's last item, where samples may be dropped

    def is_ahead(self, worker: int) -> bool:
        """Whether this worker has delivered in the round of steps that is under way."""
        latest = [w for w, n in enumerate(self.received) if n == max(self.received)]
        return bool(latest) and worker <= latest[-1] < len(self.received) - 1


class Schedule:
    def __init__(self, recipe: Recipe, layout: Layout, position: Position) -> None:
        self.recipe, self.layout, self.position = recipe, layout, position
        if recipe.split_by == "records" and not recipe.by_records:
            raise ValueError(
                'split_by="records" works without shard_selection and shard_shuffle, and needs '
                f"counts. {CURES}."
            )
        self.batcher_place = recipe.batcher_place
        self.batch = recipe.batcher.size if recipe.batcher else 1
        self._is_lone = layout.consumers == 1 and not position.earlier
        # A repeat that comes before anything counts items only makes the line longer.
        repeat, at = recipe.first(Repeat), recipe.place(Repeat) or 0
        counting = [p for p in (self.batcher_place, recipe.place(Epoch)) if p is not None]
        self.folds_repeat = bool(repeat and repeat.times and all(at < p for p in counting))
        self.times = (repeat and self.folds_repeat and repeat.times) or 1
        self.rounds_after_batching = (repeat and not self.folds_repeat and repeat.times) or 1

    def is_equal_by_counts(self, ranks: int) -> bool:
        """Whether the counts decide the steps of all ranks."""
        recipe = self.recipe
        return (
            ranks > 1
            and recipe.equal_steps
            and recipe.can_count
            and not (recipe.is_endless or recipe.has(Epoch))
        )

    @property
    def has_fixed_quotas(self) -> bool:
        """Whether all ranks take the same steps, whatever the data and the stages do."""
        if self.recipe.is_endless:
            return True
        if self.recipe.has(Epoch) or self.is_equal_by_counts(self.layout.ranks):
            return self._keeps_count and (self.recipe.equal_steps or not self.recipe.may_drop)
        return False

    @property
    def _keeps_count(self) -> bool:
        """Whether the number of items can be followed through all stages."""
        return self._follow(0, 0) is not None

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
        if recipe.can_count or recipe.has(Epoch):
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
        recipe = self.recipe
        if not recipe.can_count:
            return None
        needed = (
            self.is_equal_by_counts(self.layout.ranks)
            or (recipe.by_records and (not self._is_lone or self.rotates))
            or (recipe.by_records and any(self.position.received))
        )
        return self._count() if needed or recipe.catalog.extents is not None else None

    def _count(self) -> np.ndarray:
        strict, limit = is_strict(self.recipe.handler), self.recipe.max_record_size
        return self.recipe.catalog.count(strict=strict, max_record_size=limit)

    @property
    def rotates(self) -> bool:
        """Whether the line starts at a random record, so that shares and dropped tails vary."""
        recipe, layout = self.recipe, self.layout
        ranks, workers, _ = (*self.position.earlier, (layout.ranks, layout.workers, 0))[0]
        drops_tail = recipe.has(Epoch) or (recipe.batcher and not recipe.batcher.partial)
        # A lone consumer has no share to vary, and is spared the counting in its first epoch.
        matters = ranks * workers > 1 or (drops_tail and self.position.epoch)
        return bool(recipe.shuffles_shards and matters)

    def cut_of(self, records: int, ranks: int, workers: int) -> Cut:
        batcher = self.recipe.batcher
        tail: Tail = "free"
        if self.is_equal_by_counts(ranks):
            tail = "fill" if not batcher or batcher.pad else "short" if batcher.partial else "drop"
        # Batches run on from one pass into the next, so there even shares beat whole batches.
        flows_on = self.recipe.is_endless and not self.recipe.has(Epoch)
        flows_on &= (self.recipe.place(Repeat) or 0) < (self.batcher_place or 0)
        return Cut(records * self.times, ranks, workers, 1 if flows_on else self.batch, tail)

    @cached_property
    def sharing(self) -> Sharing:
        return Sharing(self)

    @cached_property
    def cut(self) -> Cut:
        return self.cut_of(self.sharing.line(Lap()).records, self.layout.ranks, self.layout.workers)

    def epoch_quota(self, place: int, worker: int) -> int:
        """A worker's part of `with_epoch`: whole batches, if they are still to be made."""
        stage = self.recipe.stages[place]
        assert isinstance(stage, Epoch)
        batch = self.batch if place < (self.batcher_place or 0) else 1
        return Cut(stage.items, 1, self.layout.workers, batch, "free").size(0, worker)

    def rows_per_item(self, place: int) -> int:
        """The samples in an item that reaches the stage at `place`."""
        return self.batch if self.batcher_place is not None and self.batcher_place < place else 1

    def quota(self) -> int | None:
        """The items that this worker must deliver to keep the ranks in step, if any."""
        recipe = self.recipe
        if self.layout.ranks == 1 or not recipe.equal_steps or recipe.is_endless:
            return None
        return self._items(self.layout.worker) if self.has_fixed_quotas else None

    def length(self) -> int:
        cure = "Use with_epoch(steps) to fix it, or with_length(n) to declare it."
        if self.recipe.is_endless:
            raise TypeError(f"A dataset that repeats for ever has no length. {cure}")
        items = [self._items(worker) for worker in range(self.layout.workers)]
        if None not in items:
            return sum(filter(None, items))
        if not self._keeps_count:
            raise TypeError(f"The length is not known after compose or unbatched. {cure}")
        if self.recipe.has_hook:
            raise TypeError(
                f"The length is not known with shard_selection or shard_shuffle. {cure}"
            )
        raise TypeError(f"The length is not known without the shards' counts. {CURES}. {cure}")

    def _items(self, worker: int) -> int | None:
        recipe, rank = self.recipe, self.layout.rank
        if not self._keeps_count or recipe.has(Epoch):
            return self._follow(0, worker)
        if self.is_equal_by_counts(self.layout.ranks):
            return self._follow(self.cut.quota(rank, worker) * self.batch, worker)
        if not recipe.can_count or recipe.has_hook:
            return None
        self.counts = self._count()  # which a lone consumer would otherwise do without
        if recipe.by_records:
            return self._follow(self.cut.size(rank, worker), worker)
        # Each pass deals whole shards anew, so only the first one's size is known here.
        return (
            None
            if recipe.has(Repeat)
            else self._follow(self.sharing.size_by_shards(worker), worker)
        )

    def _follow(self, records: int, worker: int) -> int | None:
        """The items that the stages make of so many records if none is dropped."""
        count: int | None = records
        before: list[int | None] = []  # the counts ahead of the batching stages still open
        for place, stage in enumerate(self.recipe.stages):
            match stage:
                case Batch():
                    before.append(None if stage.pad else count)
                    count = count and stage.batches_of(count)
                case Unbatch():
                    count = before.pop() if before else None
                case Epoch():
                    count, before = self.epoch_quota(place, worker), [None] * len(before)
                case Repeat() if stage.times and not self.folds_repeat:
                    count, *before = (n and n * stage.times for n in (count, *before))
                case Compose():
                    count, before = None, [None] * len(before)
        return count

    def pad_quota(self) -> int | None:
        """The batches that `batched(pad=True)` must make, if their number is fixed."""
        recipe, place = self.recipe, self.recipe.place(Epoch)
        if self.is_equal_by_counts(self.layout.ranks):
            return self.cut.quota(self.layout.rank, self.layout.worker)
        if place is None or recipe.has(Repeat) or place < (self.batcher_place or 0):
            return None
        between = recipe.stages[(self.batcher_place or 0) + 1 : place]
        if any(isinstance(stage, (Batch, Compose)) for stage in between):
            return None
        return self.epoch_quota(place, self.layout.worker)
