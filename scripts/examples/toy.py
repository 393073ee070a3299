"""What the examples share: made-up shards, a model, and their output files.

Run this file to write the shards: python toy.py FOLDER
"""

import argparse
import csv
from collections import Counter
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import wds_tfrec as wt

Row = tuple[str, int, int, float]  # id, label, prediction, score

CLASSES, WIDTH = 4, 16
FEATURES = {
    "id": wt.Feature("str"),
    "x": wt.Feature("float32", (WIDTH,)),
    "label": wt.Feature("int64"),
}


def write_shards(folder: Path) -> None:
    """Noisy points around one centre per class."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(CLASSES, WIDTH))
    for split, count in {"train": 768, "test": 203}.items():
        with wt.ShardWriter(
            folder / f"{split}-%02d.tfrecord", maxcount=150, overwrite=True
        ) as writer:
            for number in range(count):
                label = number * CLASSES // count  # sorted by class, as shards often are
                x = rng.normal(centres[label]).astype(np.float32)
                writer.write({"id": f"{split}/{number:04d}", "x": x, "label": label})


def make_model() -> torch.nn.Module:
    model = torch.nn.Sequential(
        torch.nn.Linear(WIDTH, 32), torch.nn.ReLU(), torch.nn.Linear(32, CLASSES)
    )
    # All ranks must start alike. XLA replicas may be threads, which share torch.manual_seed.
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1, generator=generator)
    return model


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path, help="the folder that toy.py wrote")
    parser.add_argument("out", type=Path, help="a folder for checkpoints and results")
    parser.add_argument("--resume", type=Path, metavar="CHECKPOINT")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    return arguments


def log_ids(out: Path, rank: int, ids: list[str]) -> None:
    """A line per step, so that you can see what each rank trained on."""
    with open(out / f"ids-{rank}.txt", "a") as file:
        print(*ids, file=file)


def count_records(out: Path, rank: int) -> None:
    """Says how often this run trained on each record. Every rank must call it."""
    times = Counter(wt.gather((out / f"ids-{rank}.txt").read_text().split()))
    if rank == 0:
        for count, records in sorted(Counter(times.values()).items()):
            print(f"{records} records were trained on {count} times.")


def real_rows(ids: list[str], labels: Tensor, logits: Tensor, mask: Tensor) -> list[Row]:
    """Leaves out the rows that `pad=True` added. It does so on the host: XLA wants fixed shapes."""
    scores, predictions = logits.cpu().softmax(1).max(1)
    rows = zip(ids, labels.tolist(), predictions.tolist(), scores.tolist(), strict=True)
    return list(compress(rows, mask.tolist()))


def write_predictions(out: Path, rows: list[Row]) -> None:
    with open(out / "predictions.csv", "w", newline="") as file:
        csv.writer(file).writerows([("id", "label", "prediction", "score"), *sorted(rows)])
    right = sum(label == prediction for _, label, prediction, _ in rows)
    print(f"{right} of {len(rows)} test records are classified right.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    write_shards(parser.parse_args().folder)
