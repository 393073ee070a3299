"""Runs a count as a job that survives.

A job has a task for each shard, or for each part of the data. A task's result goes to the cache as
soon as it is there, so no stop loses more than the tasks under way. A task is locked while it runs,
so processes that share a cache each take the next that is free.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

from .cache import Entry
from .forks import forked

T = TypeVar("T")

_POLL_SECONDS = 0.05


class Stop:
    """Ends the tasks under way, once their job has failed or been interrupted."""

    def __init__(self) -> None:
        self._is_set, self._streams, self._lock = False, set[Any](), threading.Lock()

    def check(self) -> None:
        if self._is_set:
            raise CancelledError

    @contextlib.contextmanager
    def closing(self, stream: T) -> Iterator[T]:
        """A stop closes it at once, which fails a read that waits."""
        with contextlib.closing(stream):  # type: ignore[type-var]
            with self._lock:
                self._streams.add(stream)
            try:
                self.check()
                yield stream
            finally:
                with self._lock:
                    self._streams.discard(stream)

    def set(self) -> None:
        with self._lock:
            self._is_set = True
            for stream in self._streams:
                stream.close()


class Workers(NamedTuple):
    """One worker is the caller's own thread."""

    number: int = min(32, (os.cpu_count() or 1) + 4)  # suits work that mostly waits
    prepare_fork: Callable[[], None] | None = None  # if given, they are processes that call it


class Job(Generic[T]):
    """What to count. A result is never None."""

    title: str
    entries: Sequence[Entry]  # one for each task

    def work(self, task: int, stop: Stop) -> T:
        raise NotImplementedError

    def to_json(self, result: T) -> Any:
        """None for a result that must not be kept."""
        return result

    def from_json(self, task: int, stored: Any) -> T | None:
        """None for a result that does not serve this job."""
        return stored


def run(job: Job[T], workers: Workers) -> list[T]:
    """The result of each task. Of several errors, that of the first task is raised."""

    def cached(task: int) -> T | None:
        stored = job.entries[task].read()
        return None if stored is None else job.from_json(task, stored)

    def attempt(task: int) -> T | None:
        with job.entries[task].locked() as is_ours:
            result = cached(task)
            if result is None and is_ours:
                result = work(task)
                if (stored := job.to_json(result)) is not None:
                    job.entries[task].write(stored)
            return result

    results: list[Any] = list(map(cached, range(len(job.entries))))
    if not (missing := [task for task, result in enumerate(results) if result is None]):
        return results
    stop, number = Stop(), min(workers.number, len(missing))
    work: Callable[[int], T] = lambda task: job.work(task, stop)  # noqa: E731
    with contextlib.ExitStack() as stack:
        if workers.prepare_fork and number > 1:  # first, so that they inherit no task's lock
            work = stack.enter_context(forked(work, number, workers.prepare_fork))
        stack.callback(stop.set)
        map_ = stack.enter_context(_threads(number))
        bar = stack.enter_context(_progress(job.title, len(results), len(results) - len(missing)))
        while missing:
            for task, result in zip(missing, map_(attempt, missing), strict=True):
                results[task] = result
                bar.update(result is not None)
            if missing := [task for task in missing if results[task] is None]:
                time.sleep(_POLL_SECONDS)  # others are at these, and may yet fail
    return results


def in_parallel(
    work: Callable[[str], T], urls: Sequence[str], title: str = "Counting records"
) -> Iterator[T]:
    """For work that mostly waits, and of which nothing is kept. Results come in order."""
    with _threads(Workers().number) as map_, _progress(title, len(urls)) as bar:
        for result in map_(work, urls):
            bar.update()
            yield result


@contextlib.contextmanager
def _threads(number: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Gives a `map`. After an error or Ctrl-C, it waits for no thread."""
    if number == 1:
        yield map
        return
    pool = ThreadPoolExecutor(number, "wds_tfrec-count")
    try:
        yield pool.map
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    pool.shutdown()


def _progress(title: str, total: int, done: int = 0) -> Any:
    """A bar that shows on a terminal."""
    from tqdm import tqdm

    return tqdm(desc=title, total=total, initial=done, leave=False, unit="shard", disable=None)
