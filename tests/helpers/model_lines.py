"""Random sources, mixes and chains whose epochs are planned by items, each from one seed.

A unit is what must come once in a pass: a record's or an item's id, or a token of a packed row.
"""

import random
from pathlib import Path

import numpy as np

import wds_tfrec as wt

ROW = 6
NAMES = {
    "wt": wt,
    "ID": {"id": wt.Feature("int64")},
    "PARTS": {"parts": wt.Feature("int64", (-1,))},
}
# For each head: its features, its code, and the units that it makes of a record.
PLAIN_HEADS = [
    ("ID", "", lambda record: [record["id"]]),
    ("ID", "", lambda record: [record["id"]]),
    (
        "ID",
        ".select(lambda s: s['id'] % 30).counted(COUNTS)",
        lambda record: [record["id"]] if record["id"] % 30 else [],
    ),
    (
        "PARTS",
        ".flat_map(lambda s: [{'id': part} for part in s['parts']]).counted(COUNTS)",
        lambda record: record["parts"],
    ),
    (
        "PARTS",
        ".frames({'parts': 0}).map(lambda s: {'id': s['parts']})",
        lambda record: record["parts"],
    ),
]
PACKING_HEADS = [
    ("PARTS", code, lambda record: record["parts"])
    for code in (
        f".pack({{'parts': {ROW}}})",
        f".pack({{'parts': {ROW}}}, split=True)",
        f".map(dict).pack({{'parts': {ROW}}}, split=True).counted(COUNTS)",
    )
]


def units_of(batch):
    """A list for each real row."""
    values = np.asarray(batch["id"] if "id" in batch else batch["parts"])
    mask = np.asarray(batch.get("__mask__", [True] * len(values)))
    rows = values.reshape(len(values), -1)[mask]
    return [row[row > 0].tolist() for row in rows]


