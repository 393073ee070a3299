"""Random access to the records of uncompressed shards, in place."""

from __future__ import annotations

import operator
import secrets
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import Dataset

from .engine.samples import sample_of
from .errors import DataError
from .features import make_parser
from .format import MAX_RECORD_SIZE, read_frame
from .index import Catalog, ShardIndex, in_parallel, scan_shard
from .plan.seeds import derive
from .storage import Storage, redact
from .storage.streams import MAX_RUN_BYTES

_TO_THE_END = -1  # a manifest does not say where a shard's last record ends


class IndexedDataset(Dataset[Any]):
    """`len` and `[i]`, for `DistributedSampler` and any other sampler.

    It walks each shard once, unless a manifest has the offsets of all its records, and keeps
    8 bytes a record. It holds no open file. Each read draws new random crops, until `set_epoch`
    is called.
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
        self._parser, self._transform = make_parser(features, parse), transform
        self._seed, self._verify = operator.index(seed), verify
        # Whether one was set, and which.
        self._epoch = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()
        shards = self._catalog.urls
        extents = dict(zip(shards, self._catalog.extents or (), strict=False))
        self._catalog.extents = None  # or their offsets would be held twice
        self._bounds = list(
            in_parallel(lambda url: self._frame_bounds(url, extents.get(url)), shards)
        )
        self._firsts = np.cumsum([0, *(len(bounds) - 1 for bounds in self._bounds)])
        if not len(self):
            warnings.warn("The dataset has no records: its shards are empty.", stacklevel=2)

    def set_epoch(self, epoch: int) -> None:
        """From now on, `seed` and the epoch fix each record's crops, in persistent workers too."""
        self._epoch[1] = epoch
        self._epoch[0] = True

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} records")
        index %= len(self)
        shard = int(np.searchsorted(self._firsts, index, side="right")) - 1
        number, name = index - int(self._firsts[shard]), self._catalog.names[shard]
        start, stop = self._bounds[shard][number : number + 2].tolist()
        frame = self._read(self._catalog.urls[shard], start, stop)
        payload = read_frame(frame, name, number, start, verify=self._verify)
        seed, place = self._seed_for(index), (shard, number, start)
        sample = sample_of(self._parser, payload, seed, place, self._catalog.names)
        if isinstance(sample, DataError):
            raise sample
        return self._transform(sample) if self._transform else sample

    def _seed_for(self, index: int) -> int:
        is_set, epoch = self._epoch.tolist()
        # A generator would not do: each fork copies it, and ranks and epochs often seed it alike.
        return derive(self._seed, epoch, index) if is_set else secrets.randbits(64)

    def _read(self, url: str, start: int, stop: int) -> bytes:
        # A range that passes the end of an object is answered with what is there.
        size = MAX_RUN_BYTES if stop == _TO_THE_END else stop - start
        limit = MAX_RECORD_SIZE if stop == _TO_THE_END else size
        frame = bytearray()
        with self._catalog.storage.open(url, start, stop=start + size) as stream:
            while len(frame) < limit and (more := stream.read(min(limit - len(frame), 1 << 20))):
                frame += more
        return bytes(frame)

    def _frame_bounds(self, url: str, extent: ShardIndex | None) -> np.ndarray:
        if extent and extent.compression == "none" and len(extent.offsets) == extent.records > 0:
            return np.append(extent.offsets, _TO_THE_END)
        scan = scan_shard(self._catalog.storage, url)
        if scan.damage:
            raise scan.damage[0]
        if scan.compression != "none" and len(scan.offsets):
            raise DataError(
                f"a {scan.compression} shard can't be read at random. Decompress it, or stream it "
                "with TFRecordDataset.",
                redact(url),
            )
        return np.append(scan.offsets, scan.end)

    def __getstate__(self) -> dict[str, Any]:
        functions = cloudpickle.dumps((self._parser, self._transform))
        return {**vars(self), "_parser": functions, "_transform": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._parser, self._transform = cloudpickle.loads(state["_parser"])
