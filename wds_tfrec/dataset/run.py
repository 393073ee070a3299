"""One consumer's pass through an epoch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from threading import Event

import numpy as np

from ..engine.budget import DEFAULT_BYTES, Budget
from ..engine.executor import Executor
from ..plan.passes import Pass
from ..plan.runs import visits_of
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
from ..stages.randomness import seed_globals
from ..stages.surroundings import inner_epoch
from ..stages.tally import Tally
from ..verbs.streams import Consumer, ReplayDrewError
from .mixing import sources_of_mix
from .ordering import OrderedStream
from .promises import check_steps
from .records import RecordSupply
from .schedule import Schedule
from .streams import build


def budget_of(schedule: Schedule, prefetch_bytes: float | None) -> Budget:
    """Of one of a rank's workers."""
    programs = [schedule.program, *(source.program for source in schedule.sources)]
    nbytes = (prefetch_bytes or DEFAULT_BYTES) / schedule.layout.workers
    if prefetch_bytes is None:
        limits = [each.window.max_bytes for each in programs if each.window]
        nbytes = min([nbytes, *filter(None, limits)])
    budget = Budget.of(nbytes)
    late_decoders = sum(step.verb.decodes_pictures for step in schedule.program.steps)
    return budget._replace(filled=budget.filled / (1 + late_decoders))


