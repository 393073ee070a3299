"""Responses whose body is still to be read."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np

from .streams import Chunk

_MOST_AT_ONCE = 64 << 20  # no memory is set aside for more, whatever length a server claims


@dataclass
class Reply:
    headers: Mapping[str, str]  # looked up in lower case
    read: Callable[[int], Awaitable[Chunk]]
    close: Callable[[], None]
    position: int = 0  # in the object, of the next byte of the body

    @classmethod
    def of(cls, response: aiohttp.ClientResponse) -> Reply:
        # A response that was read to its end has given its connection back, and `close` leaves it.
        return cls(response.headers, _Body(response).read, response.close)


class _Body(asyncio.BufferedProtocol):
    """Borrows the socket from aiohttp, to receive the rest of a body straight into one buffer.

    aiohttp would copy each 256 KB, and wake a task for it, all with the GIL.
    """

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        is_framed = "transfer-encoding" in response.headers
        self._left = 0 if is_framed else response.content_length or 0
        self._unfilled = memoryview(b"")
        self._lender: Any = None

    async def read(self, count: int) -> Chunk:
        content, connection = self._response.content, self._response.connection
        chunk: Chunk = content.read_nowait(count)  # this raises what has gone wrong
        if not chunk:
            is_rest = 0 < self._left <= min(count, _MOST_AT_ONCE)
            if is_rest and connection and connection.transport and not content.is_eof():
                chunk = await self._receive_rest(connection)
            else:
                chunk = await content.read(min(count, 1 << 20))
        self._left -= len(chunk)
        return chunk

    async def _receive_rest(self, connection: Any) -> memoryview:
        self._unfilled = buffer = np.empty(self._left, np.uint8).data
        self._lender = connection.protocol
        connection.transport.set_protocol(self)
        try:
            # This ends with the body, or raises at a break or a timeout.
            held_back = await self._response.content.read(1)
        except Exception:
            if len(self._unfilled) == len(buffer):
                raise  # otherwise the next read does, so that a retry starts after these bytes
        else:
            assert not held_back, "aiohttp had bytes that come before these"
        finally:
            if self._unfilled:
                connection.close()  # aiohttp has lost count of its bytes
        return buffer[: len(buffer) - len(self._unfilled)]

    def get_buffer(self, hint: int) -> memoryview:
        return self._unfilled

    def buffer_updated(self, count: int) -> None:
        self._unfilled = self._unfilled[count:]
        if self._unfilled:
            self._lender.start_timeout()
        elif transport := self._lender.transport:
            self._unfilled = memoryview(b"")  # TLS keeps hold of this protocol
            transport.set_protocol(self._lender)
            self._response.content.feed_eof()

    def connection_lost(self, error: Exception | None) -> None:
        self._lender.connection_lost(error)
