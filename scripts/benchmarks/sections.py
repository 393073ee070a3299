"""The sections other than the rates. Each gives a caption and the rows of a table."""

from __future__ import annotations

from argparse import Namespace

from buckets import buckets
from budget import budget
from busy_loop import busy_loop
from classifier import classifier
from clicks import clicks
from cold import cold
from fetched import fetched
from gil import gil
from mix import mix
from mixing import mixing
from packing import packing
from planning import planning
from processes import call, prepare, served
from report import Row, verdict
from robot import robot, robot_memory
from store import store
from two_cores import two_cores
from waits import waits
from workloads import VOLUMES_PER_FILE

Table = tuple[str, list[Row]]
DECLARED = ("tokens", "tabular", "tokens-gzip", "images")


def scale(options: Namespace) -> Table:
    rows, cores, seconds = [], max(options.cores), options.runs * options.seconds
    for name in DECLARED:
        prepare(name)
        once, tenfold = (
            call("probes.epochs", cores, workload=name, times=times, seconds=seconds)
            for times in (1, 10)
        )
        row = {"workload": name, "records": f"{once['records']:,} / {tenfold['records']:,}"}
        row["epoch, s"] = f"{once['seconds']:.2f} / {tenfold['seconds']:.2f}"
        row["time"] = f"{tenfold['seconds'] / once['seconds']:.1f}x"
        row["peak above import, MB"] = f"{once['mb']:.0f} / {tenfold['mb']:.0f}"
        rows.append({**row, "memory": f"{tenfold['mb'] / once['mb']:.2f}x"})
    return f"Whole epochs over the shards listed once and ten times. Cores: {cores}.", rows


def volumes(options: Namespace) -> Table:
    prepare("volumes")
    rows = []
    for cores in options.cores:
        found = call("probes.volumes", cores, records=200)
        row = {"cores": str(cores), "seconds": f"{found['seconds']:.1f}"}
        row["peak above import, MB"] = f"{found['mb']:.0f}"
        rows.append({**row, "target": verdict("under 1 GB", found["mb"] < 1000)})
    return (
        "200 volumes of 64 MiB, unshuffled and unbatched. To spare the disk they are one file of "
        f"{VOLUMES_PER_FILE}, listed {200 // VOLUMES_PER_FILE} times."
    ), rows


def resume(options: Namespace) -> Table:
    rows, cores = [], max(options.cores)
    for name in DECLARED:
        prepare(name)
        found = call("probes.resume", cores, workload=name, times=10, runs=options.runs)
        row = {"workload": name, "at 5%, s": f"{found['early']:.3f}"}
        row["at 95%, s"] = f"{found['late']:.3f}"
        rows.append({**row, "ratio": f"{found['late'] / found['early']:.2f}x"})
    return (
        "From `load_state_dict` to the first batch, early and late in an epoch over the shards "
        f"listed ten times, with their counts cached. Cores: {cores}."
    ), rows


def leaks(options: Namespace) -> Table:
    prepare("tokens")
    rows, epochs = [], 40 * options.runs
    with served("tokens") as url:
        for server, workers in (None, 0), (None, 2), (url, 0), (url, 2):
            growth = call(
                "probes.leaks", max(options.cores), server=server, workers=workers, epochs=epochs
            )
            row = {"source": "HTTP" if server else "local", "workers": str(workers)}
            names = "resident MB", "descriptors", "threads", "child processes"
            rows.append(row | {name: f"{n:+.0f}" for name, n in zip(names, growth, strict=True)})
    return (
        f"Growth of the training process over {epochs} epochs of two `tokens` shards, half of them "
        "left early, after 10 to warm up."
    ), rows


_RATES = clicks, packing, buckets, mix, robot, cold, store
_THREADS = waits, gil, busy_loop, two_cores, budget
_OTHERS = scale, planning, volumes, mixing, classifier, fetched, resume, leaks, robot_memory
SECTIONS = {each.__name__.replace("_", "-"): each for each in (*_RATES, *_THREADS, *_OTHERS)}
