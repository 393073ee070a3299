"""The sections other than the rates. Each gives a caption and the rows of a table."""

from __future__ import annotations

from argparse import Namespace
from statistics import median

from busy_loop import busy_loop
from classifier import classifier
from cold import cold
from fetched import fetched
from mix import mix
from mixing import mixing
from packing import packing
from planning import planning
from processes import call, prepare, served
from race import race
from report import Row, spread, verdict
from robot import robot, robot_memory
from thread_shares import serial_share, waits
from two_cores import two_cores
from workloads import OURS, VOLUMES_PER_FILE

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


def http(options: Namespace) -> Table:
    prepare("images")
    rows = []
    with served("images", delay=0.05) as url:
        for cores in options.cores:
            entry = {"workload": "images", "loader": OURS, "cores": cores, "times": 10}
            # Long turns, since the delay of a pending request runs on while its runner is frozen.
            both = race([entry, {**entry, "server": url}], options, stretch=3)
            local, remote = (result["rates"] for result in both)
            share = median(remote) / median(local)
            row = {"cores": str(cores), "local, records/s": spread(local), "HTTP": spread(remote)}
            rows.append({**row, "kept": f"{share:.0%}", "target": verdict("80%", share >= 0.8)})
    return (
        "`images` from a loopback server on the same cores, with 50 ms before each response. The "
        "shards are listed ten times, so that a pass moves from shard to shard as a real one does."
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
    with served("tokens", delay=0) as url:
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


_RATES = packing, mix, robot, cold, http
_THREADS = waits, serial_share, busy_loop, two_cores
_OTHERS = scale, planning, volumes, mixing, classifier, fetched, resume, leaks, robot_memory
SECTIONS = {each.__name__.replace("_", "-"): each for each in (*_RATES, *_THREADS, *_OTHERS)}
