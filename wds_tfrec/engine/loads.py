"""Does the jobs of load after load, with no pause between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from ..plan.blocks import Load
from ..plan.runs import Runs
from .executor import Executor, Job

_MOST_LOADS, _MOST_RUNS = 16, 8192  # in a group


def in_turn(
    loads: Iterator[Load],
    jobs_of: Callable[[list[Runs]], Iterable[Iterable[Job]]],
    executor: Executor,
    most_bytes: float,
) -> Iterator[tuple[Load, Iterator[Any]]]:
    """Each load, with all that its jobs give. Take that before the next load."""

    def all_jobs() -> Iterator[Job]:
        for group in _in_groups(loads):
            for load, (*jobs, last) in zip(group, jobs_of([n.runs for n in group]), strict=True):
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


def _in_groups(loads: Iterator[Load]) -> Iterator[list[Load]]:
    """Locating several at once costs little more than one. The first goes alone, to start soon."""
    count = 1
    while group := list(islice(loads, count)):
        yield group
        count = min(2 * count, _MOST_LOADS, _MOST_RUNS // len(group[-1].runs) or 1)


def _marked(load: Load, is_last: bool, pieces: Any) -> list[Any]:
    """A list, from which the pieces can be taken so that they aren't kept."""
    return [load, is_last, pieces]
