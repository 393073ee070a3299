"""The `budget` section: memory, where small records become large batches on many threads."""

from __future__ import annotations

import io
import itertools
import tempfile
import time
from argparse import Namespace

import numpy as np
from processes import Child, call, peak, reset_peak
from release import check_imported, release_if_present
from report import Row, verdict
from workloads import OURS

THREADS, BATCH, BUDGET, MOST_MB = 32, 128, 100e6, 220
_RECORDS, _STEPS, _STEP_SECONDS = 20_000, 20, 0.25


def budget(options: Namespace) -> tuple[str, list[Row]]:
    release = release_if_present() if options.only != "ours" else []
    rows, cores = [], max(options.cores)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/small.tfrecord"
        call("budget.write_pictures", cores, path=path)
        for loader, limit in [(OURS, BUDGET), (OURS, None), *((name, None) for name in release)]:
            arguments = {"loader": loader, "path": path, "limit": limit}
            with Child("budget.peak_mb", cores, arguments, loader) as child:
                found = child.receive()
            row = {"loader": loader, "`prefetch_bytes`": f"{limit / 1e6:g} MB" if limit else ""}
            target = f" ({verdict(f'under {MOST_MB}', found < MOST_MB)})" if limit else ""
            rows.append({**row, "peak above import, MB": f"{found:,.0f}{target}"})
    return (
        f"Shuffled JPEGs of 32 x 32 through `Image(224)`, in batches of {BATCH}, on {THREADS} "
        f"threads, for {_STEPS} steps that each sleep for {_STEP_SECONDS} s."
    ), rows


def write_pictures(path: str) -> None:
    from PIL import Image

    import wds_tfrec as wt

    rng = np.random.default_rng(0)
    with wt.TFRecordWriter(path) as writer:
        for label in range(_RECORDS):
            jpeg = io.BytesIO()
            Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(jpeg, "JPEG")
            writer.write({"image": jpeg.getvalue(), "label": label})


def peak_mb(loader: str, path: str, limit: float | None) -> float:
    from wds_tfrec import Feature, Image, Loader, TFRecordDataset

    check_imported(loader)
    before = reset_peak()
    features = {"image": Image(224), "label": Feature("int64")}
    dataset = TFRecordDataset(path, features=features).shuffle(1000).batched(BATCH)
    options = {"prefetch_bytes": limit} if limit else {}
    for _ in itertools.islice(Loader(dataset, num_threads=THREADS, **options), _STEPS):
        time.sleep(_STEP_SECONDS)
    return peak() - before
