"""The `gil` section: the processor time of a batch, and the part of it that holds the GIL."""

from __future__ import annotations

import ctypes
import subprocess
import sys
import sysconfig
import tempfile
import time
from argparse import Namespace
from collections import Counter
from contextlib import ExitStack

from processes import HERE, Child, prepare, send
from release import check_imported, release_if_present
from report import Row, chosen, verdict
from thread_workloads import CASES, our_batches, steps_for
from workloads import OURS, RELEASE

_NAMES = "tokens", "tabular", "packed"


def gil(options: Namespace) -> tuple[str, list[Row]]:
    loaders = [OURS, *(release_if_present() if options.only != "ours" else [])]
    rows, cores = [], max(options.cores)
    for case in chosen(_NAMES, options):
        prepare(CASES[case].data)
        totals = _take_turns(case, loaders, cores, options)
        costs = {name: each["seconds"] / each["batches"] for name, each in totals.items()}
        held = {name: costs[name] * each["held"] / each["ticks"] for name, each in totals.items()}
        for loader in loaders:
            row = {"workload": case, "loader": loader, "us a batch": f"{costs[loader] * 1e6:.0f}"}
            row["with the GIL"] = f"{held[loader] * 1e6:.0f}"
            row["samples"] = f"{totals[loader]['ticks']:,}"
            if loader != RELEASE and RELEASE in held:
                ratio = held[loader] / held[RELEASE]
                row["of the release's"] = f"{ratio:.2f} ({verdict('at most 0.5', ratio <= 0.5)})"
            rows.append(row)
    return (
        f"Processor time of a loop that only takes batches, with default options. Cores: {cores}. "
        "A profiling timer samples whether the running thread holds the GIL."
    ), rows


def _take_turns(
    case: str, loaders: list[str], cores: int, options: Namespace
) -> dict[str, Counter[str]]:
    runners, totals = {}, {loader: Counter[str]() for loader in loaders}
    with ExitStack() as stack:
        for loader in loaders:
            arguments = {"case": case, "loader": loader, "seconds": options.seconds}
            runners[loader] = stack.enter_context(Child("gil.run", cores, arguments, loader))
            runners[loader].receive()
        for _ in range(options.runs):
            for loader, runner in runners.items():
                totals[loader].update(runner.ask())
    return totals


def run(case: str, loader: str, seconds: float) -> None:
    """A runner: samples a stretch of batches for each line of its input."""
    import wds_tfrec as wt

    check_imported(loader)
    sampler = _build_sampler()
    ticks = (ctypes.c_long * 2).in_dll(sampler, "ticks")
    batches = iter(wt.Loader(our_batches(case)))
    next(batches)
    send("ready")
    for _ in sys.stdin:
        steps_for(seconds / 3, batches)  # uses up what was prefetched
        ticks[:], start = (0, 0), time.process_time()
        sampler.sample_every(1000)
        steps, _ = steps_for(seconds, batches)
        sampler.sample_every(0)
        spent = time.process_time() - start
        send({"batches": steps, "seconds": spent, "held": ticks[1], "ticks": sum(ticks)})


def _build_sampler() -> ctypes.PyDLL:
    source, headers = HERE / "gil_sampler.c", sysconfig.get_path("include")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/gil_sampler.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, source, "-o", library], check=True)
        return ctypes.PyDLL(library)  # whose calls keep the GIL
