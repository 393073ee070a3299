"""Counts the records of shards, by passing over their frames."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import CountError
from ..format import MAX_RECORD_SIZE, RecordReader
from ..storage import Storage, local_path, redact
from .cache import Cache, Entry, cache_folder
from .counter import Job, Stop, Workers, in_parallel, run
from .shard import ShardIndex
from .versions import Stamp, stamps_of, version_of


class _UncountableError(ValueError, TypeError):
    """A TypeError too, which tells `list(dataset)` that there is no length to ask for."""


class ShardScan(NamedTuple):
    offsets: np.ndarray
    end: int
    compression: str | None
    damage: Sequence[Exception]


def scan_shard(
    storage: Storage, url: str, max_record_size: int = MAX_RECORD_SIZE, stop: Stop | None = None
) -> ShardScan:
    # A cached copy may be of an older object, whose count would be stored for the new one. The
    # count of a command is never stored, and its copy is what will be read.
    if not url.startswith("pipe:"):
        storage.forget(url)
    try:
        with (
            (stop or Stop()).closing(storage.open(url)) as stream,
            RecordReader(stream, redact(url), max_record_size=max_record_size) as reader,
        ):
            scan = reader.scan()
            return ShardScan(scan.offsets, scan.end, reader.compression, scan.damage)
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
                return CountError(
                    f"the shard has {len(scan.offsets)} records, but its count is 0. If it has "
                    "changed, the count or manifest is stale: count it again.",
                    redact(url),
                )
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
    note_damage: Callable[[Exception], None] = lambda error: None,
) -> list[ShardIndex]:
    """Raises at damage if `strict`. Otherwise it takes record numbers, as it does in reading.

    With `same_offsets`, every host gets the same ones, whatever its cache held.
    """
    for path in filter(None, map(local_path, urls)):
        if Path(path).is_fifo():
            raise _UncountableError(f"Counting would use up the pipe {path!r}. Pass counts=.")
    options = _Options(len(urls), strict, max_record_size, same_offsets, every_record)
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
        return None if result.damage else result.index

    def from_json(self, task: int, stored: Any) -> _Counted | None:
        index, options = stored and ShardIndex(*stored), self._options
        if index and options.same_offsets and not options.every_record:
            index = index.thinned(options.shards)
        return _Counted(index) if index else None

    def _scanned(self, task: int, stop: Stop) -> _Counted:
        options = self._options
        scan = scan_shard(self._storage, self._urls[task], options.max_record_size, stop)
        if scan.damage and options.strict:
            raise scan.damage[0]
        index = ShardIndex.of(scan.offsets, scan.end, scan.compression, options.shards)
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
