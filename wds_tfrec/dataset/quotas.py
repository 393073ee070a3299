"""Going over the data again: to repeat it, or to bring a worker to its quota of items."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count
from typing import TYPE_CHECKING, Any

from ..stages.verbs import Repeat
from .cursor import NO_ROWS, Item, rows_in
from .feeds import Feed, Opened
from .sharing import Lap

if TYPE_CHECKING:
    from .run import Run


def repeated(run: Run, stage: Repeat, place: int, lap: Lap, skip: int) -> Opened:
    if stage.times is None:
        return _cycle(run, place, lap, 0, skip)
    folds = run.schedule.folds_repeat
    laps = (_again(run, place, lap, n)._replace(part=n * folds) for n in range(stage.times))
    skipped, items = _in_a_row(laps, lambda lap, skip: run.open(place, lap, skip), skip)

    def checked() -> Iterator[Any]:
        if (first := next(items, None)) is not None:
            yield from chain([first], items)
        elif not skipped:
            stand_in(run, place, lap)  # an empty share is fine, but an empty dataset raises

    return skipped, checked()


def with_epoch(run: Run, place: int, lap: Lap, skip: int) -> Opened:
    schedule, recipe, counts = run.schedule, run.recipe, run.tally.counts
    quota = schedule.epoch_quota(place, run.layout.worker)
    skip = min(skip, quota)
    own, spare = supply(run, place, lap, skip)
    is_columns = run.is_columns(place)

    def items() -> Iterator[Any]:
        left = quota - skip
        while left:
            wanted = min(left, schedule.batch) if is_columns else 1
            if not len(rows := own.take(wanted)):
                _refuse_to_repeat_padded(run, place)
                rows = spare.take(wanted)
                repeats = len(rows) if is_columns else rows_in(rows[0][0])
                # Filling up is what with_epoch is for; only losses make it worth a warning.
                has_lost = counts["filtered"] or counts["skips"]
                count_repeats(
                    run, repeats, quota * schedule.rows_per_item(place) if has_lost else None
                )
            left -= len(rows)
            yield rows if is_columns else rows[0]
        is_repeated = any(isinstance(stage, Repeat) for stage in recipe.stages[:place])
        if (is_repeated and run.went_round) or not len(own.take(1)):
            return
        unread = _unread(run, quota * schedule.rows_per_item(place))
        if is_repeated and run.went_round and not unread:  # the quota ended just where a lap did
            return
        counts.update(cut_short=1, dropped=unread)
        if not (recipe.shuffles_shards or recipe.shard_shuffle):
            run.tally.warn(
                "with_epoch cuts the data short and the shards are not shuffled, so every epoch "
                "sees the same records. Add .shuffle(n), or pass shardshuffle=True."
            )

    return skip, items()


def in_step(run: Run, skip: int) -> Iterator[Item]:
    """The output of the whole chain, with as many items as every other rank's."""
    schedule, layout, end = run.schedule, run.layout, len(run.recipe.stages)
    if (quota := schedule.quota()) is None:
        return run.open(end, Lap(), skip)[1]
    own, spare = supply(run, end, Lap(), min(skip, quota))
    # Without batches, the plan itself leaves some ranks one record short.
    evens_out = not run.recipe.batcher and schedule.is_equal_by_counts(layout.ranks)
    planned = schedule.cut.size(layout.rank, layout.worker) if evens_out else quota

    def items() -> Iterator[Item]:
        for step in range(skip, quota):
            if rows := own.take(1):
                yield rows[0]
                continue
            _refuse_to_repeat_padded(run, end)
            [(tag, item)] = spare.take(1)
            if step < planned:
                count_repeats(run, rows_in(tag), quota * schedule.batch)
            else:
                run.tally.counts.update(repeats=1, evened=1)
                run.tally.warn(
                    f"{schedule.cut.records} records don't divide among {layout.ranks} ranks, so "
                    "this rank repeats one. For exact results, use batched(n, pad=True)."
                )
            yield tag if step < planned else NO_ROWS, item
        check_all_read(run, own, quota)

    return items()


def supply(run: Run, end: int, lap: Lap, skip: int) -> tuple[Feed, Feed]:
    """A worker's own items, and the repeats that follow them."""
    skipped, own = run.open(end, lap, skip)
    _, spare = _cycle(run, end, lap, 1, skip - skipped)
    return run.feed(end, own), run.feed(end, spare)


