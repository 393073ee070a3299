"""Does our own jobs ahead of their consumer. Results and errors keep their order.

A job may first request bytes. No thread waits for those but the consumer, once the job is due.
Each time a thread takes the GIL, the consumer loses tens of microseconds. So a job should be a
millisecond or more of work, in as few compiled calls as possible.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import SimpleQueue
from threading import Event, Lock, Thread
from typing import Any, NamedTuple, TypeVar

from .budget import growing

T = TypeVar("T")

_MOST_REQUESTING_JOBS = 256


class Job(NamedTuple):
    work: Callable[[], Any]
    nbytes: float = 0  # that it holds at most, until its result is taken
    request: Callable[[], Sequence[Future[Any]]] = tuple  # starts on what the work needs

    def then(self, more_work: Callable[[Any], Any]) -> Job:
        return self._replace(work=lambda: more_work(self.work()))


class _Task:
    """A job under way. It is done once, by whichever thread comes first."""

    def __init__(self, job: Job) -> None:
        self._work: Callable[[], Any] | None = job.work
        self._claim, self._undone = Lock(), Lock()
        self._undone.acquire()
        self._result: Any = None
        self._error: BaseException | None = None
        self.nbytes, self.requests = job.nbytes, list(job.request())

    @property
    def is_done(self) -> bool:
        return not self._undone.locked()

    def run(self) -> bool:
        """Does the work on this thread, unless it would wait or another has started on it."""
        is_ready = self._work and all(request.done() for request in self.requests)
        if not is_ready or (work := self._take()) is None:
            return False
        try:
            self._result = work()
        except BaseException as error:
            self._error = error
            if not isinstance(error, Exception):
                raise
        finally:
            self._undone.release()
        return True

    def result(self) -> Any:
        for request in self.requests:
            with suppress(Exception):  # the work will meet it
                request.result()
        self.run()
        with self._undone:
            result, error = self._result, self._error
            self._result = self._error = None
        if error:
            raise error
        return result

    def give_up(self) -> None:
        requests = self.requests
        if self._take():
            self._error = OSError("the pass was ended")
            self._undone.release()
        for request in requests:
            request.cancel()

    def _take(self) -> Callable[[], Any] | None:
        with self._claim:
            work, self._work, self.requests = self._work, None, []
        return work


def _do(job: Job) -> Any:
    job.request()
    return job.work()


def _serve(queue: SimpleQueue[_Task | None], is_needed: Event | None) -> None:
    while (not is_needed or is_needed.wait()) and (task := queue.get()):
        task.run()
        del task  # its result may be large


class Executor:
    """The consumer is one of the `threads`: it takes on jobs when it would otherwise wait.

    So no more threads run than were asked for, and none pushes the consumer off its core. While
    `is_urgent` is clear, one of them rests and leaves its core to the training loop.
    """

    def __init__(self, threads: int = 1, depth: int = 1, is_urgent: Event | None = None) -> None:
        self._is_urgent = is_urgent
        self.threads, self._started = max(threads, 1), 0
        self._queue: SimpleQueue[_Task | None] = SimpleQueue()
        self._starting = Lock()
        self._width = threads * depth if threads > 1 else 0  # of each stream's jobs, on threads
        self._offered: dict[_Task, None] = {}  # whose results are still to be taken, oldest first

    def ahead(self, jobs: Iterator[Job], most_bytes: float, early: bool = False) -> Iterator[Any]:
        """The results. It takes jobs to keep the threads busy or, if `early`, as many as fit."""
        if early or self._width:
            return self._ahead(jobs, most_bytes, early)
        return map(_do, jobs)

    def _ahead(self, jobs: Iterator[Job], most_bytes: float, early: bool) -> Iterator[Any]:
        held, nbytes, given, given_bytes = deque[_Task](), 0.0, 0, 0.0
        upcoming: Job | None = None
        failure: Exception | None = None
        try:
            while True:
                room = growing(most_bytes, given_bytes) if early else most_bytes
                # Making a job may wait for a slow stream, and must not hold up the first results.
                most = growing(_MOST_REQUESTING_JOBS, given) if early else min(given, self._width)
                while not held or (len(held) <= most and nbytes < room):
                    try:
                        upcoming = upcoming or (None if failure else next(jobs, None))
                    except Exception as error:
                        failure = error
                    if upcoming is None or (held and nbytes + upcoming.nbytes > room):
                        break
                    held.append(_Task(upcoming))
                    nbytes, upcoming = nbytes + upcoming.nbytes, None
                    if 1 < len(held) <= self._width + 1:
                        self._offer(held[-1])
                if not held:
                    break
                if len(held) > self._width + 1 and self._width:
                    self._offer(held[self._width + 1])
                given, given_bytes = given + 1, given_bytes + held[0].nbytes
                nbytes -= held[0].nbytes
                yield self._result_of_first(held)
        finally:
            self._give_up(held)
        if failure:
            raise failure

    def one_ahead(self, items: Iterator[T], is_slow: Callable[[], bool]) -> Iterator[T]:
        """For a stream whose items can only be made in turn, once that is worth a thread."""
        for item in items:
            if self._width and is_slow():
                break
            yield item
        else:
            return
        ready, held = [item], deque[_Task]()
        del item
        try:
            while ready:
                held.append(self._offer(_Task(Job(partial(list, islice(items, 1))))))
                yield ready.pop()
                ready = self._result_of_first(held)
        finally:
            self._give_up(held)

    def together(self, works: Iterable[Callable[[], T]]) -> list[T]:
        """Does all of them now, on all threads. A job may call this too."""
        tasks = [self._offer(_Task(Job(work))) for work in works]
        for task in tasks:
            task.run()
            self._offered.pop(task, None)
        return [task.result() for task in tasks]

    def close(self) -> None:
        # No waiting: the garbage collector may call this on one of the executor's own threads.
        self.threads = 1
        self._give_up(list(self._offered))
        for _ in range(self._started):
            self._queue.put(None)
        if self._is_urgent:
            self._is_urgent.set()

    def _give_up(self, tasks: Iterable[_Task]) -> None:
        """A stream that is left early must not keep what it has read ahead."""
        for task in tasks:
            task.give_up()
            self._offered.pop(task, None)

    def _offer(self, task: _Task) -> _Task:
        self._offered[task] = None
        if self.threads == 2 and self._is_urgent and not self._is_urgent.is_set():
            return task  # the one other thread rests
        if requests := [request for request in task.requests if not request.done()]:
            for request in requests:  # `run` declines all but the last
                request.add_done_callback(lambda _: self._queue.put(task))
        else:
            self._queue.put(task)
        with self._starting:
            if self._started < min(self.threads - 1, len(self._offered)):
                self._started += 1
                # Daemons, since one that waits on a stalled source must not hold up the exit.
                name = f"wds_tfrec_{self._started}"
                arguments = self._queue, self._is_urgent if self._started == 1 else None
                Thread(target=_serve, args=arguments, name=name, daemon=True).start()
        return task

    def _result_of_first(self, held: deque[_Task]) -> Any:
        task = held[0]
        while not task.is_done and any(each.run() for each in (task, *list(self._offered))):
            pass
        result = task.result()
        self._offered.pop(held.popleft(), None)
        return result