class Run:
    """Builds the nodes of a schedule, opens them at its position, and settles the counters."""

    def __init__(
        self,
        schedule: Schedule,
        *,
        threads: int = 1,
        depth: int = 2,
        prefetch_bytes: float | None = None,
        arrays: str = "torch",
        is_urgent: Event | None = None,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        self.schedule, self._layout = schedule, schedule.layout
        self.tally = Tally(warn, schedule.recipe.max_skips)
        self._executor = Executor(threads, depth, is_urgent)
        self.budget = budget_of(schedule, prefetch_bytes)
        program = schedule.program
        self._makes_tensors = (
            arrays == "torch" or program.runs_user_code or not program.collates_last
        )
        self._sources: list[OrderedStream] = []

    def __iter__(self) -> Iterator[Item]:
        schedule, counts = self.schedule, self.tally.counts
        try:
            check_steps(schedule)
            received = schedule.state.received
            skip = received[self._layout.worker] if received else 0
            items = self._verified(skip) if skip and schedule.state.last else self._resumed(skip)
            # What a resume passed over is not this pass's work.
            settled = skip * schedule.program.batch + self._removed()
            counts.clear()
            if not (self._layout.rank or self._layout.worker):  # it reports for the whole job
                self._count_dropped_tail()
                self._count_stretch()
                self._count_filtered()
            settled -= counts["dropped"]  # which is no part of this consumer's share
            has_contents = bool(schedule.program.row_tokens or schedule.recipe.members)
            needs_seeds = schedule.program.runs_user_code
            for step in count(skip):
                if needs_seeds:
                    seed_globals(schedule.seed_of_step(step))
                if (item := next(items, None)) is None:
                    break
                if repeats := repeats_in(item[0]):
                    counts["repeats"] += repeats
                settled += rows_in(item[0]) - repeats
                if has_contents:
                    self._count_contents(item[0])
                self._consumer.progress += 1
                yield item
            if counts["cut_short"]:
                for source, weight in zip(self._sources, schedule.weights, strict=True):
                    source.check_cut((settled + self._removed()) * weight // sum(schedule.weights))
            self._count_unread(settled + self._removed())
        finally:
            self.close_sources()
            self._executor.close()

    def _opened(self, skip: int) -> Iterator[Item]:
        self.close_sources()
        self.tally.counts.clear()
        schedule, state = self.schedule, self.schedule.state
        self._consumer = Consumer(
            self._layout,
            schedule.recipe.catalog.names,
            schedule.seed_for,
            self.tally,
            self._executor,
            self.budget,
            makes_tensors=self._makes_tensors,
            inner_epoch=inner_epoch(state),
            is_resume=any(state.received),
            is_masked=schedule.program.draft.carries_mask,
            may_stop=not schedule.recipe.grouped,
            replayed=state.closed_up,
            sources=sources_of_mix(schedule),
        )
        stream, self._sources = build(schedule, self._consumer)
        skipped, items = stream.open(Pass(), skip)
        if skipped < skip:
            raise ValueError(
                f"Can't resume from this state: a worker has delivered {skip} steps in it, and "
                f"the epoch has only {skipped} for that worker."
            )
        return items

    def _verified(self, skip: int) -> Iterator[Item]:
        """Makes the last item once more, to see that the replay has led to the same one."""
        items = self._resumed(skip - 1)
        seed_globals(self.schedule.seed_of_step(skip - 1))
        origin, _ = next(items, (NO_ROWS, None))
        if digest(origin) != self.schedule.state.last[self._layout.worker]:
            raise ValueError(
                "Can't resume exactly: other samples are dropped now than before the state was "
                "saved, or they come in another order, through an unseeded stage or a fault that "
                "has come or gone. Start an epoch afresh, with a new Loader and set_epoch."
            )
        return items

    def _resumed(self, skip: int) -> Iterator[Item]:
        with suppress(ReplayDrewError):
            return self._opened(skip)
        # Every stage must then draw as it did the first time.
        items = self._opened(0)
        for step in range(skip):
            seed_globals(self.schedule.seed_of_step(step))
            next(items, None)
            self._consumer.progress += 1
        return items

    def _removed(self) -> int:
        return sum(self.tally.counts[reason] for reason in ("filtered", "lost", "dropped"))

    def _count_dropped_tail(self) -> None:
        """The records that `partial=False` gives to no rank."""
        schedule, program = self.schedule, self.schedule.program
        if not (dropped := schedule.dropped):
            return
        supply, source = self._sources[0].supply, schedule.sources[0]
        if isinstance(supply, RecordSupply) and not (source.shuffles or program.members):
            # Or the same tail would hide a wrong count for ever.
            tail = source.line(schedule.orders[0], max(source.size - dropped, 0), source.size)
            supply.check_ends(visits_of(tail))
        self.tally.counts["dropped"] += dropped

    def _count_stretch(self) -> None:
        """How far a short epoch is from the passes that were written."""
        schedule, times = self.schedule, self.schedule.program.times
        if schedule.program.continues and schedule.recipe.weights is None:
            taken = schedule.start.items + schedule.partition.records
            surplus = schedule.total * (times or 1) - taken
            repeats = max(-surplus, 0) if times else 0
            self.tally.counts.update(dropped=max(surplus, 0), repeats=repeats)

    def _count_filtered(self) -> None:
        """What a counted filter keeps out of whole passes."""
        schedule, program = self.schedule, self.schedule.program
        is_filter = program.head and all(step.verb.is_one_by_one for step in program.head.steps)
        if is_filter and program.times and not (program.quota or schedule.state.is_within_epoch):
            [source] = schedule.sources
            self.tally.counts["counted_filtered"] = (source.records - source.size) * program.times

    def _count_contents(self, origin: Origin) -> None:
        """What a delivered item holds of each source, and of real tokens."""
        rows, counts = as_rows(origin), self.tally.counts
        if slots := self.schedule.program.row_tokens:
            counts["tokens"] += sum(rows[:, SIZE].tolist())
            counts["slots"] += slots * len(rows)
        if self.schedule.recipe.members:
            sources = self.schedule.sources_of(rows[:, SHARD])
            for source, items in enumerate(np.bincount(sources).tolist()):
                counts[f"source {source}"] += items

    def _count_unread(self, settled: int) -> None:
        """The rest of the share, if a quota or a handler has ended the stream before it."""
        schedule, counts, has_stopped = self.schedule, self.tally.counts, self._consumer.stopped
        if (counts["cut"] or has_stopped) and not schedule.program.is_endless:
            program = schedule.program
            passes = (program.times or 1) if program.goes_by_passes else 1
            rows = sum(schedule.share(Pass(number)).size or 0 for number in range(passes))
            counts["lost" if has_stopped else "dropped"] += max(rows - settled, 0)

    def close_sources(self) -> None:
        for source in self._sources:
            source.close()
