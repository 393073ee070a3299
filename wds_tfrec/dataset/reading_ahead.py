"""Does the tasks of load after load, some of them ahead of their use."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..plan.blocks import Load
from ..reading.windows import Task
from ..stages.threads import Pool

_MOST_REQUESTS, _MOST_REQUESTED_BYTES = 16, 24 << 20


class _Job(NamedTuple):
    load: Load
    task: Task | None  # None for the load's end

    @property
    def nbytes(self) -> int:
        return self.task.nbytes if self.task else 0


def done_in_order(
    loads: Iterator[Load],
    tasks_of: Callable[[Load], Iterator[Task]],
    pool: Pool,
    most_bytes: int,
    is_remote: bool,
) -> Iterator[tuple[Load, Iterable[Any] | None]]:
    """The pieces of each task with its load, and None once that load is complete."""

    def all_jobs() -> Iterator[_Job]:
        for load in loads:
            yield from (_Job(load, task) for task in tasks_of(load))
            yield _Job(load, None)

    jobs = all_jobs()
    if is_remote:
        jobs = _requested_early(jobs, min(most_bytes, _MOST_REQUESTED_BYTES))
    return pool.map(lambda job: (job.load, job.task and job.task.pieces()), jobs, most_bytes)


def _requested_early(jobs: Iterator[_Job], most_bytes: int) -> Iterator[_Job]:
    """Making a remote task sends its request, so a few are made before they are due."""
    waiting, nbytes = deque[_Job](), 0
    for job in jobs:
        waiting.append(job)
        nbytes += job.nbytes
        while len(waiting) > _MOST_REQUESTS or nbytes > most_bytes:
            nbytes -= waiting[0].nbytes
            yield waiting.popleft()
    yield from waiting
