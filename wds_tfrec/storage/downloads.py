"""Byte ranges that are either complete or an error. Runs on fsspec's I/O thread."""

from __future__ import annotations

import asyncio
import re
import sys
from collections.abc import Callable

from ..errors import StaleError
from .links import Link
from .replies import Reply
from .retries import status_of
from .streams import Chunk, RangesUnsupportedError
from .versions import Versions, hold, replaced, version_digest

UNKNOWN_SIZE = sys.maxsize

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(-?\d+)/(\d+|\*)")


class Download:
    """Ranges of one version of an object. Ask for several at once only after `on_known`."""

    def __init__(self, link: Link, versions: Versions | None = None) -> None:
        self._link, self._versions, self._traffic = link, versions, link.traffic
        self.needs_ranges = False  # whether to refuse what is not the content, served in ranges
        self.on_known: Callable[[], object] = lambda: None  # called once `encoding` is
        self.size = UNKNOWN_SIZE
        self.encoding: str | None = None  # None until it is known, and empty for none
        self.version: str | None = None  # None until a reply has named one
        self.tag = b""  # its digest
        self._has_reply = False
        self._furthest = 0
        # Where Range is ignored or the size is unknown, ranges take turns on one response.
        self.in_turns = False
        self._turn = asyncio.Lock()

    @property
    def has_size(self) -> bool:
        return self.size != UNKNOWN_SIZE

    @property
    def is_plain(self) -> bool:
        """Whether the stored bytes are known to be the content."""
        return self.encoding == ""

    @property
    def keeps_pieces(self) -> bool:
        """Whether the ranges go into a cache."""
        return False

    async def fetch(self, start: int, stop: int) -> list[Chunk]:
        """The bytes from `start` to `stop`; fewer only at the true end of the object."""
        # The first range takes a turn too, since it may find that the others must wait for it.
        if self.in_turns or not self._has_reply:
            async with self._turn:
                if self.in_turns or not self._has_reply:
                    return await self._fetch(start, stop)
        return await self._fetch(start, stop)

    def close(self) -> None:
        if reply := self._traffic.unpark(self):
            reply.close()

    async def _fetch(self, start: int, stop: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        retries = self._link.new_retries()
        # A pause keeps its place, so a server that is overloaded gets no new requests instead.
        async with self._traffic.place:
            while start < min(stop, self.size):
                known = len(chunks)
                try:
                    await self._attempt(start, stop, chunks)
                except (StaleError, RangesUnsupportedError):
                    raise
                except Exception as error:
                    if len(chunks) > known:
                        retries.reset()
                    await retries.pause_or_raise(error)
                start += sum(map(len, chunks[known:]))
        return chunks

    async def _attempt(self, start: int, stop: int, chunks: list[Chunk]) -> None:
        if self.needs_ranges and not self._link.has_ranges:  # as an earlier request has found
            raise self._link.lacks_ranges()
        reply = self._traffic.unpark(self)
        if reply and reply.position > start:
            reply.close()
            reply = None
        try:
            reply = reply or await self._link.get(start, min(stop, self.size))
        except Exception as error:
            if status_of(error) != 416:
                raise
            if start and self.encoding is None:  # past the end, of an object that is still unknown
                await self._attempt(0, 1, [])
            if self.size > start:
                self._set_size(start)
            return
        is_parked = False
        try:
            end = self._check(reply, start, stop)
            while reply.position < min(stop, end, self.size):
                unwanted = start - reply.position
                wanted = min(unwanted, 1 << 20) if unwanted > 0 else stop - reply.position
                chunk = await reply.read(wanted)
                if not chunk and end == self.size == UNKNOWN_SIZE:
                    self._set_size(reply.position)  # a chunked body, which has an end marker
                elif not chunk:
                    raise ConnectionError(f"the response ended early, at byte {reply.position}")
                elif unwanted <= 0:
                    chunks.append(chunk)
                    self._furthest = max(self._furthest, reply.position + len(chunk))
                reply.position += len(chunk)
            is_parked = self.in_turns and reply.position < min(end, self.size)
        finally:
            if is_parked:
                self._traffic.park(self, reply)
            else:
                reply.close()

    def _check(self, reply: Reply, start: int, stop: int) -> int:
        """Holds a reply against the earlier ones, and returns the byte at which its body ends."""
        header = reply.headers.get
        version = header("x-goog-generation") or header("etag") or header("last-modified")
        encoding = header("content-encoding", "").lower().removeprefix("identity")
        span = _CONTENT_RANGE.fullmatch(header("content-range", ""))
        is_chunked = "chunked" in header("transfer-encoding", "").lower()
        size = span[3] if span else "*" if is_chunked else header("content-length")
        if not size and not self.has_size:
            raise ValueError(
                "the server gives no length, so a download that broke off would look complete. "
                "Use a server that sends Content-Length, or copy the file."
            )
        self.version, self._has_reply = version, True
        self.in_turns = self.in_turns or not span or size == "*"
        self._learn(
            int(size) if size and size != "*" else self.size, version_digest(version), encoding
        )
        # Some servers answer a range that covers all with a plain 200.
        is_all = not start and stop >= self.size
        if self.needs_ranges and (not self.is_plain or (self.in_turns and not is_all)):
            raise self._link.lacks_ranges()
        if not span:
            return self.size
        if start < self.size and not int(span[1]) <= start <= int(span[2]):
            raise ConnectionError(f"asked for byte {start} and got {span[0]}")
        reply.position = reply.position or int(span[1])
        return int(span[2]) + 1

    def _learn(self, size: int, tag: bytes, encoding: str) -> None:
        is_first = self.encoding is None
        if not is_first and (tag, encoding) != (self.tag, self.encoding):
            raise self._changed()
        self.tag, self.encoding = tag, encoding
        self._set_size(size)
        if is_first:
            self.on_known()

    def _set_size(self, size: int) -> None:
        if self.size not in (UNKNOWN_SIZE, size) or size < self._furthest:
            raise self._changed()
        self.size = size
        content_size = size if not size or (self.has_size and self.is_plain) else None
        hold(self._versions, self._link.url, content_size, self.tag.hex() or None)

    def _changed(self) -> Exception:
        if self._versions is not None:
            return replaced(self._link.url)
        return ValueError("the object changed while it was being read. Give new data a new name.")


async def first_byte(link: Link) -> Download:
    """A download that knows the object's size, version and encoding."""
    download = Download(link)
    await download.fetch(0, 1)
    download.close()
    return download
