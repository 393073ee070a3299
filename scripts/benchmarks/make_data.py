"""Usage: make_data.py NAME. Writes one seeded data set into the cache, with TensorFlow."""

from __future__ import annotations

import io
import itertools
import sys
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import buckets
import clicks
import numpy as np
import tensorflow as tf
from packing import documents
from workloads import (
    CACHE,
    RECORDS,
    SHARDS,
    TABULAR,
    VOLUME,
    VOLUMES_PER_FILE,
)

Row = dict[str, Any]  # a value is bytes, or a list of numbers


def tokens(rng: np.random.Generator) -> Iterator[Row]:
    zipf = np.cumsum(1 / np.arange(1, 32_001))
    while True:
        ids = np.searchsorted(zipf, rng.random(512) * zipf[-1])
        yield {"input_ids": ids.tolist(), "label": [int(rng.integers(1000))]}


def tabular(rng: np.random.Generator) -> Iterator[Row]:
    categories = np.geomspace(2, 10_000_000, 27).astype(int)  # as varied as in a click log
    while True:
        values = rng.normal(size=13).tolist() + rng.integers(categories).tolist()
        yield {name: [value] for name, value in zip(TABULAR, values, strict=True)}


def images(rng: np.random.Generator) -> Iterator[Row]:
    from photos import make_jpegs

    for jpeg in make_jpegs(RECORDS["images"]):
        yield {"image": jpeg, "label": [int(rng.integers(1000))]}


def volumes(rng: np.random.Generator) -> Iterator[Row]:
    while True:
        yield {"volume": rng.random(VOLUME, np.float32).tobytes()}


def encode(row: Row) -> bytes:
    example = tf.train.Example()
    for name, value in row.items():
        feature = example.features.feature[name]
        if isinstance(value, bytes):
            feature.bytes_list.value.append(value)
        else:
            kind = feature.float_list if isinstance(value[0], float) else feature.int64_list
            kind.value.extend(value)
    return example.SerializeToString()


def write_tfrecord(stem: Path, rows: list[Row], compression: str) -> None:
    offset = 0
    with (
        tf.io.TFRecordWriter(f"{stem}.tfrecord", compression) as writer,
        open(f"{stem}.dali", "w") as index,
    ):
        for payload in map(encode, rows):
            writer.write(payload)
            print(offset, len(payload) + 16, file=index)
            offset += len(payload) + 16


def write_tar(stem: Path, rows: list[Row]) -> None:
    with tarfile.open(f"{stem}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for number, row in enumerate(rows):
            for extension, content in ("jpg", row["image"]), ("cls", b"%d" % row["label"][0]):
                member = tarfile.TarInfo(f"{stem.name}-{number}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def main(name: str) -> None:
    source, shards, size = {
        "tokens": (tokens, SHARDS, RECORDS["tokens"] // SHARDS),
        "tokens-gzip": (tokens, SHARDS, RECORDS["tokens-gzip"] // SHARDS),
        "tabular": (tabular, SHARDS, RECORDS["tabular"] // SHARDS),
        "images": (images, SHARDS, RECORDS["images"] // SHARDS),
        "documents": (documents, SHARDS, RECORDS["documents"] // SHARDS),
        "clicks": (clicks.impressions, SHARDS, clicks.RECORDS // SHARDS),
        "volumes": (volumes, 1, VOLUMES_PER_FILE),
        **{
            case: (partial(buckets.token_lists, case), SHARDS, buckets.RECORDS // SHARDS)
            for case in buckets.CASES
        },
    }[name]
    stream, folder = source(np.random.default_rng(0)), CACHE / f"{name}.unfinished"
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        rows, stem = list(itertools.islice(stream, size)), folder / f"{shard:03}"
        write_tfrecord(stem, rows, "GZIP" if name.endswith("gzip") else "")
        if name == "images":
            write_tar(stem, rows)
    folder.rename(CACHE / name)


if __name__ == "__main__":
    main(sys.argv[1])