def stand_in(run: Run, end: int, lap: Lap) -> Any:
    """One real row, from anywhere in the data, that is no part of the epoch."""
    counts = run.tally.counts.copy()
    row = run.feed(end, _not_empty(run, end, lap, 0)[1]).take(1)
    run.tally.counts.clear()
    run.tally.counts.update(counts)
    return row


def count_repeats(run: Run, rows: int, of_rows: int | None) -> None:
    run.tally.counts["repeats"] += rows
    if of_rows and run.tally.counts["repeats"] > of_rows / 100:
        run.tally.warn(
            "Over 1% of a worker's samples are repeats: it ran short, through a filter, skipped "
            "records, uneven shards or a hook that leaves some out, and must keep to its steps. To "
            "avoid repeats, use batched(n, pad=True), a smaller with_epoch or equal_steps=False."
        )


def check_all_read(run: Run, own: Feed, used: int) -> None:
    """Asking for more also lets the reader reach the shard's end, and check its count."""
    if len(own.take(1)):
        run.tally.counts["dropped"] += _unread(run, used)
        if getattr(run.recipe.batcher, "partial", True):
            run.tally.warn(
                "The shards are uneven, so equal steps leave some records unread. Split by "
                'records (split_by="auto", with no hook), or pass equal_steps=False.'
            )


def count_planned_drops(run: Run) -> None:
    layout, schedule = run.layout, run.schedule
    if not schedule.is_equal_by_counts(layout.ranks) or not schedule.cut.dropped:
        return
    if not schedule.cut.steps(0):
        run.tally.warn(
            f"{schedule.cut.records} records don't fill one batch on each of {layout.ranks} "
            "ranks, so partial=False leaves no steps. Use pad=True."
        )
    if run.recipe.by_records and not (layout.rank or layout.worker):
        run.tally.counts["dropped"] += schedule.cut.dropped * schedule.rounds_after_batching
        if not run.recipe.shuffles_shards:  # or the same tail would hide a wrong count for ever
            line = schedule.sharing.line(Lap())
            run.source.check_ends(
                line.between(max(line.records - schedule.cut.dropped, 0), line.records)
            )


def _unread(run: Run, used: int) -> int:
    """0 where the counts are not known."""
    counts = run.tally.counts
    return max((run.source.share or 0) - used - counts["filtered"] - counts["skips"], 0)


def _refuse_to_repeat_padded(run: Run, end: int) -> None:
    batcher, place = run.recipe.batcher, run.schedule.batcher_place or 0
    if batcher and batcher.pad and place < end and run.schedule.pad_quota() is not None:
        raise ValueError(
            "A stage after batched(pad=True) dropped a whole batch, and a repeat would be counted "
            "twice. Drop samples before batching."
        )


def _in_a_row(laps: Iterable[Lap], open_lap: Callable[[Lap, int], Opened], skip: int) -> Opened:
    laps, skipped = iter(laps), 0
    first: Iterator[Any] = iter(())
    while skipped < skip and (lap := next(laps, None)) is not None:
        more, first = open_lap(lap, skip - skipped)
        skipped += more
    return skipped, chain(first, chain.from_iterable(open_lap(lap, 0)[1] for lap in laps))


def _again(run: Run, end: int, lap: Lap, number: int) -> Lap:
    run.went_round |= number > 0
    return lap.again(run.recipe.label(end), number)


def _cycle(run: Run, end: int, lap: Lap, first: int, skip: int) -> Opened:
    laps = (_again(run, end, lap, number) for number in count(first))
    return _in_a_row(laps, lambda lap, skip: _not_empty(run, end, lap, skip), skip)


def _not_empty(run: Run, end: int, lap: Lap, skip: int) -> Opened:
    for attempt in (lap, lap._replace(borrows=True)):
        skipped, items = run.open(end, attempt, skip)
        if skipped:
            return skipped, items
        if (first := next(items, None)) is not None:
            return 0, chain([first], items)
    raise ValueError(
        "Can't repeat an empty stream, as repeat, with_epoch or equal steps would need: the "
        "shards hold no records, the stages drop them all, or they don't fill one batch."
    )
