"""The ways to read a remote URL: from a whole copy, if the cache has one, or from its source."""

from __future__ import annotations

import asyncio
import os
from concurrent.futures import Future

from .cache import Entry
from .cached_downloads import CachedDownload
from .downloads import Download, first_byte
from .freshness import may_serve
from .globs import Child
from .links import Link
from .remote_streams import RemoteStream
from .streams import AHEAD_BYTES, Stream, open_copy
from .versions import Versions

Chunks = list[bytes]


class Remote:
    """New copies go to the first of the `entries`. There are none without a cache."""

    def __init__(self, link: Link, entries: list[Entry]) -> None:
        self.link, self.entries = link, entries
        self._checking = asyncio.Lock()

    def open(self, offset: int, stop: int | None, ahead: int, versions: Versions | None) -> Stream:
        link, check = self.link, None
        for entry in self.entries:
            if entry.is_settled and (copy := open_copy(entry, link.url, offset, versions)):
                return copy
        if any(os.path.exists(entry.whole_path) for entry in self.entries):
            check = link.traffic.start(self._current_copy())
        place = self.entries[0] if self.entries else None
        return RemoteStream(link, offset, stop, ahead, versions, place, check)

    def open_uncached(self) -> Stream:
        return RemoteStream(self.link, 0, None, AHEAD_BYTES)

    def fetch(self, start: int, stop: int, versions: Versions | None) -> Future[Chunks]:
        try:
            self.link.client()
        except OSError as error:
            failed: Future[Chunks] = Future()
            failed.set_exception(error)
            return failed
        return self.link.traffic.start(self._fetch(start, stop, versions))

    def list(self, prefix: str = "") -> list[Child]:
        self.link.client()
        return self.link.traffic.start(self.link.children(prefix)).result()

    def probe(self) -> Download:
        self.link.client()
        return self.link.traffic.start(first_byte(self.link)).result()

    def exists(self) -> bool:
        try:
            self.probe()
            return True
        except FileNotFoundError:
            pass
        try:
            return bool(self.list())
        except (FileNotFoundError, PermissionError):  # reading may be allowed and listing not
            return False

    async def _current_copy(self) -> Entry | None:
        async with self._checking:
            for entry in self.entries:
                if await may_serve(entry, self.link):
                    return entry
        return None

    async def _fetch(self, start: int, stop: int, versions: Versions | None) -> Chunks:
        def read_copy(entry: Entry) -> Chunks | None:
            if copy := open_copy(entry, link.url, start, versions):
                with copy:
                    return copy.read_chunks(stop - start)
            return None

        link = self.link
        if self.entries and (entry := await self._current_copy()):
            chunks = await link.traffic.on_disk(read_copy, entry)
            if chunks is not None:
                return chunks
        if not link.has_ranges:
            raise link.lacks_ranges()
        download = Download(link, versions)
        if self.entries:
            download = CachedDownload(link, versions, self.entries[0], start, stop)
        download.needs_ranges = True
        return await download.fetch(start, stop)
