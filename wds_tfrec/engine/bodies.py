"""The bytes of extents that can't be read straight into a chunk."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

from ..errors import InflateError
from ..index.compressed import Request, read_range
from ..index.points import Stretch
from ..storage.urls import is_remote
from .shards import ShardReader


class Body:
    """Of one extent, from a store or a disk. It is inflated if its shard has restart points."""

    def __init__(self, shards: ShardReader, shard: int, start: int, stop: int) -> None:
        self._shards, self._shard, self._compressed = shards, shard, shards.compressed(shard)
        self._url = shards.catalog.urls[shard]
        self._inflated = self._stored = start, stop
        self._stretch: Stretch | None = None
        self._primer: Request | None = None
        self._request: Request | None = None

    def request(self) -> list[Request]:
        """Asks for what is remote. It may first have to wait for the shard's table of points."""
        try:
            if self._compressed:
                self._stretch = stretch = self._compressed.stretch(*self._inflated)
                self._stored = stretch.point.start, stretch.stop
                self._primer = self._compressed.request(*stretch.primer)
            if is_remote(self._url):
                self._request = self._shards.fetch(self._shard, *self._stored)
        except Exception as error:  # it is due when the extent is
            self._request = Future()
            self._request.set_exception(error)
        return [request for request in (self._primer, self._request) if request]

    def result(self) -> list[Any]:
        """Its bytes, in pieces. There are none at damage, which the careful reader words."""
        request, primer = self._request, self._primer
        self._request = self._primer = None  # their bytes are not kept
        if request:
            body = request.result()
        else:
            body = [read_range(self._shards.storage, self._url, *self._stored)]
        if not (self._compressed and self._stretch):
            return body
        try:
            return self._compressed.inflated(self._stretch, primer, b"".join(body), *self._inflated)
        except InflateError:
            return []
