"""The clicks section: a log of strings and lists, from files to the ids that a model takes."""

from __future__ import annotations

import importlib
from argparse import Namespace
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from statistics import median
from typing import Any

import numpy as np
from pipelines import LOADERS, Batches, forms
from processes import prepare
from race import race, take_part
from report import Row, against, cores_label, spread
from workloads import OURS, Workload, shards

RECORDS, BUCKETS, MISSING, TARGET = 8 * 16_384, 1_000_003, 0.1, 8
FLOATS = [f"dense_{number}" for number in range(13)]
STRINGS = [f"category_{number}" for number in range(26)]
LISTS = ["viewed", "clicked", "bought"]
PEER = "tf.data"

_COLUMNS = {name: ("float32" if name in FLOATS else "int64", ()) for name in FLOATS + STRINGS}
WORK = Workload("clicks", {**_COLUMNS, "label": ("int64", ())}, {}, batch=8192, shuffle=50_000)


def impressions(rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    """Each string has 8 hex digits, as in Criteo's logs."""
    categories = np.geomspace(2, 10_000_000, len(STRINGS)).astype(int)
    while True:
        row: dict[str, Any] = {name: [rng.normal()] for name in FLOATS}
        codes = (rng.integers(categories) * 2_654_435_761 % 2**32).tolist()
        for name, code, chance in zip(STRINGS, codes, rng.random(len(codes)), strict=True):
            if chance >= MISSING:
                row[name] = b"%08x" % code
        for name in LISTS:
            row[name] = rng.integers(10_000_000, size=1 + rng.poisson(5)).tolist()
        yield {**row, "label": [int(rng.random() < 0.25)]}


def clicks(options: Namespace) -> tuple[str, list[Row]]:
    prepare(WORK.data)
    entries = [
        {"loader": loader, "cores": cores, **form}
        for cores in options.cores
        for loader in [OURS, *([] if options.only else [PEER])]
        for form in forms(WORK, loader, cores)
    ]
    results = race(entries, options, "clicks.run")
    if len({result["versions"][-1] for result in results}) > 1:
        raise SystemExit("The loaders did not deliver the same ids.")
    rows, ours = [], 0.0
    for (loader, cores), group in groupby(results, itemgetter("loader", "cores")):
        best = max(group, key=lambda result: median(result["rates"]))
        row = {"loader": loader, "cores": cores_label(cores), "records/s": spread(best["rates"])}
        row["peak above import, MB"] = f"{best['peak_mb'] - best['import_mb']:,.0f}"
        ours = median(best["rates"]) if loader == OURS else ours
        if loader == PEER:
            target = TARGET if cores == 1 else None
            row[f"{OURS} / {PEER}"] = against(ours / median(best["rates"]), target)
        rows.append(row)
    caption = (
        f"{len(FLOATS)} floats, {len(STRINGS)} hashed strings of which a tenth are missing, "
        f"{len(LISTS)} ragged lists of about 6 ids, and a label, in batches of {WORK.batch:,} with "
        f"a buffer of {WORK.shuffle:,}. Both loaders give the same ids and offsets."
    )
    return caption, rows


def run(loader: str, cores: int, **form: int) -> None:
    importlib.import_module(LOADERS[loader][1])
    pipeline, urls = _ours if loader == OURS else _tf_data, shards(WORK.data)
    first = next(iter(pipeline(urls[:1], False, **form)))
    names = [*STRINGS, *LISTS, *(f"{name}/offsets" for name in LISTS)]
    checksum = str([int(np.asarray(first[name]).sum()) for name in names])
    take_part(WORK, [checksum], lambda: pipeline(urls, True, **form))


def _ours(urls: list[str], shuffles: bool) -> Batches:
    import wds_tfrec as wt

    features = {
        **dict.fromkeys(FLOATS, wt.Feature("float32")),
        **dict.fromkeys(STRINGS, wt.Feature("bytes", default=b"", hash_buckets=BUCKETS)),
        **dict.fromkeys(LISTS, wt.Feature("int64", (-1,), ragged=True)),
        "label": wt.Feature("int64"),
    }
    records = wt.TFRecordDataset(urls, features=features)
    records = records.shuffle(WORK.shuffle).repeat() if shuffles else records
    return wt.Loader(records.batched(WORK.batch))


def _tf_data(
    urls: list[str], shuffles: bool, buffer_mb: int = 8, readers: int | None = None
) -> Batches:
    import tensorflow as tf

    features = {
        **dict.fromkeys(FLOATS, tf.io.FixedLenFeature((), tf.float32)),
        **dict.fromkeys(STRINGS, tf.io.FixedLenFeature((), tf.string, "")),
        **dict.fromkeys(LISTS, tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int64)),
        "label": tf.io.FixedLenFeature((), tf.int64),
    }

    def parse(records: Any) -> dict[str, Any]:
        batch = tf.io.parse_example(records, features)
        for name in STRINGS:
            batch[name] = tf.strings.to_hash_bucket_fast(batch[name], BUCKETS)
        for name in LISTS:
            batch[name], batch[f"{name}/offsets"] = batch[name].values, batch[name].row_splits
        return batch

    files = tf.data.Dataset.from_tensor_slices(urls)
    files = files.shuffle(len(urls)).repeat() if shuffles else files
    records = tf.data.TFRecordDataset(
        files, buffer_size=buffer_mb << 20, num_parallel_reads=readers
    )
    records = records.shuffle(WORK.shuffle) if shuffles else records
    batches = records.batch(WORK.batch, drop_remainder=True)
    batches = batches.map(parse, num_parallel_calls=tf.data.AUTOTUNE, deterministic=not shuffles)
    return batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()
