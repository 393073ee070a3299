"""One consumer's pass through an epoch.

`_open(end, lap, skip)` gives the output of the first `end` stages, less its first `skip` items.
A stage that can tell which inputs those came from passes the skip on, and the source seeks.
"""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from typing import Any

import webdataset as wds

from ..plan.order import UNCOUNTED
from ..plan.steps import ceil_div
from ..stages.collation import collate, rows_of, with_mask
from ..stages.columns import Columns
from ..stages.verbs import Batch, Compose, EachItem, Epoch, Repeat, Shuffle, Unbatch, is_strict
from .cursor import NO_ROWS, Cursor, Item, joined, recovered, rows_in
from .fastpath import plan_fast_path
from .feeds import BlockFeed, Feed, ItemFeed
from .randomness import seed_globals, snapshot
from .schedule import Schedule
from .sharing import Lap
from .source import Source
from .tally import Tally
from .threads import Pool

Opened = tuple[int, Iterator[Any]]  # how many items were skipped, and the others


class Run:
    def __init__(
        self,
        schedule: Schedule,
        *,
        threads: int = 1,
        depth: int = 2,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        self._schedule, self._recipe, self._layout = schedule, schedule.recipe, schedule.layout
        self._position, self._stages = schedule.position, schedule.recipe.stages
        self.tally = Tally(warn, self._recipe.max_skips)
        self._pool = Pool(threads, depth)
        self._source = Source(schedule, self.tally, self._pool)
        self._fast = plan_fast_path(self._recipe)

    def __iter__(self) -> Iterator[Item]:
        """Yields (origin, item)."""
        try:
            for notice in self._schedule.check():
                self.tally.warn(notice)
            received = self._position.received
            skip = received[self._layout.worker] if received else 0
            items = self._resumed(skip)
            self.tally.counts.clear()
            self._count_planned_drops()
            seeds = self._recipe.runs_user_code
            for step in count(skip):
                if seeds:
                    self._seed_step(step)
                if (item := next(items, None)) is None:
                    return
                yield item
        finally:
            self._source.close()
            self._pool.close()

    def _seed_step(self, step: int) -> None:
        layout, stint = self._layout, len(self._position.earlier)
        seed_globals(
            self._schedule.sharing.seed(Lap(), "step", stint, layout.rank, layout.worker, step)
        )

    def _resumed(self, skip: int) -> Iterator[Item]:
        before = snapshot()
        # One step is tried first, so that a long replay is not done twice.
        for steps in sorted({min(skip, 1), skip}):
            self._source.close()
            self._source = Source(self._schedule, self.tally, self._pool)
            self.tally.counts.clear()
            _, items = self._output(steps)
            if snapshot() != before:
                break
        else:
            return items
        # A replayed stage drew random numbers, so every stage must draw as it did the first time.
        self._source.close()
        self._source = Source(self._schedule, self.tally, self._pool)
        _, items = self._output(0)
        for step in range(skip):
            self._seed_step(step)
            next(items, None)
        return items

    def _output(self, skip: int) -> Opened:
        end, quota = len(self._stages), self._schedule.quota()
        if quota is None:
            return self._open(end, Lap(), skip)
        return self._exactly(quota, end, Lap(), skip, is_epoch=False)

    def _open(self, end: int, lap: Lap, skip: int) -> Opened:
        if skip and self._must_replay(end):
            feed = self._feed(end, self._open(end, lap, 0)[1])
            return feed.discard(skip), feed.rest()
        if end == 0:
            skipped, records = self._source.encoded(lap, skip)
            if self._fast:
                parsed: Iterator[Any] = self._source.columns(
                    records, lap, self._fast.parser, self._fast.batch
                )
            else:
                parsed = self._source.samples(records, lap)
            return skipped, self.tally.timed("parse", parsed)
        place, stage = end - 1, self._stages[end - 1]
        if isinstance(stage, Batch):
            skipped, batches = self._batched(stage, place, lap, skip)
            return skipped, self.tally.timed("batched", batches)
        if isinstance(stage, Epoch):
            quota = self._schedule.epoch_quota(place, self._layout.worker)
            return self._exactly(quota, place, lap, skip, is_epoch=True)
        if isinstance(stage, Repeat):
            return self._repeated(stage, place, lap, skip)
        skipped, items = self._open(place, lap, skip)
        if self._is_columns(place):  # the fast path has taken this stage over
            return skipped, items
        name = getattr(stage, "name", type(stage).__name__.lower())
        return skipped, self.tally.timed(name, self._through(stage, place, lap, items))

    def _must_replay(self, end: int) -> bool:
        position = self._position
        may_have_dropped = position.dropped or not position.is_own
        if end == 0:
            return may_have_dropped and not is_strict(self._recipe.handler)
        stage = self._stages[end - 1]
        if isinstance(stage, EachItem):
            return (stage.may_drop and may_have_dropped) or (
                stage.name == "map" and position.dropped
            )
        return isinstance(stage, (Shuffle, Compose, Unbatch))

    def _is_columns(self, end: int) -> bool:
        return self._fast is not None and end <= self._fast.batcher_place

    def _feed(self, end: int, items: Iterator[Any]) -> Feed:
        return BlockFeed(items, Columns.concat) if self._is_columns(end) else ItemFeed(items)

    def _through(
        self,
        stage: EachItem | Shuffle | Compose | Unbatch,
        place: int,
        lap: Lap,
        items: Iterator[Item],
    ) -> Iterator[Item]:
        seed = self._schedule.sharing.seed
        own_seed = seed(
            lap, place, self._layout.rank, self._layout.worker, getattr(stage, "seed", None)
        )
        if isinstance(stage, EachItem):
            names = self._recipe.catalog.names
            return Cursor(stage, items, self.tally, names, (seed(lap, place), own_seed)).outputs()
        if isinstance(stage, Shuffle):
            initial = stage.initial or stage.size
            return wds.shuffle(stage.size, initial=initial, rng=random.Random(own_seed))(items)
        return _composed(stage, items) if isinstance(stage, Compose) else _unbatched(stage, items)

    def _laps(
        self, laps: Iterable[Lap], open_lap: Callable[[Lap, int], Opened], skip: int
    ) -> Opened:
        """Laps one after another. Those that are skipped whole are never read."""
        laps, skipped, first = iter(laps), 0, iter(())
        while skipped < skip and (lap := next(laps, None)) is not None:
            more, first = open_lap(lap, skip - skipped)
            skipped += more
        return skipped, chain(first, chain.from_iterable(open_lap(lap, 0)[1] for lap in laps))

    def _cycle(self, end: int, lap: Lap, first: int, skip: int) -> Opened:
        laps = (_round(lap, end, number) for number in count(first))
        return self._laps(laps, lambda lap, skip: self._not_empty(end, lap, skip), skip)

    def _not_empty(self, end: int, lap: Lap, skip: int) -> Opened:
        for attempt in (lap, lap._replace(borrows=True)):
            skipped, items = self._open(end, attempt, skip)
            if skipped:
                return skipped, items
            if (first := next(items, None)) is not None:
                return 0, chain([first], items)
        raise ValueError(
            "Can't repeat an empty stream, as repeat, with_epoch or equal steps would need: the "
            "shards hold no records, the stages drop them all, or they don't fill one batch."
        )

    def _repeated(self, stage: Repeat, place: int, lap: Lap, skip: int) -> Opened:
        if stage.times is None:
            return self._cycle(place, lap, 0, skip)
        folds = self._schedule.folds_repeat
        laps = (_round(lap, place, n)._replace(part=n * folds) for n in range(stage.times))
        skipped, items = self._laps(laps, lambda lap, skip: self._open(place, lap, skip), skip)

        def checked() -> Iterator[Any]:
            if (first := next(items, None)) is not None:
                yield from chain([first], items)
            elif not skipped:
                self._not_empty(place, lap, 0)  # an empty share is fine, an empty dataset is not

        return skipped, checked()

    def _supply(self, end: int, lap: Lap, skip: int) -> tuple[Feed, Feed]:
        """A worker's own items, and the repeats that follow them."""
        skipped, own = self._open(end, lap, skip)
        # Rounds count from a high number, to stay apart from those of a `repeat` at this place.
        _, spare = self._cycle(end, lap, 1 << 32, skip - skipped)
        return self._feed(end, own), self._feed(end, spare)

    def _exactly(self, quota: int, end: int, lap: Lap, skip: int, *, is_epoch: bool) -> Opened:
        skip = min(skip, quota)
        own, spare = self._supply(end, lap, skip)
        schedule, counts, columns = self._schedule, self.tally.counts, self._is_columns(end)
        batcher_place = schedule.batcher_place
        is_padded = (
            batcher_place is not None and batcher_place < end and schedule.pad_quota() is not None
        )
        is_padded = is_padded and getattr(self._recipe.batcher, "pad", False)

        def items() -> Iterator[Any]:
            left = quota - skip
            while left:
                wanted = min(left, schedule.batch) if columns else 1
                if not len(rows := own.take(wanted)):
                    if is_padded:
                        raise ValueError(
                            "A stage after batched(pad=True) dropped a whole batch, and a repeat "
                            "would be counted twice. Drop samples before batching."
                        )
                    rows = spare.take(wanted)
                    counts["repeats"] += len(rows) if columns else rows_in(rows[0][0])
                    if not is_epoch:
                        rows = [self._filler(rows[0], quota - left, quota)]
                left -= len(rows)
                yield rows if columns else rows[0]
            if len(own.take(1)):
                self._cut_short(
                    quota
                    if batcher_place is None or end <= batcher_place
                    else quota * schedule.batch,
                    is_epoch,
                )

        return skip, items()

    def _filler(self, item: Item, step: int, quota: int) -> Item:
        schedule, layout = self._schedule, self._layout
        is_planned = not self._recipe.batcher and schedule.is_equal_by_counts(layout.ranks)
        if is_planned and step >= schedule.cut.size(layout.rank, layout.worker):
            self.tally.warn(
                f"{schedule.cut.records} records don't divide among {layout.ranks} ranks, so this "
                "rank repeats one. For exact results, use batched(n, pad=True)."
            )
            self.tally.counts["evened"] += 1
            return NO_ROWS, item[1]
        self._warn_of_repeats(quota * schedule.batch)
        return item

    def _warn_of_repeats(self, rows: int) -> None:
        if self.tally.counts["repeats"] > rows / 100:
            self.tally.warn(
                "Over 1% of a worker's samples are repeats: it ran short, through a filter, "
                "skipped records or uneven shards, and the ranks must stay in step. To avoid "
                "repeats, use batched(n, pad=True), a smaller with_epoch or equal_steps=False."
            )

    def _cut_short(self, used: int, is_epoch: bool) -> None:
        """Accounts for records that are left when the quota has been met."""
        recipe, counts = self._recipe, self.tally.counts
        if recipe.first(Repeat) and self._source.completed_a_lap and is_epoch:
            return
        counts["cut_short"] += is_epoch
        if self._source.share is not None:
            counts["dropped"] += max(
                self._source.share - used - counts["filtered"] - counts["skips"], 0
            )
        if is_epoch and not (recipe.shuffles_shards or recipe.shard_shuffle):
            self.tally.warn(
                "with_epoch cuts the data short and the shards are not shuffled, so every epoch "
                "sees the same records. Add .shuffle(n), or pass shardshuffle=True."
            )
        elif not is_epoch and getattr(recipe.batcher, "partial", True):
            self.tally.warn(
                "The shards are uneven, so equal steps leave some records unread. Split by "
                'records (split_by="auto", with no hook), or pass equal_steps=False.'
            )

    def _count_planned_drops(self) -> None:
        layout, schedule = self._layout, self._schedule
        if schedule.is_equal_by_counts(layout.ranks):
            if schedule.cut.dropped and not schedule.cut.steps(0):
                self.tally.warn(
                    f"{schedule.cut.records} records don't fill one batch on each of "
                    f"{layout.ranks} ranks, so partial=False leaves no steps. Use pad=True."
                )
            if self._recipe.by_records and not (layout.rank or layout.worker):
                self.tally.counts["dropped"] += schedule.cut.dropped

    def _batched(self, stage: Batch, place: int, lap: Lap, skip: int) -> Opened:
        schedule = self._schedule
        if place == schedule.batcher_place:
            if stage.pad and (quota := schedule.pad_quota()) is not None:
                return self._padded_quota(stage, place, lap, min(skip, quota), quota)
            if schedule.is_equal_by_counts(self._layout.ranks):
                return self._filled_quota(stage, place, lap, skip)
        rows, items = self._open(place, lap, skip * stage.size)
        feed = self._feed(place, items)

        def batches() -> Iterator[Item]:
            while len(rows := feed.take(stage.size)):
                if stage.partial or len(rows) == stage.size:
                    yield self._batch(stage, rows, len(rows))
                else:
                    self.tally.counts["dropped"] += len(rows)

        return ceil_div(rows, stage.size) if stage.partial else rows // stage.size, batches()

    def _filled_quota(self, stage: Batch, place: int, lap: Lap, skip: int) -> Opened:
        cut, consumer = self._schedule.cut, (self._layout.rank, self._layout.worker)
        quota, total = cut.quota(*consumer), cut.size(*consumer)
        skip = min(skip, quota)
        own, spare = self._supply(place, lap, cut.taken(*consumer, skip))

        def batches() -> Iterator[Item]:
            for number in range(skip, quota):
                size = stage.size
                if number == quota - 1 or cut.workers == 1 and number == quota - 2:
                    size = cut.taken(*consumer, number + 1) - cut.taken(*consumer, number)
                rows = own.take(size)
                if lack := size - len(rows):
                    rows = rows + spare.take(lack)
                    self.tally.counts["repeats"] += lack
                    self._warn_of_repeats(total)
                yield self._batch(stage, rows, size)
            if len(own.take(1)):
                self._cut_short(total, is_epoch=False)

        return skip, batches()

    def _padded_quota(self, stage: Batch, place: int, lap: Lap, skip: int, quota: int) -> Opened:
        own = self._feed(place, self._open(place, lap, skip * stage.size)[1])

        def batches() -> Iterator[Item]:
            stand_in = None
            for _ in range(skip, quota):
                if len(rows := own.take(stage.size)):
                    yield self._batch(stage, rows, len(rows))
                    continue
                if stand_in is None:
                    counts = self.tally.counts.copy()
                    stand_in = self._feed(place, self._not_empty(place, lap, 0)[1]).take(1)
                    self.tally.counts = counts  # it is no part of the epoch
                yield self._batch(stage, stand_in, 0)
            if len(own.take(1)):
                raise ValueError(
                    "The steps are used up but records remain, and pad=True never drops any. Raise "
                    'with_epoch\'s count, or split by records (split_by="auto", with no hook).'
                )

        return skip, batches()

    def _batch(self, stage: Batch, rows: Any, real: int) -> Item:
        if stage.pad and len(rows) < stage.size:
            rows = rows + rows[-1:] * (stage.size - len(rows))
        if isinstance(rows, Columns):
            assert self._fast
            tag, batch = (
                rows.places[:real],
                self._fast.finish(rows.batch(self._recipe.catalog.names)),
            )
        else:
            tag, batch = joined([tag for tag, _ in rows[:real]]), [value for _, value in rows]
            if stage.collate:
                batch = stage.collate(batch)
        if not stage.pad:
            return tag, batch
        self.tally.counts["padded"] += stage.size - real
        return tag, with_mask(batch, real, stage.size, listed=stage.collate is None)


def _round(lap: Lap, place: int, number: int) -> Lap:
    return lap._replace(path=(*lap.path, (place, number))) if number else lap


def _composed(stage: Compose, items: Iterator[Item]) -> Iterator[Item]:
    values = wds.DataPipeline().invoke(stage.stage, (value for _, value in items))
    for serial, value in enumerate(values):
        yield recovered(value, serial), value


def _unbatched(stage: Unbatch, items: Iterator[Item]) -> Iterator[Item]:
    serials = count()
    for tag, batch in items:
        values = batch if stage.listed else list(rows_of(batch))
        if getattr(tag, "shape", None) == (len(values), 4):
            yield from zip(tag.tolist(), values, strict=True)
        else:
            yield from ((recovered(value, next(serials)), value) for value in values)
