"""Counts shards, once per host."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..format import MAX_RECORD_SIZE, RecordReader
from ..storage import Storage, local_path, redact
from ..storage.staging import replace_file

T = TypeVar("T")

# A dataset's offsets are kept as closely as this number allows, within these distances in bytes.
_MOST_MARKS = 1 << 18
_CLOSEST_MARKS, _FARTHEST_MARKS = 4 << 10, 4 << 20


class ShardIndex(NamedTuple):
    """What is known of a shard without reading it."""

    records: int
    compression: str | None = None
    stride: int = 1
    offsets: Sequence[int] = ()  # of records 0, stride, 2 * stride, ...

    @classmethod
    def of(
        cls, offsets: np.ndarray, size: int, compression: str | None, shards: int = 1
    ) -> ShardIndex:
        """From the offsets of all records, for one of so many shards."""
        if compression not in (None, "none") or not len(offsets):
            return cls(len(offsets), compression)
        stride = _stride_for(len(offsets), size, shards)
        return cls(len(offsets), compression, stride, offsets[::stride].tolist())

    def thinned(self, size: int, shards: int) -> ShardIndex | None:
        """What `of` would give today, if this has the offsets for it."""
        if not self.offsets:
            return self
        stride = _stride_for(self.records, size, shards)
        if stride % self.stride:
            return None
        return self._replace(stride=stride, offsets=self.offsets[:: stride // self.stride])

    def offset_from(self, number: int) -> int | None:
        """The first known offset of a record from `number` on."""
        mark = -(-number // self.stride)
        return self.offsets[mark] if mark < len(self.offsets) else None

    def mark_before(self, number: int) -> tuple[int, int]:
        """The last record up to `number` whose offset is known, and that offset."""
        mark = min(number // self.stride, len(self.offsets) - 1)
        return (mark * self.stride, self.offsets[mark]) if mark > 0 else (0, 0)


def _stride_for(records: int, size: int, shards: int) -> int:
    """A power of two, so that closer offsets can stand in. It decides the order of a shuffle."""
    closest = max(_CLOSEST_MARKS * records // max(size, 1) // 2, 1)
    farthest = max(_FARTHEST_MARKS * records // max(size, 1), 1)
    stride = min(max(closest, -(-records * shards // _MOST_MARKS)), farthest)
    return 1 << (stride - 1).bit_length()


class _UncountableError(ValueError, TypeError):
    """A TypeError too, which tells `list(dataset)` that there is no length to ask for."""


class ShardScan(NamedTuple):
    offsets: np.ndarray
    end: int
    compression: str | None
    damage: Sequence[Exception]


def scan_shard(storage: Storage, url: str, max_record_size: int = MAX_RECORD_SIZE) -> ShardScan:
    # A cached copy may be of an older object, whose count would be stored for the new one. The
    # count of a command is never stored, and its copy is what will be read.
    if not url.startswith("pipe:"):
        storage.forget(url)
    try:
        with RecordReader(
            storage.open(url), redact(url), max_record_size=max_record_size
        ) as reader:
            scan = reader.scan()
            return ShardScan(scan.offsets, scan.end, reader.compression, scan.damage)
    except FileNotFoundError as error:
        # Counted as one lost record, so that just one consumer meets the error again. Any other
        # OSError may pass, and ranks that disagreed on a count would lose records.
        return ShardScan(np.zeros(1, np.int64), 0, None, [error])


def with_progress(results: Iterable[T], title: str, shards: int) -> Iterable[T]:
    """Shows a bar on a terminal."""
    from tqdm import tqdm

    return tqdm(results, title, shards, leave=False, unit="shard", disable=None)


def in_parallel(work: Callable[[str], T], urls: Sequence[str]) -> Iterator[T]:
    """Results in order."""
    pool = ThreadPoolExecutor(min(32, (os.cpu_count() or 1) + 4))
    try:
        yield from with_progress(pool.map(work, urls), "Counting records", len(urls))
    finally:
        pool.shutdown(cancel_futures=True)


def count_shards(
    storage: Storage,
    urls: Sequence[str],
    *,
    strict: bool,
    max_record_size: int = MAX_RECORD_SIZE,
    same_offsets: bool = False,
) -> list[ShardIndex]:
    """Raises at damage if `strict`. Otherwise it takes record numbers, as it does in reading.

    With `same_offsets`, every host gets the same ones, whatever its cache held.
    """
    for path in filter(None, map(local_path, urls)):
        if Path(path).is_fifo():
            raise _UncountableError(f"Counting would use up the pipe {path!r}. Pass counts=.")
    cache = _Cache(storage, urls, same_offsets)

    def count(url: str) -> ShardIndex:
        scan = scan_shard(storage, url, max_record_size)
        if scan.damage and strict:
            raise scan.damage[0]
        extent = ShardIndex.of(
            scan.offsets, cache.size(url) or scan.end, scan.compression, len(urls)
        )
        if not scan.damage:
            cache.add(url, extent)
        return extent

    known = cache.load()
    if missing := [url for url in urls if url not in known]:
        with host_lock(cache.lock_for(missing[0])):
            known = cache.load()  # another rank may have counted while this one waited
            if missing := [url for url in dict.fromkeys(missing) if url not in known]:
                try:
                    known.update(zip(missing, in_parallel(count, missing), strict=True))
                finally:
                    cache.save()
    return [known[url] for url in urls]


class _Cache:
    """One JSON file for each folder of shards. It is only a saving, so it never fails."""

    def __init__(self, storage: Storage, urls: Sequence[str], same_offsets: bool) -> None:
        self._root, self._same_offsets = cache_folder() / "counts-1", same_offsets
        self._shard_count = len(urls)
        self._shards: dict[str, tuple[str, str, list[Any]]] = {}

        def identify(url: str) -> None:
            with contextlib.suppress(OSError):
                if version := storage.version(url):
                    self._shards[url] = (*os.path.split(version[0]), version[1])

        run = map if all(map(local_path, urls)) else in_parallel
        list(run(identify, urls))
        self._folders: dict[str, dict[str, Any]] = {}
        self._changed: set[str] = set()

    def load(self) -> dict[str, ShardIndex]:
        self._folders = {folder: {} for folder, _, _ in self._shards.values()}
        for folder, entries in self._folders.items():
            with contextlib.suppress(OSError, ValueError, TypeError):
                entries.update(json.loads(self._file(folder).read_bytes()))
        known = {}
        for url, (folder, name, stamp) in self._shards.items():
            match self._folders[folder].get(name):
                case [found, *fields] if found == stamp:
                    extent: ShardIndex | None = ShardIndex(*fields)
                    if extent and self._same_offsets:
                        extent = extent.thinned(stamp[0], self._shard_count)
                    if extent:
                        known[url] = extent
        return known

    def size(self, url: str) -> int | None:
        return self._shards[url][2][0] if url in self._shards else None

    def add(self, url: str, extent: ShardIndex) -> None:
        if url in self._shards:
            folder, name, stamp = self._shards[url]
            self._folders[folder][name] = [stamp, *extent]
            self._changed.add(folder)

    def save(self) -> None:
        for folder in self._changed:
            with contextlib.suppress(OSError):
                replace_file(self._file(folder), json.dumps(self._folders[folder]))

    def lock_for(self, url: str) -> Path | None:
        return (
            self._file(self._shards[url][0]).with_suffix(".lock") if url in self._shards else None
        )

    def _file(self, folder: str) -> Path:
        return self._root / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}.json"


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("WDS_TFREC_CACHE") or home / "wds_tfrec")


@contextlib.contextmanager
def host_lock(path: Path | None) -> Iterator[None]:
    """Lets one process of a host at a time in. It only saves work, so it never fails."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(open(path, "w"))
                fcntl.flock(lock, fcntl.LOCK_EX)
                # Closing is not enough: a worker that was forked meanwhile would keep the lock.
                stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
        yield
