"""The ways to read a remote URL: from a whole copy, if the cache has one, or from its source."""

from __future__ import annotations

import os
from concurrent.futures import Future

from .cache import Entry
from .cached_downloads import CachedDownload
from .downloads import Download, first_byte
from .freshness import may_serve
from .globs import Child
from .links import Link
from .remote_streams import RemoteStream
from .resumed_streams import ResumedStream
from .streams import AHEAD_BYTES, Chunk, Ends, FileStream, RangesUnsupportedError, Stream, open_copy
from .urls import shown
from .versions import Versions

Chunks = list[Chunk]


class Remote:
    """New copies go to the first of the `entries`. There are none without a cache."""

    def __init__(self, link: Link, entries: list[Entry]) -> None:
        self.link, self.entries = link, entries

    def open(self, offset: int, stop: int | None, ahead: int, versions: Versions | None) -> Stream:
        def open_at(position: int, ahead: int) -> Stream:
            place = self.entries[0] if self.entries else None
            copy = self._open_copy(position, versions)
            return copy or RemoteStream(self.link, position, stop, ahead, versions, place)

        copied = [entry for entry in self.entries if os.path.exists(entry.whole_path)]
        if not copied:
            return open_at(offset, ahead)
        check = None if copied[0].is_settled else self.link.traffic.start(self._has_copy())
        is_held = versions is not None
        return ResumedStream(self.link.url, open_at, offset, ahead, is_held=is_held, ready=check)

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
        async def ask() -> Download:
            # A node without a network, which lives on its copies, waits out the retries only once.
            if await self._has_copy() and self.entries[0].cache.is_offline:
                raise OSError(f"{shown(self.link.url)}: its source is out of reach.")
            return await first_byte(self.link)

        self.link.client()
        return self.link.traffic.start(ask()).result()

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

    def serves_ranges(self) -> bool:
        source = self.probe()
        return not source.size or (source.is_plain and not source.in_turns)

    def ends(self, count: int) -> Ends | None:
        async def from_source() -> Ends:
            download = Download(self.link.in_a_hurry())
            download.needs_ranges = True
            head = b"".join(await download.fetch(0, count))
            if (size := download.size) <= count:
                return size, head, head
            return size, head, b"".join(await download.fetch(size - count, size))

        if not (copy := self._open_copy(0, None)):
            self.link.client()
            try:
                return self.link.traffic.start(from_source()).result()
            except RangesUnsupportedError:
                return None
        with copy:
            return copy.ends(count)

    def _open_copy(self, offset: int, versions: Versions | None) -> FileStream | None:
        """A whole copy that is known not to be stale."""
        for entry in self.entries:
            if entry.is_settled and (copy := open_copy(entry, self.link.url, offset, versions)):
                return copy
        return None

    async def _has_copy(self) -> bool:
        async with self.link.checking:
            for entry in self.entries:
                if await may_serve(entry, self.link):
                    return True
        return False

    async def _fetch(self, start: int, stop: int, versions: Versions | None) -> Chunks:
        def read_copy() -> Chunks | None:
            if copy := self._open_copy(start, versions):
                with copy:
                    return copy.read_chunks(stop - start)
            return None

        link = self.link
        if self.entries and await self._has_copy():
            chunks = await link.traffic.on_disk(read_copy)
            if chunks is not None:
                return chunks
        download = Download(link, versions)
        if self.entries:
            download = CachedDownload(link, versions, self.entries[0], start, stop)
        download.needs_ranges = True
        return await download.fetch(start, stop)
