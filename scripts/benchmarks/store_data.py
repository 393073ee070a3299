"""Usage: store_data.py store-KIND. Writes 512 shards and their manifest into the cache.

To spare the disk, the shards are hard links to a few files.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from processes import prepare
from workloads import CACHE, RECORDS, SHARDS, shards

LINKS, MANIFEST = 512, "index.json"
LARGE_BYTES = 110_000
_COPIES = {"tokens": 4, "images": 1}  # of a workload's shards in each of these
# Enough for an eighth of the shards to last some seconds.
RECORDS_A_SHARD = {f"store-{name}": n * RECORDS[name] // SHARDS for name, n in _COPIES.items()}
RECORDS_A_SHARD["store-large"] = 768


def _write_large(paths: list[Path]) -> None:
    import wds_tfrec as wt

    rng = np.random.default_rng(0)
    for path in paths:
        with wt.TFRecordWriter(str(path)) as writer:
            for label in range(RECORDS_A_SHARD["store-large"]):
                writer.write({"data": rng.bytes(LARGE_BYTES), "label": label})


def _write_copies(paths: list[Path], name: str) -> None:
    prepare(name)
    for path, source in zip(paths, shards(name), strict=True):
        path.write_bytes(Path(source).read_bytes() * _COPIES[name])


def main(data: str) -> None:
    folder = CACHE / f"{data}.unfinished"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    paths = [folder / f"{number:03}.tfrecord" for number in range(LINKS)]
    if data == "store-large":
        _write_large(paths[:SHARDS])
    else:
        _write_copies(paths[:SHARDS], data.removeprefix("store-"))
    for number in range(SHARDS, LINKS):
        os.link(paths[number % SHARDS], paths[number])
    arguments = ["index", *paths, "-o", folder / MANIFEST]
    subprocess.run([sys.executable, "-m", "wds_tfrec", *arguments], check=True, stdout=2)
    folder.rename(CACHE / data)


if __name__ == "__main__":
    main(sys.argv[1])
