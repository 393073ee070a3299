"""Runs our own work ahead of its consumer. Results and errors keep their order.

Each time a pool thread takes the GIL, the consumer loses tens of microseconds. So a task should
be a millisecond or more of work, in as few compiled calls as possible.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from ..format import Records

T = TypeVar("T")
U = TypeVar("U")

_MAX_BYTES_AHEAD = 256 << 20


class Pool:
    """With fewer than two threads, all work is done by the caller when it is needed."""

    def __init__(self, threads: int, depth: int) -> None:
        self._executor = ThreadPoolExecutor(threads, "wds_tfrec") if threads > 1 else None
        self._tasks = threads * depth

    def __bool__(self) -> bool:
        return self._executor is not None

    def ahead(self, items: Iterator[T], is_slow: Callable[[], bool]) -> Iterator[T]:
        """Stays one item ahead, from the moment that this is worth a thread."""
        for item in items:
            if self._executor and is_slow():
                break
            yield item
        else:
            return
        ready = [item]
        while ready:
            task = self._executor.submit(list, islice(items, 1))
            yield ready.pop()
            ready = task.result()

    def map(self, work: Callable[[Records], U], blocks: Iterator[Records]) -> Iterator[U]:
        if self._executor is None:
            yield from map(work, blocks)
            return
        pending: deque[tuple[Future[U], int]] = deque()
        error: Exception | None = None
        while True:
            try:
                records = next(blocks, None)
            except Exception as raised:
                records, error = None, raised
            if records is None:
                break
            pending.append((self._executor.submit(work, records), records.nbytes))
            while len(pending) > self._tasks or (
                len(pending) > 1 and sum(nbytes for _, nbytes in pending) > _MAX_BYTES_AHEAD
            ):
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
        if error:
            raise error

    def close(self) -> None:
        if self._executor:
            # No waiting: the garbage collector may call this on one of the pool's own threads.
            self._executor.shutdown(wait=False, cancel_futures=True)
