"""Runs our own work ahead of its consumer. Results and errors keep their order.

Each time a pool thread takes the GIL, the consumer loses tens of microseconds. So a task should
be a millisecond or more of work, in as few compiled calls as possible.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from ..format import Records

T = TypeVar("T")

_MAX_BYTES_AHEAD = 256 << 20


class _Task:
    def __init__(self, executor: ThreadPoolExecutor, work: Callable[[], Any]) -> None:
        self._work = work
        self.future = executor.submit(work)

    def take_over(self) -> bool:
        """Does the work on this thread, unless another has started on it."""
        if not self.future.cancel():
            return False
        self.future = Future()
        try:
            self.future.set_result(self._work())
        except Exception as error:
            self.future.set_exception(error)
        return True


class Pool:
    """The consumer is one of the `threads`: it takes on tasks when it would otherwise wait.

    So no more threads run than were asked for, and none pushes the consumer off its core.
    """

    def __init__(self, threads: int, depth: int) -> None:
        self._executor = ThreadPoolExecutor(threads - 1, "wds_tfrec") if threads > 1 else None
        self._most_ahead = threads * depth
        self._tasks: dict[_Task, None] = {}  # whose results are still to be fetched, oldest first

    def __bool__(self) -> bool:
        return self._executor is not None

    def ahead(self, items: Iterator[T], is_slow: Callable[[], bool]) -> Iterator[T]:
        """Stays one item ahead, from the moment that this is worth a thread."""
        for item in items:
            if self and is_slow():
                break
            yield item
        else:
            return
        ready = [item]
        while ready:
            task = self._submit(partial(list, islice(items, 1)))
            yield ready.pop()
            ready = self._result(task)

    def map(self, work: Callable[[Records], T], blocks: Iterator[Records]) -> Iterator[T]:
        if not self:
            yield from map(work, blocks)
            return
        pending: deque[tuple[_Task, int]] = deque()
        error: Exception | None = None
        while True:
            try:
                records = next(blocks, None)
            except Exception as raised:
                records, error = None, raised
            if records is None:
                break
            pending.append((self._submit(partial(work, records)), records.nbytes))
            while len(pending) > self._most_ahead or (
                len(pending) > 1 and sum(nbytes for _, nbytes in pending) > _MAX_BYTES_AHEAD
            ):
                yield self._result(pending.popleft()[0])
        while pending:
            yield self._result(pending.popleft()[0])
        if error:
            raise error

    def close(self) -> None:
        self._tasks.clear()
        if self._executor:
            # No waiting: the garbage collector may call this on one of the pool's own threads.
            self._executor.shutdown(wait=False, cancel_futures=True)

    def _submit(self, work: Callable[[], Any]) -> _Task:
        assert self._executor
        self._tasks[task := _Task(self._executor, work)] = None
        return task

    def _result(self, task: _Task) -> Any:
        while not task.future.done() and any(each.take_over() for each in (task, *self._tasks)):
            pass
        del self._tasks[task]
        return task.future.result()
