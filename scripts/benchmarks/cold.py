"""The `cold` section: epochs of `tokens` whose shards are not in the page cache."""

from __future__ import annotations

import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from pipelines import our_features
from processes import Child, prepare, send
from release import check_imported, release_if_present
from report import Row, spread, verdict
from workloads import OURS, RECORDS, WORKLOADS, shards

LARGE_BLOCKS = 256 << 10
PLAIN, IN_LARGE_BLOCKS = "reading the files in order", f"{OURS}, `block_bytes={LARGE_BLOCKS}`"
_WORK = WORKLOADS["tokens"]


def cold(options: Namespace) -> tuple[str, list[Row]]:
    prepare(_WORK.data)
    release = release_if_present() if options.only != "ours" else []
    loaders = [OURS, IN_LARGE_BLOCKS, *release, PLAIN]
    with ExitStack() as stack:
        runners = [
            stack.enter_context(Child("cold.run", 1, {"loader": loader}, loader))
            for loader in loaders
        ]
        for runner in runners:
            runner.receive()
        turns = [[runner.ask() for runner in runners] for _ in range(3 * options.runs)]
    rows, in_order = [], median(turn[-1]["cold"] for turn in turns)
    for loader, *own in zip(loaders, *turns, strict=True):
        rates, warm, from_disk = (
            [each[key] for each in own] for key in ("cold", "warm", "fetched")
        )
        row = {"loader": loader, "cold, records/s": spread(rates), "warm, records/s": spread(warm)}
        share, fetched = median(rates) / min(median(warm), in_order), median(from_disk)
        target = f" ({verdict('0.75', share >= 0.75)})" * (loader == OURS)
        row["share"] = "" if loader == PLAIN else f"{share:.2f}{target}"
        row["read from disk"] = f"{fetched:.0%}" + " (**not cold**)" * (fetched < 0.9)
        rows.append(row)
    return (
        "Whole shuffled epochs of `tokens` on one core, by the wall clock, after `posix_fadvise` "
        "has dropped the shards from the page cache. Their counts are cached. The host of a "
        "virtual machine may still hold them. The share is the cold rate over the slower of the "
        "warm one and that of reading the cold files in order."
    ), rows


def run(loader: str) -> None:
    """A runner: times a cold epoch and a warm one for each line of its input."""
    paths = list(map(Path, shards(_WORK.data)))
    size = sum(path.stat().st_size for path in paths)
    if loader != PLAIN:
        check_imported(loader)
    epoch = partial(_read, paths) if loader == PLAIN else partial(_epoch, loader)
    epoch(0)
    send("ready")
    for number, _ in enumerate(sys.stdin, 1):
        for path in paths:
            _drop_from_page_cache(path)
        before = _bytes_from_disk()
        found = {"cold": _rate(epoch, number), "fetched": (_bytes_from_disk() - before) / size}
        send({**found, "warm": _rate(epoch, number)})


def _epoch(name: str, number: int) -> None:
    import wds_tfrec as wt

    options = {"block_bytes": LARGE_BLOCKS} if name == IN_LARGE_BLOCKS else {}
    records = wt.TFRecordDataset(shards(_WORK.data), features=our_features(_WORK))
    loader = wt.Loader(records.shuffle(_WORK.shuffle, **options).batched(_WORK.batch))
    loader.set_epoch(number)
    assert sum(len(batch["label"]) for batch in loader) == RECORDS[_WORK.data]


def _read(paths: list[Path], number: int) -> None:
    buffer = bytearray(1 << 20)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _rate(epoch: Callable[[int], None], number: int) -> float:
    start = time.monotonic()
    epoch(number)
    return RECORDS[_WORK.data] / (time.monotonic() - start)


def _drop_from_page_cache(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file)  # pages that are not written yet would stay
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _bytes_from_disk() -> int:
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["read_bytes"])
