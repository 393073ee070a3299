"""The buckets section: token lists batched by length, beside tf.data, and from a slow store."""

from __future__ import annotations

import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from itertools import product
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from passes import take_turns, time_passes
from processes import call, prepare, send
from report import Row, against, chosen, spread, verdict
from store import counts_of, slowly_served
from workloads import CACHE, OURS, shards

RECORDS, BUFFER, PEER, TARGET = 40_000, 10_000, "tf.data", 3
RANKS, MOST_FETCHED = 4, 1.5
_STORE_JOBS = (BUFFER, 0), (1000, 0), (1000, 2)  # the buffer, and the workers of a rank
_PEER_PARSES = 1, 256  # records at a time. The faster form counts.


class Case(NamedTuple):
    median: int
    limits: list[int]
    sizes: list[int]


CASES = {
    "sentences": Case(32, [24, 48, 96, 256], [256, 128, 64, 24]),
    "articles": Case(500, [384, 768, 1536, 4096], [64, 32, 16, 6]),
}


def token_lists(name: str, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    case, zipf = CASES[name], np.cumsum(1 / np.arange(1, 32_001))
    for length in rng.lognormal(np.log(case.median), 0.8, RECORDS).clip(1, case.limits[-1]):
        tokens = 1 + np.searchsorted(zipf, rng.random(int(length)) * zipf[-1])  # 0 is padding
        yield {"input_ids": tokens.tolist()}


def buckets(options: Namespace) -> tuple[str, list[Row]]:
    rows = []
    for name in chosen(CASES, options):
        prepare(name)
        rows += [_rates(name, to_limit, options) for to_limit in (True, False)]
        with slowly_served(options.store_server) as server:
            fetched = call("buckets.fetched", max(options.cores), name=name, server=server)
        is_met = verdict(f"under {MOST_FETCHED}", max(fetched) < MOST_FETCHED)
        rows[-2]["fetched"] = f"{' / '.join(f'{each:.2f}x' for each in fetched)} ({is_met})"
    cases = "; ".join(
        f"{name} have a median of {c.median}, limits of {c.limits} and batches of {c.sizes}"
        for name, c in CASES.items()
    )
    return (
        f"{RECORDS:,} token lists of log-normal lengths with a sigma of 0.8: {cases}. Records per "
        f"second of CPU time on one core, over whole epochs with a buffer of {BUFFER:,}, once the "
        f"lengths are counted. {PEER} uses `bucket_by_sequence_length`, and parses one record or "
        f"256 at a time, whichever is faster. Fetched is what the slow store sent to {RANKS} ranks "
        "in an epoch, with a manifest and a file of counts, against the size of the shards: with "
        "that buffer / one of 1,000 / one of 1,000 in each of 2 workers."
    ), rows


def _rates(name: str, to_limit: bool, options: Namespace) -> Row:
    forms = [(OURS, 0), *product([] if options.only else [PEER], _PEER_PARSES)]
    entries = [
        {"loader": loader, "name": name, "to_limit": to_limit, "parsed": parsed}
        for loader, parsed in forms
    ]
    ours, *peers = take_turns("buckets.run", entries, options)
    row = {"data": name, "padded to": "the limit" if to_limit else "the longest"}
    row |= {"padding": f"{ours['padding']:.1%}", "records/s": spread(ours["rates"])}
    if peers:
        peer = max(peers, key=lambda result: median(result["rates"]))
        row[f"{PEER}'s padding"] = f"{peer['padding']:.1%}"
        row[f"{PEER}'s records/s"] = spread(peer["rates"])
        row[f"ours / {PEER}"] = against(median(ours["rates"]) / median(peer["rates"]), TARGET)
    return row


def run(loader: str, name: str, to_limit: bool, parsed: int, seconds: float) -> None:
    """A runner: looks at one pass, and then times whole passes."""
    batches = _ours(name, to_limit) if loader == OURS else _tf_data(name, to_limit, parsed)
    records = tokens = slots = total = 0
    for batch in batches:
        ids = np.asarray(batch["input_ids"])
        records, slots = records + len(ids), slots + ids.size
        tokens, total = tokens + np.count_nonzero(ids), total + int(ids.sum())
    send({"padding": 1 - tokens / slots, "sum": total})
    time_passes(batches, records, seconds)


def fetched(name: str, server: str) -> list[float]:
    """The ranks run one after another, and each builds its own dataset."""
    from wds_tfrec.cli import main

    if not (manifest := CACHE / name / "index.json").exists():
        with redirect_stdout(sys.stderr):
            main(["index", *shards(name), "-o", str(manifest)])
    found, size = [], sum(map(os.path.getsize, shards(name)))
    with tempfile.TemporaryDirectory() as folder:
        source = {"urls": f"{server}/{name}/{manifest.name}", "counts": f"{folder}/lengths.json"}
        _ours(name, True, **source)  # which counts them
        for buffer, workers in _STORE_JOBS:
            counts_of(server)
            records = 0
            for rank in range(RANKS):
                loader = _ours(name, True, buffer, workers, **source, rank=rank, world_size=RANKS)
                records += sum(len(batch["input_ids"]) for batch in loader)
            assert records == RECORDS
            found.append(counts_of(server)["bytes"] / size)
    return found


def _ours(
    name: str,
    to_limit: bool,
    buffer: int = BUFFER,
    workers: int = 0,
    *,
    urls: str | None = None,
    counts: str | None = None,
    **place: Any,
) -> Iterable[Any]:
    import wds_tfrec as wt

    case, features = CASES[name], {"input_ids": wt.Feature("int64", (-1,))}
    records = wt.TFRecordDataset(urls or shards(name), features=features, **place)
    samples = records.bucketed("input_ids", case.limits, counts=counts).shuffle(buffer)
    samples = samples.pad_to({"input_ids": case.limits if to_limit else "longest"})
    return wt.Loader(samples.batched(case.sizes), num_workers=workers)


def _tf_data(name: str, to_limit: bool, parsed: int) -> Iterable[Any]:
    import tensorflow as tf

    case, urls = CASES[name], shards(name)
    files = tf.data.Dataset.from_tensor_slices(urls).shuffle(len(urls))
    records = tf.data.TFRecordDataset(files, buffer_size=1 << 20).shuffle(BUFFER)
    if parsed == 1:
        features = {"input_ids": tf.io.FixedLenSequenceFeature((), tf.int64, allow_missing=True)}
        samples = records.map(lambda record: tf.io.parse_single_example(record, features))
    else:
        features = {"input_ids": tf.io.RaggedFeature(tf.int64)}
        samples = records.batch(parsed).map(lambda batch: tf.io.parse_example(batch, features))
        samples = samples.unbatch().map(lambda sample: sample)  # which makes plain tensors of them
    batches = samples.bucket_by_sequence_length(
        lambda sample: tf.shape(sample["input_ids"])[0],
        [limit + 1 for limit in case.limits],
        [*case.sizes, 1],  # it has a further bucket, for longer ones
        pad_to_bucket_boundary=to_limit,
    )
    return batches.prefetch(tf.data.AUTOTUNE)
