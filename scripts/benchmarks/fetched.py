"""The `fetched` section: the bytes that an epoch of many consumers takes from a server."""

from __future__ import annotations

import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from itertools import product
from typing import Any

from loopback import http_server
from mixing import BATCH, BUFFER
from processes import call, prepare
from report import Row, verdict
from sorted_data import LAYOUTS, TOTAL, dataset
from workloads import CACHE, shards

RANKS, WORKERS = 8, 4
_CASES = [  # the data, its suffix, and whether a manifest gives the counts
    ("sorted-one", "tfrecord", True),
    ("sorted-eight", "tfrecord", True),
    ("sorted-by-class", "tfrecord", True),
    ("sorted-eight", "tfrecord", False),
    ("sorted-one", "gz", True),
    ("sorted-eight", "gz", True),
    ("sorted-by-class", "gz", True),
]


def fetched(options: Namespace) -> tuple[str, list[Row]]:
    for data in dict.fromkeys(data for data, _, _ in _CASES):
        prepare(data)
    rows, results = [], call("fetched.cases", max(options.cores))
    for (data, suffix, has_manifest), (plain, first, second) in zip(_CASES, results, strict=True):
        row = {"shards": LAYOUTS[data][0] + ", gzip" * (suffix == "gz")}
        row["counts from"] = "a manifest" if has_manifest else "`counts=`"
        row["an epoch"] = f"{plain:.2f}x ({verdict('under 1.2', plain < 1.2)})"
        row["first with `cache_dir`"] = f"{first:.2f}x"
        rows.append({**row, "second": f"{second:.1%} ({verdict('under 5%', second < 0.05)})"})
    return (
        "Bytes that a loopback server sent, manifests included, against the size of the shards of "
        f"`mixing`, for shuffled epochs on {RANKS} ranks x {WORKERS} workers. The consumers run "
        "one after another in one process, and each rank builds its dataset once for a job. "
        "With `counts=`, the host has read the shards once before, to index them."
    ), rows


def cases() -> list[list[float]]:
    """For each case, an epoch without a cache, and two with one."""
    found = []
    for case in _CASES:
        with http_server(CACHE / case[0]) as server, tempfile.TemporaryDirectory() as cache:
            if not case[2]:
                list(_job(server, *case, 1, None))  # which indexes the shards, once for this host
            found.append([*_job(server, *case, 1, None), *_job(server, *case, 2, cache)])
    return found


def _job(
    server: Any, data: str, suffix: str, has_manifest: bool, epochs: int, cache_dir: str | None
) -> Iterator[float]:
    from wds_tfrec.plan.state import State
    from wds_tfrec.plan.steps import Layout

    paths, before = shards(data, suffix), server.bytes_served
    source: dict[str, Any] = {"urls": f"{server.url}/{suffix}.json", "cache_dir": cache_dir}
    if not has_manifest:
        urls = [f"{server.url}/{os.path.basename(path)}" for path in paths]
        source |= {"urls": urls, "counts": [TOTAL // len(urls)] * len(urls)}
    datasets = [dataset(**source).shuffle(BUFFER).batched(BATCH) for _ in range(RANKS)]
    for epoch in range(epochs):
        records = 0
        for rank, worker in product(range(RANKS), range(WORKERS)):
            run = datasets[rank]._run(Layout(rank, RANKS, worker, WORKERS), State(epoch))
            records += sum(len(batch["label"]) for _, batch in run)
        assert records == TOTAL
        yield (server.bytes_served - before) / sum(map(os.path.getsize, paths))
        before = server.bytes_served
