"""One consumer's pass through an epoch.

`open(end, lap, skip)` gives the output of the first `end` stages, less its first `skip` items.
A stage that can tell which inputs those came from passes the skip on, and the source seeks.
"""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
import webdataset as wds

from ..stages.collation import rows_of
from ..stages.columns import Columns
from ..stages.verbs import Batch, Compose, EachItem, Epoch, Repeat, Shuffle, Unbatch, is_strict
from . import batching, quotas
from .cursor import Cursor, Item, digest, recovered
from .fastpath import plan_fast_path
from .feeds import BlockFeed, Feed, ItemFeed, Opened
from .randomness import seed_globals, snapshot
from .recipe import name_of
from .schedule import Schedule
from .sharing import Lap
from .source import Source
from .tally import Tally
from .threads import Pool


class Run:
    def __init__(
        self,
        schedule: Schedule,
        *,
        threads: int = 1,
        depth: int = 2,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        self.schedule, self.recipe, self.layout = schedule, schedule.recipe, schedule.layout
        self.tally = Tally(warn, self.recipe.max_skips)
        self.fast = plan_fast_path(self.recipe)
        self._pool = Pool(threads, depth)
        self.source = Source(schedule, self.tally, self._pool)
        self.went_round = False  # whether a lap was used up, and not merely read ahead

    def __iter__(self) -> Iterator[Item]:
        try:
            for notice in self.schedule.check():
                self.tally.warn(notice)
            received = self.schedule.position.received
            skip = received[self.layout.worker] if received else 0
            items = (
                self._verified(skip)
                if skip and self.schedule.position.last
                else self._resumed(skip)
            )
            self.tally.forget_replay()
            quotas.count_planned_drops(self)
            needs_seeds = self.recipe.runs_user_code
            for step in count(skip):
                if needs_seeds:
                    self._seed_step(step)
                if (item := next(items, None)) is None:
                    return
                yield item
        finally:
            self.source.close()
            self._pool.close()

    def open(self, end: int, lap: Lap, skip: int) -> Opened:
        if skip and self._must_replay(end):
            feed = self.feed(end, self.open(end, lap, 0)[1])
            return feed.discard(skip), feed.rest()
        if end == 0:
            skipped, records = self.source.encoded(lap, skip)
            parsed: Iterator[Any] = (
                self.source.columns(records, lap, self.fast.parser, self.fast.batch)
                if self.fast
                else self.source.samples(records, lap)
            )
            return skipped, self.tally.timed("parse", parsed)
        place, stage = end - 1, self.recipe.stages[end - 1]
        if isinstance(stage, Batch):
            skipped, batches = batching.batched(self, stage, place, lap, skip)
            return skipped, self.tally.timed(name_of(stage), batches)
        if isinstance(stage, Epoch):
            return quotas.with_epoch(self, place, lap, skip)
        if isinstance(stage, Repeat):
            return quotas.repeated(self, stage, place, lap, skip)
        skipped, items = self.open(place, lap, skip)
        if self.is_columns(place):  # the fast path has taken this stage over
            return skipped, items
        return skipped, self.tally.timed(name_of(stage), self._through(stage, place, lap, items))

    def is_columns(self, end: int) -> bool:
        """Whether the first `end` stages give `Columns`, and not items."""
        return self.fast is not None and end <= self.fast.batcher_place

    def feed(self, end: int, items: Iterator[Any]) -> Feed:
        return BlockFeed(items, Columns.concat) if self.is_columns(end) else ItemFeed(items)

    def _verified(self, skip: int) -> Iterator[Item]:
        """Makes the last item once more, to see that the same samples were dropped before it."""
        items = self._resumed(skip - 1)
        self._seed_step(skip - 1)
        tag, _ = next(items, ([], None))
        if digest(tag) != self.schedule.position.last[self.layout.worker]:
            raise ValueError(
                "Can't resume exactly: other samples are dropped now than before the state was "
                "saved, through a random filter or a fault that has come or gone. Start an epoch "
                "afresh, with a new Loader and set_epoch."
            )
        return items

    def _resumed(self, skip: int) -> Iterator[Item]:
        before = snapshot()
        replays = before and any(map(self._must_replay, range(len(self.recipe.stages) + 1)))
        # One step is tried first, so that a long replay is seldom done twice.
        for steps in [1, skip] if replays and skip > 1 else [skip]:
            items = self._afresh(steps)
            if snapshot() != before:
                break
        else:
            return items
        # A replayed stage drew random numbers, so every stage must draw as it did the first time.
        items = self._afresh(0)
        for step in range(skip):
            self._seed_step(step)
            next(items, None)
        return items

    def _afresh(self, skip: int) -> Iterator[Item]:
        self.source.close()
        self.source = Source(self.schedule, self.tally, self._pool)
        self.tally.counts.clear()
        self.went_round = False
        return quotas.in_step(self, skip)

    def _seed_step(self, step: int) -> None:
        stint, layout = len(self.schedule.position.earlier), self.layout
        seed = self.schedule.sharing.seed(Lap(), "step", stint, layout.rank, layout.worker, step)
        seed_globals(seed)

    def _must_replay(self, end: int) -> bool:
        position = self.schedule.position
        may_have_dropped = position.dropped or not position.is_own
        if end == 0:
            return may_have_dropped and not is_strict(self.recipe.handler)
        stage = self.recipe.stages[end - 1]
        if isinstance(stage, EachItem):
            is_map = stage.name == "map"
            return (stage.may_drop and may_have_dropped) or (is_map and position.map_dropped)
        return isinstance(stage, (Shuffle, Compose, Unbatch))

    def _through(
        self,
        stage: EachItem | Shuffle | Compose | Unbatch,
        place: int,
        lap: Lap,
        items: Iterator[Item],
    ) -> Iterator[Item]:
        seed, layout, label = self.schedule.sharing.seed, self.layout, self.recipe.label(place)
        own_seed = seed(lap, label, layout.rank, layout.worker, getattr(stage, "seed", None))
        if isinstance(stage, EachItem):
            names = self.recipe.catalog.names
            return Cursor(stage, items, self.tally, names, (seed(lap, label), own_seed)).outputs()
        if isinstance(stage, Shuffle):
            initial = stage.initial or stage.size
            return wds.shuffle(stage.size, initial=initial, rng=random.Random(own_seed))(items)
        return _composed(stage, items) if isinstance(stage, Compose) else _unbatched(stage, items)


def _composed(stage: Compose, items: Iterator[Item]) -> Iterator[Item]:
    values = wds.DataPipeline().invoke(stage.stage, (value for _, value in items))
    for serial, value in enumerate(values):
        yield recovered(value, serial), value


def _unbatched(stage: Unbatch, items: Iterator[Item]) -> Iterator[Item]:
    serials, made = count(), stage.undoes
    for tag, batch in items:
        is_listed = made and made.collate is None
        values = batch if is_listed else list(rows_of(batch))
        if made and made.pad and len(values) == made.size and isinstance(tag, np.ndarray):
            values = values[: len(tag)]
        if getattr(tag, "shape", None) == (len(values), 4):
            yield from zip(tag.tolist(), values, strict=True)
        else:
            yield from ((recovered(value, next(serials)), value) for value in values)
