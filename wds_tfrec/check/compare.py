"""Gathers what all ranks saw, and compares it with itself and with the shards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ..backends.collectives import gather, gather_words, peers
from ..dataset.schedule import Schedule
from ..index import count_shards
from ..stages.origins import UNKNOWN
from .observe import (
    FILLS,
    ID,
    ID_IN_PASS,
    POSITION,
    TURN,
    WIDTH,
    WORKER,
    IdFunction,
    Observation,
    words_of,
)
from .report import Report

T = TypeVar("T")

_EXAMPLES, _PLACES = 10, 16


def check_uniqueness(
    loader: Any, *, id_fn: IdFunction | None = None, num_iters: int | None = None
) -> Report:
    """Runs an epoch, or `num_iters` steps. Every rank must call it, and each gets the report.

    An endless `repeat()` is run for the steps of one pass.

    A sample is known by its record and item, or else by `id_fn`, which maps a batch to its ids.
    """
    # No collective runs until the loader is done, so ranks may differ in their steps.
    seen = on_every_rank(lambda: Observation(loader, id_fn, num_iters))
    parts = gather_words(np.ascontiguousarray(seen.sightings).reshape(-1).view(np.int32))
    parts = [part.copy().view(np.int64).reshape(-1, WIDTH) for part in parts]
    sightings = np.concatenate(parts)
    can_be_complete = seen.is_whole_epoch and seen.dataset is not None
    summaries = gather([(seen.steps, seen.counts, can_be_complete, seen.was_stopped)])
    counts: Counter[str] = sum((summary[1] for summary in summaries), Counter())

    ids, times = np.unique(sightings[:, ID_IN_PASS], axis=0, return_counts=True)
    missing, missing_examples, dropped = None, list[str](), counts["dropped"]
    is_complete = all(summary[2] for summary in summaries)
    is_complete &= bool((sightings[:, POSITION][:, 1] != UNKNOWN).all())
    if is_complete and seen.schedule and not _is_one_pass_of_records(seen.schedule):
        if (planned := _planned_items(seen.schedule, seen.plans_passes)) is not None:
            due = sightings[sightings[:, FILLS] == 0]  # or a stand-in would hide each loss
            arrived = len(np.unique(due[:, POSITION.start : TURN + 1], axis=0))
            missing = max(planned - arrived - counts["filtered"] - dropped, 0)
    elif is_complete:
        absent, missing_examples = _absent(seen, sightings[:, POSITION])
        unexplained = max(absent - counts["filtered"], 0)
        if counts["cut_short"]:
            # with_epoch leaves out whatever does not fit, so only the losses that were seen show.
            dropped = max(unexplained - max(counts["skips"], counts["lost"]), 0)
        dropped = min(dropped, unexplained)
        missing = unexplained - dropped
    return Report(
        delivered=len(sightings),
        unique=len(ids),
        duplicates=len(sightings) - len(ids),
        missing=missing,
        steps_per_rank=[summary[0] for summary in summaries],
        stopped_early=any(summary[3] for summary in summaries),
        dropped=dropped,
        later_passes=len(ids) - len(np.unique(ids[:, ID], axis=0)),
        filtered=counts["filtered"],
        padded=counts["padded"] + counts["evened"],
        repeats=counts["repeats"] - counts["evened"],
        duplicate_examples=_duplicates(seen, ids[times > 1][:_EXAMPLES]),
        # Among the records that with_epoch left out, the lost ones can't be named.
        missing_examples=missing_examples if missing and not counts["cut_short"] else [],
    )


def on_every_rank(work: Callable[[], T]) -> T:
    """If one rank fails, all do, and none is left waiting for it."""
    try:
        result = work()
    except Exception as error:
        kind = ValueError if isinstance(error, (ValueError, OSError)) else RuntimeError
        gather([(kind, f"rank {peers().rank} failed: {error}")])
        raise
    for kind, message in gather([]):
        raise kind(message)
    return result


def _is_one_pass_of_records(schedule: Schedule) -> bool:
    """If so, the records that are missing can be named."""
    program = schedule.program
    makes_items = program.head or program.makes_uncounted_items
    has_counted_passes = program.times != 1 and not program.quota and schedule.is_counted
    return not (makes_items or program.members or program.continues or has_counted_passes)


def _planned_items(schedule: Schedule, plans_passes: bool) -> int | None:
    """All that the counters of an epoch must add up to, if that is known."""
    program, times = schedule.program, schedule.program.times
    if program.makes_uncounted_items or not (times or program.continues):
        return None
    if not (program.continues and plans_passes):
        return schedule.total * (times or 1)
    return max(
        schedule.partition.records,
        schedule.total * (times or 1) * (schedule.recipe.weights is None),
    )


def _duplicates(seen: Observation, ids: np.ndarray) -> list[dict[str, Any]]:
    own, own_ids = [], seen.sightings[:, ID_IN_PASS]
    for number, words in enumerate(ids):
        for row in np.flatnonzero((own_ids == words).all(axis=1))[:_PLACES].tolist():
            worker = int(seen.sightings[row, WORKER])
            place = {
                "rank": peers().rank,
                "worker": None if worker == UNKNOWN else worker,
                "record": seen.record_name(row),
            }
            own.append((number, seen.label(row), place))
    examples: dict[int, dict[str, Any]] = {}
    for number, label, place in gather(own):
        examples.setdefault(number, {"id": label, "seen": []})["seen"].append(place)
    return list(examples.values())


def _absent(seen: Observation, positions: np.ndarray) -> tuple[int, list[str]]:
    """How many records no one received, and the names of a few."""
    positions = np.unique(positions, axis=0)
    absent, examples = 0, list[str]()
    for word, (name, wanted) in _expected(seen).items():
        first = np.searchsorted(positions[:, 0], word)
        last = np.searchsorted(positions[:, 0], word, side="right")
        lacking = np.setdiff1d(wanted, positions[first:last, 1])
        absent += len(lacking)
        examples += [f"{name} record {n}" for n in lacking[: _EXAMPLES - len(examples)]]
    return absent, examples


def _expected(seen: Observation) -> dict[int, tuple[str, np.ndarray]]:
    """The records of every rank's shards. The ranks share the work of counting."""
    assert seen.dataset is not None
    recipe, (rank, ranks) = seen.dataset._recipe, peers()
    catalog = recipe.catalog
    words = [words_of(url)[0] for url in catalog.urls]
    have_one_list = len(set(gather([hash(tuple(words))]))) == 1
    places = range(rank, len(words), ranks) if have_one_list else range(len(words))

    def count() -> list[range]:
        if catalog.indexes:
            return [range(catalog.indexes[place].records) for place in places]
        urls = [catalog.urls[place] for place in places]
        return [range(e.records) for e in count_shards(catalog.storage, urls, strict=False)]

    own = zip(places, on_every_rank(count), strict=True)
    expected: dict[int, tuple[str, np.ndarray]] = {}
    for place, word, name, part in gather((p, words[p], catalog.names[p], part) for p, part in own):
        numbers = np.arange(part.start, part.stop)
        if catalog.subset and word in words:
            numbers = numbers[catalog.subset.holds(place, numbers)]
        expected[word] = (
            name,
            np.union1d(expected[word][1], numbers) if word in expected else numbers,
        )
    return expected
