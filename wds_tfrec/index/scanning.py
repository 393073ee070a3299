"""Counts the records of shards, by passing over their frames."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import CountError
from ..format import MAX_RECORD_SIZE, RecordReader
from ..format.point_finder import PointFinder
from ..format.restart_points import TRAILERS
from ..storage import Storage, local_path, redact
from .cache import Cache, Entry, cache_folder
from .counter import Job, Stop, Workers, in_parallel, run
from .points import CLOSEST, Points, spacing_for
from .shard import ShardIndex
from .versions import Stamp, stamps_of, stored_size, version_of

_LONG_DOWNLOAD = 16 << 30
_DOWNLOADING = (
    "These shards need an index, so each host downloads them once before the first batch. To spare "
    "that, write a manifest with `wds-tfrec index URLS -o train.json`, and pass that as the URLs."
)


class _UncountableError(ValueError, TypeError):
    """A TypeError too, which tells `list(dataset)` that there is no length to ask for."""


class ShardScan(NamedTuple):
    offsets: np.ndarray
    end: int
    compression: str | None
    damage: Sequence[Exception]
    points: Points | None = None


def scan_shard(
    storage: Storage,
    url: str,
    max_record_size: int = MAX_RECORD_SIZE,
    stop: Stop | None = None,
    spacing: int | None = None,
) -> ShardScan:
    """Given a `spacing`, it also finds the restart points of a gzip or zlib shard."""
    finder = PointFinder(spacing) if spacing else None
    try:
        with (
            (stop or Stop()).closing(storage.open(url)) as stream,
            RecordReader(
                stream, redact(url), max_record_size=max_record_size, finder=finder
            ) as reader,
        ):
            scan = reader.scan()
            has_points = finder and reader.compression in TRAILERS
            points = Points.of(finder.finish()) if finder and has_points else None
            return ShardScan(scan.offsets, scan.end, reader.compression, scan.damage, points)
    except FileNotFoundError as error:
        # Counted as one lost record, so that just one consumer meets the error again. Any other
        # OSError may pass, and ranks that disagreed on a count would lose records.
        return ShardScan(np.zeros(1, np.int64), 0, None, [error])


def wrongly_empty(storage: Storage, urls: Sequence[str]) -> list[CountError]:
    """Of shards whose count is 0. No plan need lead to one, so no reader would see its records."""

    def check(url: str) -> CountError | None:
        with contextlib.suppress(OSError):  # it shows no record
            scan = scan_shard(storage, url)
            if len(scan.offsets) > len(scan.damage):
                return CountError.of(len(scan.offsets), 0, redact(url))
        return None

    return list(filter(None, in_parallel(check, urls))) if urls else []


def count_shards(
    storage: Storage,
    urls: Sequence[str],
    *,
    strict: bool,
    max_record_size: int = MAX_RECORD_SIZE,
    same_offsets: bool = False,
    every_record: bool = False,
    is_unasked: bool = False,
    note_damage: Callable[[Exception], None] = lambda error: None,
) -> list[ShardIndex]:
    """Raises at damage if `strict`. Otherwise it takes record numbers, as it does in reading.

    With `same_offsets`, every host gets the same ones, whatever its cache held. If it
    `is_unasked` for, a long download gets a warning.
    """
    for path in filter(None, map(local_path, urls)):
        if Path(path).is_fifo():
            raise _UncountableError(f"Counting would use up the pipe {path!r}. Pass counts=.")
    options = _Options(len(urls), strict, max_record_size, same_offsets, every_record, is_unasked)
    distinct = list(dict.fromkeys(urls))
    counted = dict(zip(distinct, run(_Records(storage, distinct, options), Workers()), strict=True))
    for _, damage in counted.values():
        for error in damage:
            note_damage(error)
    return [counted[url].index for url in urls]


class _Options(NamedTuple):
    shards: int
    strict: bool
    max_record_size: int
    same_offsets: bool
    every_record: bool
    is_unasked: bool


class _Counted(NamedTuple):
    index: ShardIndex  # type: ignore[assignment]
    damage: Sequence[Exception] = ()


class _Records(Job[_Counted]):
    """Only a sound shard is kept, and none of the options changes the count of that."""

    title = "Counting records"

    def __init__(self, storage: Storage, urls: list[str], options: _Options) -> None:
        self._storage, self._urls, self._options = storage, urls, options
        self._stamps = stamps_of(storage, urls)
        cache = Cache.of_host("records", options.every_record)
        self.entries = [cache.entry(*stamp) if stamp else Entry() for stamp in self._stamps]
        self._released = functools.cache(_released_entries)

    def work(self, task: int, stop: Stop) -> _Counted:
        url, stamp = self._urls[task], self._stamps[task]
        counted = self.from_json(task, stamp and self._released_entry(stamp))
        index, damage = counted or self._scanned(task, stop)
        version = version_of(self._storage, url)
        return _Counted(index._replace(version=version), damage)

    def to_json(self, result: _Counted) -> Any:
        index, points = result.index, result.index.points
        if result.damage or (points and points.size and isinstance(points.file, bytes)):
            return None
        return [*index[:-1], points and points.to_json()]

    def from_json(self, task: int, stored: Any) -> _Counted | None:
        index, options = stored and ShardIndex(*stored), self._options
        if index and index.points:
            index = self._with_cached_points(task, index)
        elif index and index.lacks_points and options.same_offsets:
            return None
        if index and options.same_offsets and not options.every_record:
            index = index.thinned(options.shards)
        return _Counted(index) if index else None

    def _with_cached_points(self, task: int, index: ShardIndex) -> ShardIndex | None:
        points = Points.from_json(index.points)
        if not points or (self._options.same_offsets and points.spacing != self._spacing(task)):
            return None
        path = str(self._side_file(task, points))
        if points.size and not (os.access(path, os.R_OK) and os.path.getsize(path) == points.size):
            return None
        return index._replace(points=points._replace(file=path))

    def _spacing(self, task: int) -> int:
        """It decides the order, so a node that has only a cached copy must find the same."""
        if self._options.every_record:
            return CLOSEST
        stamp = self._stamps[task]
        size = stamp.size if stamp else stored_size(self._storage, self._urls[task])
        return spacing_for(size, self._options.shards)

    def _side_file(self, task: int, points: Points) -> Path | None:
        """Another job may still read the one with another spacing."""
        return self.entries[task].side_file(f".{points.spacing}.points")

    def _scanned(self, task: int, stop: Stop) -> _Counted:
        url, options = self._urls[task], self._options
        if stamp := self._stamps[task]:
            self._storage.forget(url)  # an older object's copy would get its count stored
            is_long = (stamp.size or 0) * options.shards > _LONG_DOWNLOAD and not local_path(url)
            if is_long and options.is_unasked:
                warnings.warn(_DOWNLOADING, stacklevel=1)
        scan = scan_shard(self._storage, url, options.max_record_size, stop, self._spacing(task))
        if scan.damage and options.strict:
            raise scan.damage[0]
        points = scan.points and scan.points.moved_to(self._side_file(task, scan.points), url)
        index = ShardIndex.of(scan.offsets, scan.end, scan.compression, options.shards, points)
        if options.every_record and index.offsets:
            index = index._replace(stride=1, offsets=scan.offsets.tolist())
        return _Counted(index, scan.damage)

    def _released_entry(self, stamp: Stamp) -> list[Any] | None:
        folder, name = os.path.split(stamp.place)
        match not self._options.every_record and self._released(folder).get(name):
            case [stamp.facts, int() as records, str() as compression, int() as stride, [*offsets]]:
                end = stamp.size if compression == "none" else None
                index = ShardIndex(records, compression, stride, offsets, end)
                return None if index.fault else list(index)
        return None


def _released_entries(folder: str) -> dict[str, Any]:
    """Earlier releases kept one JSON file for each folder of shards."""
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((cache_folder() / "counts-1" / f"{name}.json").read_bytes()))
    return {}
