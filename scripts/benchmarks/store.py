"""The `store` section: one rank's epoch from a slow store, beside a bare client and the disk."""

from __future__ import annotations

import asyncio
import json
import os
import random
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from urllib.request import urlopen

from pipelines import our_features
from processes import call, prepare
from report import Row, chosen, spread, verdict
from store_data import LINKS, MANIFEST, RECORDS_A_SHARD
from workloads import CACHE, WORKLOADS, shards

RANK, RANKS = 3, 8
MOST_FETCHED = 1.25
_MOST_SECONDS = 15  # of an epoch
_BARE_SETTINGS = (64, 4), (128, 2), (128, 4), (64, 8)  # requests in flight, and MiB in each


class Case(NamedTuple):
    title: str
    data: str
    like: str  # the workload whose batch and shuffle it has
    target: float
    has_manifest: bool = True


CASES = {
    "large": Case("undecoded 110 KB records", "store-large", "images", 0.5),
    "tokens": Case("`tokens`", "store-tokens", "tokens", 0.5),
    "counts": Case("`tokens`, with counts alone", "store-tokens", "tokens", 0.5, False),
    "images": Case("`images`", "store-images", "images", 0.8),
}


def store(options: Namespace) -> tuple[str, list[Row]]:
    names, cores = chosen(CASES, options), max(options.cores)
    for data in dict.fromkeys(["store-large", *(CASES[name].data for name in names)]):
        prepare(data)
    with slowly_served(options.store_server) as server:
        bare, requests, mebibytes = max(
            (call("store.bare_rate", cores, server=server, requests=n, mebibytes=size), n, size)
            for n, size in _BARE_SETTINGS
        )
        rows = [_row(name, server, bare, options) for name in names]
    return (
        f"Whole shuffled epochs of rank {RANK} of {RANKS} over {LINKS} shards, with default "
        f"options, from building the dataset to the last batch. Cores: {cores}, which the server "
        "shares. It answers after 40 ms, 1 time in 100 after 600 ms, and sends 80 MB/s a stream. "
        f"Bare aiohttp got {bare / 1e6:,.0f} MB/s, at best with {requests} requests of "
        f"{mebibytes} MiB in flight. The share is of the slower of that and the disk, which is "
        "read with a manifest and a warm cache. Fetched is against the bytes of the rank's records."
    ), rows


def _row(name: str, server: str, bare: float, options: Namespace) -> Row:
    case, cores = CASES[name], max(options.cores)
    local, remote = [], []
    for number in range(options.runs):
        local.append(call("store.epoch", cores, name=name, server=None, number=number))
        counts_of(server)
        found = call("store.epoch", cores, name=name, server=server, number=number)
        remote.append({**found, "sent": counts_of(server)})
    from_disk, from_store = ([each["rate"] / 1e6 for each in runs] for runs in (local, remote))
    share = median(from_store) / min(bare / 1e6, median(from_disk))
    fetched = max(each["sent"]["bytes"] / each["bytes"] for each in remote)
    is_whole = all(each["is_whole"] for each in remote)
    return {
        "workload": case.title,
        "disk, MB/s": spread(from_disk),
        "store, MB/s": spread(from_store),
        "share": f"{share:.2f} ({verdict(f'{case.target}', share >= case.target)})",
        "fetched": f"{fetched:.2f}x ({verdict(f'{MOST_FETCHED}', fetched <= MOST_FETCHED)})",
        "requests": f"{median(each['sent']['requests'] for each in remote):,.0f}",
        "first batch, s": f"{median(each['first'] for each in remote):.2f}",
        "epoch, s": f"{median(each['seconds'] for each in remote):.1f}"
        + " (**cut short**)" * (not is_whole),
    }


@contextmanager
def slowly_served(program: Path) -> Iterator[str]:
    with subprocess.Popen([sys.executable, program, CACHE], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def counts_of(server: str) -> dict[str, int]:
    """Since the last call."""
    with urlopen(f"{server}/stats") as response:
        return json.load(response)


def _urls(data: str, server: str) -> list[str]:
    return [f"{server}/{data}/{Path(path).name}" for path in shards(data)]


def epoch(name: str, server: str | None, number: int) -> dict[str, float]:
    import aiohttp  # noqa: F401, so that its import is not timed

    from wds_tfrec import Feature, Loader, TFRecordDataset

    case = CASES[name]
    work, count = WORKLOADS[case.like], RECORDS_A_SHARD[case.data]
    undecoded = {"data": Feature("bytes"), "label": Feature("int64")}
    features = undecoded if name == "large" else our_features(work)
    source: dict[str, Any] = {"urls": f"{server or CACHE}/{case.data}/{MANIFEST}"}
    if server and not case.has_manifest:
        source = {"urls": _urls(case.data, server), "counts": [count] * LINKS}
    record_bytes = sum(map(os.path.getsize, shards(case.data))) / (count * LINKS)

    start, first, records = time.monotonic(), 0.0, 0
    dataset = TFRecordDataset(**source, features=features, rank=RANK, world_size=RANKS)
    loader = Loader(dataset.shuffle(work.shuffle).batched(work.batch))
    loader.set_epoch(number)
    for batch in loader:
        records += len(batch["label"])
        seconds = time.monotonic() - start
        first = first or seconds
        if seconds > _MOST_SECONDS:
            break
    is_whole = records == count * LINKS // RANKS
    if not is_whole and seconds <= _MOST_SECONDS:
        raise SystemExit(f"The epoch had {records:,} records.")
    size = records * record_bytes
    found = {"bytes": size, "seconds": seconds, "rate": size / seconds, "first": first}
    return {**found, "is_whole": is_whole}


def bare_rate(server: str, requests: int, mebibytes: int) -> float:
    """The steady bytes a second of a client that only fetches ranges."""
    import aiohttp

    urls, length = _urls("store-large", server), mebibytes << 20
    last_start = os.path.getsize(shards("store-large")[0]) - length
    chance, received = random.Random(0), 0

    async def keep_fetching(session: aiohttp.ClientSession) -> None:
        nonlocal received
        while True:
            start = chance.randrange(last_start)
            headers = {"Range": f"bytes={start}-{start + length - 1}"}
            async with session.get(chance.choice(urls), headers=headers) as response:
                body = await response.read()
            received += len(body)

    async def measure() -> float:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
            tasks = [asyncio.create_task(keep_fetching(session)) for _ in range(requests)]
            await asyncio.sleep(0.7)
            before, start = received, time.monotonic()
            failed, _ = await asyncio.wait(tasks, timeout=1.5)
            rate = (received - before) / (time.monotonic() - start)
            for task in failed:
                task.result()
            for task in tasks:
                task.cancel()
            return rate

    return asyncio.run(measure())
