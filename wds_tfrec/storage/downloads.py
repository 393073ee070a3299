"""Byte ranges and listings that are either complete or an error. Runs on fsspec's I/O thread."""

from __future__ import annotations

import asyncio
import contextlib
import re
import sys

from .clients import Client
from .globs import Child
from .retries import Retries, status_of
from .web import Reply, Targets

UNKNOWN_SIZE = sys.maxsize


async def list_folder(client: Client, url: str, prefix: str, retries: Retries) -> list[Child]:
    while True:
        try:
            return await client.children(url, prefix)
        except Exception as error:
            await retries.pause_or_raise(error)


class Download:
    """Ranges of one version of an object. Await the first before asking for several at once."""

    alignment = 1  # ranges are best ended at multiples of this

    def __init__(
        self, client: Client, url: str, retries: int, timeout: float, targets: Targets
    ) -> None:
        self._client, self._url, self._retries, self._timeout = client, url, retries, timeout
        self._targets = targets
        self.size = UNKNOWN_SIZE
        self.encoding: str | None = None  # None until a reply has come
        self.version: str | None = None
        self._furthest = 0
        # Where Range is ignored or the size is unknown, ranges take turns on one response.
        self._in_turns = False
        self._turn = asyncio.Lock()
        self._unfinished: Reply | None = None

    @property
    def has_size(self) -> bool:
        return self.size != UNKNOWN_SIZE

    @property
    def keeps_pieces(self) -> bool:
        """Whether the ranges go into a cache."""
        return False

    async def fetch(self, start: int, stop: int) -> list[bytes]:
        """The bytes from `start` to `stop`; fewer only at the true end of the object."""
        async with self._turn if self._in_turns else contextlib.nullcontext():
            return await self._fetch(start, stop)

    def close(self) -> None:
        if self._unfinished:
            self._unfinished.close()

    async def _fetch(self, start: int, stop: int) -> list[bytes]:
        chunks: list[bytes] = []
        retries = Retries(self._url, self._retries, self._timeout)
        while start < min(stop, self.size):
            known = len(chunks)
            try:
                await self._attempt(start, stop, chunks)
            except Exception as error:
                if len(chunks) > known:
                    retries.reset()
                await retries.pause_or_raise(error)
            start += sum(map(len, chunks[known:]))
        return chunks

    async def _attempt(self, start: int, stop: int, chunks: list[bytes]) -> None:
        reply, self._unfinished = self._unfinished, None
        if reply and reply.position > start:
            reply.close()
            reply = None
        try:
            reply = reply or await self._client.get(
                self._url, start, min(stop, self.size), self._targets
            )
        except Exception as error:
            if status_of(error) != 416:
                raise
            self._set_size(start)
            return
        try:
            end = self._check(reply, start)
            while reply.position < min(stop, end, self.size):
                unwanted = start - reply.position
                wanted = unwanted if unwanted > 0 else stop - reply.position
                chunk = await reply.read(min(wanted, 1 << 20))
                if not chunk and end == self.size == UNKNOWN_SIZE:
                    self._set_size(reply.position)  # a chunked body, which has an end marker
                elif not chunk:
                    raise ConnectionError(f"the response ended early, at byte {reply.position}")
                elif unwanted <= 0:
                    chunks.append(chunk)
                    self._furthest = max(self._furthest, reply.position + len(chunk))
                reply.position += len(chunk)
            if self._in_turns and reply.position < min(end, self.size):
                self._unfinished = reply
        finally:
            if reply is not self._unfinished:
                reply.close()

    def _check(self, reply: Reply, start: int) -> int:
        """Holds a reply against the earlier ones, and returns the byte at which its body ends."""
        header = reply.headers.get
        version = header("x-goog-generation") or header("etag") or header("last-modified")
        encoding = header("content-encoding", "").lower()
        span = re.fullmatch(r"bytes[ =](\d+)-(-?\d+)/(\d+|\*)", header("content-range", ""))
        if self.encoding is None:
            self.version, self.encoding = version, encoding
            self._in_turns = not span or span[3] == "*"
        elif (version, encoding) != (self.version, self.encoding):
            raise ValueError(_CHANGED)
        if span:
            if span[3] != "*":
                self._set_size(int(span[3]))
            if start < self.size and not int(span[1]) <= start <= int(span[2]):
                raise ConnectionError(f"asked for byte {start} and got {span[0]}")
            reply.position = reply.position or int(span[1])
            return int(span[2]) + 1
        if "chunked" in header("transfer-encoding", "").lower():
            return self.size
        if length := header("content-length"):
            self._set_size(int(length))
        if self.size == UNKNOWN_SIZE:
            raise ValueError(
                "the server gives no length, so a download that broke off would look complete. "
                "Use a server that sends Content-Length, or copy the file."
            )
        return self.size

    def _set_size(self, size: int) -> None:
        if self.size not in (UNKNOWN_SIZE, size) or size < self._furthest:
            raise ValueError(_CHANGED)
        self.size = size


_CHANGED = "the object changed while it was being read. Give new data a new name."
