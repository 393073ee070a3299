"""Random jobs for the model-based test: shards, options, a chain and a layout, from one seed."""

import gzip
import random
import struct
from collections import Counter
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import webdataset as wds
from model_verbs import Stream, noisy, random_chain, swap_neighbours

import wds_tfrec as wt

FEATURES = {
    "id": wt.Feature("int64"),
    "tokens": wt.Feature("int64", (3,)),
    "note.txt": wt.Feature("bytes"),
}


def shorten_reading(monkeypatch):
    """Tiny shards would go round thousands of times, to read ahead or to be found empty."""
    monkeypatch.setattr("wds_tfrec.compile.program._PATIENCE", 500)
    monkeypatch.setattr("wds_tfrec.dataset.parsing._MOST_JOB_RECORDS", 16)
    monkeypatch.setattr("wds_tfrec.dataset.parsing._MOST_JOB_BATCHES", 3)
    monkeypatch.setattr("wds_tfrec.dataset.mixing._CHUNK_ROWS", 32)
    monkeypatch.setattr("wds_tfrec.dataset.finishing._BLOCK_ROWS", 32)


def enter_small_shards(monkeypatch):
    """Gives tiny gzip shards many restart points, and their shuffles many blocks and windows."""
    monkeypatch.setattr("wds_tfrec.index.scanning.spacing_for", lambda *sizes: 200)
    monkeypatch.setattr("wds_tfrec.format.point_finder._USUAL_COST", 100)
    monkeypatch.setattr("wds_tfrec.format.point_finder._MOST_COST", 100)
    monkeypatch.setattr("wds_tfrec.index.shard._CLOSEST_MARKS", 256)
    monkeypatch.setattr("wds_tfrec.plan.cutting._LEAST_BYTES", 100)
    monkeypatch.setattr("wds_tfrec.plan.cutting._BUFFERS_OF_A_RANK", 2000)


class Layout(NamedTuple):
    ranks: int
    workers: int


class Row(NamedTuple):
    id: int
    is_real: bool | None  # None without a mask


def rows(item):
    """Of a sample, a batch, or a list of either."""
    if isinstance(item, list):
        return [row for each in item for row in rows(each)]
    if isinstance(item, dict):
        ids, tokens, mask = item["id"], item["tokens"], item.get("__mask__")
    else:
        ids, tokens, mask = item[0], item[1], item[-1] if len(item) > 2 else None
    ids = np.asarray(ids).reshape(-1).tolist()
    assert np.asarray(tokens).reshape(len(ids), -1)[:, 0].tolist() == ids, "rows are mixed up"
    mask = [None] * len(ids) if mask is None else np.asarray(mask).reshape(-1).tolist()
    return [Row(*pair) for pair in zip(ids, mask, strict=True)]


NAMES = {
    "wt": wt,
    "random": random,
    "FEATURES": FEATURES,
    "SKIP": wds.ignore_and_continue,
    "STOP": wds.ignore_and_stop,
    "first_id": lambda item: rows(item)[0].id,
    "noisy": noisy,
    "swap_neighbours": swap_neighbours,
}


