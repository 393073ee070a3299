"""The `waits` section: what is left on the training thread, where its step sleeps."""

from __future__ import annotations

import time
from argparse import Namespace
from statistics import mean, median
from typing import Any

import numpy as np
from processes import call, prepare
from report import Row, chosen, verdict
from thread_workloads import CASES, ROBOT_STEPS, our_batches

THREADS = 8


def waits(options: Namespace) -> tuple[str, list[Row]]:
    rows, cores = [], max(options.cores)
    for case in chosen(CASES, options):
        data, sleep = CASES[case]
        prepare(data)
        found = call("waits.sleeping", cores, case=case, epochs=options.runs)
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
