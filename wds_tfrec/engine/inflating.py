"""The step between fetching and framing, for shards that have restart points."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

from ..errors import InflateError
from ..index.compressed import Request, read_range
from ..index.points import Stretch
from .shards import ShardReader


class Inflation:
    """Of one extent. If its shard is a plain one among compressed ones, it is only read."""

    def __init__(self, shards: ShardReader, shard: int, start: int, stop: int) -> None:
        self._shards, self._shard, self._compressed = shards, shard, shards.compressed(shard)
        self._inflated = self._stored = start, stop
        self._stretch: Stretch | None = None
        self._primer: Request | None = None
        self._body: Request | None = None

    def request(self) -> list[Request]:
        """Asks for what is remote. It may first have to wait for the shard's table of points."""
        try:
            if self._compressed:
                self._stretch = stretch = self._compressed.stretch(*self._inflated)
                self._stored = stretch.point.start, stretch.stop
                self._primer = self._compressed.request(*stretch.primer)
            if self._shards.is_remote(self._shard):
                self._body = self._shards.fetch(self._shard, *self._stored)
        except Exception as error:  # it is due when the extent is
            self._body = Future()
            self._body.set_exception(error)
        return [request for request in (self._primer, self._body) if request]

    def result(self) -> list[Any]:
        """Its bytes, in pieces. There are none at damage, which the careful reader words."""
        body, self._body = self._body.result() if self._body else [self._from_disk()], None
        if not (self._compressed and self._stretch):
            return body
        try:
            return self._compressed.inflated(
                self._stretch, self._primer, b"".join(body), *self._inflated
            )
        except InflateError:
            return []

    def _from_disk(self) -> bytes:
        url = self._shards.catalog.urls[self._shard]
        return read_range(self._shards.storage, url, *self._stored)
