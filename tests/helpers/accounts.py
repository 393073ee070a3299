"""Runs a chain on every rank, and adds up what became of the records."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import webdataset as wds
from shards import ID, flat, steps

import wds_tfrec as wt

SIZES = [20, 0, 33, 8]
RECORDS = sum(SIZES)


def fails_on_7_and_40(item):
    if np.isin(np.asarray(item["id"]), [7, 40]).any():
        raise ValueError("a fault of the user's")
    return item


def not_thirds(item):
    return np.asarray(item["id"]).reshape(-1)[0] % 3 != 0


def chained(dataset, chain):
    """A chain is given as text, so that a test's name shows it."""
    names = {"wds": wds, "fails": fails_on_7_and_40, "not_thirds": not_thirds}
    return eval(f"dataset{chain}", {"dataset": dataset, **names})


class Epoch(NamedTuple):
    delivered: list  # the ids of the rows that pass for real
    steps: list  # by rank
    loaders: list
    stats: Counter  # of all ranks

    @property
    def accounted(self):
        gone = sum(self.stats[reason] for reason in ("dropped", "filtered", "lost"))
        return len(self.delivered) - self.stats["repeats"] + gone


def run_epoch(paths, chain, ranks=1, workers=0, **options):
    epoch = Epoch([], [], [], Counter())
    for rank in range(ranks):
        dataset = wt.TFRecordDataset(
            paths, features=ID, counts=SIZES, rank=rank, world_size=ranks, **options
        )
        loader = wt.Loader(chained(dataset, chain), num_workers=workers)
        batches = steps(loader)
        epoch.delivered.extend(flat(batches))
        epoch.steps.append(len(batches))
        epoch.loaders.append(loader)
        epoch.stats.update({k: n for k, n in loader.stats().items() if isinstance(n, int)})
    return epoch
