"""Reads the many short runs of a window, in tasks that any thread can do."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..format import Records
from ..format.core import loops
from ..index import Catalog
from ..plan.runs import COUNT, FIRST, PASS, SHARD, Runs, one_by_one, places_within, visit_of
from ..storage import local_path
from .shards import Piece, ShardReader

# A gap between two runs is read through if that is cheaper than another call or request.
_LOCAL_GAP, _REMOTE_GAP = 4 << 10, 64 << 10
_LOCAL_TASK, _REMOTE_TASK = 1 << 20, 8 << 20
_FAR_FROM_A_MARK = 16 << 10
# The columns of a request to `read_runs`, and two values of the last.
_PATH, _TAG, _NUMBER, _OFFSET, _SKIP, _COUNT, _GUESS, _END = range(8)
_ANYWHERE, _END_OF_FILE = -1, -2


class Task(NamedTuple):
    nbytes: int  # as far as the offsets tell
    pieces: Callable[[], Iterable[Any]]


class WindowReader:
    """Local runs are read in C, and only one that goes wrong is left to the `ShardReader`.

    A remote task starts to fetch when it is made.
    """

    def __init__(
        self, catalog: Catalog, shards: ShardReader, *, verify: bool, max_size: int
    ) -> None:
        assert catalog.marks
        self._marks, self._subset, self._shards = catalog.marks, catalog.subset, shards
        self._options = min(max_size, 1 << 62), verify
        self._paths = tuple(os.fsencode(local_path(url) or "") for url in catalog.urls)
        self.is_local = catalog.is_local
        self._reached: dict[tuple[int, int], int] = {}  # where earlier slices of blocks ended

    def tasks(self, runs: Runs) -> Iterator[Task]:
        """The runs must be in the stored order, and their records come in that order."""
        runs = self._in_record_numbers(runs)
        shards, firsts, stops = runs[:, SHARD], runs[:, FIRST], runs[:, FIRST] + runs[:, COUNT]
        starts, ends = (self._marks.offsets_near(shards, numbers) for numbers in (firsts, stops))
        nbytes = np.concatenate([[0], np.cumsum(np.maximum(ends - starts, 0))])
        task_of = nbytes[:-1] // (_LOCAL_TASK if self.is_local else _REMOTE_TASK)
        is_near = starts[1:] - ends[:-1] <= (_LOCAL_GAP if self.is_local else _REMOTE_GAP)
        is_near |= firsts[1:] - firsts[1:] % self._marks.strides[shards[1:]] < stops[:-1]
        homes = np.stack([shards, runs[:, PASS], task_of])
        joins = is_near & (homes[:, 1:] == homes[:, :-1]).all(axis=0)
        # A span is some runs that are read in one go. These are the places of their first runs.
        bounds = np.flatnonzero(np.concatenate([[True], ~joins, [True]]))
        if not self.is_local:
            for start, stop in pairwise(bounds.tolist()):
                pieces = self._shards.start(visit_of(runs[start:stop]))
                yield Task(int(nbytes[stop] - nbytes[start]), partial(list, pieces))
            return
        requests = self._requests(runs[bounds[:-1]], stops[bounds[1:] - 1], ends[bounds[1:] - 1])
        tasks = np.flatnonzero(np.diff(task_of[bounds[:-1]], prepend=-1, append=-1))
        for start, stop in pairwise(tasks.tolist()):
            work = partial(self._read, requests[start:stop], runs, bounds[start : stop + 1])
            yield Task(int(nbytes[bounds[stop]] - nbytes[bounds[start]]), work)

    def _in_record_numbers(self, runs: Runs) -> Runs:
        if self._subset is None:
            return runs
        runs = one_by_one(runs) if self._subset.has_gaps else runs.copy()
        runs[:, FIRST] = self._subset.record_numbers(runs[:, SHARD], runs[:, FIRST])
        return runs

    def _requests(self, first_runs: Runs, stops: np.ndarray, ends: np.ndarray) -> np.ndarray:
        shards, firsts = first_runs[:, SHARD], first_runs[:, FIRST]
        numbers, offsets = self._marks.before(shards, firsts)
        is_marked, is_last = stops % self._marks.strides[shards] == 0, self._marks.records[shards]
        expected = np.where(stops == is_last, _END_OF_FILE, np.where(is_marked, ends, _ANYWHERE))
        guesses = np.maximum(ends - offsets, 0)
        guesses += np.where(expected == _ANYWHERE, np.minimum(guesses // 8, 4096), 0)
        tags = self._shards.tag(shards, first_runs[:, PASS])
        columns = (
            shards,
            tags,
            numbers,
            offsets,
            firsts - numbers,
            stops - firsts,
            guesses,
            expected,
        )
        return np.stack(columns, axis=1)

    def _read(self, requests: np.ndarray, runs: Runs, bounds: np.ndarray) -> list[Piece]:
        pieces: list[Piece] = []
        is_sliced = requests[:, _GUESS].max() > _FAR_FROM_A_MARK and (
            requests[:, _SKIP].any() or (requests[:, _END] == _ANYWHERE).any()
        )
        if is_sliced:
            self._shorten(requests)
        while len(requests):
            records, ends = loops.read_runs(self._paths, requests, *self._options)
            if done := len(ends):
                pieces.append(_wanted(records, requests[:done], runs, bounds[: done + 1]))
            if is_sliced:
                self._note(requests[:done], ends)
            if done < len(requests):
                pieces += self._shards.start(visit_of(runs[bounds[done] : bounds[done + 1]]))
            requests, bounds = requests[done + 1 :], bounds[done + 1 :]
        return pieces

    def _shorten(self, requests: np.ndarray) -> None:
        """Starts where the last slice of the same block ended, if that has been read by now."""
        keys = zip(*(requests[:, _TAG].tolist(), _firsts(requests).tolist()), strict=True)
        offsets = np.array([self._reached.pop(key, -1) for key in keys])
        known = np.flatnonzero(offsets >= 0)
        each = requests[known, _GUESS] / (requests[known, _SKIP] + requests[known, _COUNT])
        requests[known, _GUESS] = each * requests[known, _COUNT] * 1.125
        requests[known, _NUMBER] += requests[known, _SKIP]
        requests[known, _OFFSET], requests[known, _SKIP] = offsets[known], 0

    def _note(self, requests: np.ndarray, ends: np.ndarray) -> None:
        if len(self._reached) > 1 << 16:  # of slices that went to other consumers
            self._reached.clear()
        is_open = requests[:, _END] == _ANYWHERE
        stops = (_firsts(requests) + requests[:, _COUNT])[is_open]
        keys = zip(requests[is_open, _TAG].tolist(), stops.tolist(), strict=True)
        self._reached.update(zip(keys, ends[is_open].tolist(), strict=True))


def _firsts(requests: np.ndarray) -> np.ndarray:
    return requests[:, _NUMBER] + requests[:, _SKIP]


def _wanted(records: Records, requests: np.ndarray, runs: Runs, bounds: np.ndarray) -> Records:
    """Without the records in the gaps between runs."""
    runs = runs[bounds[0] : bounds[-1]]
    if len(runs) == len(requests) or runs[:, COUNT].sum() == len(records):
        return records
    shifts = np.cumsum(requests[:, _COUNT]) - requests[:, _COUNT] - _firsts(requests)
    starts = runs[:, FIRST] + np.repeat(shifts, np.diff(bounds))
    return records.take(np.repeat(starts, runs[:, COUNT]) + places_within(runs[:, COUNT]))
