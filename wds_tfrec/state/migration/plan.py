"""The old plan of the epoch in which a state was saved."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import ceil

from ...compile.compiler import compile_recipe
from ...compile.hooks import shuffled_by
from ...compile.recipe import Recipe
from ...forking import cached_property
from ...plan.runs import UNCOUNTED, Runs, Visit
from ...plan.seeds import derive
from ...plan.steps import Layout, dealt, in_turn
from .blocks import BlockOrder
from .chain import OldChain
from .fields import OldState
from .lanes import LaneOrder
from .laps import REPEAT, Lap
from .legs import Leg, Partition, Place, Stint, whole_weights
from .lines import ENDLESS, Line, joined, line_of, onwards, passes, permutation, visits_of
from .sources import OldSource

_QUICK_BYTES, _INFLATING_COST = 8 << 30, 8  # a lone consumer did not count more
_WINDOWS_A_SHARD = 8  # a guess, for shards that were not counted
_LEAST_BORROWED_WINDOW = 256


class OldPlan:
    """Who was to read which items, on the layout that saved the state."""

    def __init__(self, recipe: Recipe, state: OldState) -> None:
        # A job that has begun on packed rows keeps them, since its positions count in them.
        self.keeps_old_rows, recipe = (own := _with_released_rows(recipe)) is not recipe, own
        self.chain = chain = OldChain.as_saved(recipe, state.is_from_version_1, state.order)
        self.recipe, self.state = recipe, state
        self._label = REPEAT if chain.repeat else ""  # in the seeds of later passes
        self._is_in_step = state.is_from_version_1 or bool(recipe.interleave)
        self._shuffles_anew = chain.shuffles_shards and not self._is_in_step
        seeks = self._shuffles_anew and chain.by_records and not self._is_spared_counting
        self._needs_counts = seeks or bool(recipe.members)
        # Whether each epoch took the next stretch of one endless line.
        self.continues = chain.can_continue and self._needs_counts
        self.sources = [
            OldSource(name, OldChain(member, False, is_in_mix=True), chain, may_seek=True)
            for name, member in recipe.members
        ] or [OldSource("", chain, None, may_seek=seeks)]

    @property
    def order_depends_on(self) -> str | None:
        """As the field "counts" of a state says it."""
        if self._needs_counts:
            return "all counts"
        sizes_lanes = self._shuffles_anew and self.chain.epoch and self.recipe.catalog.has_counts
        return "their mean" if sizes_lanes else None

    def is_equal_by_counts(self, ranks: int) -> bool:
        """Whether the counts decided the steps of all ranks."""
        has_own_length = self.chain.is_endless or self.chain.epoch
        return ranks > 1 and self.recipe.equal_steps and self.chain.can_count and not has_own_length

    @property
    def has_fixed_quotas(self) -> bool:
        """Whether all ranks took the same steps, whatever the data and the stages did."""
        chain = self.chain
        if chain.is_endless:
            return True
        has_quota = bool(chain.epoch) or self.is_equal_by_counts(self.state.ranks)
        return has_quota and chain.keeps_count and (self.recipe.equal_steps or not chain.may_drop)

    @cached_property
    def places(self) -> dict[str, Place]:
        """Where the sources stood as the last leg began. It needs counts."""
        if self.state.plan:
            return self.state.plan.places
        [source] = self.sources
        place = Place(source.data, source.line, source.size)
        for number, (ranks, workers, steps) in enumerate(self.state.earlier):
            leg = self._leg(number, ranks, workers, [place], place.done)
            place = place.after(leg._replace(received=in_turn(steps, workers)), 0)
        return {source.key: place}

    @property
    def delivered(self) -> int:
        """The items of the epoch's earlier legs."""
        if self.state.plan:
            return self.state.plan.delivered
        return self.places[""].done if self.state.earlier else 0

    @cached_property
    def leg(self) -> Leg:
        """The last one. It needs counts."""
        return self.state.plan.leg if self.state.plan else self._leg_of_chain

    @property
    def names(self) -> list[str]:
        """Of the leg's sources."""
        return self.state.plan.names if self.state.plan else [""]

    @property
    def has_sound_leg(self) -> bool:
        """Whether this chain gives the state's leg, if with other weights."""
        leg = self.leg
        return leg == self._leg_of_chain._replace(phase=leg.phase, weights=leg.weights)

    @property
    def is_same_mix(self) -> bool:
        has_same_sources = self.names == [source.key for source in self.sources]
        return has_same_sources and self.leg.weights == self._leg_of_chain.weights

    def quota_of(self, steps: int) -> int:
        """How much of `with_epoch`'s count so many steps were."""
        chain = self.chain
        each = chain.batch if chain.epoch_place < chain.batcher_place else 1
        return steps * each if chain.epoch else 0

    def places_after(self, received: tuple[int, ...]) -> dict[str, Place]:
        if not any(received):
            return self.places
        leg = self.leg._replace(received=received)
        moved = {name: self.places[name].after(leg, at) for at, name in enumerate(self.names)}
        return self.places | moved

    def places_after_epoch(self) -> dict[str, Place]:
        return self.places | {
            name: self.places[name].moved_on(self.leg.items_before(at, self.leg.size))
            for at, name in enumerate(self.names)
        }

    def runs_to_border(self, source: OldSource, place: Place) -> Runs:
        """What lies between a place and its border of passes, less some whole passes."""
        return self._line(source, place, Lap(), with_whole=False)(0, place.border - place.done)

    def span(self, lap: Lap, rank: int, worker: int) -> tuple[int, int]:
        """A consumer's positions in the leg, of which each source has its share."""
        if not lap.borrower:
            return self.leg.span(rank, worker, lap.number)
        return 0, self.leg.size if len(self.sources) > 1 else self.sources[0].size

    def order(
        self, number: int, lap: Lap, layout: Layout, is_counted: bool
    ) -> BlockOrder | LaneOrder:
        """What a consumer was to read of one source."""
        source, state, rank, worker = self.sources[number], self.state, layout.rank, layout.worker
        if self.chain.by_records and (source.blocks or len(self.sources) > 1 or not lap.borrower):
            start, stop = (self.leg.items_before(number, at) for at in self.span(lap, rank, worker))
            place = Place("", "", source.size) if lap.borrower else self.places[source.key]
            line = onwards(self._line(source, place, lap), start)
            return self._order(source, self.leg, number, lap, line, stop - start, rank, worker)
        seed = self._window_seed(source, state.epoch, len(state.earlier), lap, rank, worker)
        visits = self._whole_shards(lap, rank, worker, is_counted or self.chain.by_records)
        order = self._lanes(source, 1, visits, seed, len(state.received))
        if lap.borrower and order.window == 1 and not state.is_from_version_1:
            return replace(order, window=_LEAST_BORROWED_WINDOW)
        return order

    @cached_property
    def _leg_of_chain(self) -> Leg:
        state, places = self.state, [self.places[name] for name in self.names]
        return self._leg(
            len(state.earlier), state.ranks, len(state.received), places, self.delivered
        )

    def _leg(self, number: int, ranks: int, workers: int, places: list[Place], done: int) -> Leg:
        """After so many legs, which have delivered `done` items."""
        chain, batcher, times = self.chain, self.chain.batcher, self.chain.times
        weights = tuple(place.size for place in places)
        size = sum(weights)
        if number and times:  # what earlier layouts had left was one lap
            size = max(size * times - done, 0)
            if not self.continues:
                weights = tuple(max(place.size * times - place.done, 0) for place in places)
        if self.recipe.weights or not self.recipe.members:
            weights = whole_weights(self.recipe.weights) if self.recipe.weights else (1,)
        if self.continues and chain.epoch:
            size = ranks * (chain.epoch_rows - self.state.earlier_steps * chain.batch)
        elif self.continues and batcher and not batcher.partial:  # a tail opened the next epoch
            size = size - size % (ranks * chain.batch) or size * (not number)
        laps = 1 if self.continues or (number and times) else times
        tail = "free"
        if self.is_equal_by_counts(ranks):
            tail = "fill" if not batcher or batcher.pad else "short" if batcher.partial else "drop"
        runs_on = not batcher or chain.repeat_place < chain.batcher_place
        lap_end = "runs on" if runs_on else "kept" if batcher.partial else "dropped"
        batch = 1 if chain.is_endless and not chain.epoch and runs_on else chain.batch
        rounds = laps if laps and chain.repeat_only_lengthens else 1
        cut = Partition(size * rounds, ranks, workers, batch, tail)
        return Leg(self.state.epoch, number, cut, rounds, laps, chain.batch, lap_end, 0, weights)

    def _line(self, source: OldSource, place: Place, lap: Lap, with_whole: bool = True) -> Line:
        """All that lies ahead of a place."""
        line_of_pass = partial(self._pass, source, lap)
        line = passes(place.size, line_of_pass)
        wanted = passes(place.size, line_of_pass, with_whole=with_whole)
        for stint in place.stints:
            shorter = None if with_whole else self._left_by(source, stint, lap, line, wanted)
            line = self._left_by(source, stint, lap, line, line)
            wanted = shorter or line
        return onwards(wanted, place.start)

    def _pass(self, source: OldSource, lap: Lap, number: int) -> Line:
        path = lap.in_round(self._label, number).path
        key: tuple[object, ...] = (source.seed, self.state.epoch, path)
        if self.continues and not lap.is_spare:
            key = (source.seed, "pass", number)
        runs = source.runs(derive(*key, "shards", *lap.borrower))
        rotates = self._rotates or (source.shuffles_shards and self._needs_counts)
        return line_of(runs, derive(*key, "rotation", *lap.borrower) if rotates else 0)

    def _left_by(self, source: OldSource, stint: Stint, lap: Lap, line: Line, far: Line) -> Line:
        """The line after a stint. Stretches that no consumer has touched are taken from `far`."""
        first_lap, starts, reached, stops = stint.shares()
        leg, cut = stint.leg, stint.leg.partition

        def part(number: int) -> Line:
            if number == stops.size:
                return onwards(far, stint.end)
            at = row, consumer = divmod(number, stops.shape[1])
            start, size = int(starts[at]), int(stops[at] - starts[at])
            if consumer == cut.ranks * cut.workers:  # the tail that the leg would have dropped
                return onwards(far, start)
            old, share = lap.in_round(self._label, first_lap + row), onwards(line, start)
            rank, worker = divmod(consumer, cut.workers)
            order = self._order(source, leg, stint.source, old, share, size, rank, worker)
            return order.rest(int(reached[at]) - start, onwards(far, start))

        return joined([*(stops - reached).ravel().tolist(), ENDLESS], part)

    def _order(
        self,
        source: OldSource,
        leg: Leg,
        number: int,
        lap: Lap,
        line: Line,
        size: int,
        rank: int,
        worker: int,
    ) -> BlockOrder | LaneOrder:
        seed = self._window_seed(source, leg.epoch, leg.number, lap, rank, worker)
        share, blocks = leg.share(number), source.blocks
        if not blocks:
            return self._lanes(source, share, visits_of(line(0, size)), seed, leg.partition.workers)
        buffer = source.buffer(share, self._has_lanes_in_step(source))
        window = max(buffer.items, ceil(blocks.least_window * share))
        if blocks.places == 1:  # a block is then held whole in any case
            window = max(window, blocks.mean_size)
        return BlockOrder(line, size, blocks, window, seed, buffer.max_bytes)

    def _lanes(
        self, source: OldSource, share: float, visits: list[Visit], seed: int, workers: int
    ) -> LaneOrder:
        is_in_step = self._has_lanes_in_step(source)
        buffer = source.buffer(share, is_in_step)
        lanes = buffer.lanes
        if self.chain.epoch and self._shuffles_anew and not self.continues:
            shard = _WINDOWS_A_SHARD * buffer.window
            if self.recipe.catalog.has_counts or self._needs_counts:
                shard = source.size // len(source.counts)
            lanes = max(min(lanes, int(self.chain.epoch_rows / max(shard, 1) / workers / 2)), 1)
        if buffer.max_bytes and not is_in_step:
            lanes = max(min(lanes, buffer.items // 4), 1)
        return LaneOrder(visits, lanes, buffer.items, seed, is_in_step, buffer.max_bytes)

    def _has_lanes_in_step(self, source: OldSource) -> bool:
        return self._is_in_step or bool(source.recipe.interleave) or not source.shuffles_shards

    def _window_seed(
        self, source: OldSource, epoch: int, leg: int, lap: Lap, rank: int, worker: int
    ) -> int:
        window = self.chain.window or source.chain.window
        own = window.seed if window else None
        return derive(source.seed, epoch, lap.path, "window", own, leg, rank, worker)

    def _whole_shards(self, lap: Lap, rank: int, worker: int, is_counted: bool) -> list[Visit]:
        [source], recipe = self.sources, self.recipe
        ranks, workers = self.state.ranks, len(self.state.received)
        key, urls = (source.seed, self.state.epoch, lap.path), recipe.catalog.urls
        shards = list(range(len(urls)) if recipe.selected is None else recipe.selected)
        if source.shuffles_shards:
            places = permutation(derive(*key, "shards", *lap.borrower), len(shards))
            shards = [shards[at] for at in places]
        first, sharers, consumer = 0, 1, worker * ranks + rank
        if lap.borrower:
            own = shards
        elif recipe.has_hook:
            shards = shards[rank::ranks] if recipe.selected is None else shards
            own = shards[worker::workers]
            if hook := recipe.shard_shuffle:
                own = shuffled_by(hook, urls, True, shards, own, derive(*key, "hook", rank, worker))
        elif len(shards) >= ranks * workers:
            own = shards[consumer :: ranks * workers]
        else:  # consumers that had to share a shard strode over it
            first, place = divmod(consumer, len(shards))
            own, sharers = [shards[place]], dealt(ranks * workers, place, len(shards))
        counts = source.counts if is_counted else [UNCOUNTED] * len(urls)
        return [Visit(shard, range(first, counts[shard], sharers), lap.number) for shard in own]

    @property
    def _began_alone(self) -> bool:
        state = self.state
        ranks, workers, _ = (*state.earlier, (state.ranks, len(state.received), 0))[0]
        return ranks * workers == 1

    @property
    def _is_spared_counting(self) -> bool:
        """Whether a lone consumer shuffled in lanes, since a count would have taken long."""
        catalog, plan = self.recipe.catalog, self.state.plan
        is_counted = catalog.has_counts or self.chain.made_by is not None
        if is_counted or (plan and plan.continues) or not self._began_alone:
            return False
        if catalog.sizes is None:
            return True
        if not catalog.is_compressed:
            return sum(catalog.sizes) > _QUICK_BYTES
        return not self.chain.epoch or sum(catalog.sizes) * _INFLATING_COST > _QUICK_BYTES

    @property
    def _rotates(self) -> bool:
        """Whether lanes started at a random item."""
        chain, epoch = self.chain, self.state.epoch
        if self.recipe.members:
            return bool(self.recipe.weights and epoch and not self.continues)
        drops_tail = chain.epoch or (chain.batcher and not chain.batcher.partial)
        return chain.shuffles_shards and (not self._began_alone or bool(drops_tail and epoch))


def _with_released_rows(recipe: Recipe) -> Recipe:
    """The same recipe, unless `pack` counts by itself in it, and so now cuts other blocks."""
    members = tuple((name, _with_released_rows(source)) for name, source in recipe.members)
    if any(new is not old for (_, new), (_, old) in zip(members, recipe.members, strict=True)):
        return replace(recipe, members=members)
    head = compile_recipe(recipe).head
    if not (head and head.least_items) or head.mark.count_file or head.mark.is_as_released:
        return recipe
    released = head.mark.as_released
    verbs = tuple(released if verb is head.mark else verb for verb in recipe.verbs)
    return replace(recipe, verbs=verbs)
