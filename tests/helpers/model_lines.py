"""Random sources, mixes and seekable chains, each from one seed.

An item is known by a tuple of its units: a record's or a frame's id, or a packed row's tokens.
A job has a *clean* form, and a *lossy* one in which some items can't be delivered.
"""

import gzip
import random
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import webdataset as wds
from model_jobs import damaged

import wds_tfrec as wt

ROW = 6
NAMES = {
    "wt": wt,
    "SKIP": wds.ignore_and_continue,
    "ID": {"id": wt.Feature("int64"), "pair": wt.Feature("int64", (2,))},
    "PARTS": {"parts": wt.Feature("int64", (-1,))},
}


class Head(NamedTuple):
    features: str
    code: str
    units: object  # a function of a record
    after: str = ""  # a function of the user's, which a shuffle must come before


def _kept(record):
    return [record["id"]] if record["id"] % 30 else []


def _parts(record):
    return record["parts"]


RECORDS = Head("ID", "", lambda record: [record["id"]])
FILTER = Head("ID", ".select(lambda s: s['id'] % 30)", _kept)
PLAIN_HEADS = [
    *[RECORDS] * 4,
    Head("ID", FILTER.code + ".counted(COUNTS)", _kept),
    Head(
        "PARTS",
        ".flat_map(lambda s: [{'id': n, 'pair': s['parts'][[0, 0]]} for n in s['parts']])"
        ".counted(COUNTS)",
        _parts,
    ),
    Head(
        "PARTS",
        ".frames({'parts': 0})",
        _parts,
        ".map(lambda s: {'id': s['parts'], 'pair': s['parts'].repeat(2)})",
    ),
]
PACKING_HEADS = [
    Head("PARTS", f".pack({{'parts': {ROW}}})", _parts),
    Head("PARTS", f".pack({{'parts': {ROW}}}, split=True)", _parts),
    Head("PARTS", f".map(dict).pack({{'parts': {ROW}}}, split=True).counted(COUNTS)", _parts),
]
LOSING_VERBS = {
    "none": ".map(lambda s: None if item_of(s) in LOST else s)",
    "skip": ".map(lambda s: 1 / 0 if item_of(s) in LOST else s, handler=SKIP)",
}


def item_of(sample):
    units = np.asarray(sample["id"] if "id" in sample else sample["parts"]).reshape(-1)
    return tuple(units[units > 0].tolist())


def items_of(batch):
    """Those of its real rows."""
    values = np.asarray(batch["id"] if "id" in batch else batch["parts"])
    mask = np.asarray(batch.get("__mask__", [True] * len(values)))
    return [item_of({"id": row}) for row in values[mask]]


