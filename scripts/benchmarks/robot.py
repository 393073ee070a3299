"""The sections on robot episodes: the rate beside tf.data, and memory over many frames."""

from __future__ import annotations

import importlib
import itertools
from argparse import Namespace
from functools import partial
from statistics import mean, median
from typing import Any

from pipelines import LOADERS
from processes import call, megabytes, prepare
from race import race, take_part
from report import Row, against, spread, verdict
from robot_data import PICTURES, folder_of
from robot_pipelines import BATCH, BUFFER, CHUNK, HISTORY, ours, tf_data
from workloads import OURS, Workload

TARGETS = {"jpeg": 2.5, "png": 1.2}
_LONG_RUN = 1_000_000  # frames


def robot(options: Namespace) -> tuple[str, list[Row]]:
    forms: list[dict[str, Any]] = [{"loader": OURS}]
    if not options.only:
        forms += [{"loader": "tf.data", "is_parallel": each} for each in (True, False)]
    rows = []
    for data, target in TARGETS.items():
        prepare(f"robot-{data}")
        entries = [{"data": data, "cores": 1, **form} for form in forms]
        own, *peers = race(entries, options, "robot.run")
        rows.append(_row(own))
        if peers:
            fastest = max(peers, key=lambda peer: median(peer["rates"]))
            ratio = median(own["rates"]) / median(fastest["rates"])
            is_smaller = own["peak_mb"] <= min(peer["peak_mb"] for peer in peers)
            row = _row(fastest) | {f"{OURS} / peer": against(ratio, target)}
            rows.append({**row, "memory": verdict("ours is no larger", is_smaller)})
    return (
        "On one core. A frame has 2 pictures of 256 x 256, cropped alike and resized to 224, and "
        f"9 normalised actions. Two sources are mixed, and {BUFFER:,} frames are shuffled. "
        "tf.data's figure is the better of AUTOTUNE and serial maps. Our time to the first batch "
        "includes a pass for the statistics, which tf.data is given."
    ), rows


def _row(result: dict[str, Any]) -> Row:
    above = result["peak_mb"] - result["import_mb"]
    return {
        "pictures": result["data"],
        "loader": result["loader"],
        "frames/s": spread(result["rates"]),
        "peak MB (above import)": f"{result['peak_mb']:,.0f} ({above:,.0f})",
        "first batch, s": f"{result['first_batch_s']:.1f}",
    }


def run(data: str, loader: str, cores: int, **form: bool) -> None:
    pictures = PICTURES[data]
    importlib.import_module(LOADERS[loader][1])
    size = pictures.size
    columns = {
        "image": (
            "uint8",
            (len(HISTORY), *((3, size, size) if loader == OURS else (size, size, 3))),
        ),
        "image/mask": ("bool", (len(HISTORY),)),
        "state": ("float32", (len(HISTORY), 7)),
        "action": ("float32", (len(CHUNK), 7)),
        "action/mask": ("bool", (len(CHUNK),)),
    }
    pipeline = partial(ours if loader == OURS else tf_data, folder_of(data), pictures, **form)
    take_part(Workload(data, columns, {}, batch=BATCH), [], pipeline)


def robot_memory(options: Namespace) -> tuple[str, list[Row]]:
    prepare("robot-small")
    tenths = call("robot.resident_by_tenths", max(options.cores))
    row = {f"to {_LONG_RUN * n // 10:,}": f"{tenths[n - 1]:.0f}" for n in (2, 4, 6, 8, 10)}
    growth = tenths[-1] / tenths[1] - 1
    row["growth"] = f"{growth:+.1%} ({verdict('under 2%', growth < 0.02)})"
    return (
        f"Resident MB of the `robot` pipeline, as the mean over {_LONG_RUN // 10:,} frames. "
        "The pictures are of 32 x 32, to spare time and so that a leak of small objects shows."
    ), [row]


def resident_by_tenths() -> list[float]:
    batches, steps = iter(ours(folder_of("small"), PICTURES["small"])), _LONG_RUN // BATCH // 10
    return [
        mean(megabytes("VmRSS") for _ in itertools.islice(batches, 0, steps, 10)) for _ in range(10)
    ]