class Job:
    def __init__(self, seed, folder):
        self.seed, self.random = seed, random.Random(seed)
        choose = self.random.choice
        self.has_workers = seed % 40 == 0  # which cost as much as all the others together
        self.is_piped = self.random.random() < 0.12
        self.layout = self.random_layout(choose([2, 3]) if self.has_workers else 0)
        self.sizes = [choose([0, 1, 2, 7, 12, 23, 40]) for _ in range(choose([1, 2, 3, 5, 10]))]
        if self.is_piped or not any(self.sizes):  # a command that writes nothing has failed
            self.sizes = [size or 5 for size in self.sizes[:3]]
        self.is_gzip = self.random.random() < 0.3
        self.options = self._random_options()
        self.damage = self._random_damage() if "handler" in self.options else {}
        self.urls = self._write(folder)

        total = sum(self.sizes)
        due = Counter(number for number in range(total) if number not in self.damage)
        ranks = self.layout.ranks
        counting_ranks = ranks if self.evens_out(self.layout) and not self.is_piped else 0
        self.stream = Stream(due, total, Fraction(total, ranks), self.has_workers, counting_ranks)
        self.stream.lost = len(self.damage)
        self.stream.may_drop = self.stream.may_run_short = "handler" in self.options
        self.calls = random_chain(self.stream, self.random)

    @property
    def code(self):
        options = "".join(f", {name}={value}" for name, value in self.options.items())
        head = f"wt.TFRecordDataset(urls, rank=rank, world_size=ranks{options})"
        return ".".join([head, *self.calls])

    def __str__(self):
        kind = "piped " * self.is_piped + ("gzip" if self.is_gzip else "plain")
        return (
            f"seed {self.seed}: {self.layout}, {kind} shards of {self.sizes} records, "
            f"damaged ids {self.damage}\n{self.code}"
        )

    @property
    def can_count(self):
        return "counts" in self.options or not self.is_piped

    @property
    def by_records(self):
        return self.can_count and "split_by" not in self.options

    def evens_out(self, layout):
        return layout.ranks > 1 and "equal_steps" not in self.options

    def has_fixed_steps(self, layout):
        return self.evens_out(layout) or (
            "with_epoch" in self.stream.verbs and not self.stream.is_endless
        )

    def counts_filter(self, layout):
        """Whether `select` counts itself. A chain with a length of its own has no need to."""
        stream = self.stream
        has_length = "with_epoch" in stream.verbs or stream.is_endless
        can = stream.lost_when_counted is not None and not self.is_piped
        return can and self.evens_out(layout) and not has_length

    def is_seekable(self, layout):
        is_filtered = "select" in self.stream.verbs and not self.counts_filter(layout)
        return not (self.stream.is_replayed or is_filtered)

    def random_layout(self, workers):
        starts_processes = workers or self.is_piped
        ranks = self.random.choice([1, 2] if starts_processes else [1, 1, 2, 3, 4, 7])
        return Layout(ranks, workers)

    def loaders(self, layout, threads=1):
        """One for each rank, all in this process."""
        names = {**NAMES, "urls": self.urls, "ranks": layout.ranks}
        datasets = [eval(self.code, {**names, "rank": rank}) for rank in range(layout.ranks)]
        return [wt.Loader(d, num_workers=layout.workers, num_threads=threads) for d in datasets]

    def _random_options(self):
        chances = [
            ("features", "FEATURES", 0.6),
            ("seed", self.random.randrange(100), 0.8),
            ("counts", self.sizes, 0.4),
            ("split_by", "'shards'", 0.2),
            ("equal_steps", False, 0.15),
            ("shardshuffle", self.random.random() < 0.5, 0.15),
            ("interleave", self.random.randint(1, 4), 0.15),
            ("handler", "SKIP", 0.25),
        ]
        return {name: value for name, value, chance in chances if self.random.random() < chance}

    def _random_damage(self):
        """What is wrong with each record that can't be delivered."""
        kinds = ["flipped", "unparsable"] if "features" in self.options else ["flipped"]
        total = sum(self.sizes)
        damage = {self.random.randrange(total): self.random.choice(kinds) for _ in range(3)}
        if "counts" in self.options and self.random.random() < 0.4:  # the last shard ends early
            kept = self.random.randint(0, self.sizes[-1])
            damage.update(dict.fromkeys(range(total - self.sizes[-1] + kept, total), "cut"))
        return damage

    def _write(self, folder):
        urls, first = [], 0
        for place, size in enumerate(self.sizes):
            path, numbers = Path(folder, f"part-{place}"), range(first, first + size)
            with wt.TFRecordWriter(path) as writer:
                for number in numbers:
                    tokens = [number, 1, 2][: 2 if self.damage.get(number) == "unparsable" else 3]
                    writer.write({"id": number, "tokens": tokens, "note.txt": b"x" * (number % 9)})
            content = damaged(path.read_bytes(), map(self.damage.get, numbers))
            path.write_bytes(gzip.compress(content, mtime=0) if self.is_gzip else content)
            urls.append(f"pipe:cat {path}" if self.is_piped else str(path))
            first += size
        return urls


def damaged(content, kinds):
    content, start = bytearray(content), 0
    for kind in kinds:
        if kind == "cut":
            return content[: start + 20]
        if kind == "flipped":
            content[start + 14] ^= 1
        start += struct.unpack_from("<Q", content, start)[0] + 16
    return content
