"""Usage: sorted_data.py sorted-LAYOUT. Writes records that are sorted by class into the cache.

Each layout holds the same records, as plain shards, gzip shards and tar files.
"""

from __future__ import annotations

import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
from workloads import CACHE, CLASSES, RECORDS_PER_CLASS, shards

WIDTH, NOISE = 256, 4.0  # float32, so a point has 1 KB
TOTAL = CLASSES * RECORDS_PER_CLASS
# The name of each layout's data, its title, and its shards as slices of the sorted records.
LAYOUTS = {
    "sorted-one": ("one file", [slice(TOTAL)]),
    "sorted-eight": ("8 files", [slice(TOTAL * n // 8, TOTAL * (n + 1) // 8) for n in range(8)]),
    "sorted-by-class": (
        "a file per class",
        [slice(start, start + RECORDS_PER_CLASS) for start in range(0, TOTAL, RECORDS_PER_CLASS)],
    ),
    "sorted-dealt": ("dealt in turn to 100", [slice(n, TOTAL, 100) for n in range(100)]),
}


def points(per_class: int = RECORDS_PER_CLASS, seed: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Noisy points around one centre for each class, and their labels. Seeds share the centres."""
    centres = np.random.default_rng(0).standard_normal((CLASSES, WIDTH), np.float32)
    labels = np.repeat(np.arange(CLASSES), per_class)
    noise = np.random.default_rng(seed).standard_normal((len(labels), WIDTH), np.float32)
    return centres[labels] / NOISE + noise, labels


def dataset(urls: Any, **options: Any) -> Any:
    import wds_tfrec as wt

    features = {"point": wt.Feature("float32", (WIDTH,)), "label": wt.Feature("int64")}
    return wt.TFRecordDataset(urls, features=features, **options)


def _write(stem: Path, values: np.ndarray, labels: np.ndarray) -> None:
    import wds_tfrec as wt

    with (
        wt.TFRecordWriter(f"{stem}.tfrecord") as plain,
        wt.TFRecordWriter(f"{stem}.gz") as compressed,
        tarfile.open(f"{stem}.tar", "w", format=tarfile.USTAR_FORMAT) as archive,
    ):
        for number, (point, label) in enumerate(zip(values, labels.tolist(), strict=True)):
            for writer in plain, compressed:
                writer.write({"point": point, "label": label})
            member = tarfile.TarInfo(f"{label}-{number}.point")  # the key holds the label
            member.size = point.nbytes
            archive.addfile(member, io.BytesIO(point.tobytes()))


def main(data: str) -> None:
    folder, (values, labels) = CACHE / f"{data}.unfinished", points()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for number, part in enumerate(LAYOUTS[data][1]):
        _write(folder / f"{number:03}", values[part], labels[part])
    for suffix in "tfrecord", "gz":
        arguments = ["index", *shards(folder.name, suffix), "-o", f"{folder}/{suffix}.json"]
        subprocess.run([sys.executable, "-m", "wds_tfrec", *arguments], check=True, stdout=2)
    folder.rename(CACHE / data)


if __name__ == "__main__":
    main(sys.argv[1])
