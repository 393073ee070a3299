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
from argparse import Namespace
from array import array
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

from pipelines import LOADERS, Batches
from processes import Child, peak, reset_peak, send
from release import COMMIT, check_imported
from workloads import OURS, RELEASE, WORKLOADS, Workload, shards


def race(
    entries: list[dict[str, Any]], options: Namespace, function: str = "race.run"
) -> list[dict[str, Any]]:
    """Each entry holds the arguments of `function`, and comes back with its measurements."""
    runs, seconds = options.runs, options.seconds
    with ExitStack() as stack:
        runners = [
            stack.enter_context(Child(function, entry["cores"], entry, entry["loader"]))
            for entry in entries
        ]
        results = [
            {**entry, **runner.receive()} for entry, runner in zip(entries, runners, strict=True)
        ]
        for runner, result in zip(runners, results, strict=True):
            runner.start()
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
            batch, arrivals, used = map(result.pop, ("batch", "arrivals", "processor_times"))
            clock = used if options.clock == "cpu" else _running_times(arrivals, own)
            result["rates"] = [batch * rate for rate in _rates(arrivals, clock, own)]
        return results


def _turn(runner: Child, seconds: float) -> tuple[float, float]:
    start = time.monotonic()
    runner.signal_all(signal.SIGCONT)
    time.sleep(seconds)
    runner.signal_all(signal.SIGSTOP)
    return start, time.monotonic()


def _running_times(arrivals: list[float], turns: list[tuple[float, float]]) -> list[float]:
    return [sum(max(0, min(moment, stop) - start) for start, stop in turns) for moment in arrivals]


def _rates(
    arrivals: list[float], clock: list[float], turns: list[tuple[float, float]]
) -> list[float]:
    """Batches per second of `clock`, from the first arrival of each turn to that of the next.

    Going from arrival to arrival keeps slow and bursty streams from being rounded to whole batches.
    """
    firsts = sorted({bisect.bisect(arrivals, start) for start, _ in turns})
    if len(firsts) < 2:
        raise SystemExit("The turns are too short for a batch: raise --seconds.")
    return [
        (last - first) / (clock[last] - clock[first]) for first, last in itertools.pairwise(firsts)
    ]


def run(workload: str, loader: str, cores: int, **form: int) -> None:
    work, (pipeline, module) = WORKLOADS[workload], LOADERS[loader]
    importlib.import_module(module)
    package = module.removesuffix(".loader")
    versions = [f"{loader} {getattr(sys.modules[package], '__version__', 0) or version(package)}"]
    if loader in (OURS, RELEASE):
        check_imported(loader)
    if loader == RELEASE:
        versions = [f"{RELEASE} {COMMIT[:7]}"]
    if "image" in work.columns and (loader == "webdataset" or not work.declared):
        importlib.import_module("torchvision.transforms.v2")
        pillow = "pillow-simd" if workload.endswith("simd") else "Pillow"
        versions.append(f"{pillow} {sys.modules['PIL'].__version__}")
    take_part(work, versions, lambda: pipeline(work, shards(work.data), cores, **form))


def take_part(work: Workload, versions: list[str], pipeline: Callable[[], Batches]) -> None:
    """A runner: reports after its imports, after its first batch, and when it gets SIGUSR1."""
    asked: list[float] = []
    signal.signal(signal.SIGUSR1, lambda *_: asked.append(time.monotonic()))
    send({"import_mb": reset_peak(), "versions": versions, "batch": work.batch})
    sys.stdin.read()

    start = time.monotonic()
    batches = iter(pipeline())
    first = next(batches)
    send({"first_batch_s": time.monotonic() - start})
    _check(first, work)
    arrivals, used = array("d"), array("d")
    for batch in batches:
        is_last = bool(asked)
        arrivals.append(time.monotonic())
        used.append(time.process_time())
        if is_last:
            _check(batch, work)
            send({"peak_mb": peak(), "arrivals": list(arrivals), "processor_times": list(used)})
            signal.pause()
    raise SystemExit("the stream ended")


def _check(batch: dict[str, Any], work: Workload) -> None:
    for name, (dtype, shape) in work.columns.items():
        # Each loader may keep its own layout: channels first or last, scalars as lists of one.
        shapes = [shape, (*shape[1:], *shape[:1]) if shape else (1,)]
        found = str(batch[name].dtype).removeprefix("torch."), tuple(batch[name].shape)
        if found not in [(dtype, (work.batch, *each)) for each in shapes]:
            raise SystemExit(f"{name} is {found}, not {work.batch} of {dtype} {shape}")
