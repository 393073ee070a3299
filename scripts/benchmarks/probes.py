"""Measurements of wds_tfrec other than its rate. Each runs in a fresh process."""

from __future__ import annotations

import gc
import itertools
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from loopback import http_server
from pipelines import our_dataset
from processes import children, megabytes, peak, reset_peak, send
from workloads import CACHE, RECORDS, SHARDS, VOLUME, VOLUMES_PER_FILE, WORKLOADS, shards

from wds_tfrec import Feature, Loader, TFRecordDataset


def serve(data: str) -> None:
    with http_server(CACHE / data) as server:
        send(server.url)
        sys.stdin.read()


def epochs(workload: str, times: int, seconds: float) -> dict[str, float]:
    """Whole epochs over the shards listed `times` times, for at least `seconds`."""
    work, before = WORKLOADS[workload], reset_peak()
    loader = Loader(our_dataset(work, shards(work.data) * times).batched(work.batch))
    column, durations = list(work.columns)[-1], []
    while sum(durations) < seconds:
        start = time.monotonic()
        records = sum(len(batch[column]) for batch in loader)
        durations.append(time.monotonic() - start)
        assert records == RECORDS[work.data] * times
    return {"records": records, "seconds": statistics.median(durations), "mb": peak() - before}


def volumes(records: int) -> dict[str, float]:
    before, start = reset_peak(), time.monotonic()
    features = {"volume": Feature("float32", VOLUME, encoding="raw")}
    dataset = TFRecordDataset(shards("volumes") * (records // VOLUMES_PER_FILE), features=features)
    assert sum(sample["volume"].shape == VOLUME for sample in Loader(dataset)) == records
    return {"seconds": time.monotonic() - start, "mb": peak() - before}


def resume(workload: str, times: int, runs: int) -> dict[str, float]:
    """The time to the first batch from states at 5% and 95% of an epoch."""
    work = WORKLOADS[workload]

    def fresh() -> Loader:
        return Loader(our_dataset(work, shards(work.data) * times).batched(work.batch))

    def first_batch(state: dict[str, Any]) -> float:
        loader, start = fresh(), time.monotonic()
        loader.load_state_dict(state)
        batches = iter(loader)
        next(batches)
        return time.monotonic() - start

    loader = fresh()
    stops = len(loader) // 20, len(loader) * 19 // 20
    states = [loader.state_dict() for step, _ in enumerate(loader, 1) if step in stops]
    early, late = zip(*[map(first_batch, states) for _ in range(runs)], strict=True)
    return {"early": statistics.median(early), "late": statistics.median(late)}


def leaks(server: str | None, workers: int, epochs: int) -> list[float]:
    """Growth in MB, descriptors, threads and children. Every other epoch is left early."""
    work = WORKLOADS["tokens"]
    urls = [f"{server}/{Path(path).name}" if server else path for path in shards(work.data)[:2]]
    dataset = our_dataset(work, urls, counts=[RECORDS[work.data] // SHARDS] * len(urls))
    loader = Loader(dataset.batched(work.batch), num_workers=workers)

    def usage_after(numbers: range) -> list[float]:
        for epoch in numbers:
            loader.set_epoch(epoch)
            for _ in itertools.islice(loader, 3 if epoch % 2 else None):
                pass
        gc.collect()
        time.sleep(0.5)  # threads that were told to end take a moment
        counts = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task"))
        return [megabytes("VmRSS"), *counts, len(children())]

    before = usage_after(range(10))
    after = usage_after(range(10, 10 + epochs))
    return [late - early for early, late in zip(before, after, strict=True)]
