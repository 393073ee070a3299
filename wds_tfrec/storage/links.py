"""Single requests to one remote URL."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from .clients import Client, client_for
from .globs import Child
from .replies import Reply
from .retries import Retries, as_os_error
from .streams import RangesUnsupportedError
from .traffic import traffic
from .urls import origin, shown
from .web import Route, is_hub_address

T = TypeVar("T")


class Link:
    """How this process reaches a URL. The coroutines run on the I/O thread."""

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float, retries: int) -> None:
        self.url, self.traffic = url, traffic()
        self.has_ranges = True  # until a reply shows otherwise
        self.checking = asyncio.Lock()  # held to ask whether what the cache has is current
        self._options, self._timeout, self._retries = options, timeout, retries
        self._client: Client | None = None
        self._route = Route(redirects=is_hub_address(url))
        self._stragglers = self.traffic.stragglers[origin(url)]

    def client(self) -> Client:
        """Call it before anything goes to the I/O thread, since making one may block."""
        try:
            self._client = self._client or client_for(self.url, self._options, self._timeout)
            return self._client
        except Exception as error:
            # Such as a missing file of credentials, which must not pass for a missing object.
            cause = RuntimeError(f"{type(error).__name__}: {error}")
        raise as_os_error(cause, self.url, "can't make a client: ")

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Makes the client on this thread, and has the I/O thread do the work."""
        try:
            self.client()
        except OSError as error:
            work.close()
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed
        return self.traffic.start(work)

    def in_a_hurry(self) -> Link:
        """The same, with one retry at most."""
        link = copy.copy(self)
        link._retries = min(self._retries, 1)
        return link

    def new_retries(self) -> Retries:
        return Retries(self.url, self._retries, self._timeout)

    def lacks_ranges(self) -> RangesUnsupportedError:
        self.has_ranges = False
        return RangesUnsupportedError(f"{shown(self.url)} can only be read from front to back.")

    async def get(self, start: int, stop: int) -> Reply:
        return await self._stragglers.first_reply(
            lambda: self.client().get(self.url, start, stop, self._route)
        )

    async def children(self, prefix: str) -> list[Child]:
        client = self.client()
        retries = Retries(self.url, 0 if client.retries_listings else self._retries, self._timeout)
        async with self.traffic.place:
            while True:
                try:
                    return await client.children(self.url, prefix)
                except Exception as error:
                    await retries.pause_or_raise(error)
