"""The pipelines whose batches and states, as release 27148e4 made them, lie in tests/data/formats.

Paths are relative to that folder, since a state's fingerprint covers a `pipe:` command's text.
"""

import random
import zlib
from dataclasses import dataclass
from itertools import islice

import numpy as np
import webdataset as wds
from resume_chains import CHAINS, augment, jitter, pairs
from shards import ID, ids, through_json

import wds_tfrec as wt

SIZES = (1, 0, 37, 13, 9)
PLAIN = [f"plain/part-{place:03d}.tfrecord" for place in range(len(SIZES))]
SHARDS = {
    "plain": PLAIN,
    "gzip": [url.replace("plain", "gzip") for url in PLAIN],
    "piped": [f"pipe:cat {url}" for url in PLAIN[2:4]],
    "all piped": [f"pipe:cat {url}" for url, size in zip(PLAIN, SIZES, strict=True) if size],
    "damaged": [*PLAIN[:2], "damaged.tfrecord", *PLAIN[3:]],
    "many": [PLAIN[0], PLAIN[4], PLAIN[0], PLAIN[0]] * 5,  # more than 8 lanes hold
    "very many": [PLAIN[0]] * 67 + [PLAIN[4]] * 3,  # more than 64 lanes hold
    "pictures": ["pictures.tfrecord"] * 2,
}
PICTURES = {**ID, "image": wt.Image(8, crop="random", flip=True, return_box=True)}
SKIP = wds.ignore_and_continue


def more(sample, rng):
    """Keeps the earlier draws, so that every map of a chain shows in the result."""
    return {**sample, "noise": sample.get("noise", 0.0) + rng.random(np.shape(sample["id"]))}


def per_batch(batch, rng):
    return {**batch, "noise": rng.random(len(batch["id"]))}


def fussy(sample):
    if sample["id"] % 7 == 3:
        raise ValueError("not this one")
    return sample


def every_other(samples):
    return islice(samples, 0, None, 2)


def drawing(dataset):
    return dataset.map(more, rng=True)


DRAWING = {
    "draws unshuffled": lambda d: drawing(d).batched(7),
    "draws thrice": lambda d: drawing(drawing(drawing(d.shuffle(7)).select(bool)).map(dict)),
    "draws around a shuffle": lambda d: drawing(drawing(d).shuffle(9)).batched(7),
    "draws after pairs": lambda d: drawing(d.compose(pairs)).batched(3).with_epoch(5),
    "draws after keys": lambda d: drawing(d.compose(every_other)).batched(3).with_epoch(5),
    "draws after batched": lambda d: d.shuffle(7).batched(7).map(per_batch, rng=True),
    "draws after padding": lambda d: d.batched(7, pad=True).map(per_batch, rng=True),
    "draws after unbatched": lambda d: drawing(d.shuffle(7).batched(3).unbatched()).batched(7),
    "draws around repeat": lambda d: drawing(drawing(d.shuffle(7)).repeat(2)).batched(13),
    "draws for ever": lambda d: drawing(d.shuffle(7).repeat()).batched(13),
    "draws while filling": lambda d: drawing(d).batched(13).with_epoch(7),
}
OTHERS = {
    "two shuffles": lambda d: d.shuffle(7).shuffle(5).map(dict).shuffle(6).batched(7),
    "own seeds": lambda d: d.shuffle(7, seed=3).shuffle(9, seed=4, initial=2).batched(7),
    "shuffled batches": lambda d: d.batched(5).shuffle(4),
    "shuffle moved up": lambda d: d.rename(id="id").repeat(2).shuffle(7).batched(13),
    "map skips": lambda d: d.shuffle(7).map(fussy, handler=SKIP).batched(7),
    "in order": lambda d: d,
    "in order, drop": lambda d: d.batched(7, partial=False),
    "in order, repeat": lambda d: d.repeat(2).batched(13),
    "in order, endless": lambda d: d.repeat().batched(13).with_epoch(7),
    "in order, select": lambda d: d.select(lambda s: s["id"] % 3).batched(7),
}
IN_WORKERS = {
    "augmented": lambda d: d.shuffle(7).map(augment).batched(8),
    "augmented in order": lambda d: d.map(augment).batched(8),
    "augmented twice": lambda d: d.map(augment).shuffle(5).map(augment).batched(12),
    "random filter": lambda d: d.select(lambda s: random.random() < 0.8).map(augment).batched(12),
    "augmented filter": lambda d: d.select(lambda s: s["id"] > 12).map(augment).batched(12),
}
EVERY_CHAIN = {
    **CHAINS,
    **DRAWING,
    **OTHERS,
    **IN_WORKERS,
    "padded": lambda d: d.shuffle(7).map(jitter, rng=True).batched(2, pad=True),
    "padded in order": lambda d: d.batched(2, pad=True),
    "buffer 200": lambda d: d.shuffle(200).batched(20),
    "buffer 2000": lambda d: d.shuffle(2000).batched(20),
}
OPTIONS = {
    "": {},
    "seed": {"seed": 5},
    "2 lanes": {"interleave": 2},
    "8 lanes": {"interleave": 8},
    "shardshuffle": {"shardshuffle": True},
    "no shardshuffle": {"shardshuffle": False},
    "by shards": {"split_by": "shards"},
    "unequal": {"equal_steps": False},
    "counts": {"counts": [size for size in SIZES if size]},
    "skipping": {"handler": SKIP},
    "selection": {"shard_selection": lambda urls: urls[2:], "equal_steps": False},
    "reversing hook": {"shard_shuffle": lambda urls: urls[::-1]},
    "random hook": {"shard_shuffle": lambda urls: random.sample(urls, len(urls))},
}
LONE, RANKS, WORKERS, BOTH = (0, 1, 0), (2, 3, 0), (0, 1, 2), (1, 2, 2)


