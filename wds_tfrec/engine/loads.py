"""Does the jobs of load after load, with no pause between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..plan.blocks import Load
from ..plan.runs import Runs
from .executor import Executor, Job


def in_turn(
    loads: Iterator[Load],
    jobs_of: Callable[[Runs], Iterator[Job]],
    executor: Executor,
    most_bytes: float,
) -> Iterator[tuple[Load, Iterator[Any]]]:
    """Each load, with all that its jobs give. Take that before the next load."""

    def all_jobs() -> Iterator[Job]:
        for load in loads:
            *jobs, last = jobs_of(load.runs)
            yield from (job.then(partial(_marked, load, False)) for job in jobs)
            yield last.then(partial(_marked, load, True))

    def pieces(result: list[Any]) -> Iterator[Any]:
        while True:
            yield from result.pop()
            if result[1]:
                return
            result = next(results)

    results = executor.ahead(all_jobs(), most_bytes, early=True)
    for first in results:
        yield first[0], pieces(first)


def _marked(load: Load, is_last: bool, pieces: Any) -> list[Any]:
    """A list, from which the pieces can be taken so that they aren't kept."""
    return [load, is_last, pieces]
