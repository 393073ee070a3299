"""The chains of the resume tests. Their released orders are stored, so none may be edited."""

import random
from itertools import islice

import numpy as np
import torch


def augment(sample):
    return {**sample, "noise": np.array([random.random(), np.random.rand(), torch.rand(()).item()])}


def jitter(sample, rng):
    return {**sample, "noise": rng.random()}


def pairs(samples):
    while pair := list(islice(samples, 2)):
        yield {"id": sum(sample["id"] for sample in pair)}


CHAINS = {
    "plain": lambda d: d.batched(4),
    "unbatched": lambda d: d.shuffle(7),
    "shuffled": lambda d: d.shuffle(7).map(jitter, rng=True).batched(4),
    "by bytes": lambda d: d.shuffle(50, max_bytes=300).batched(4),
    "drop": lambda d: d.shuffle(7).batched(4, partial=False),
    "pad": lambda d: d.shuffle(7).select(lambda s: s["id"] % 3).batched(4, pad=True),
    "select": lambda d: d.shuffle(7).select(lambda s: s["id"] % 3).map(jitter, rng=True).batched(4),
    "map drops": lambda d: d.map(lambda s: s if s["id"] % 5 else None).batched(4),
    "late shuffle": lambda d: d.map(dict).shuffle(9).batched(4),
    "cut": lambda d: d.shuffle(7).batched(4).with_epoch(3),
    "filled": lambda d: d.shuffle(7).batched(7).with_epoch(13),
    "epoch first": lambda d: d.shuffle(7).with_epoch(70).batched(8),
    "repeat": lambda d: d.shuffle(7).repeat(2).batched(9),
    "repeat last": lambda d: d.shuffle(7).batched(9).repeat(2),
    "endless": lambda d: d.shuffle(7).repeat().batched(9).with_epoch(11),
    "compose": lambda d: d.shuffle(7).compose(pairs).map(jitter, rng=True).batched(2).with_epoch(9),
    "regrouped": lambda d: d.batched(3).unbatched().shuffle(5).batched(4),
}
