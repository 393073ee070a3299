"""The pipelines of the `threads` sections."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import packing
import pipelines
import robot_pipelines
from robot_data import PICTURES, folder_of
from workloads import WORKLOADS, shards


class Case(NamedTuple):
    data: str
    sleep: float  # seconds of a step that leaves our loader time to spare


CASES = {
    "tokens": Case("tokens", 0.002),
    "tabular": Case("tabular", 0.002),
    "packed": Case("documents", 0.002),
    "robot": Case("robot-jpeg", 0.2),
}
ROBOT_STEPS = 12  # of a short epoch, since a whole one would take most of a minute


def our_batches(case: str, is_endless: bool = True) -> Any:
    if case == "robot":
        batches = robot_pipelines.our_batches(folder_of("jpeg"), PICTURES["jpeg"])
        return batches if is_endless else batches.with_epoch(ROBOT_STEPS)
    if case == "packed":
        items = packing.our_rows(shards("documents"), split=False).shuffle(packing.BUFFER)
        batch = packing.BATCH
    else:
        items, batch = pipelines.our_dataset(WORKLOADS[case], shards(case)), WORKLOADS[case].batch
    return (items.repeat() if is_endless else items).batched(batch)


def steps_for(
    seconds: float, batches: Iterator[Any], step: Callable[[], Any] = lambda: None
) -> tuple[int, float]:
    """Takes batches for at least so long. Returns their number and the time that it took."""
    start, steps = time.monotonic(), 0
    while (spent := time.monotonic() - start) < seconds:
        next(batches)
        step()
        steps += 1
    return steps, spent
