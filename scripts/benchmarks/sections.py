"""The sections other than the rates. Each gives a caption and the rows of a table."""

from __future__ import annotations

from argparse import Namespace
from statistics import median

from cold import cold
from packing import packing
from processes import call, prepare, served
from race import race
from report import Row, spread, verdict
from robot import robot, robot_memory
from workloads import CLASSES, OURS, RECORDS_PER_CLASS, VOLUMES_PER_FILE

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


def planning(options: Namespace) -> Table:
    rows = []
    for ranks in 1, 8, 4096:
        found = call("probes.planning", 1, ranks=ranks, workers=8)
        row = {"ranks x workers": f"{ranks:,} x 8", "its records": f"{found['records']:,}"}
        row["building the dataset, s"] = f"{found['building']:.2f}"
        row |= {"with the plan, s": f"{found['seconds']:.2f}", "MB": f"{found['mb']:.0f}"}
        row["target"] = verdict("under 1 s and 100 MB", found["seconds"] < 1 and found["mb"] < 100)
        rows.append(row)
    return "One consumer's plan for 100,000 shards of 10 billion records, from the URLs on.", rows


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
            both = race([entry, {**entry, "server": url}], options.runs, 3 * options.seconds)
            local, remote = (result["rates"] for result in both)
            share = median(remote) / median(local)
            row = {"cores": str(cores), "local, records/s": spread(local), "HTTP": spread(remote)}
            rows.append({**row, "kept": f"{share:.0%}", "target": verdict("80%", share >= 0.8)})
    return (
        "`images` from a loopback server on the same cores, with 50 ms before each response. The "
        "shards are listed ten times, so that a pass moves from shard to shard as a real one does."
    ), rows


def mixing(options: Namespace) -> Table:
    prepare("classes")
    rows = []
    for buffer in 100, 1_000, 10_000:
        found = call("probes.mixing", 1, buffer=buffer, batch=256)
        row = {"buffer": f"{buffer:,}", OURS: f"{found['ours']:.1f}"}
        rows.append({**row, "webdataset": f"{found['webdataset']:.1f}"})
    return (
        f"Mean number of classes in a batch of 256, from {CLASSES} shards that each hold "
        f"{RECORDS_PER_CLASS:,} records of one class, with no workers. A full shuffle gives "
        f"{CLASSES * (1 - (1 - 1 / CLASSES) ** 256):.0f}."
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


_RATES = packing, robot, cold, http
_OTHERS = scale, planning, volumes, mixing, resume, leaks, robot_memory
SECTIONS = {each.__name__.replace("_", "-"): each for each in (*_RATES, *_OTHERS)}