@dataclass(frozen=True)
class Case:
    chain: str
    shards: str = "plain"
    layout: tuple = LONE  # rank, ranks, workers
    options: str = ""
    earlier: tuple = ()  # layouts that each took two steps of the first epoch
    epochs: int = 2

    @property
    def name(self):
        layouts = ("rank {} of {} x {}".format(*each) for each in (*self.earlier, self.layout))
        return "; ".join(filter(None, [self.chain, self.shards, self.options, " > ".join(layouts)]))

    def loader(self, features=ID):
        rank, ranks, workers = self.layout
        dataset = wt.TFRecordDataset(
            SHARDS[self.shards],
            features=PICTURES if self.shards == "pictures" else features,
            rank=rank,
            world_size=ranks,
            **OPTIONS[self.options],
        )
        options = {"num_workers": workers, "persistent_workers": True} if workers else {}
        return wt.Loader(EVERY_CHAIN[self.chain](dataset), num_threads=1, **options)

    def run(self, loader, steps=None):
        """The steps up to the end of the last epoch, and the state before each."""
        seen, states = [], [through_json(loader.state_dict())]
        for epoch in range(loader.epoch, self.epochs):
            for batch in islice(loader, None if steps is None else steps - len(seen)):
                seen.append(f"{epoch}: {summary(batch)}")
                states.append(through_json(loader.state_dict()))
        return seen, states[:-1]


def summary(batch):
    """The real rows' ids, and a checksum of their keys, draws and boxes and of the mask."""
    mask = np.asarray(batch.get("__mask__", [True] * np.asarray(batch["id"]).size))
    facts = [mask.tolist()]
    for key in ("__key__", "noise", "image/box", "image/flipped"):
        if key in batch:
            value = list(batch[key]) if key == "__key__" and len(mask) > 1 else batch[key]
            facts.append(np.asarray(value).reshape(len(mask), -1)[mask].tolist())
    return f"{' '.join(map(str, ids(batch)))} #{zlib.crc32(repr(facts).encode()) & 0xFFFF:04x}"


def cases():
    for number, chain in enumerate(CHAINS):
        one, other = ("plain", "gzip") if number % 2 else ("gzip", "plain")
        yield Case(chain, one, LONE)
        yield Case(chain, other, RANKS, epochs=3)
        yield Case(chain, one, BOTH if number % 3 else WORKERS)
        yield Case(chain, "plain", RANKS, "2 lanes")
    for chain in (*DRAWING, *OTHERS):
        yield Case(chain, "plain", LONE)
        yield Case(chain, "gzip", RANKS, "seed")
    for chain in ("draws after pairs", "draws for ever", "two shuffles", "in order, endless"):
        yield Case(chain, layout=BOTH)
    for chain in IN_WORKERS:
        yield Case(chain, "plain", WORKERS)
        yield Case(chain, "gzip", BOTH)
    for chain in ("shuffled", "select", "filled", "repeat", "repeat last", "plain"):
        yield Case(chain, "piped", RANKS, "unequal")
    for chain in ("shuffled", "plain"):
        yield Case(chain, "all piped", LONE)
        yield Case(chain, "all piped", RANKS, "counts")
        yield Case(chain, "pictures", LONE)
        yield Case(chain, "pictures", BOTH)
        yield Case(chain, "damaged", LONE, "skipping")
        yield Case(chain, "damaged", (1, 3, 0), "skipping")
        yield Case(chain, "plain", (0, 1, 3), "by shards")
        yield Case(chain, "gzip", RANKS, "by shards")
        yield Case(chain, "plain", RANKS, "unequal")
        yield Case(chain, "plain", RANKS, "selection")
        yield Case(chain, "plain", WORKERS, "reversing hook")
        yield Case(chain, "plain", WORKERS, "random hook")
    yield Case("repeat", "pictures", RANKS, "8 lanes")
    yield Case("pad", "damaged", BOTH, "skipping")
    yield Case("plain", "plain", RANKS, "shardshuffle")
    yield Case("shuffled", "plain", RANKS, "no shardshuffle")
    yield Case("unbatched", layout=(6, 7, 0))
    yield Case("augmented", layout=BOTH, options="2 lanes")
    for chain in ("shuffled", "drop", "cut"):
        yield Case(chain, "many", LONE, epochs=3)
        yield Case(chain, "many", LONE, "8 lanes", epochs=3)
    for chain in ("buffer 200", "buffer 2000"):
        yield Case(chain, "very many")
    for chain in ("select", "pad"):  # from rank 0's state
        yield Case(chain, layout=RANKS, earlier=((0, 3, 0),))
    for chain in ("padded", "padded in order", "drop", "shuffled"):
        yield Case(chain, "plain", RANKS, earlier=((0, 4, 0),))
        yield Case(chain, "gzip", LONE, earlier=((0, 3, 0), (0, 2, 2)))
    yield Case("padded", "many", BOTH, earlier=(LONE,))
    yield Case("padded", "plain", RANKS, "2 lanes", earlier=((0, 2, 0), LONE))
    yield Case("augmented", layout=WORKERS, earlier=((0, 2, 2),))


CASES = {case.name: case for case in cases()}
