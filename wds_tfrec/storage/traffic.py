"""The one queue for all requests of a process. It runs on fsspec's I/O thread.

Requests start in the order in which they were made, which is the order in which they are due.

  MAX_REQUESTS   are under way at once. Callers bound the bytes, since they hold them. A few of them
                 have a duplicate too: see stragglers.py.
  MAX_PARKED     responses of servers that ignore Range stay open between reads. They have no place
                 in the queue. One more closes the oldest, whose stream will ask again.

That bounds the connections, so the clients' pools have no limit, and nobody waits in them.

Nothing can deadlock, because a request with a place needs only its server in order to finish. It
takes in all its bytes whether or not anybody reads them, and it never waits for a request that
has no place. Timeouts and a limit on retries bound the wait for the server.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from .replies import Reply
from .stragglers import Stragglers

T = TypeVar("T")

MAX_REQUESTS = 192
MAX_PARKED = 128
DISK_THREADS = 8


class Traffic:
    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop = get_loop()
        self.place = asyncio.Semaphore(MAX_REQUESTS)  # first come, first served
        self.stragglers: dict[str, Stragglers] = defaultdict(Stragglers)  # by origin
        self._new: deque[tuple[Coroutine[Any, Any, Any], Future[Any]]] = deque()
        self._is_woken = False
        self._running: set[asyncio.Task[Any]] = set()  # the loop holds them only weakly
        self._parked: dict[object, Reply] = {}
        # They last as long as the I/O thread. Its own helpers must be free to look up host names.
        self._disk = ThreadPoolExecutor(DISK_THREADS, "fsspecIO-cache")

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """For any thread. Cancelling the future abandons the work."""
        future: Future[T] = Future()
        self._new.append((work, future))
        # Once for many: waking is a system call, for which the caller would give up the GIL.
        if not self._is_woken:
            try:
                self._is_woken = True
                self.loop.call_soon_threadsafe(self._begin_new)
            except BaseException:  # Ctrl-C in a notebook must not stop all later requests
                self._is_woken = False
                raise
        return future

    async def on_disk(self, call: Callable[..., T], *arguments: Any) -> T:
        return await self.loop.run_in_executor(self._disk, call, *arguments)

    def park(self, owner: object, reply: Reply) -> None:
        if earlier := self.unpark(owner):
            earlier.close()
        self._parked[owner] = reply
        if len(self._parked) > MAX_PARKED:
            self._parked.pop(next(iter(self._parked))).close()

    def unpark(self, owner: object) -> Reply | None:
        return self._parked.pop(owner, None)

    def _begin_new(self) -> None:
        self._is_woken = False
        while self._new:
            self._begin(*self._new.popleft())

    def _begin(self, work: Coroutine[Any, Any, T], future: Future[T]) -> None:
        def pass_on_outcome(task: asyncio.Task[T]) -> None:
            self._running.discard(task)
            with contextlib.suppress(InvalidStateError):  # it was cancelled just now
                if task.cancelled():
                    future.cancel()
                elif error := task.exception():
                    future.set_exception(error)
                else:
                    future.set_result(task.result())

        def pass_on_cancelling(future: Future[T]) -> None:
            if future.cancelled():
                self.loop.call_soon_threadsafe(task.cancel)

        self._running.add(task := self.loop.create_task(work))
        task.add_done_callback(pass_on_outcome)
        future.add_done_callback(pass_on_cancelling)


# A forked child keeps its parent's and never uses it, as with the clients.
_all: dict[int, Traffic] = {}


def traffic() -> Traffic:
    process = os.getpid()
    return _all.get(process) or _all.setdefault(process, Traffic())
