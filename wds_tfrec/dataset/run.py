"""One consumer's pass through an epoch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from itertools import count

from ..errors import printable
from ..plan.position import Lap
from ..stages.origins import NO_ROWS, Item, digest, repeats_in, rows_in
from ..stages.randomness import seed_globals, snapshot
from ..stages.tally import Tally
from ..stages.threads import Pool
from ..verbs.base import Consumer, Node, Stream
from .schedule import Schedule
from .source import Source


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
        self._sources: list[Source] = []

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
            needs_seeds = schedule.program.runs_user_code
            for step in count(skip):
                if needs_seeds:
                    self._seed_step(step)
                if (item := next(items, None)) is None:
                    break
                repeats = repeats_in(item[0])
                counts["repeats"] += repeats
                settled += rows_in(item[0]) - repeats
                self._consumer.progress += 1
                yield item
            self._count_unread(settled + self._removed())
            if not (skip or counts["records"] or counts["skips"]):
                self._warn_if_empty()
        finally:
            self._close_sources()
            self._pool.close()

    def _opened(self, skip: int) -> Iterator[Item]:
        self._close_sources()
        self.tally.counts.clear()
        schedule = self._schedule
        names, seed_for = schedule.recipe.catalog.names, schedule.sharing.seed_for
        consumer = Consumer(
            self._layout, schedule.position, names, seed_for, self.tally, self._pool
        )
        source = Source(schedule, consumer)
        self._sources.append(source)
        self._consumer = consumer
        stream: Stream = source
        for verb, label, gives_columns, carries_mask in schedule.steps(self._layout.worker):
            stream = Node(verb, label, stream, consumer, gives_columns, carries_mask)
        return stream.open(Lap(), skip)[1]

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
        seed_for = self._schedule.sharing.seed_for
        seed_globals(seed_for(Lap(), "step", earlier, layout.rank, layout.worker, step))

    def _removed(self) -> int:
        return sum(self.tally.counts[reason] for reason in ("filtered", "lost", "dropped"))

    def _count_dropped_tail(self) -> int:
        """The first consumer reports the records that `partial=False` gives to no rank."""
        schedule, program, layout = self._schedule, self._schedule.program, self._layout
        if not schedule.is_equal_by_counts(layout.ranks):
            return 0
        partition = schedule.sharing.partition
        if partition.dropped and not partition.steps(0):
            self.tally.warn(
                f"{partition.records} records don't fill one batch on each of {layout.ranks} "
                "ranks, so partial=False leaves no steps. Use pad=True."
            )
        if layout.rank or layout.worker or not (partition.dropped and schedule.recipe.by_records):
            return 0
        if not program.shuffles_shards:  # or the same tail would hide a wrong count for ever
            line = schedule.sharing.line(Lap())
            tail = line.between(max(line.records - partition.dropped, 0), line.records)
            self._sources[0].records.check_ends(tail)
        times = program.repeat.times if program.repeat and program.repeat.times else 1
        self.tally.counts["dropped"] += partition.dropped * times // program.rounds
        return partition.dropped * times // program.rounds

    def _count_unread(self, settled: int) -> None:
        """The rest of the share, if a quota or a handler has ended the stream before it."""
        counts = self.tally.counts
        has_stopped = counts["stopped"] or self._consumer.stopped
        if counts["cut"] or has_stopped:
            unread = max((self._schedule.planned_rows() or 0) - settled, 0)
            counts["lost" if has_stopped else "dropped"] += unread

    def _warn_if_empty(self) -> None:
        """This consumer has read nothing, which is normal where others have."""
        counts = self._schedule.counts
        if self._layout.consumers == 1 if counts is None else not counts.any():
            first = printable(self._schedule.recipe.catalog.names[0])
            self.tally.warn(f"The dataset has no records: its shards, such as {first}, are empty.")

    def _close_sources(self) -> None:
        while self._sources:
            self._sources.pop().records.close()