class Source:
    """Its units lie between `first` and the next source's."""

    SPAN = 100_000

    def __init__(self, number, heads, folder, rng):
        self.name, self.first = f"s{number}", (number + 1) * self.SPAN
        self.sizes = [rng.choice([0, 1, 3, 12, 40, 90]) for _ in range(rng.choice([1, 2, 4]))]
        self.compression = rng.choice([None, None, "gzip"])
        records, urls = self._write(folder, rng)
        features, head, units = rng.choice(heads)
        subset, records = self._random_subset(urls, records, rng)
        self.units = [unit for record in records for unit in units(record)]
        self.is_shuffled = rng.random() < 0.15
        options = f", counts={self.sizes}" * (rng.random() < 0.3) + f", seed={rng.randrange(3)}"
        self.code = (
            f"wt.TFRecordDataset({urls}, features={features}{options}, **place){subset}"
            + ".shuffle(7)" * self.is_shuffled
            + head.replace("COUNTS", repr(str(folder / f"{self.name}.counts")))
        )

    def _write(self, folder, rng):
        records, urls = [], []
        for shard, size in enumerate(self.sizes):
            urls.append(str(Path(folder, f"{self.name}-{shard}")))
            with wt.TFRecordWriter(urls[-1], compression=self.compression) as writer:
                for _ in range(size):
                    number = self.first + 10 * len(records)
                    parts = np.arange(number, number + rng.randint(0, ROW))
                    writer.write({"id": number, "parts": parts})
                    records.append({"id": number, "parts": parts.tolist()})
        return records, urls

    def _random_subset(self, urls, records, rng):
        code = ""
        if rng.random() < 0.25:
            start, stop = rng.randint(0, len(records) // 3), rng.randint(len(records) // 2, 200)
            code, records = f".slice({start}, {stop})", records[start:stop]
        if rng.random() < 0.25:  # a fold is random, so the plain dataset says what it holds
            k, is_held_out = rng.randrange(3), rng.randrange(2)
            code += f".fold({k}, of=3)"
            fold = eval(f"wt.TFRecordDataset({urls}, features=ID){code}[1]", dict(NAMES))
            held_out = {int(sample["id"]) for sample in fold}
            assert len(records) // 3 <= len(held_out) <= -(-len(records) // 3)
            code += f"[{is_held_out}]"
            records = [record for record in records if (record["id"] in held_out) == is_held_out]
        return code, records


class LineJob:
    """`kind` is "passes" if an epoch is some whole passes, "short" if not, or "endless"."""

    def __init__(self, seed, folder):
        self.seed, self.random = seed, random.Random(seed)
        rng = self.random
        self.has_workers = seed % 30 == 0
        self.is_mix = rng.random() < 0.5
        self.is_weighted = self.is_mix and rng.random() < 0.6
        heads = PACKING_HEADS if rng.random() < 0.3 else PLAIN_HEADS
        self.sources = [Source(n, heads, folder, rng) for n in range(3 if self.is_mix else 1)]
        while not self.sources[0].units:
            for stale in folder.glob("s0*"):
                stale.unlink()
            self.sources[0] = Source(0, heads, folder, rng)
        self.batch, self.steps, self.times = rng.randint(1, 9), None, 1
        self.kind = rng.choice(["passes"] * 3 + ["short"] * 4 + ["endless"])
        if self.is_weighted and self.kind == "passes":
            self.kind = "short"
        self.tail = self._random_shuffle() + self._random_tail()

    def __str__(self):
        lines = [f"{s.name} = {s.code}  # {s.sizes}, {s.compression}" for s in self.sources]
        return "\n".join([f"seed {self.seed}", *lines, "mix" * self.is_mix + self.tail])

    def random_weights(self, least=0):
        """By name, in any order. Unless `least` is set, sources may be paused or absent."""
        if not self.is_weighted:
            return None
        names = [source.name for source in self.sources if source.units]
        names = self.random.sample(
            names, len(names) if least else self.random.randint(1, len(names))
        )
        weights = {name: self.random.choice([least, 1, 2, 5]) for name in names}
        return weights | {names[0]: self.random.choice([1, 3])}

    def dataset(self, weights, **place):
        names = weights or [source.name for source in self.sources]
        codes = {source.name: source.code for source in self.sources}
        sources = {name: eval(codes[name], {**NAMES, "place": place}) for name in names}
        items = wt.mix(sources, weights) if self.is_mix else sources["s0"]
        return eval("items" + self.tail, {"items": items})

    def _random_shuffle(self):
        rng, has_own = self.random, not self.is_mix and self.sources[0].is_shuffled
        if has_own or ((self.is_mix or self.kind != "short") and rng.random() < 0.25):
            return ""
        options = ["", "", ", seed=3", ", block_bytes=200"]
        if not any(source.compression for source in self.sources):
            options.append(", max_bytes=600")
        shuffle = f".shuffle({rng.choice([1, 5, 30, 200])}{rng.choice(options)})"
        if not self.is_mix and ".map(lambda" in self.sources[0].code:  # or it would be a late one
            self.sources[0].code = self.sources[0].code.replace(
                ".map(lambda", shuffle + ".map(lambda"
            )
            return ""
        return shuffle

    def _random_tail(self):
        rng, batched = self.random, f".batched({self.batch})"
        padded = f".batched({self.batch}, pad=True)"
        if self.kind == "endless":
            return f".repeat(){batched}"
        if self.kind == "passes":
            self.times = rng.choice([1, 1, 2, 3])
            repeat = f".repeat({self.times})" * (self.times > 1)
            return rng.choice([repeat + padded, padded + repeat, ".map(dict)" + repeat + padded])
        if self.is_weighted and rng.random() < 0.3:
            return rng.choice([padded, f".batched({self.batch}, partial=False)"])
        self.steps = rng.randint(1, 9)
        rows = self.steps * self.batch - rng.randrange(self.batch)
        epoch = f".with_epoch({self.steps})"
        return rng.choice(
            [
                batched + epoch,
                ".repeat()" + batched + epoch,
                batched + ".repeat()" + epoch,
                ".map(dict)" + batched + epoch,
                f".with_epoch({rows}){batched}",
            ]
        )
