"""Runs our own work ahead of its consumer. Results and errors keep their order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

# Handing work to a thread costs about as much as parsing 50 KB, so it goes in large pieces.
TASK_BYTES = 1 << 20


class Pool:
    """With fewer than two threads, all work is done by the caller when it is needed."""

    def __init__(self, threads: int, depth: int) -> None:
        self._executor = ThreadPoolExecutor(threads, "wds_tfrec") if threads > 1 else None
        self._tasks = threads * depth

    def ahead(self, items: Iterator[T], nbytes: Callable[[T], int]) -> Iterator[T]:
        """Starts on `items` at once, and stays one task ahead."""
        if (executor := self._executor) is None:
            return items

        def results(task: Future[tuple[list[T], Exception | None]]) -> Iterator[T]:
            while True:
                group, error = task.result()
                if group and not error:
                    task = executor.submit(_group, items, nbytes, TASK_BYTES)
                yield from group
                if error:
                    raise error
                if not group:
                    return

        return results(executor.submit(_group, items, nbytes, TASK_BYTES))

    def map(
        self, work: Callable[[T], U], items: Iterator[T], nbytes: Callable[[T], int]
    ) -> Iterator[U]:
        """`work` must not raise."""
        if self._executor is None:
            yield from map(work, items)
            return
        pending: deque[Future[list[U]]] = deque()
        while True:
            group, error = _group(items, nbytes, TASK_BYTES)
            if group:
                pending.append(self._executor.submit(list, map(work, group)))
            is_last = error or not group
            while len(pending) > (0 if is_last else self._tasks):
                yield from pending.popleft().result()
            if error:
                raise error
            if is_last:
                return

    def close(self) -> None:
        if self._executor:
            # No waiting: the garbage collector may call this on one of the pool's own threads.
            self._executor.shutdown(wait=False, cancel_futures=True)


def _group(
    items: Iterator[T], nbytes: Callable[[Any], int], limit: int
) -> tuple[list[T], Exception | None]:
    group = []
    try:
        for item in items:
            group.append(item)
            # The constant bounds a group of errors, or of records that are empty.
            if (limit := limit - nbytes(item) - 4096) <= 0:
                break
    except Exception as error:
        return group, error
    return group, None
