"""What is measured, against whom, and where its data lies. Every environment can import this."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("WDS_TFREC_BENCHMARK_CACHE") or _CACHE / "wds_tfrec-benchmark")

SHARDS = 8
RECORDS = {"tokens": 102_400, "tokens-gzip": 102_400, "tabular": 204_800, "images": 2_048}
RECORDS["documents"] = 24_000
VOLUME, VOLUMES_PER_FILE = (256, 256, 256), 4  # float32, so 64 MiB each
CLASSES, RECORDS_PER_CLASS = 100, 1_000

Columns = dict[str, tuple[str, tuple[int, ...]]]  # the dtype and shape of one record's values
TOKENS: Columns = {"input_ids": ("int64", (512,)), "label": ("int64", ())}
TABULAR: Columns = {
    **{f"dense_{i}": ("float32", ()) for i in range(13)},
    **{f"sparse_{i}": ("int64", ()) for i in range(27)},
}
IMAGES: Columns = {"image": ("uint8", (3, 224, 224)), "label": ("int64", ())}

OURS, RELEASE = "wds_tfrec", "release"


@dataclass(frozen=True)
class Workload:
    data: str
    columns: Columns
    peers: dict[str, float | None]  # with the ratio to reach on one core, if there is one
    declared: bool = True
    batch: int = 256
    shuffle: int = 10_000
    gain: float = 1.5  # to reach with a second core
    over_release: float | None = None  # the ratio to reach on one core


_PICTURES = {"batch": 64, "shuffle": 1_000, "gain": 1.8}
WORKLOADS = {
    "tokens": Workload("tokens", TOKENS, {"tf.data": 11, "DALI": None}, over_release=1.3),
    "tabular": Workload("tabular", TABULAR, {"tf.data": 11, "DALI": None}, over_release=1.5),
    "tokens-gzip": Workload("tokens-gzip", TOKENS, {"tf.data": 2.5}),  # DALI reads no gzip
    "images": Workload(
        "images", IMAGES, {"tf.data": 1.5, "DALI": None, "webdataset": 3}, **_PICTURES
    ),
    "images-pil": Workload("images", IMAGES, {"webdataset": 1}, False, **_PICTURES),
    "images-pil-simd": Workload("images", IMAGES, {"webdataset": 1}, False, **_PICTURES),
    "undeclared-tokens": Workload("tokens", TOKENS, {"tfrecord": 4}, False),
    "undeclared-tabular": Workload("tabular", TABULAR, {"tfrecord": 4}, False),
}


def shards(data: str, suffix: str = "tfrecord") -> list[str]:
    return sorted(map(str, (CACHE / data).glob(f"*.{suffix}")))
