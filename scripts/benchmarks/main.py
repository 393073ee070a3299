"""Measures wds_tfrec beside its peers, and prints Markdown. Run it on an idle machine."""

from __future__ import annotations

import argparse
import json
import os
import platform
import shlex
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import median
from typing import Any

from pipelines import forms
from processes import HERE, megabytes, prepare, python_for
from race import race
from release import NOTE, release_if_present
from report import markdown
from sections import SECTIONS
from workloads import CACHE, OURS, WORKLOADS

GROUPS = {
    "rates": list(WORKLOADS),
    "undeclared": ["undeclared-tokens", "undeclared-tabular"],
    "threads": ["waits", "gil", "busy-loop", "two-cores", "budget"],
}
SLOW = "robot-memory"  # its million frames take minutes
_WITH_RELEASE = (*WORKLOADS, "cold", "gil", "busy-loop", "budget")


def parse_options() -> argparse.Namespace:
    names = [*GROUPS, *WORKLOADS, *SECTIONS]
    parser = argparse.ArgumentParser(
        "scripts/benchmark",
        description=__doc__,
        epilog=f"Data is made once, in {CACHE} (set WDS_TFREC_BENCHMARK_CACHE to move it).",
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"{', '.join(names)} (default: all but {SLOW})")
    add("--runs", type=int, default=3, help="runs per figure; leaks takes 40 epochs for each (3)")
    add("--seconds", type=float, default=1.0, help="length of a run, and of the warm-up (1)")
    add("--cores", type=numbers, default=[1, 2], help="numbers of cores to pin to (1,2)")
    add(
        "--clock",
        choices=["wall", "cpu"],
        default="wall",
        help="cpu takes rates by processor time, for a busy machine; it needs --cores 1 (wall)",
    )
    add("--only", choices=["ours", "release"], help="leave out all peers, or all but the release")
    add(
        "--cases",
        type=words,
        help="only these rows of store, buckets and the sections of threads",
    )
    add(
        "--store-server",
        type=Path,
        default=HERE / "slow_store.py",
        metavar="FILE.py",
        help="another server for store, with the command line and /stats of slow_store.py",
    )
    add("--json", type=Path, metavar="FILE", help="also save the results")
    add("--chart", metavar="FILE", help="draw the rates, as .png or .svg")
    add("--redraw", type=Path, metavar="FILE", help="measure nothing, and show saved results")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(names)}")
    if min(options.runs, options.seconds, *options.cores) <= 0:
        parser.error("--runs, --seconds and --cores must be positive")
    if options.clock == "cpu" and options.cores != [1]:
        parser.error("--clock cpu needs --cores 1")
    if not options.redraw and max(options.cores) > (usable := len(os.sched_getaffinity(0))):
        parser.error(f"--cores can be at most {usable} here")
    return options


def words(text: str) -> list[str]:
    return text.split(",")


def numbers(text: str) -> list[int]:
    return sorted(set(map(int, words(text))))


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{next(models, platform.machine())}, {os.cpu_count()} cores, "
        f"{megabytes('MemTotal', 'meminfo') / 1000:.0f} GB, Linux, "
        f"Python {platform.python_version()}, torch {version('torch')}"
    )


def rates(name: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    """Each loader's best form, for each number of cores."""
    work = WORKLOADS[name]
    prepare(work.data)
    release = release_if_present() if options.only != "ours" else []
    peers = [] if options.only else list(work.peers)
    entries = [
        {"workload": name, "loader": loader, "cores": cores, **form}
        for cores in options.cores
        for loader in [OURS, *(release if cores == 1 else []), *peers]
        for form in forms(work, loader, cores)
    ]
    groups = groupby(race(entries, options), itemgetter("loader", "cores"))
    return [max(group, key=lambda result: median(result["rates"])) for _, group in groups]


def measure(options: argparse.Namespace) -> dict[str, Any]:
    command = shlex.join(["scripts/benchmark", *sys.argv[1:]])
    results: dict[str, Any] = {
        "command": command,
        "hardware": hardware(),
        "rates": [],
        "sections": {},
    }
    results |= {"runs": options.runs, "seconds": options.seconds, "clock": options.clock}
    chosen = options.names or ["rates", *(name for name in SECTIONS if name != SLOW)]
    for name in dict.fromkeys(each for group in chosen for each in GROUPS.get(group, [group])):
        print(f"measuring {name}", file=sys.stderr)
        start = time.monotonic()
        if name in SECTIONS:
            results["sections"][name] = SECTIONS[name](options)
        else:
            results["rates"] += rates(name, options)
        if name in _WITH_RELEASE and options.only != "ours" and not release_if_present():
            results["notes"] = [NOTE]
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
        if options.json:  # as it goes, so that a failure loses little
            options.json.write_text(json.dumps(results, indent=1) + "\n")
    return results


def main() -> None:
    options = parse_options()
    for number in signal.SIGTERM, signal.SIGHUP:  # unwind, which ends the runners
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    results = json.loads(options.redraw.read_text()) if options.redraw else measure(options)
    print(markdown(results), flush=True)
    if options.chart:
        if not results["rates"]:
            raise SystemExit("--chart draws the rates, and none were measured.")
        command = [python_for("chart"), str(HERE / "chart.py"), options.chart]
        subprocess.run(command, input=json.dumps(results["rates"]), text=True, check=True)


if __name__ == "__main__":
    main()
