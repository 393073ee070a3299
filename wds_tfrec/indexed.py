"""Random access to the records of uncompressed shards, in place."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import Dataset

from .errors import DataError
from .features import make_parser
from .format import read_frame
from .manifest import Catalog, scan_shard
from .manifest.counting import in_parallel
from .plan.seeds import derive
from .reading.samples import sample_of
from .storage import Storage


class IndexedDataset(Dataset[Any]):
    """`len` and `[i]`, for `DistributedSampler` and any other sampler.

    It walks the shards once, and keeps 8 bytes a record. It holds no open file.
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
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
        self._bounds = list(in_parallel(self._frame_bounds, self._catalog.urls))
        self._firsts = np.cumsum([0, *(len(bounds) - 1 for bounds in self._bounds)])

    def set_epoch(self, epoch: int) -> None:
        """Renews the random crops of `Image` features, in persistent workers too."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} records")
        index %= len(self)
        shard = int(np.searchsorted(self._firsts, index, side="right")) - 1
        number, name = index - int(self._firsts[shard]), self._catalog.names[shard]
        start, stop = self._bounds[shard][number : number + 2].tolist()
        frame = bytearray()
        with self._catalog.storage.open(self._catalog.urls[shard], start) as stream:
            while len(frame) < stop - start and (more := stream.read(stop - start - len(frame))):
                frame += more
        payload = read_frame(bytes(frame), name, number, start, verify=self._verify)
        seed, place = derive(self._seed, int(self._epoch), index), (shard, number, start)
        sample = sample_of(self._parser, payload, seed, place, self._catalog.names)
        if isinstance(sample, DataError):
            raise sample
        return self._transform(sample) if self._transform else sample

    def _frame_bounds(self, url: str) -> np.ndarray:
        scan = scan_shard(self._catalog.storage, url)
        if scan.damage:
            raise scan.damage[0]
        if scan.compression != "none" and len(scan.offsets):
            raise DataError(
                f"a {scan.compression} shard can't be read at random. Decompress it, or stream it "
                "with TFRecordDataset.",
                self._catalog.names[self._catalog.urls.index(url)],
            )
        return np.append(scan.offsets, scan.end)

    def __getstate__(self) -> dict[str, Any]:
        functions = cloudpickle.dumps((self._parser, self._transform))
        return {**vars(self), "_parser": functions, "_transform": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._parser, self._transform = cloudpickle.loads(state["_parser"])
