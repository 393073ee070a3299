"""Keeps the folder of a cache within its size, at a cost that is linear in the shards.

The processes that share the folder keep a running total in one small file. It may err on the high
side, so the folder is listed again before copies are removed. One listing serves many removals.
"""

from __future__ import annotations

import contextlib
import io
import os
import struct
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

_TOTAL = struct.Struct("<qd")  # bytes, and when they were last counted
_IDLE_SECONDS = 3600  # after which a copy no longer counts as in use
_COUNTED_SECONDS = 600  # for which the total is believed: not all who add copies have a limit
_LISTED_SECONDS = 60  # for which a listing says what to remove
_FULL_SECONDS = 10  # for which a folder with nothing to remove is left alone


class Copy(NamedTuple):
    last_use: float
    size: int
    path: str

    @classmethod
    def at(cls, path: str) -> Copy | None:
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            is_whole = path.endswith(".shard")
            size = status.st_size if is_whole else min(status.st_size, status.st_blocks * 512)
            return cls(status.st_mtime, size, path)
        return None


class Room:
    """Use it under the folder's lock. Copies that were used after `since` count as in use."""

    def __init__(self, size: float, since: float) -> None:
        self._size, self._since = size, since
        self._oldest_last: list[Copy] = []
        self._listed = self._full_until = 0.0

    def take(
        self,
        size: int,
        total: io.FileIO,
        paths: Callable[[], Iterable[str]],
        remove: Callable[[str], None],
        *,
        for_whole_shard: bool,
    ) -> bool:
        """Adds `size` to the `total`, if removing the least recently used copies makes it fit.

        Runs come from all shards in turn. If each displaced a copy that is in use, a dataset that
        is larger than the cache would lose each part before its next use.
        """
        now, stored = time.time(), os.pread(total.fileno(), _TOTAL.size, 0)
        used, counted = _TOTAL.unpack(stored) if len(stored) == _TOTAL.size else (0, 0.0)
        if counted < max(self._since, now - _COUNTED_SECONDS):
            used, counted = self._list(paths(), now), now
        if self._listed < now - _LISTED_SECONDS:
            self._oldest_last = []
        in_use_since = max(self._since, now - _IDLE_SECONDS)
        while used + size > self._size:
            if not self._oldest_last:
                if self._listed == now:
                    self._full_until = now + _FULL_SECONDS
                if now < self._full_until:
                    break
                used, counted = self._list(paths(), now), now
                continue
            is_in_use = self._oldest_last[-1].last_use >= in_use_since
            if is_in_use and not for_whole_shard:
                break
            copy = self._oldest_last.pop()
            if (not is_in_use or copy.path.endswith(".shard")) and Copy.at(copy.path) == copy:
                remove(copy.path)
                used -= copy.size
        fits = used + size <= self._size
        os.pwrite(total.fileno(), _TOTAL.pack(used + size * fits, counted), 0)
        return bool(fits)

    def _list(self, paths: Iterable[str], now: float) -> int:
        self._oldest_last = sorted(filter(None, map(Copy.at, paths)), reverse=True)
        self._listed = now
        return sum(copy.size for copy in self._oldest_last)
