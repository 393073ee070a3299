"""The `two-cores` section: one process on two cores, beside a process on each."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

from processes import Child, prepare, send
from report import Row, chosen, spread, verdict
from thread_workloads import CASES, our_batches, steps_for


def two_cores(options: Namespace) -> tuple[str, list[Row]]:
    if max(options.cores) < 2:
        return "This needs two cores.", [{"cores": "1"}]
    return (
        "Batches per second by the wall clock, in turns. Two independent processes, each on a core "
        "of its own, show what the machine allows. A turn is timed only after a start that uses "
        "up what was prefetched."
    ), [_row(case, options) for case in chosen(CASES, options)]


def _row(case: str, options: Namespace) -> Row:
    prepare(CASES[case].data)
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        arguments = {"case": case, "seconds": options.seconds}
        first, second, both = runners = [
            stack.enter_context(Child("two_cores.run", 2, {**arguments, "cores": cores}))
            for cores in ([0], [1], [0, 1])
        ]
        for runner in runners:
            runner.receive()
        turns = [
            [sum(pool.map(Child.ask, group)) for group in ([first], [first, second], [both])]
            for _ in range(options.runs)
        ]
    one, apart, together = map(list, zip(*turns, strict=True))
    allowed, gain = median(apart) / median(one), median(together) / median(one)
    return {
        "workload": case,
        "one core": spread(one),
        "two processes": f"{spread(apart)}, {allowed:.2f}x",
        "one process on two cores": f"{spread(together)}, {gain:.2f}x",
        "target": verdict("1.7x, or as much as two processes", gain >= min(1.7, allowed)),
    }


def run(case: str, cores: list[int], seconds: float) -> None:
    """A runner on these of its cores: gives a rate for each line of its input."""
    usable = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [usable[core] for core in cores])
    import wds_tfrec as wt

    batches = iter(wt.Loader(our_batches(case), num_threads=len(cores)))
    next(batches)
    send("ready")
    for _ in sys.stdin:
        steps_for(seconds / 3, batches)
        steps, spent = steps_for(seconds * 2 / 3, batches)
        send(steps / spent)
