"""Downloads that take from the cache what it holds, and add to it what they fetch."""

from __future__ import annotations

from .cache import Entry
from .downloads import Download
from .links import Link
from .pieces import PAGE, Pieces, Stamp
from .streams import Chunk
from .versions import Versions

MAX_GAPS = 2  # each costs a request, so a range with more is fetched whole


class CachedDownload(Download):
    """Uses no piece until the source has told this dataset that it still has that version."""

    def __init__(
        self, link: Link, versions: Versions | None, entry: Entry, offset: int, stop: int | None
    ) -> None:
        super().__init__(link, versions)
        self._cache, self._pieces = entry.cache, Pieces(entry)
        self._offset, self._stop = offset, stop
        self._has_failed = False

    @property
    def keeps_pieces(self) -> bool:
        return self._stamp() is not None and not self._has_failed

    def _stamp(self) -> Stamp | None:
        """None unless the source's pieces can be matched, and are the content itself."""
        is_known = self.tag and self.is_plain and self.has_size
        return Stamp(self.size, self.tag) if is_known else None

    async def _fetch(self, start: int, stop: int) -> list[Chunk]:
        chunks = await self._fetch_pages(start - start % PAGE, stop + -stop % PAGE)
        return _cut(chunks, start % PAGE, stop - start)

    async def _fetch_pages(self, start: int, stop: int) -> list[Chunk]:
        held, spans = await self._traffic.on_disk(self._pieces.read, start, stop)
        gaps = sum(not span.data for span in spans)
        if held and gaps < len(spans) and gaps <= MAX_GAPS:
            chunks: list[Chunk] = []
            for span in spans:
                chunks += [span.data] if span.data else await self._download(span.start, span.stop)
            if self.encoding is None:  # there was no gap, so the version is still unheard
                await self._ask_about(held)
            if self._stamp() == held:
                return chunks
        return await self._download(start, stop)

    async def _ask_about(self, held: Stamp) -> None:
        async with self._link.checking:  # once for all ranges that are waiting
            if self._pieces.is_confirmed(held):
                self._learn(held.size, held.digest, "")
                return
            await super()._fetch(0, 1)
            if self._stamp() == held:
                await self._traffic.on_disk(self._pieces.confirm, held)

    async def _download(self, start: int, stop: int) -> list[Chunk]:
        chunks = await super()._fetch(start, stop)
        stamp = self._stamp()
        is_whole = not self._offset and (self._stop is None or self._stop >= self.size)
        if chunks and stamp and not self._has_failed:
            if is_whole and not self._cache.admits(stamp.file_size):
                return chunks
            try:
                await self._traffic.on_disk(self._pieces.write, stamp, start, chunks, is_whole)
            except OSError as error:
                self._has_failed = True
                self._cache.warn_of_disk(error)
        elif chunks and self._offset and not self.tag and not self.encoding:
            self._cache.warn(
                "its server sends no ETag or Last-Modified, and it is read in parts",
                "Read it once from its start to its end, or use another server.",
            )
        return chunks


def new_download(
    link: Link, versions: Versions | None, entry: Entry | None, offset: int, stop: int | None
) -> Download:
    if entry:
        return CachedDownload(link, versions, entry, offset, stop)
    return Download(link, versions)


def _cut(chunks: list[Chunk], skipped: int, count: int) -> list[Chunk]:
    kept: list[Chunk] = []
    for chunk in chunks:
        if part := memoryview(chunk)[max(skipped, 0) : max(skipped + count, 0)]:
            kept.append(part)
        skipped -= len(chunk)
    return kept
