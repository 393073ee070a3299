"""Asks a second time where a server is far slower to answer one request than the others."""

from __future__ import annotations

import asyncio
import math
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any

from .replies import Reply

Ask = Callable[[], Coroutine[Any, Any, Reply]]

LEAST_PATIENCE = 0.1  # seconds
SAMPLE = 32  # answers from which the patience is set anew
ANSWERS_PER_DUPLICATE = 20
MAX_SAVED_DUPLICATES = 8


class Stragglers:
    """Of one server. A straggler has waited twice as long as 9 in 10 recent requests did, and a
    later request has overtaken it, which does not happen where the server is slow for all.
    """

    def __init__(self) -> None:
        self._waits: list[float] = []
        self._patience = math.inf
        self._overtaken_until = -math.inf  # the start of the latest request with a prompt answer
        self._duplicates = float(MAX_SAVED_DUPLICATES)
        self._unanswered: set[_Request] = set()
        self._is_watching = False

    async def first_reply(self, ask: Ask) -> Reply:
        """The first request runs in the caller's task, which a duplicate interrupts if it wins."""
        self._unanswered.add(request := _Request(ask))
        if not self._is_watching:
            self._watch()
        try:
            return await self._timed(ask)
        except asyncio.CancelledError:
            if not (reply := request.take_duplicates_reply()):
                raise
            return reply
        finally:
            self._unanswered.discard(request)
            request.end()

    def _watch(self) -> None:
        late = min(time.monotonic() - self._patience, self._overtaken_until)
        stragglers = [request for request in self._unanswered if request.start < late]
        for request in sorted(stragglers, key=lambda each: each.start):
            if self._duplicates >= 1:
                self._duplicates -= 1
                self._unanswered.remove(request)
                request.duplicate(self._timed(request.ask))
        self._is_watching = bool(self._unanswered)
        if self._is_watching:
            asyncio.get_running_loop().call_later(LEAST_PATIENCE / 5, self._watch)

    async def _timed(self, ask: Ask) -> Reply:
        start = time.monotonic()
        try:
            reply = await ask()
        except Exception:
            self._duplicates = -1  # it may be throttling, and more requests are the wrong answer
            raise
        self._waits.append(waited := time.monotonic() - start)
        if len(self._waits) == SAMPLE:
            self._patience = max(2 * sorted(self._waits)[SAMPLE * 9 // 10], LEAST_PATIENCE)
            self._waits.clear()
        if waited < self._patience:
            self._overtaken_until = max(self._overtaken_until, start)
        self._duplicates = min(self._duplicates + 1 / ANSWERS_PER_DUPLICATE, MAX_SAVED_DUPLICATES)
        return reply


class _Request:
    def __init__(self, ask: Ask) -> None:
        self.ask, self.start = ask, time.monotonic()
        self._caller: Any = asyncio.current_task()
        self._duplicate: asyncio.Task[Reply] | None = None

    def duplicate(self, asking: Coroutine[Any, Any, Reply]) -> None:
        self._duplicate = asyncio.ensure_future(asking)
        self._duplicate.add_done_callback(self._interrupt)

    def take_duplicates_reply(self) -> Reply | None:
        if not (self._duplicate and _has_reply(self._duplicate)):
            return None
        if sys.version_info >= (3, 11):
            self._caller.uncancel()
        winner, self._duplicate = self._duplicate, None
        return winner.result()

    def end(self) -> None:
        if loser := self._duplicate:
            self._duplicate = None
            loser.cancel()
            loser.add_done_callback(_discard)

    def _interrupt(self, duplicate: asyncio.Task[Reply]) -> None:
        # A failure is the first request's to report, so that retries count as without this.
        if _has_reply(duplicate) and self._duplicate:
            self._caller.cancel()


def _has_reply(request: asyncio.Future[Reply]) -> bool:
    return request.done() and not request.cancelled() and not request.exception()


def _discard(request: asyncio.Future[Reply]) -> None:
    if _has_reply(request):
        request.result().close()
