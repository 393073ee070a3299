"""The `busy-loop` section: how much a loader slows a training loop that holds the GIL."""

from __future__ import annotations

import itertools
import time
from argparse import Namespace
from functools import partial

from processes import Child, prepare
from report import Row
from thread_workloads import CASES, our_batches, steps_for, tf_batches
from workloads import OURS

_THREADS, _WORKER, _TF = f"{OURS}, threads", f"{OURS}, one worker", "tf.data"
_LEAST_STEPS = 4  # to warm up


def busy_loop(options: Namespace) -> tuple[str, list[Row]]:
    rows, cores, seconds = [], max(options.cores), options.runs * options.seconds / 2
    for case, (data, _, work) in CASES.items():
        prepare(data)
        row = {"workload": case, "step, ms": f"{work * 1e3:g}"}
        has_peer = not options.only and case != "packed text"
        for loader in [_THREADS, _WORKER, *[_TF] * has_peer]:
            arguments = {"case": case, "loader": loader, "cores": cores, "seconds": seconds}
            with Child("busy_loop.slowdown", cores, arguments, loader) as child:
                row[loader] = f"{child.receive():+.1%}"
        rows.append(row)
    return (
        "How much longer a step takes when it also takes a batch, against the mean of the same "
        "step alone before and after. The step is a fixed loop in Python, which never gives up "
        f"the GIL by itself. Cores: {cores}. tf.data has no packer."
    ), rows


def slowdown(case: str, loader: str, cores: int, seconds: float) -> float:
    if loader == _TF:
        make = partial(tf_batches, case, cores)
    else:
        import wds_tfrec as wt

        options = {"num_workers": 1} if loader == _WORKER else {"num_threads": cores}
        make = partial(wt.Loader, our_batches(case), **options)
    steps, spent = steps_for(0.1, itertools.repeat(None), partial(_spin, 10_000))
    step = partial(_spin, int(CASES[case].work * 10_000 * steps / spent))
    before = steps_for(seconds / 3, itertools.repeat(None), step)
    batches = iter(make())
    next(batches)
    steps_for(max(seconds / 3, _LEAST_STEPS * CASES[case].work), batches, step)
    steps, spent = steps_for(seconds, batches, step)
    time.sleep(0.3)  # the loader fills its queue, and comes to rest
    after = steps_for(seconds / 3, itertools.repeat(None), step)
    return (spent / steps) / ((before[1] + after[1]) / (before[0] + after[0])) - 1


def _spin(rounds: int) -> int:
    total = 0
    for number in range(rounds):
        total += number & 7
    return total
