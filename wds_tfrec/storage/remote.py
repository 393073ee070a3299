"""The ways to read a remote URL: from a whole copy, if the cache has one, or from its source."""

from __future__ import annotations

import os
from concurrent.futures import Future

from .cache import Cache
from .cached_downloads import new_download
from .downloads import Download, first_byte
from .freshness import may_serve
from .globs import Child
from .links import Link
from .remote_streams import RemoteStream
from .resumed_streams import ResumedStream
from .streams import AHEAD_BYTES, Chunk, Ends, FileStream, RangesUnsupportedError, Stream, open_copy
from .urls import is_http, shown, split_query, unsigned
from .versions import Versions

Chunks = list[Chunk]


class Remote:
    def __init__(self, link: Link, cache: Cache | None) -> None:
        self.link, spellings = link, [link.url]
        if is_http(link.url):  # an earlier release named a shard beside a manifest "folder/./shard"
            address, query = split_query(link.url)
            spellings.append("/./".join(address.rsplit("/", 1)) + query)
        self.entries = [cache.entry(self.location(each)) for each in spellings] if cache else []
        self._for_new_copies = self.entries[0] if cache else None

    def location(self, url: str) -> str:
        """All that decides which bytes a spelling of the URL names."""
        location = repr((unsigned(url), self.link.client().endpoint()))
        # An earlier release kept the newest version under the name of the one that was asked for.
        return f"{location} exactly" if "?versionId=" in url and not is_http(url) else location

    def open(self, offset: int, stop: int | None, ahead: int, versions: Versions | None) -> Stream:
        def open_at(position: int, ahead: int) -> Stream:
            copy, place = self._open_copy(position, versions), self._for_new_copies
            return copy or RemoteStream(self.link, position, stop, ahead, versions, place)

        copied = [entry for entry in self.entries if os.path.exists(entry.whole_path)]
        if not copied:
            return open_at(offset, ahead)
        check = None if copied[0].is_settled else self.link.start(self._has_copy())
        is_held = versions is not None
        return ResumedStream(self.link.url, open_at, offset, ahead, is_held=is_held, ready=check)

    def open_uncached(self) -> Stream:
        return RemoteStream(self.link, 0, None, AHEAD_BYTES)

    def fetch(self, start: int, stop: int, versions: Versions | None) -> Future[Chunks]:
        return self.link.start(self._fetch(start, stop, versions))

    def list(self, prefix: str = "") -> list[Child]:
        return self.link.start(self.link.children(prefix)).result()

    def probe(self) -> Download:
        async def ask() -> Download:
            # A node without a network, which lives on its copies, waits out the retries only once.
            if await self._has_copy() and self.entries[0].cache.is_offline:
                raise OSError(f"{shown(self.link.url)}: its source is out of reach.")
            return await first_byte(self.link)

        return self.link.start(ask()).result()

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

        if copy := self._open_copy(0, None):
            with copy:
                return copy.ends(count)
        try:
            return self.link.start(from_source()).result()
        except RangesUnsupportedError:
            return None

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

        if self.entries and await self._has_copy():
            chunks = await self.link.traffic.on_disk(read_copy)
            if chunks is not None:
                return chunks
        download = new_download(self.link, versions, self._for_new_copies, start, stop)
        download.needs_ranges = True
        return await download.fetch(start, stop)
