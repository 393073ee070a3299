"""The `mixing` section: how many classes a batch holds when the shards are sorted by class."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from statistics import mean
from typing import Any

from loopback import http_server
from processes import Child, call, prepare
from report import Row, verdict
from sorted_data import LAYOUTS, TOTAL, dataset
from workloads import CACHE, CLASSES, OURS, shards

BUFFER, BATCH, RANKS, TARGET = 10_000, 256, 8, 68
_IN_LANES = f'{OURS}, `split_by="shards"`'


def mixing(options: Namespace) -> tuple[str, list[Row]]:
    for data in LAYOUTS:
        prepare(data)
    found = call("mixing.ours", max(options.cores))
    for peer, function in {} if options.only else _PEERS.items():
        with Child(function, max(options.cores), {}, peer) as child:
            found[peer] = child.receive()
    titles, rows = [title for title, _ in LAYOUTS.values()], []
    for loader, results in found.items():
        row = {"loader": loader, **dict(zip(titles, map(_cell, results), strict=True))}
        if loader.startswith(OURS) and loader != _IN_LANES:
            row["target"] = verdict(str(TARGET), all(r["classes"] >= TARGET for r in results))
        rows.append(row)
    return (
        f"Mean number of classes in a batch of {BATCH}, over an epoch of {TOTAL:,} records of 1 KB "
        f"that are sorted into {CLASSES} classes, with a buffer of {BUFFER:,} and no workers. A "
        f"full shuffle gives {CLASSES * (1 - (1 - 1 / CLASSES) ** BATCH):.0f}. Of {RANKS} ranks, "
        "the worst is shown. HTTP has a manifest. tf.data shuffles the files and interleaves 16."
    ), rows


def _cell(result: dict[str, float]) -> str:
    requests = f" ({result['requests']:,} requests)" if "requests" in result else ""
    return f"{result['classes']:.0f}{requests}"


def _classes(batches: Iterable[Iterable[int]]) -> float:
    return mean(len(set(labels)) for labels in batches)


def ours() -> dict[str, list[dict[str, float]]]:
    places = {
        "": lambda data, ranks: _on_ranks(shards(data), ranks),
        ", gzip": lambda data, ranks: _on_ranks(shards(data, "gz"), ranks),
        ", HTTP": _over_http,
    }
    ways = {
        f"{OURS}{place}{f', {ranks} ranks' * (ranks > 1)}": partial(way, ranks=ranks)
        for place, way in places.items()
        for ranks in (1, RANKS)
    }
    ways[_IN_LANES] = lambda data: _on_ranks(shards(data), split_by="shards")
    return {name: [way(data) for data in LAYOUTS] for name, way in ways.items()}


def _on_ranks(urls: Any, ranks: int = 1, **options: Any) -> dict[str, float]:
    import wds_tfrec as wt

    def of_rank(rank: int) -> float:
        records = dataset(urls, rank=rank, world_size=ranks, **options)
        batches = records.shuffle(BUFFER).batched(BATCH, partial=False)
        # One thread, which never starts on the next epoch, so that its requests are not counted.
        return _classes(batch["label"].tolist() for batch in wt.Loader(batches, num_threads=1))

    return {"classes": min(map(of_rank, range(ranks)))}


def _over_http(data: str, ranks: int) -> dict[str, float]:
    with http_server(CACHE / data) as server:
        found = _on_ranks(f"{server.url}/tfrecord.json", ranks)
        return {**found, "requests": len(server.log)}


def webdataset() -> list[dict[str, float]]:
    import webdataset as wds

    def of_layout(data: str) -> float:
        samples = wds.WebDataset(shards(data, "tar"), shardshuffle=100, detshuffle=True, seed=0)
        samples = samples.shuffle(BUFFER, initial=BUFFER, seed=0)
        batches = samples.to_tuple("__key__").batched(BATCH, partial=False)
        return _classes([int(key.partition("-")[0]) for key in keys] for (keys,) in batches)

    return [{"classes": of_layout(data)} for data in LAYOUTS]


def tf_data() -> list[dict[str, float]]:
    import tensorflow as tf

    def of_layout(data: str) -> float:
        files = tf.data.Dataset.from_tensor_slices(shards(data)).shuffle(100, seed=0)
        records = files.interleave(tf.data.TFRecordDataset, cycle_length=16)
        batches = records.shuffle(BUFFER, seed=0).batch(BATCH, drop_remainder=True)
        features = {"label": tf.io.FixedLenFeature((), tf.int64)}
        labels = batches.map(lambda batch: tf.io.parse_example(batch, features)["label"])
        return _classes(labels.as_numpy_iterator())

    return [{"classes": of_layout(data)} for data in LAYOUTS]


_PEERS = {"webdataset": "mixing.webdataset", "tf.data": "mixing.tf_data"}
