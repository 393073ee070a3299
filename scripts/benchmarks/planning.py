"""The `planning` section: one consumer's plan for 10 billion records in a bucket."""

from __future__ import annotations

import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from loopback import http_server
from processes import call, peak, reset_peak
from report import Row, verdict

SHARDS, RECORDS, RECORD_BYTES, WORKERS, BATCH = 100_000, 100_000, 1000, 8, 256
_MANIFEST = "manifest.json"


def planning(options: Namespace) -> tuple[str, list[Row]]:
    rows = []
    with tempfile.TemporaryDirectory() as folder, http_server(Path(folder)) as server:
        size = call("planning.write", 1, folder=folder, server=server.url)
        for has_manifest in False, True:
            for ranks in 1, 4096:
                found = call(
                    "planning.plan", 1, server=server.url, ranks=ranks, has_manifest=has_manifest
                )
                rows.append(_row("a manifest" if has_manifest else "`counts=`", ranks, found))
    return (
        f"One consumer's plan for {SHARDS:,} shards of 10 billion records and 10 TB, up to its "
        f"first window. The manifest has {size / 1e6:.0f} MB, with the offsets that `index` would "
        "write, and comes from a loopback server. The target is for loading and planning together."
    ), rows


def _row(source: str, ranks: int, found: dict[str, Any]) -> Row:
    is_met = found["loading"] + found["planning"] < 1 and found["mb"] < 100
    return {
        "counts from": source,
        "ranks x workers": f"{ranks:,} x {WORKERS}",
        "order": found["order"],
        "its records": f"{found['records']:,}",
        "loading, s": f"{found['loading']:.2f}",
        "planning, s": f"{found['planning']:.2f}",
        "peak MB": f"{found['mb']:.0f}",
        "target": verdict("under 1 s and 100 MB", is_met),
    }


def _urls(server: str) -> list[str]:
    return [f"{server}/train-{shard:06}.tfrecord" for shard in range(SHARDS)]


def write(folder: str, server: str) -> int:
    """Writes the manifest, and returns its size."""
    from wds_tfrec.index import ShardIndex, write_manifest

    extent = ShardIndex.of(
        np.arange(RECORDS) * RECORD_BYTES, RECORDS * RECORD_BYTES, "none", SHARDS
    )
    urls, path = _urls(server), Path(folder, _MANIFEST)
    write_manifest(path, urls, [extent] * SHARDS)
    Path(folder, Path(urls[0]).name).touch()  # a reader looks for it, and a plan opens none
    return path.stat().st_size


def plan(server: str, ranks: int, has_manifest: bool) -> dict[str, Any]:
    from wds_tfrec import TFRecordDataset
    from wds_tfrec.dataset.schedule import Schedule
    from wds_tfrec.plan.blocks import Load
    from wds_tfrec.plan.passes import Pass
    from wds_tfrec.plan.state import State
    from wds_tfrec.plan.steps import Layout

    before, start = reset_peak(), time.monotonic()
    if has_manifest:
        dataset = TFRecordDataset(f"{server}/{_MANIFEST}")
    else:
        dataset = TFRecordDataset(_urls(server), counts=[RECORDS] * SHARDS)
    recipe = dataset.shuffle(10_000).batched(BATCH)._recipe
    loaded = time.monotonic()
    schedule = Schedule(recipe, Layout(ranks - 1, ranks, WORKERS - 1, WORKERS), State())
    share = schedule.share(Pass())
    in_blocks = isinstance(next(share.parts(0, 0)), Load)
    found = {"loading": loaded - start, "planning": time.monotonic() - loaded}
    assert abs(share.size - SHARDS * RECORDS / ranks / WORKERS) <= BATCH
    found["mb"] = peak() - before
    return {**found, "records": share.size, "order": "blocks" if in_blocks else "lanes"}
