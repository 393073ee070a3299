"""Steady rates of several loaders, which take turns so that they all meet the same noise.

Each runner takes batches without ever resting, and notes when they arrive. Between its turns it is
frozen together with its threads and workers, so nothing is prefetched off the clock. Turns of a
tenth of a second would even out more noise, but lower the rates on two cores.
"""

from __future__ import annotations

import bisect
import importlib
import itertools
import signal
import sys
import time
from array import array
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pipelines import LOADERS
from processes import Child, peak, reset_peak, send
from workloads import WORKLOADS, Workload, shards


def race(entries: list[dict[str, Any]], runs: int, seconds: float) -> list[dict[str, Any]]:
    """Each entry holds the arguments of `run`, and comes back with its measurements."""
    with ExitStack() as stack:
        runners = [
            stack.enter_context(Child("race.run", entry["cores"], entry, entry["loader"]))
            for entry in entries
        ]
        results = [
            {**entry, **runner.receive()} for entry, runner in zip(entries, runners, strict=True)
        ]
        for runner, result in zip(runners, results, strict=True):
            runner.release()
            result.update(runner.receive())
            time.sleep(seconds)  # the warm-up
            runner.signal_all(signal.SIGSTOP)
        turns = [[_turn(runner, seconds) for runner in runners] for _ in range(runs)]
        for runner, result, *own in zip(runners, results, *turns, strict=True):
            own.append((time.monotonic(), float("inf")))
            runner.signal_all(signal.SIGCONT)
            runner.process.send_signal(signal.SIGUSR1)
            result.update(runner.receive())
            runner.signal_all(signal.SIGSTOP)
            batch = WORKLOADS[result["workload"]].batch
            result["rates"] = [batch * rate for rate in _rates(result.pop("arrivals"), own)]
        return results


def _turn(runner: Child, seconds: float) -> tuple[float, float]:
    start = time.monotonic()
    runner.signal_all(signal.SIGCONT)
    time.sleep(seconds)
    runner.signal_all(signal.SIGSTOP)
    return start, time.monotonic()


def _rates(arrivals: list[float], turns: list[tuple[float, float]]) -> list[float]:
    """Batches per second of running time, from the first arrival of each turn to that of the next.

    Going from arrival to arrival keeps slow and bursty streams from being rounded to whole batches.
    """
    firsts = sorted({bisect.bisect(arrivals, start) for start, _ in turns})
    if len(firsts) < 2:
        raise SystemExit("The turns are too short for a batch: raise --seconds.")

    def clock(moment: float) -> float:
        return sum(max(0, min(moment, stop) - start) for start, stop in turns)

    return [
        (last - first) / (clock(arrivals[last]) - clock(arrivals[first]))
        for first, last in itertools.pairwise(firsts)
    ]


def run(
    workload: str, loader: str, cores: int, server: str | None = None, times: int = 1, **form: int
) -> None:
    """A runner: reports after its imports, after its first batch, and when it gets SIGUSR1."""
    work, (pipeline, module) = WORKLOADS[workload], LOADERS[loader]
    importlib.import_module(module)
    package = module.removesuffix(".loader")
    versions = [f"{loader} {getattr(sys.modules[package], '__version__', 0) or version(package)}"]
    if "image" in work.columns and (loader == "webdataset" or not work.declared):
        importlib.import_module("torchvision.transforms.v2")
        pillow = "pillow-simd" if workload.endswith("simd") else "Pillow"
        versions.append(f"{pillow} {sys.modules['PIL'].__version__}")
    urls = [f"{server}/{Path(path).name}" if server else path for path in shards(work.data)]
    asked: list[float] = []
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(time.monotonic()))
    send({"import_mb": reset_peak(), "versions": versions})
    sys.stdin.read()

    start = time.monotonic()
    batches = iter(pipeline(work, urls * times, cores, **form))
    first = next(batches)
    send({"first_batch_s": time.monotonic() - start})
    _check(first, work)
    arrivals = array("d")
    for batch in batches:
        is_last = bool(asked)
        arrivals.append(time.monotonic())
        if is_last:
            _check(batch, work)
            send({"peak_mb": peak(), "arrivals": arrivals.tolist()})
            signal.pause()
    raise SystemExit("the stream ended")


def _check(batch: dict[str, Any], work: Workload) -> None:
    for name, (dtype, shape) in work.columns.items():
        # Each loader may keep its own layout: channels first or last, scalars as lists of one.
        shapes = [shape, (*shape[1:], *shape[:1]) if shape else (1,)]
        found = str(batch[name].dtype).removeprefix("torch."), tuple(batch[name].shape)
        if found not in [(dtype, (work.batch, *each)) for each in shapes]:
            raise SystemExit(f"{name} is {found}, not {work.batch} of {dtype} {shape}")
