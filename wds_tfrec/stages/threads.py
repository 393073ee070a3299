"""Runs our own work ahead of its consumer. Results and errors keep their order.

Each time a pool thread takes the GIL, the consumer loses tens of microseconds. So a task should
be a millisecond or more of work, in as few compiled calls as possible.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import islice
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, TypeVar

T = TypeVar("T")

MOST_BYTES_AHEAD = 256 << 20


class _Task:
    """Work that is done once, by whichever thread comes first."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work: Callable[[], Any] | None = work
        self._claim = Lock()
        self.future: Future[Any] = Future()

    def take(self) -> Callable[[], Any] | None:
        with self._claim:
            work, self._work = self._work, None
        return work

    def run(self) -> bool:
        """Does the work on this thread, unless another has started on it."""
        if (work := self.take()) is None:
            return False
        try:
            self.future.set_result(work())
        except Exception as error:
            self.future.set_exception(error)
        return True


def _serve(queue: SimpleQueue[_Task | None]) -> None:
    while task := queue.get():
        task.run()
        del task  # its result may be large


class Pool:
    """The consumer is one of the `threads`: it takes on tasks when it would otherwise wait.

    So no more threads run than were asked for, and none pushes the consumer off its core.
    """

    def __init__(self, threads: int, depth: int) -> None:
        self._helpers, self._started = threads - 1, 0
        self._queue: SimpleQueue[_Task | None] = SimpleQueue()
        self._starting = Lock()
        self._most_ahead = threads * depth
        self._tasks: dict[_Task, None] = {}  # whose results are still to be fetched, oldest first

    def __bool__(self) -> bool:
        return self._helpers > 0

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
            try:
                yield ready.pop()
                ready = self._result(task)
            finally:
                self._give_up([task])

    def map(
        self, work: Callable[[Any], T], blocks: Iterator[Any], most_bytes: int = MOST_BYTES_AHEAD
    ) -> Iterator[T]:
        """`work` for each block, which has `nbytes`."""
        if not self:
            yield from map(work, blocks)
            return
        pending: deque[tuple[_Task, int]] = deque()
        try:
            yield from self._in_order(work, blocks, most_bytes, pending)
        finally:
            self._give_up(task for task, _ in pending)

    def _in_order(
        self,
        work: Callable[[Any], T],
        blocks: Iterator[Any],
        most_bytes: int,
        pending: deque[tuple[_Task, int]],
    ) -> Iterator[T]:
        error: Exception | None = None
        while True:
            try:
                block = next(blocks, None)
            except Exception as raised:
                block, error = None, raised
            if block is None:
                break
            pending.append((self._submit(partial(work, block)), block.nbytes))
            while len(pending) > self._most_ahead or (
                len(pending) > 1 and sum(nbytes for _, nbytes in pending) > most_bytes
            ):
                yield self._result(pending.popleft()[0])
        while pending:
            yield self._result(pending.popleft()[0])
        if error:
            raise error

    def together(self, works: Iterable[Callable[[], T]]) -> list[T]:
        """Does all of them now, on all threads. A task may call this too."""
        tasks = [self._submit(work) for work in works]
        for task in tasks:
            task.run()
            self._tasks.pop(task, None)
        return [task.future.result() for task in tasks]

    def close(self) -> None:
        # No waiting: the garbage collector may call this on one of the pool's own threads.
        self._helpers = 0
        self._give_up(list(self._tasks))
        for _ in range(self._started):
            self._queue.put(None)

    def _give_up(self, tasks: Iterable[_Task]) -> None:
        """A stream that is left early must not keep what it has read ahead."""
        for task in tasks:
            if task.take():
                task.future.cancel()
            self._tasks.pop(task, None)

    def _submit(self, work: Callable[[], Any]) -> _Task:
        self._tasks[task := _Task(work)] = None
        self._queue.put(task)
        if self._started < min(self._helpers, len(self._tasks)):
            self._start_helper()
        return task

    def _start_helper(self) -> None:
        with self._starting:
            if self._started < self._helpers:
                self._started += 1
                # Daemons, since one that waits on a stalled source must not hold up the exit.
                name = f"wds_tfrec_{self._started}"
                Thread(target=_serve, args=(self._queue,), name=name, daemon=True).start()

    def _result(self, task: _Task) -> Any:
        while not task.future.done() and any(each.run() for each in (task, *list(self._tasks))):
            pass
        del self._tasks[task]
        return task.future.result()
