"""From runs of records to the extents that hold them, by the offsets of an index."""

from __future__ import annotations

from functools import partial
from itertools import pairwise

import numpy as np

from ..format import Records
from ..format.extents import COUNT, END, FILE, FOUND, LENGTH, NUMBER, OFFSET, SKIP, TAG
from ..plan import runs as run
from ..plan.runs import Runs, Visit, one_by_one, places_within, visit_of
from .executor import Job
from .fetching import ANYWHERE, CHUNK_BYTES, END_OF_SHARD, LIMIT, STOP, Fetcher, Wanted
from .shards import CLOSE_MARKS, Piece

# A gap between two runs is read through if that is cheaper than another call or request.
_GAP, _GAP_IN_A_REMOTE_FOLD = 4 << 10, 64 << 10
_FAR_FROM_A_MARK = 16 << 10
_PAST_THE_END = 64 << 10  # where a shard's size is a guess


class Locator:
    def __init__(self, fetcher: Fetcher, job_bytes: float) -> None:
        catalog = fetcher.shards.catalog
        assert catalog.marks
        self._fetcher, self._marks, self._subset = fetcher, catalog.marks, catalog.subset
        self._job_bytes = max(int(min(job_bytes, CHUNK_BYTES)), 1)
        self._reached: dict[tuple[int, int], int] = {}  # where earlier slices of blocks ended

    def jobs(self, loads: list[Runs]) -> list[list[Job]]:
        """For each load, whose runs must be in the stored order. Its records come in that order."""
        marks, fetcher, loads = self._marks, self._fetcher, [*map(self._in_record_numbers, loads)]
        runs, load_of = np.concatenate(loads), np.arange(len(loads)).repeat([*map(len, loads)])
        shards, firsts = runs[:, run.SHARD], runs[:, run.FIRST]
        stops = firsts + runs[:, run.COUNT]
        starts, ends = marks.offsets_near(shards, firsts), marks.offsets_near(shards, stops)
        sizes = np.maximum(ends - starts, 0)
        job_of = self._job_numbers(sizes, load_of)
        is_fold = self._subset and self._subset.has_gaps and not fetcher.is_local
        joins = starts[1:] - ends[:-1] <= (_GAP_IN_A_REMOTE_FOLD if is_fold else _GAP)
        strides = np.maximum(marks.strides[shards[1:]], marks.point_strides[shards[1:]])
        joins |= firsts[1:] - firsts[1:] % strides < stops[:-1]
        for home in shards, runs[:, run.PASS], job_of:
            joins &= home[1:] == home[:-1]
        # An extent holds some runs. These are the places of their first ones.
        bounds = np.flatnonzero(np.concatenate([[True], ~joins, [True]]))
        extents = self._extents(runs[bounds[:-1]], stops[bounds[1:] - 1], ends[bounds[1:] - 1])
        if fetcher.inflates:
            for compressed in filter(None, map(fetcher.shards.compressed, set(shards.tolist()))):
                compressed.request_table()
        cuts = np.flatnonzero(np.diff(job_of[bounds[:-1]], prepend=-1, append=-1))
        jobs = [list[Job]() for _ in loads]
        for start, stop in pairwise(cuts.tolist()):
            own, part = bounds[start : stop + 1], extents[start:stop]
            wanted = Wanted(part, partial(_visit, runs, own), partial(_among, part, runs, own))
            if (part[:, LENGTH] < part[:, LIMIT]).any():
                job = Job(partial(self._sliced, wanted), int(sizes[own[0] : own[-1]].sum()))
            else:
                job = fetcher.job(wanted, int(part[:, LENGTH].sum()))
            jobs[load_of[own[0]]].append(job)
        return jobs

    def _job_numbers(self, sizes: np.ndarray, load_of: np.ndarray) -> np.ndarray:
        """For each run. The jobs of a load are about alike in size."""
        totals = np.bincount(load_of, sizes).astype(np.int64)
        counts = totals // self._job_bytes + 1
        within = sizes.cumsum() - sizes - (totals.cumsum() - totals)[load_of]
        return (counts.cumsum() - counts)[load_of] + within // (totals // counts + 1)[load_of]

    def _in_record_numbers(self, runs: Runs) -> Runs:
        if self._subset is None:
            return runs
        runs = one_by_one(runs) if self._subset.has_gaps else runs.copy()
        runs[:, run.FIRST] = self._subset.record_numbers(runs[:, run.SHARD], runs[:, run.FIRST])
        return runs

    def _extents(self, first_runs: Runs, stops: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """`stops` are the records before which they end, at about the offsets `ends`."""
        marks, shards, firsts = self._marks, first_runs[:, run.SHARD], first_runs[:, run.FIRST]
        strides, counts = marks.strides[shards], marks.records[shards]
        extents = np.zeros((len(shards), LIMIT + 1), np.int64)
        extents[:, FILE] = shards
        extents[:, TAG] = self._fetcher.shards.tag(shards, first_runs[:, run.PASS])
        extents[:, NUMBER], extents[:, OFFSET] = numbers, offsets = marks.before(shards, firsts)
        next_marks = np.minimum(stops + -stops % strides, counts)
        next_offsets = marks.offsets_near(shards, next_marks)
        # Only a mark shows that the offsets fit the shard, so a near one is read up to.
        is_near = strides * marks.record_bytes[shards] <= CLOSE_MARKS
        stops, ends = np.where(is_near, next_marks, stops), np.where(is_near, next_offsets, ends)
        extents[:, SKIP], extents[:, COUNT] = firsts - numbers, stops - firsts
        limits = np.maximum(next_offsets - offsets, 0)
        # Asking for more than there is shows where a shard ends.
        limits += (next_marks == counts) * (1 if self._fetcher.is_local else limits + _PAST_THE_END)
        expected = np.where(stops == next_marks, ends, ANYWHERE)
        extents[:, STOP] = np.where(stops == counts, END_OF_SHARD, expected)
        extents[:, LENGTH] = extents[:, LIMIT] = limits
        if self._fetcher.reads_into_chunks:  # a short guess costs little
            is_sliced = (limits > _FAR_FROM_A_MARK) & (ends - offsets < limits - 1)
            is_sliced |= (limits > _FAR_FROM_A_MARK) & (firsts > numbers)
            guesses = np.minimum(_with_room(np.maximum(ends - offsets, 0)), limits - 1)
            extents[:, LENGTH] = np.where(is_sliced, guesses, limits)
        return extents

    def _sliced(self, wanted: Wanted) -> list[Piece]:
        """Starts where the last slice of the same block ended, if that has been read by now."""
        extents = wanted.extents
        firsts = extents[:, NUMBER] + extents[:, SKIP]
        keys = zip(extents[:, TAG].tolist(), firsts.tolist(), strict=True)
        offsets = np.array([self._reached.pop(key, -1) for key in keys])
        known = extents[offsets >= 0]
        share = known[:, COUNT] / (known[:, SKIP] + known[:, COUNT])
        known[:, LIMIT] -= offsets[offsets >= 0] - known[:, OFFSET]
        known[:, LENGTH] = _with_room(known[:, LENGTH] * share)
        known[:, NUMBER] += known[:, SKIP]
        known[:, OFFSET], known[:, SKIP] = offsets[offsets >= 0], 0
        extents[offsets >= 0] = known
        is_guess = (extents[:, STOP] == ANYWHERE) & (extents[:, LENGTH] < extents[:, LIMIT])
        extents[:, LENGTH] = np.where(is_guess, extents[:, LENGTH], extents[:, LIMIT].clip(0))
        self._fetcher.announce(wanted)
        pieces = self._fetcher.from_disk(wanted)
        if len(self._reached) > 1 << 16:  # of slices that went to other consumers
            self._reached.clear()
        is_open = (extents[:, STOP] == ANYWHERE) & (extents[:, FOUND] == extents[:, COUNT])
        stops = (firsts + extents[:, COUNT])[is_open]
        keys = zip(extents[is_open, TAG].tolist(), stops.tolist(), strict=True)
        self._reached.update(zip(keys, extents[is_open, END].tolist(), strict=True))
        return pieces


def _with_room(guesses: np.ndarray) -> np.ndarray:
    return (guesses * 1.125).astype(np.int64) + 4096


def _visit(runs: Runs, bounds: np.ndarray, extent: int) -> tuple[Visit, None]:
    return visit_of(runs[bounds[extent] : bounds[extent + 1]]), None


def _among(
    extents: np.ndarray, runs: Runs, bounds: np.ndarray, records: Records, start: int, stop: int
) -> Records:
    """Without the records in the gaps between runs."""
    extents, bounds = extents[start:stop], bounds[start : stop + 1]
    firsts, counts = runs[bounds[0] : bounds[-1], [run.FIRST, run.COUNT]].T
    if counts.sum() == len(records):
        return records
    shifts = extents[:, COUNT].cumsum() - extents[:, [COUNT, NUMBER, SKIP]].sum(axis=1)
    starts = firsts + np.repeat(shifts, np.diff(bounds))
    return records.take(np.repeat(starts, counts) + places_within(counts))
