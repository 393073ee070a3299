"""A program on one layout at one position: its plan, its quotas and its length."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate

import numpy as np

from ..manifest.catalog import CURES
from ..plan.blend import count_before, whole_weights
from ..plan.legs import Leg, Place, Trail
from ..plan.position import Lap, Position
from ..plan.sharing import Sharing
from ..plan.steps import Layout, Partition, Tail
from ..verbs.base import Count
from .compiler import compile_recipe
from .hooks import shuffled_by
from .program import Step
from .quotas import fill_quotas, output_count
from .recipe import Recipe
from .stock import Stock

_COUNTED = "put .counted(path) after flat_map, pack or frames (in a mix, within each source)"
_NOT_CONTINUED = (
    "These shards would take long to count, so each short epoch starts a fresh pass, and some "
    "records come twice before others come once. To go on from epoch to epoch, write a manifest "
    'with `wds-tfrec index`, or pass counts="scan".'
)
_WINDOWS_A_SHARD = 8  # a guess, for shards that are not counted


class Schedule:
    """What one consumer must deliver in an epoch. It is fixed before any stage runs."""

    def __init__(
        self, recipe: Recipe, layout: Layout, position: Position, *, must_count: bool = False
    ) -> None:
        if recipe.split_by == "records" and not recipe.by_records:
            raise ValueError(
                'split_by="records" works without shard_selection and shard_shuffle, and needs '
                f"counts. {CURES}."
            )
        self.recipe, self.layout, self.position = recipe, layout, position
        self._written = written = compile_recipe(recipe, position.is_released_order)
        self._must_count = must_count
        self.is_released = position.is_released_order or bool(recipe.interleave)
        self._shuffles_anew = written.shuffles_shards and not self.is_released
        # Whether each epoch takes the next stretch of one endless line.
        self.continues = written.can_continue and bool(
            written.members or (self._shuffles_anew and recipe.by_records and not self._streams)
        )
        steps = position.trail.steps if position.trail and position.earlier else 0
        self.program = written.for_the_rest(steps, bool(position.earlier), self.continues)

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
        if self._shuffles_anew and self._streams and self._written.can_continue:
            notices += [_NOT_CONTINUED] * recipe.by_records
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
        if self.program.makes_uncounted_items and not recipe.has_hook:
            raise ValueError(
                "The number of items is not known, and a rank that runs out makes the others "
                f"hang: {_COUNTED}. Or else {cure}."
            )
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
    def stocks(self) -> list[Stock]:
        if not (members := self._written.members):
            in_lanes = not self._shuffles_anew or self._streams
            return [Stock("", self._written, keeps_to_lanes=in_lanes)]
        return [
            Stock(member.name, member.program, mix=self._written, first_shard=first)
            for member, first in zip(members, self.first_shards, strict=True)
        ]

    @property
    def first_shards(self) -> list[int]:
        """Where each source's shards start among those of a mix."""
        return list(accumulate([0, *(len(r.catalog.urls) for _, r in self.recipe.members[:-1])]))

    def sources_of(self, shards: np.ndarray) -> np.ndarray:
        """In a mix. A shard that is unknown, or made up, has the place after the last source."""
        return self._source_of_shard[np.minimum(shards, len(self._source_of_shard) - 1)]

    @cached_property
    def _source_of_shard(self) -> np.ndarray:
        shards = [len(source.catalog.urls) for _, source in self.recipe.members]
        return np.repeat(np.arange(len(shards) + 1), [*shards, 1])

    @property
    def written_times(self) -> int | None:
        return self._written.times

    @cached_property
    def is_counted(self) -> bool:
        """False where counts can't be had, or where a lone consumer can start without them."""
        recipe, position = self.recipe, self.position
        if not recipe.can_count:
            return False
        if recipe.members or self._written.head or recipe.catalog.extents is not None:
            return True
        is_lone = self.layout.consumers == 1 and not position.earlier
        must_seek = not is_lone or self._rotates or any(position.received)
        must_seek |= self._shuffles_anew and not self._streams
        is_needed = self._must_count or self.is_equal_by_counts(self.layout.ranks)
        return is_needed or (recipe.by_records and must_seek)

    @property
    def order_depends_on(self) -> str | None:
        """What a shuffle takes from the counts. Counts that come or go may change that."""
        if self._plans_anew:
            return "all counts"
        sizes_lanes = self._shuffles_anew and self._written.epoch and self.recipe.catalog.has_counts
        return "their mean" if sizes_lanes else None

    @cached_property
    def trail(self) -> Trail:
        """Where the sources stand as this leg begins. It needs counts."""
        epoch, saved = self.position.epoch, self.position.trail
        places = {stock.key: Place(stock.data, stock.line, stock.size) for stock in self.stocks}
        if saved:
            trail = saved._replace(places={**places, **saved.places})
        elif self.continues:
            trail = Trail(0, places, continues=True)
        else:  # a rare source must come in some epoch, so the mix goes on from the last one
            is_weighted = self.recipe.weights is not None
            return Trail(epoch, places, False, phase=epoch * self.total * is_weighted)
        if trail.epoch == epoch:
            return trail
        whole = trail._replace(steps=0, delivered=0)
        phase = trail.phase + self._passed(trail) + (epoch - trail.epoch - 1) * self._passed(whole)
        weights, places = self._weights(whole), dict(trail.places)
        for source, stock in enumerate(self.stocks):
            start, stop = (count_before(weights, source, at) for at in (trail.phase, phase))
            places[stock.key] = places[stock.key].moved_on(stop - start)
        return Trail(epoch, places, True, phase)

    @cached_property
    def leg(self) -> Leg | None:
        """None where whole shards are shared out."""
        if not (self.is_counted and self.recipe.by_records):
            return None
        program, batcher = self.program, self.program.batcher
        runs_on = not batcher or program.repeat_place < program.batcher_place
        return Leg(
            epoch=self.position.epoch,
            number=len(self.position.earlier),
            partition=self.partition,
            rounds=program.rounds,
            laps=program.repeat.times if program.repeat else 1,
            batch=program.batch,
            lap_end="runs on" if runs_on else "kept" if batcher and batcher.partial else "dropped",
            phase=0 if self._gives_each_once else self.trail.phase,
            weights=self._weights(self.trail),
        )

    @property
    def stretch(self) -> int:
        """The items that one lap has for all consumers."""
        if not self.recipe.by_records:
            return self.total
        # Data that fills no step is still shared out, so that it is reported as dropped.
        return self._passed(self.trail) or (0 if self.trail.steps else self._size(self.trail))

    @cached_property
    def total(self) -> int:
        """The items of all sources."""
        return sum(stock.size for stock in self.stocks)

    @cached_property
    def partition(self) -> Partition:
        program, batcher, layout = self.program, self.program.batcher, self.layout
        tail: Tail = "free"
        if self.is_equal_by_counts(layout.ranks):
            tail = "fill" if not batcher or batcher.pad else "short" if batcher.partial else "drop"
        # Batches run on from one pass into the next, so there even shares beat whole batches.
        flows_on = program.is_endless and not program.epoch
        batch = 1 if flows_on and program.repeat_place < program.batcher_place else program.batch
        return Partition(self.stretch * program.rounds, layout.ranks, layout.workers, batch, tail)

    @cached_property
    def sharings(self) -> list[Sharing]:
        """One for each stock."""
        return [self._sharing(source, stock) for source, stock in enumerate(self.stocks)]

    def steps(self, worker: int) -> list[Step]:
        """The program's steps, with the nodes that keep this worker to its quotas."""
        layout, is_equal = replace(self.layout, worker=worker), self.recipe.equal_steps
        partition = self.partition if self.is_equal_by_counts(layout.ranks) else None
        keeps_in_step = layout.ranks > 1 and is_equal and not self.program.is_endless
        return fill_quotas(self.program, layout, partition, keeps_in_step and self.has_fixed_quotas)

    def planned_rows(self) -> int | None:
        """The rows that this consumer's share holds, in one pass of an endless `repeat`."""
        program, laps = self.program, [Lap()]
        if not self.is_counted:
            return None
        if program.repeat and program.repeat.times:
            laps = list(program.repeat.laps(program.repeat_label, Lap()))
        if self.leg:
            return sum(stop - start for start, stop in map(self.sharings[0].span, laps))
        return sum(self.sharings[0].order(lap).size for lap in laps)

    def length(self) -> int:
        cure = "Use with_epoch(steps) to fix it, or with_length(n) to declare it."
        if self.program.is_endless:
            raise TypeError(f"A dataset that repeats for ever has no length. {cure}")
        if not self._keeps_count:
            if self.program.makes_uncounted_items:
                raise TypeError(f"The length is not known unless you {_COUNTED}. {cure}")
            raise TypeError(f"The length is not known after compose or unbatched. {cure}")
        counted = Schedule(self.recipe, self.layout, self.position, must_count=True)
        items = [counted._items(worker) for worker in range(self.layout.workers)]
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
        steps = self.steps(worker)
        if not recipe.by_records:
            rows = replace(self.sharings[0], layout=layout).order(Lap()).size
            return output_count(steps, Count(rows)).items
        if program.repeat and program.rounds > 1:  # each round has its own share, and its own tail
            place, laps = program.repeat_place, program.repeat.laps(program.repeat_label, Lap())
            spans = map(replace(self.sharings[0], layout=layout).span, laps)
            rounds = [output_count(steps[:place], Count(stop - start)) for start, stop in spans]
            return output_count(steps[place + 1 :], Count(sum(n.items or 0 for n in rounds))).items
        return output_count(steps, Count(self.partition.size(layout.rank, worker))).items

    def _size(self, trail: Trail) -> int:
        """The positions in a lap of the leg that starts at this trail."""
        program = self._written
        if self.continues and program.epoch:
            return self.layout.ranks * (program.epoch_rows - trail.steps * program.batch)
        size = self.total
        if self._gives_each_once:
            size = sum(self._weights(trail))
        elif trail.steps and (times := program.times):
            size = max(size * times - trail.delivered, 0)
        return size

    def _passed(self, trail: Trail) -> int:
        """Those positions, less a tail that opens the next epoch."""
        size, batcher = self._size(trail), self._written.batcher
        if self.continues and not self._written.epoch and batcher and not batcher.partial:
            return size - size % (self.layout.ranks * batcher.size)
        return size

    def _weights(self, trail: Trail) -> tuple[int, ...]:
        if not self.recipe.members:
            return (1,)
        if (weights := self.recipe.weights) is None:
            times = self._written.times if self._gives_each_once and trail.steps else None
            places = [trail.places[stock.key] for stock in self.stocks]
            return tuple(max(p.size * times - p.done, 0) if times else p.size for p in places)
        for stock, weight in zip(self.stocks, weights, strict=True):
            if weight and not stock.size:
                raise ValueError(f"The source {stock.name!r} has no items. Give it the weight 0.")
        return whole_weights(weights)

    @property
    def _gives_each_once(self) -> bool:
        """Whether a lap of this mix is each item of each source once."""
        return bool(self.recipe.members) and self.recipe.weights is None and not self.continues

    def _sharing(self, source: int, stock: Stock) -> Sharing:
        recipe, position, leg = stock.recipe, self.position, self.leg
        is_released = self.is_released or bool(recipe.interleave) or not stock.shuffles_shards
        buffer, shared_buffer = stock.buffers(is_released)
        window = self._written.window or stock.program.window
        hook = recipe.shard_shuffle and partial(
            shuffled_by, recipe.shard_shuffle, recipe.catalog.urls, any(position.received)
        )
        return Sharing(
            seed=stock.seed,
            epoch=position.epoch,
            layout=self.layout,
            shards=len(recipe.catalog.urls),
            counts=stock.counts if self.is_counted else None,
            shuffles_shards=stock.shuffles_shards,
            rotates=self._rotates or (stock.shuffles_shards and self._plans_anew),
            is_released=is_released,
            borrows_in_order=position.is_released_order,
            buffer=buffer,
            shared_buffer=shared_buffer,
            shards_in_epoch=self._shards_in_epoch(stock, buffer.window),
            window_seed=window.seed if window else None,
            blocks=stock.blocks,
            leg=leg,
            source=source,
            place=self.trail.places[stock.key] if leg else None,
            continues=self.continues,
            repeat_label=self.program.repeat_label,
            selected=recipe.selected,
            hook=hook,
        )

    def _shards_in_epoch(self, stock: Stock, window: int) -> float | None:
        """How many whole shards a rank gets through, where `with_epoch` may cut a pass short."""
        if not self._written.epoch or self.continues or not self._shuffles_anew:
            return None
        shard = _WINDOWS_A_SHARD * window
        if self.recipe.catalog.has_counts or self._plans_anew:
            shard = stock.size // len(stock.counts)
        return self._written.epoch_rows / max(shard, 1)

    @property
    def _keeps_count(self) -> bool:
        """Whether the number of items can be followed through all stages."""
        return output_count(self.program.steps, Count(0)).items is not None

    @property
    def _plans_anew(self) -> bool:
        """Whether a shuffle is planned from counts in any case."""
        is_shuffled = self._shuffles_anew and self.recipe.by_records and not self._streams
        return is_shuffled or bool(self.recipe.members)

    @property
    def _began_alone(self) -> bool:
        layout = self.layout
        ranks, workers, _ = (*self.position.earlier, (layout.ranks, layout.workers, 0))[0]
        return ranks * workers == 1

    @cached_property
    def _streams(self) -> bool:
        """Whether a lone consumer shuffles in lanes, and so is spared a long count."""
        catalog, trail = self.recipe.catalog, self.position.trail
        is_counted = catalog.has_counts or self._written.head or (trail and trail.continues)
        if is_counted or not self._began_alone:
            return False
        return not catalog.is_quick_to_scan or (catalog.is_compressed and not self._written.epoch)

    @property
    def _rotates(self) -> bool:
        """Whether lanes start at a random record, so that shares and dropped tails vary."""
        program = self._written
        drops_tail = program.epoch or (program.batcher and not program.batcher.partial)
        # A lone consumer has no share to vary, and is spared the counting in its first epoch.
        matters = not self._began_alone or (drops_tail and self.position.epoch)
        if self.recipe.members:  # or each epoch would take the same start of a large source
            return bool(self.recipe.weights and self.position.epoch and not self.continues)
        return bool(program.shuffles_shards and matters)