class Source:
    """Its units lie between `first` and the next source's."""

    SPAN = 100_000

    def __init__(self, number, head, sizes, has_damage, folder, rng):
        self.name, self.first = f"s{number}", (number + 1) * self.SPAN
        self.head, self.sizes, self.is_gzip = head, sizes, rng.random() < 0.35
        self._counts = str(folder / f"{self.name}.counts")
        ids = range(self.first, self.first + 10 * sum(sizes), 10)
        records = [{"id": n, "parts": list(range(n, n + rng.randint(0, ROW)))} for n in ids]
        self.urls = self.lossy_urls = self._write(folder / self.name, records, {})
        subset, members = self._random_subset(records, rng)
        self.damage = {}
        if has_damage and head is RECORDS:
            chosen = rng.sample(members, len(members) // rng.choice([2, 10]))
            self.damage = {r["id"]: rng.choice(["flipped", "unparsable"]) for r in chosen}
            self.lossy_urls = self._write(folder / f"{self.name}-damaged", records, self.damage)
        self.is_shuffled = rng.random() < 0.15
        options = f", counts={sizes}" * (rng.random() < 0.3) + f", seed={rng.randrange(3)}"
        options += ", handler=SKIP" * bool(self.damage)
        self.code = (
            f"wt.TFRecordDataset(URLS, features={head.features}{options}, **place){subset}"
            + ".shuffle(7)" * self.is_shuffled
            + head.code
        )
        # Which tokens share a packed row is for the packer to say.
        self.items = [item_of(sample) for sample in self.dataset(head.after, {"place": {}})]
        units = sorted(unit for record in members for unit in head.units(record))
        assert sorted(unit for item in self.items for unit in item) == units

    def dataset(self, more, names, is_lossy=False):
        urls = self.lossy_urls if is_lossy else self.urls
        return eval(self.code + more, {**NAMES, **names, "URLS": urls, "COUNTS": self._counts})

    def _write(self, stem, records, damage):
        urls = []
        for shard, (size, stop) in enumerate(zip(self.sizes, accumulate(self.sizes), strict=True)):
            path, own = stem.with_suffix(f".{shard}"), records[stop - size : stop]
            kinds = [damage.get(record["id"]) for record in own]
            with wt.TFRecordWriter(path) as writer:
                for record, kind in zip(own, kinds, strict=True):
                    pair = [200] if kind == "unparsable" else [0, 0]  # in as many bytes
                    writer.write({**record, "parts": np.array(record["parts"], int), "pair": pair})
            content = damaged(path.read_bytes(), kinds)
            path.write_bytes(gzip.compress(content, mtime=0) if self.is_gzip else content)
            urls.append(str(path))
        return urls

    def _random_subset(self, records, rng):
        code = ""
        if rng.random() < 0.25:
            start, stop = rng.randint(0, len(records) // 3), rng.randint(len(records) // 2, 2000)
            code, records = f".slice({start}, {stop})", records[start:stop]
        if rng.random() < 0.25:  # a fold is random, so the plain dataset says what it holds
            k, is_held_out = rng.randrange(3), rng.randrange(2)
            code += f".fold({k}, of=3)"
            fold = eval(f"wt.TFRecordDataset({self.urls}, features=ID){code}[1]", dict(NAMES))
            held_out = {int(sample["id"]) for sample in fold}
            assert len(records) // 3 <= len(held_out) <= -(-len(records) // 3)
            code += f"[{is_held_out}]"
            records = [record for record in records if (record["id"] in held_out) == is_held_out]
        return code, records


class Setting(NamedTuple):
    """All that may change when a job goes on from a state."""

    ranks: int
    workers: int
    batch: int
    weights: dict | None  # by name
    shuffle: str  # only at an epoch's end


class LineJob:
    """An epoch is some whole "passes", or "short" by with_epoch, or "weighted", or "endless"."""

    def __init__(self, seed, folder, has_rare_drops=False):
        self.seed, self.random = seed, random.Random(seed)
        rng = self.random
        self.has_workers = seed % 30 == 0
        self.is_mix = rng.random() < 0.45
        self.is_weighted = self.is_mix and rng.random() < 0.65
        self.kind = rng.choice(["passes"] * 3 + ["short"] * 4 + ["endless"])
        if self.is_weighted and self.kind == "passes":
            self.kind = "weighted"
        self.loss = rng.choice([None, None, "none", "skip", "damage"])
        # One item in a hundred may come back as None, so that needs more of them.
        self.scale = rng.choice([1, 15, 15]) if self.loss == "none" else 1
        if has_rare_drops:
            self.loss, self.scale = "none", 15
        self.sources = self._random_sources(folder)
        self.lost = {(number,) for source in self.sources for number in source.damage}
        if self.loss in LOSING_VERBS:
            for items in (source.items for source in self.sources):
                count = len(items) // rng.choice([2, 10])
                self.lost |= set(rng.sample(items, min(count, 2) if self.scale > 1 else count))
        self._loses_in_sources = self.is_mix and rng.random() < 0.5
        self.steps = self.rows = None  # of a rank's epoch, by with_epoch
        self.times, self.last_batch = 1, ""
        self.tail = self._random_tail()

    def __str__(self):
        lines = [f"{s.name} = {s.code}  # {s.sizes}, gzip: {s.is_gzip}" for s in self.sources]
        head = f"seed {self.seed}: {len(self.lost)} items are lost by {self.loss}"
        return "\n".join([head, *lines, "mix" * self.is_mix + self.tail])

    @property
    def is_masked(self):
        return "pad" in self.last_batch

    def random_setting(self, shuffle=None):
        rng = self.random
        # On one rank these would close up and be replayed, which test_model.py follows.
        needs_ranks = (self.lost and self.kind != "short") or self.sources[0].head is FILTER
        ranks = rng.choice(([2, 2] if needs_ranks else [1, 2]) + [3, 4] * (not self.has_workers))
        workers = rng.choice([0, 2, 3]) if self.has_workers else 0
        shuffle = self._random_shuffle() if shuffle is None else shuffle
        batch = rng.randint(1, 9) * self.scale
        return Setting(ranks, workers, batch, self._random_weights(), shuffle)

    def loader(self, setting, rank, is_lossy):
        names = {"place": {"rank": rank, "world_size": setting.ranks}, "item_of": item_of}
        names["LOST"] = self.lost
        losing = LOSING_VERBS.get(self.loss, "") if is_lossy else ""
        inner, outer = (losing, "") if self._loses_in_sources else ("", losing)
        if self.is_mix:
            sources = {
                source.name: source.dataset(source.head.after + inner, names, is_lossy)
                for source in self.present(setting)
            }
            items, outer = wt.mix(sources, setting.weights), setting.shuffle + outer
        else:
            [source] = self.sources
            items = source.dataset(setting.shuffle + source.head.after, names, is_lossy)
        code = "items" + outer + self.tail.format(batch=setting.batch)
        dataset = eval(code, {**NAMES, **names, "items": items})
        return wt.Loader(dataset, num_workers=setting.workers, num_threads=1)

    def present(self, setting):
        by_name = {source.name: source for source in self.sources}
        return [by_name[name] for name in setting.weights or by_name]

    def _random_sources(self, folder):
        rng, sources = self.random, []
        heads = PACKING_HEADS if rng.random() < 0.2 else PLAIN_HEADS
        if not self.is_mix and self.kind == "passes" and rng.random() < 0.25:
            heads = [FILTER]
        if self.scale > 1:
            heads = [RECORDS]
        while len(sources) < (3 if self.is_mix else 1):
            sizes = [rng.choice([0, 1, 3, 12, 40, 90]) for _ in range(rng.choice([1, 2, 4]))]
            sizes[0] += 20 * (self.scale - 1)
            own = folder / str(rng.getrandbits(32))
            own.mkdir()
            source = Source(len(sources), rng.choice(heads), sizes, self.loss == "damage", own, rng)
            sources += [source] * bool(source.items or sources)
        return sources

    def _random_weights(self):
        """In any order. Sources may be paused or absent."""
        if not self.is_weighted:
            return None
        rng, names = self.random, [source.name for source in self.sources if source.items]
        names = rng.sample(names, rng.choice([len(names), rng.randint(1, len(names))]))
        return {name: rng.choice([0, 1, 2, 5]) for name in names} | {names[0]: rng.choice([1, 3])}

    def _random_shuffle(self):
        rng = self.random
        if (not self.is_mix and self.sources[0].is_shuffled) or rng.random() < 0.25:
            return ""
        options = ["", "", ", seed=3", ", block_bytes=200"]
        if self.sources[0].head is not FILTER:
            options.append(", max_bytes=600")
        return f".shuffle({rng.choice([1, 5, 30, 200])}{rng.choice(options)})"

    def _random_tail(self):
        rng = self.random
        if self.kind in ("passes", "weighted"):
            self.last_batch = rng.choice(["", ", partial=False", ", pad=True", ", pad=True"])
        batched = f".batched({{batch}}{self.last_batch})"
        if self.kind == "endless":
            return rng.choice([".repeat()" + batched, batched + ".repeat()"])
        if self.kind != "short":
            self.times = rng.choice([1, 1, 2, 3])
            repeat = f".repeat({self.times})" * (self.times > 1)
            return rng.choice([repeat + batched, batched + repeat, ".map(dict)" + repeat + batched])
        if rng.random() < 0.2:
            self.rows = rng.randint(1, 60) * self.scale
            return f".with_epoch({self.rows}){batched}"
        self.steps = rng.randint(1, 12)
        if rng.random() < 0.2:  # without `repeat`, this would mean evaluation
            self.last_batch = ", pad=True"
            return f".repeat().batched({{batch}}, pad=True).with_epoch({self.steps})"
        chains = [batched, ".repeat()" + batched, batched + ".repeat()", ".map(dict)" + batched]
        return rng.choice(chains) + f".with_epoch({self.steps})"
