"""The `busy-loop` section: the time that a batch takes from a training loop that holds the GIL."""

from __future__ import annotations

import itertools
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import pipelines
from processes import Child, prepare
from release import check_imported, release_if_present
from report import Row, chosen, verdict
from thread_workloads import our_batches, steps_for
from workloads import OURS, WORKLOADS, shards

_TF = "tf.data"
_CASES = {"tokens": (0.01, 0.35), "images": (0.1, 0.15)}  # seconds of a step, and the target
_LEAST_GAP = 2e-6  # seconds; a round of the step's loop takes a twentieth of it


def busy_loop(options: Namespace) -> tuple[str, list[Row]]:
    rows, cores, seconds = [], max(options.cores), options.runs * options.seconds
    release = release_if_present() if options.only != "ours" else []
    for case in chosen(_CASES, options):
        prepare(case)
        step, target = _CASES[case]
        for loader in [OURS, *release, *([] if options.only else [_TF])]:
            arguments = {"case": case, "loader": loader, "cores": cores, "seconds": seconds}
            with Child("busy_loop.losses", cores, arguments, loader) as child:
                lost, cost, busy_cost = child.receive()
            row = {"workload": case, "step, ms": f"{step * 1e3:g}", "loader": loader}
            row |= {"ms lost": f"{lost * 1e3:.3f}", "ms of processor time": f"{cost * 1e3:.3f}"}
            row["beside the step"] = f"{busy_cost * 1e3:.3f}"
            row["share"] = f"{lost / cost:.2f}"
            if loader == OURS:
                row["share"] += f" ({verdict(f'at most {target}', lost / cost <= target)})"
            rows.append(row)
    return (
        "For each batch, the time in which the training loop does not run its step, as a share of "
        "its processor time in a loop with no step. The step is a loop in Python, which "
        "never gives up the GIL by itself, and notes each gap in the clock. What it loses without "
        f"a loader is taken off. Cores: {cores}."
    ), rows


def losses(case: str, loader: str, cores: int, seconds: float) -> tuple[float, float, float]:
    """The seconds that a batch takes from the loop; its processor time alone, and beside it."""
    if loader == _TF:
        source = pipelines.tf_data(WORKLOADS[case], shards(case), cores, buffer_mb=1)
    else:
        import wds_tfrec as wt

        check_imported(loader)
        source = wt.Loader(our_batches(case))
    step = partial(_work_for, _CASES[case][0])

    def time_a_step(batches: Iterator[Any], seconds: float) -> tuple[float, float]:
        start = time.process_time()
        steps, spent = steps_for(seconds, batches, step)
        return spent / steps, (time.process_time() - start) / steps

    alone = time_a_step(itertools.repeat(None), seconds / 2)
    batches = iter(source)
    next(batches)
    time.sleep(1)  # the loader fills its queue
    time_a_step(batches, seconds / 2)
    loaded = time_a_step(batches, seconds * 2)
    steps_for(seconds / 4, batches)  # uses up what was prefetched
    start = time.process_time()
    steps, _ = steps_for(seconds / 2, batches)
    return loaded[0] - alone[0], (time.process_time() - start) / steps, loaded[1] - alone[1]


def _work_for(seconds: float) -> None:
    """Runs for so long, gaps aside. A fixed amount of work would drift with the machine."""
    last = time.perf_counter()
    while seconds > 0:
        now = time.perf_counter()
        if now - last < _LEAST_GAP:
            seconds -= now - last
        last = now
