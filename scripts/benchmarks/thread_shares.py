"""The `serial-share` and `waits` sections: what is left on one thread, and on the training one."""

from __future__ import annotations

import time
from argparse import Namespace
from contextlib import closing
from statistics import mean, median
from typing import Any

import numpy as np
from gil_sampler import sampled
from processes import call, prepare
from report import Row, verdict
from thread_workloads import CASES, ROBOT_STEPS, our_batches, steps_for

THREADS = 8


def serial_share(options: Namespace) -> tuple[str, list[Row]]:
    rows, cores = [], max(options.cores)
    for case, (data, _, _) in CASES.items():
        prepare(data)
        found = call(
            "thread_shares.serial", cores, case=case, seconds=options.runs * options.seconds
        )
        serial = found["with_gil"] + found["outside_tasks"]
        ceiling = found["alone"] / (serial * found["threaded"])
        rows.append(
            {
                "workload": case,
                "ms a batch, 1 thread": f"{found['alone'] * 1e3:.2f}",
                f"{THREADS} threads": f"{found['threaded'] * 1e3:.2f}",
                "with the GIL": f"{found['with_gil']:.1%}",
                "else on one thread": f"{found['outside_tasks']:.1%}",
                "samples": f"{found['ticks']:,}",
                "ceiling": f"{ceiling:.1f}x ({verdict('8x', ceiling >= 8)})",
            }
        )
    return (
        f"Processor time of a loop that only takes batches. Cores: {cores}. With {THREADS} "
        "threads, a profiling timer samples whether the running thread holds the GIL, and if not, "
        "whether it is outside the tasks that any thread may take. Both count as serial. The "
        "ceiling is the time of a batch on 1 thread over its serial time. It is an estimate: it "
        "ignores memory bandwidth and the wait for the GIL, and that the two parts can overlap."
    ), rows


def serial(case: str, seconds: float) -> dict[str, float]:
    import wds_tfrec as wt

    dataset, costs = our_batches(case), []

    def time_a_batch(batches: Any) -> None:
        start = time.process_time()
        steps, _ = steps_for(seconds, batches)
        costs.append((time.process_time() - start) / steps)

    for threads in 1, THREADS:
        with closing(iter(wt.Loader(dataset, num_threads=threads))) as batches:
            next(batches)
            steps_for(seconds / 4, batches)
            if threads == 1:
                time_a_batch(batches)
            else:
                ticks = sampled(lambda: time_a_batch(batches))
    shares = {name: count / sum(ticks) for name, count in ticks._asdict().items()}
    return {**shares, "ticks": sum(ticks), "alone": costs[0], "threaded": costs[1]}


def waits(options: Namespace) -> tuple[str, list[Row]]:
    rows, cores = [], max(options.cores)
    for case, (data, sleep, _) in CASES.items():
        prepare(data)
        found = call("thread_shares.sleeping", cores, case=case, epochs=options.runs)
        share, starts = found["share"], median(epoch[0] for epoch in found["waits"])
        others = [wait for epoch in found["waits"] for wait in epoch[1:]]
        high = float(np.percentile(others, 99))
        row = {"workload": case, "step, ms": f"{sleep * 1e3:g}", "steps": f"{len(others):,}"}
        row["training thread's share"] = f"{share:.1%} ({verdict('10%', share <= 0.1)})"
        row |= {"wait, ms": f"{mean(others) * 1e3:.3f}", "99th percentile": f"{high * 1e3:.3f}"}
        is_alike = verdict("within the 99th percentile", starts <= high)
        rows.append({**row, "at an epoch's start": f"{starts * 1e3:.3f} ({is_alike})"})
    return (
        f"{options.runs} epochs after a first, with {THREADS} threads and a step that sleeps. "
        f"Cores: {cores}. The share is the training thread's processor time within the loader, "
        "over that plus all other threads' time. The wait at an epoch's start is a median, from "
        f"the last step of the epoch before. An epoch of `robot` is cut to {ROBOT_STEPS} steps."
    ), rows


def sleeping(case: str, epochs: int) -> dict[str, Any]:
    import wds_tfrec as wt

    loader = wt.Loader(our_batches(case, is_endless=False), num_threads=THREADS)
    waits_by_epoch, in_steps = list[list[float]](), 0.0
    for epoch in range(epochs + 1):
        waits_by_epoch.append([])
        if epoch <= 1:  # the first epoch only warms up
            in_steps, own, total = 0.0, time.thread_time(), time.process_time()
        if not epoch:
            asked = time.perf_counter()
        for _ in loader:
            arrived, start = time.perf_counter(), time.thread_time()
            waits_by_epoch[-1].append(arrived - asked)
            time.sleep(CASES[case].sleep)
            in_steps += time.thread_time() - start
            asked = time.perf_counter()
    own, total = time.thread_time() - own - in_steps, time.process_time() - total - in_steps
    return {"share": own / total, "waits": waits_by_epoch[1:]}
