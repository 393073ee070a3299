"""The `classifier` section: what the order of class-sorted shards does to a model's accuracy."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable, Iterator
from statistics import mean
from typing import Any

from mixing import BATCH, BUFFER
from processes import call, prepare
from report import Row
from sorted_data import LAYOUTS, WIDTH, dataset, points
from workloads import CLASSES, OURS, shards

HIDDEN, RATE, MOMENTUM, HELD_OUT_PER_CLASS = 128, 0.05, 0.9, 200
Batches = Iterable[tuple[Any, Any]]


def classifier(options: Namespace) -> tuple[str, list[Row]]:
    for data in LAYOUTS:
        prepare(data)
    titles = [title for title, _ in LAYOUTS.values()]
    rows = [
        {"order": order, **dict(zip(titles, map(_cell, results), strict=True))}
        for order, results in call("classifier.accuracies", 1, seeds=options.runs).items()
    ]
    return (
        f"Held-out accuracy in percent, as the mean (lowest-highest) of {options.runs} seeds, "
        f"after one epoch on the shards of `mixing`. A record is a noisy point around its class's "
        f"centre. The model has one hidden layer of {HIDDEN}, and SGD has the constant rate {RATE} "
        f"and momentum {MOMENTUM}. The full permutation is made in memory, so it has no layout."
    ), rows


def _cell(shares: list[float]) -> str:
    return f"{100 * mean(shares):.1f} ({100 * min(shares):.1f}-{100 * max(shares):.1f})"


def accuracies(seeds: int) -> dict[str, list[list[float]]]:
    """For each order, layout and seed."""
    held_out = points(HELD_OUT_PER_CLASS, seed=2)

    from_shards = [
        [_accuracy(_loaded(data, seed), seed, *held_out) for seed in range(seeds)]
        for data in LAYOUTS
    ]
    permuted = [_accuracy(_permuted(seed), seed, *held_out) for seed in range(seeds)]
    return {
        "full permutation": [permuted] * len(LAYOUTS),
        OURS: from_shards,
    }


def _loaded(data: str, seed: int) -> Batches:
    import wds_tfrec as wt

    samples = dataset(shards(data), seed=seed).shuffle(BUFFER)
    return wt.Loader(samples.to_tuple("point", "label").batched(BATCH, partial=False))


def _permuted(seed: int) -> Iterator[tuple[Any, Any]]:
    import torch

    values, labels = map(torch.from_numpy, points())
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    for rows in order.split(BATCH)[: len(labels) // BATCH]:
        yield values[rows], labels[rows]


def _accuracy(batches: Batches, seed: int, held_out: Any, its_labels: Any) -> float:
    import torch
    from torch import nn

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)
    for values, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(values), labels).backward()
        optimizer.step()
    return float((model(torch.from_numpy(held_out)).argmax(1).numpy() == its_labels).mean())
