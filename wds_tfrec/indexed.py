"""Random access to the records of shards, in place."""

from __future__ import annotations

import operator
import secrets
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np
from torch.utils.data import Dataset

from .backends.pickling import pickled
from .backends.shared_memory import SharedNumbers
from .backends.shared_versions import TABLE, SharedVersions
from .engine.samples import sample_of
from .errors import CountError, DataError, InflateError
from .features import make_parser
from .format import MAX_RECORD_SIZE, read_frame
from .index import Catalog, ShardIndex, in_parallel, scan_shard
from .index.cache import Cache
from .index.compressed import CompressedShard, read_range
from .index.points import CLOSEST
from .plan.seeds import derive
from .storage import Storage, redact

_TO_THE_END = -1  # a manifest does not say where a shard's last record ends
_LAST_RECORD_BYTES = 20 << 20  # to ask for at once


class IndexedDataset(Dataset[Any]):
    """`len` and `[i]`, for `DistributedSampler` and any other sampler.

    It walks each shard once, unless a manifest has the offsets of all its records, and keeps
    8 bytes a record. A gzip or zlib record is inflated from the restart point before it.
    It holds no open file. Each read draws new random crops, until `set_epoch` is called.
    """

    def __init__(
        self,
        urls: Any,
        *,
        features: Any = None,
        parse: Any = "example",
        transform: Callable[[dict[str, Any]], Any] | None = None,
        seed: int = 0,
        verify: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._catalog = Catalog.build(Storage(storage_options=storage_options), urls)
        storage = self._catalog.storage
        self._storage = storage.held_to(SharedVersions(storage.identity))
        self._parser, self._transform = make_parser(features, parse), transform
        self._seed, self._verify = operator.index(seed), verify
        # Whether one was set, and which.
        self._epoch = SharedNumbers(False, 0)
        shards = self._catalog.urls
        indexes = dict(zip(shards, self._catalog.indexes or (), strict=False))
        self._catalog.indexes, self._catalog.given = None, ()  # or offsets would be held twice
        found = list(in_parallel(lambda url: self._located(url, indexes.get(url)), shards))
        self._bounds = [bounds for bounds, _ in found]
        self._compressed = [compressed for _, compressed in found]
        self._firsts = np.cumsum([0, *(len(bounds) - 1 for bounds in self._bounds)])
        if not len(self):
            warnings.warn("The dataset has no records: its shards are empty.", stacklevel=2)

    def set_epoch(self, epoch: int) -> None:
        """From now on, `seed` and the epoch fix each record's crops, in persistent workers too."""
        self._epoch.set(True, epoch)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} records")
        index %= len(self)
        shard = int(np.searchsorted(self._firsts, index, side="right")) - 1
        number, name = index - int(self._firsts[shard]), self._catalog.names[shard]
        start, stop = self._bounds[shard][number : number + 2].tolist()
        try:
            frame = self._read(shard, start, stop)
        except InflateError as error:
            raise DataError(str(error), name, number, start) from None
        payload = read_frame(frame, name, number, start, verify=self._verify)
        seed, place = self._seed_for(index), (shard, number, start)
        sample = sample_of(self._parser, payload, seed, place, self._catalog.names)
        if isinstance(sample, DataError):
            raise sample
        return self._transform(sample) if self._transform else sample

    def _seed_for(self, index: int) -> int:
        is_set, epoch = self._epoch.get()
        # A generator would not do: each fork copies it, and ranks and epochs often seed it alike.
        return derive(self._seed, epoch, index) if is_set else secrets.randbits(64)

    def _read(self, shard: int, start: int, stop: int) -> bytes:
        if compressed := self._compressed[shard]:
            return compressed.read(self._storage, start, None if stop == _TO_THE_END else stop)
        url = self._catalog.urls[shard]
        if stop != _TO_THE_END:
            return read_range(self._storage, url, start, stop)
        frame = bytearray()
        # A range that passes the end of an object is answered with what is there.
        with self._storage.open(url, start, stop=start + _LAST_RECORD_BYTES) as stream:
            while len(frame) < MAX_RECORD_SIZE and (more := stream.read(1 << 20)):
                frame += more
        return bytes(frame)

    def _located(
        self, url: str, index: ShardIndex | None
    ) -> tuple[np.ndarray, CompressedShard | None]:
        """The bounds of a shard's frames, and the way into it if it is compressed."""
        can_seek = index and (index.compression == "none" or index.points)
        if index and can_seek and len(index.offsets) == index.records > 0:
            return np.append(index.offsets, _TO_THE_END), self._entered(url, index)
        scan = scan_shard(self._storage, url, spacing=CLOSEST)
        if scan.damage:
            raise scan.damage[0]
        if index and index.records != len(scan.offsets):
            raise CountError.of(len(scan.offsets), index.records, redact(url))
        if points := scan.points:
            entry = Cache.of_host("points").entry(points.to_json())
            points = points.moved_to(entry.side_file(".points"), url)
        elif scan.compression != "none" and len(scan.offsets):
            raise DataError(
                f"a {scan.compression} shard can't be read at random. Decompress it, or stream it "
                "with TFRecordDataset.",
                redact(url),
            )
        index = ShardIndex(len(scan.offsets), scan.compression, end=scan.end, points=points)
        return np.append(scan.offsets, scan.end), self._entered(url, index)

    def _entered(self, url: str, index: ShardIndex) -> CompressedShard | None:
        has_points = index.points and index.records
        return CompressedShard(self._catalog.storage, url, index) if has_points else None

    def __getstate__(self) -> dict[str, Any]:
        functions = pickled((self._parser, self._transform))
        return {**vars(self), "_parser": functions, "_transform": None, "_versions": TABLE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._parser, self._transform = cloudpickle.loads(state["_parser"])
