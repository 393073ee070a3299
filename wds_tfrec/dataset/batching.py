"""`batched`: as many batches as the data makes, or as many as the schedule demands."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import DataError
from ..stages.collation import CollationError, with_mask
from ..stages.columns import Columns
from ..stages.verbs import Batch
from . import quotas
from .cursor import Item, joined, located
from .feeds import Opened
from .randomness import seeded_aside
from .sharing import Lap

if TYPE_CHECKING:
    from .run import Run


def batched(run: Run, stage: Batch, place: int, lap: Lap, skip: int) -> Opened:
    schedule = run.schedule
    if place == schedule.batcher_place:
        if stage.pad and (quota := schedule.pad_quota()) is not None:
            return _padded_to_quota(run, stage, place, lap, min(skip, quota), quota)
        if schedule.is_equal_by_counts(run.layout.ranks):
            return _filled_to_quota(run, stage, place, lap, skip)
    skipped, items = run.open(place, lap, skip * stage.size)
    feed = run.feed(place, items)

    def batches() -> Iterator[Item]:
        while len(rows := feed.take(stage.size)):
            if stage.partial or len(rows) == stage.size:
                yield _batch(run, stage, rows, len(rows))
            else:
                run.tally.counts["dropped"] += len(_origins(rows))

    return stage.batches_of(skipped), batches()


def _filled_to_quota(run: Run, stage: Batch, place: int, lap: Lap, skip: int) -> Opened:
    cut, consumer = run.schedule.cut, (run.layout.rank, run.layout.worker)
    quota, total = cut.quota(*consumer), cut.size(*consumer)
    skip = min(skip, quota)
    own, spare = quotas.supply(run, place, lap, cut.taken(*consumer, skip))

    def batches() -> Iterator[Item]:
        for number in range(skip, quota):
            size = stage.size
            if number >= quota - 2:
                size = cut.taken(*consumer, number + 1) - cut.taken(*consumer, number)
            rows = own.take(size)
            if lack := size - len(rows):
                rows = rows + spare.take(lack)
                quotas.count_repeats(run, lack, total)
            yield _batch(run, stage, rows, size)
        quotas.check_all_read(run, own, total)

    return skip, batches()


def _padded_to_quota(run: Run, stage: Batch, place: int, lap: Lap, skip: int, quota: int) -> Opened:
    own = run.feed(place, run.open(place, lap, skip * stage.size)[1])

    def batches() -> Iterator[Item]:
        stand_in = None
        for _ in range(skip, quota):
            if len(rows := own.take(stage.size)):
                yield _batch(run, stage, rows, len(rows))
                continue
            if stand_in is None:
                # With its own seed, so that it is the same whichever step first needs it.
                with seeded_aside(run.schedule.sharing.seed(lap, "stand-in")):
                    stand_in = quotas.stand_in(run, place, lap)
            yield _batch(run, stage, stand_in, 0)
        if len(own.take(1)):
            raise ValueError(
                "The steps are used up but records remain, and pad=True never drops any. Raise "
                'with_epoch\'s count, or split by records (split_by="auto", with no hook).'
            )

    return skip, batches()


def _batch(run: Run, stage: Batch, rows: Any, real: int) -> Item:
    if stage.pad and len(rows) < stage.size:
        rows = rows + rows[-1:] * (stage.size - len(rows))
    tag = _origins(rows[:real] if real < len(rows) else rows)
    try:
        if isinstance(rows, Columns):
            assert run.fast
            batch = run.fast.collate(rows, run.recipe.catalog.names, run.tally)
        else:
            batch = (stage.collate or list)([value for _, value in rows])
    except CollationError as error:
        place = located(_origins(rows)[0].tolist(), run.recipe.catalog.names)
        raise DataError(f"the batch that starts here is uneven. {error}", *place) from None
    if not stage.pad:
        return tag, batch
    run.tally.counts["padded"] += stage.size - real
    return tag, with_mask(batch, real, stage.size, listed=stage.collate is None)


def _origins(rows: Any) -> np.ndarray:
    return rows.places if isinstance(rows, Columns) else joined([tag for tag, _ in rows])
