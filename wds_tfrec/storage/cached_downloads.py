"""Downloads that take from the cache what it holds, and add to it what they fetch."""

from __future__ import annotations

from .cache import Entry
from .downloads import UNKNOWN_SIZE, Download
from .links import Link
from .pieces import PAGE, Pieces, Stamp
from .streams import Chunk
from .versions import Versions


class CachedDownload(Download):
    """Uses no piece until the source has said that it still has the same version."""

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
        if self.version and self.is_plain and self.has_size:
            return Stamp.of(self.size, self.version)
        return None

    async def _fetch(self, start: int, stop: int) -> list[Chunk]:
        chunks = await self._fetch_pages(start - start % PAGE, stop + -stop % PAGE)
        return _cut(chunks, start % PAGE, stop - start)

    async def _fetch_pages(self, start: int, stop: int) -> list[Chunk]:
        held, spans = await self._traffic.on_disk(self._pieces.read, start, stop)
        if any(span.data for span in spans):
            chunks: list[Chunk] = []
            for span in spans:
                chunks += [span.data] if span.data else await self._download(span.start, span.stop)
            if self.encoding is None:  # no gap, or only past the end: the version is still unheard
                self.size = UNKNOWN_SIZE
                await super()._fetch(0, 1)
            if self._stamp() == held:
                return chunks
        return await self._download(start, stop)

    async def _download(self, start: int, stop: int) -> list[Chunk]:
        chunks = await super()._fetch(start, stop)
        stamp = self._stamp()
        if chunks and stamp and not self._has_failed and self._cache.admits(stamp.file_size):
            is_whole = not self._offset and (self._stop is None or self._stop >= self.size)
            try:
                await self._traffic.on_disk(self._pieces.write, stamp, start, chunks, is_whole)
            except OSError as error:
                self._has_failed = True
                self._cache.warn_of_disk(error)
        elif chunks and self._offset and not self.version and not self.encoding:
            self._cache.warn(
                "its server sends no ETag or Last-Modified, and it is read in parts",
                "Read it once from its start to its end, or use another server.",
            )
        return chunks


def _cut(chunks: list[Chunk], skipped: int, count: int) -> list[Chunk]:
    kept = []
    for chunk in chunks:
        if part := chunk[max(skipped, 0) : max(skipped + count, 0)]:
            kept.append(part)
        skipped -= len(chunk)
    return kept
