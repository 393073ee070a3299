"""A full shuffle of more payloads than fit in memory."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator

import numpy as np

from ..errors import name_file

_RECORD_OVERHEAD = 112  # a bytes object's header, its places in lists, and its key while sorting
_BUCKET_BITS = 8
_BUCKETS = 1 << _BUCKET_BITS


class DiskShuffle:
    """Takes payloads, and then gives them back once, in an order that only `seed` decides.

    Each payload gets a random 64-bit key, and the order is that of the keys. About `max_bytes`
    are held in memory, and the rest in files under `folder`.
    """

    def __init__(self, folder: str, max_bytes: int, seed: int) -> None:
        self._random = np.random.PCG64(seed)  # whose raw output NumPy keeps the same for good
        self._sorter = _Sorter(os.path.join(folder, "bucket"), max_bytes, 64 - _BUCKET_BITS)
        self.count = 0

    def add(self, payloads: list[bytes]) -> None:
        self._sorter.add(self._random.random_raw(len(payloads)), payloads)
        self.count += len(payloads)

    def __iter__(self) -> Iterator[bytes]:
        return self._sorter.drain()


class _Sorter:
    """Sorts by key. What does not fit goes to buckets by the key's bits from `shift` up.

    Each bucket is then sorted in the same way, by the bits below.
    """

    def __init__(self, path: str, max_bytes: int, shift: int) -> None:
        self._path, self._max_bytes, self._shift = path, max_bytes, shift
        self._keys = bytearray()
        self._payloads: list[bytes] = []
        self._size = 0
        self._buckets: set[int] = set()

    def add(self, keys: np.ndarray, payloads: list[bytes]) -> None:
        if self._size > self._max_bytes and self._shift >= 0:
            self._spill()
        self._keys += keys.tobytes()
        self._payloads += payloads
        self._size += sum(map(len, payloads)) + _RECORD_OVERHEAD * len(payloads)

    def drain(self) -> Iterator[bytes]:
        if not self._buckets:
            yield from self._take_sorted()[1]
            return
        self._spill()
        for bucket in sorted(self._buckets):
            path = f"{self._path}-{bucket}"
            inner = _Sorter(path, self._max_bytes, self._shift - _BUCKET_BITS)
            with open(path, "rb") as file:
                while file.peek(1):
                    inner.add(*pickle.load(file))
            os.remove(path)
            yield from inner.drain()

    def _take_sorted(self) -> tuple[np.ndarray, np.ndarray]:
        keys, payloads = np.frombuffer(self._keys, np.uint64), np.array(self._payloads, object)
        self._keys, self._payloads, self._size = bytearray(), [], 0
        order = np.argsort(keys, kind="stable")
        return keys[order], payloads[order]

    def _spill(self) -> None:
        keys, payloads = self._take_sorted()
        buckets = (keys >> np.uint64(self._shift)).astype(np.uint8)
        bounds = np.searchsorted(buckets, np.arange(_BUCKETS + 1))
        for bucket in np.flatnonzero(np.diff(bounds)).tolist():
            part, path = slice(bounds[bucket], bounds[bucket + 1]), f"{self._path}-{bucket}"
            try:
                with open(path, "ab") as file:
                    pickle.dump((keys[part], payloads[part].tolist()), file)
            except OSError as error:
                name_file(error, path)
                raise
            self._buckets.add(bucket)
