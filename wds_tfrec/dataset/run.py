"""One consumer's pass through an epoch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from itertools import count

import numpy as np

from ..errors import printable
from ..plan.position import Lap
from ..plan.runs import visits_of
from ..plan.seeds import derive
from ..stages.origins import (
    NO_ROWS,
    SHARD,
    SIZE,
    Item,
    Origin,
    as_rows,
    digest,
    repeats_in,
    rows_in,
)
from ..stages.randomness import seed_globals, snapshot
from ..stages.tally import Tally
from ..stages.threads import Pool
from ..verbs.base import Consumer
from .ordering import OrderedStream
from .records import RecordSupply
from .schedule import Schedule
from .streams import build


class Run:
    """Builds the nodes of a schedule, opens them at its position, and settles the counters."""

    def __init__(
        self,
        schedule: Schedule,
        *,
        threads: int = 1,
        depth: int = 2,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        self._schedule, self._layout = schedule, schedule.layout
        self.tally = Tally(warn, schedule.recipe.max_skips)
        self._pool = Pool(threads, depth)
        self._sources: list[OrderedStream] = []

    def __iter__(self) -> Iterator[Item]:
        schedule, counts = self._schedule, self.tally.counts
        try:
            for notice in schedule.check():
                self.tally.warn(notice)
            received = schedule.position.received
            skip = received[self._layout.worker] if received else 0
            items = self._verified(skip) if skip and schedule.position.last else self._resumed(skip)
            # What a resume passed over is not this pass's work, but a loss there shifts all after.
            settled = skip * schedule.program.batch + self._removed()
            has_lost = counts["skips"] + counts["removed"]
            counts.clear()
            counts["lost_in_replay"] = has_lost
            settled -= self._count_dropped_tail()
            self._count_stretch()
            has_contents = bool(schedule.program.row_tokens or schedule.recipe.members)
            needs_seeds = schedule.program.runs_user_code
            for step in count(skip):
                if needs_seeds:
                    self._seed_step(step)
                if (item := next(items, None)) is None:
                    break
                repeats = repeats_in(item[0])
                counts["repeats"] += repeats
                settled += rows_in(item[0]) - repeats
                if has_contents:
                    self._count_contents(item[0])
                self._consumer.progress += 1
                yield item
            if counts["cut_short"]:
                for source, sharing in zip(self._sources, schedule.sharings, strict=True):
                    source.warn_of_a_cut(int((settled + self._removed()) * sharing.share))
            self._count_unread(settled + self._removed())
            if not (skip or counts["records"] or counts["skips"]):
                self._warn_if_empty()
        finally:
            self.close_sources()
            self._pool.close()

    def _opened(self, skip: int) -> Iterator[Item]:
        self.close_sources()
        self.tally.counts.clear()
        schedule = self._schedule
        names, position = schedule.recipe.catalog.names, schedule.position
        self._consumer = Consumer(
            self._layout, position, names, self._seed_for, self.tally, self._pool
        )
        stream, self._sources = build(schedule, self._consumer)
        return stream.open(Lap(), skip)[1]

    def _seed_for(self, lap: Lap, *purpose: object) -> int:
        schedule = self._schedule
        return derive(schedule.recipe.seed, schedule.position.epoch, lap.path, *purpose)

    def _verified(self, skip: int) -> Iterator[Item]:
        """Makes the last item once more, to see that the replay has led to the same one."""
        items = self._resumed(skip - 1)
        self._seed_step(skip - 1)
        origin, _ = next(items, (NO_ROWS, None))
        if digest(origin) != self._schedule.position.last[self._layout.worker]:
            raise ValueError(
                "Can't resume exactly: other samples are dropped now than before the state was "
                "saved, or they come in another order, through an unseeded stage or a fault that "
                "has come or gone. Start an epoch afresh, with a new Loader and set_epoch."
            )
        return items

    def _resumed(self, skip: int) -> Iterator[Item]:
        before = snapshot()
        # One step is tried first, so that a long replay is seldom done twice.
        items = self._opened(min(skip, 1) if before and self._may_replay else skip)
        if skip > 1 and before and self._may_replay and snapshot() == before:
            items = self._opened(skip)
        if snapshot() == before:
            return items
        # A replayed stage drew random numbers, so every stage must draw as it did the first time.
        items = self._opened(0)
        for step in range(skip):
            self._seed_step(step)
            next(items, None)
            self._consumer.progress += 1
        return items

    @property
    def _may_replay(self) -> bool:
        position = self._schedule.position
        return self._schedule.program.reorders or position.may_have_dropped or position.map_dropped

    def _seed_step(self, step: int) -> None:
        earlier, layout = len(self._schedule.position.earlier), self._layout
        seed_globals(self._seed_for(Lap(), "step", earlier, layout.rank, layout.worker, step))

    def _removed(self) -> int:
        return sum(self.tally.counts[reason] for reason in ("filtered", "lost", "dropped"))

    def _count_dropped_tail(self) -> int:
        """The first consumer reports the records that `partial=False` gives to no rank."""
        schedule, program, layout = self._schedule, self._schedule.program, self._layout
        if not schedule.is_equal_by_counts(layout.ranks):
            return 0
        partition = schedule.partition
        if partition.dropped and not partition.steps(0):
            self.tally.warn(
                f"{partition.records} records don't fill one batch on each of {layout.ranks} "
                "ranks, so partial=False leaves no steps. Use pad=True."
            )
        if layout.rank or layout.worker or not (partition.dropped and schedule.recipe.by_records):
            return 0
        supply, size = self._sources[0].supply, schedule.stretch
        if isinstance(supply, RecordSupply) and not (program.shuffles_shards or program.members):
            # Or the same tail would hide a wrong count for ever.
            tail = schedule.sharings[0].line(Lap())(max(size - partition.dropped, 0), size)
            supply.check_ends(visits_of(tail))
        times = program.repeat.times if program.repeat and program.repeat.times else 1
        self.tally.counts["dropped"] += partition.dropped * times // program.rounds
        return partition.dropped * times // program.rounds

    def _count_stretch(self) -> None:
        """The first consumer reports how far a short epoch is from the passes that were written."""
        schedule, layout, times = self._schedule, self._layout, self._schedule.written_times
        is_first = not (layout.rank or layout.worker)
        if is_first and schedule.continues and schedule.recipe.weights is None:
            surplus = schedule.total * (times or 1) - schedule.trail.delivered - schedule.stretch
            repeats = max(-surplus, 0) if times else 0
            self.tally.counts.update(dropped=max(surplus, 0), repeats=repeats)

    def _count_contents(self, origin: Origin) -> None:
        """What a delivered item holds of each source, and of real tokens."""
        rows, counts = as_rows(origin), self.tally.counts
        if slots := self._schedule.program.row_tokens:
            counts["tokens"] += int(rows[:, SIZE].sum())
            counts["slots"] += slots * len(rows)
        if self._schedule.recipe.members:
            sources = self._schedule.sources_of(rows[:, SHARD])
            for source, items in enumerate(np.bincount(sources).tolist()):
                counts[f"source {source}"] += items

    def _count_unread(self, settled: int) -> None:
        """The rest of the share, if a quota or a handler has ended the stream before it."""
        counts = self.tally.counts
        has_stopped = counts["stopped"] or self._consumer.stopped
        if counts["cut"] or has_stopped:
            unread = max((self._schedule.planned_rows() or 0) - settled, 0)
            counts["lost" if has_stopped else "dropped"] += unread

    def _warn_if_empty(self) -> None:
        """This consumer has read nothing, which is normal where others have."""
        schedule = self._schedule
        if not schedule.total if schedule.is_counted else self._layout.consumers == 1:
            catalog = schedule.recipe.catalog
            cause = f"its shards, such as {printable(catalog.names[0])}, are empty"
            if catalog.subset or schedule.program.head:
                cause += ", or a slice or a counted verb leaves nothing of them"
            self.tally.warn(f"The dataset has no records: {cause}.")

    def close_sources(self) -> None:
        for source in self._sources:
            source.supply.close()
