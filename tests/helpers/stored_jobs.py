"""Jobs that were stopped under an earlier release. Their states lie in tests/data/formats.

A state names its shards by their bytes and its chain by its verbs, so none of these may be edited.
Paths are relative to the folder that `write_data` has filled.
"""

import base64
import struct
import zlib
from collections import Counter
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import webdataset as wds
import wire
from servers import gcs_options
from shards import ID, through_json

import wds_tfrec as wt

FORMATS = Path(__file__).resolve().parent.parent / "data" / "formats"
MANIFEST = FORMATS / "bucket-manifest-1.json"
SKIP = wds.ignore_and_continue

# For each set of shards: their records, and the id of the first.
SETS = {
    "plain": ((1400, 0, 2301, 97, 1203), 0),
    "gzip": ((500, 0, 701, 97, 303, *[80] * 10), 0),
    "small": ((230, 0, 301, 17, 153), 6000),
    "tiny": ((31, 52), 7000),
    "damaged": ((230, 0, 301, 17, 153), 0),
    "bucket": ((700, 401, 0, 902), 0),  # of a kilobyte each, so that they make several blocks
    "documents": ((500, 801, 13), 0),
    "episodes": ((60, 0, 81, 9), 0),
}


def _features(kind, number):
    if kind == "documents":  # the first token tells the document
        return {"tokens": wire.ints(number + 1, *[-1] * (number * 7 % 23))}
    if kind == "episodes":
        return {"id": wire.ints(*range(20 * number, 20 * number + 3 + number * 7 % 17))}
    filling = 1000 if kind == "bucket" else number * 13 % 40
    return {"id": wire.ints(number), "filling": wire.texts(b"x" * filling)}


def _gzipped(content):
    """In blocks that are not compressed, since each zlib may compress in its own way."""
    pieces = [content[at : at + 8000] for at in range(0, len(content), 8000)]
    blocks = [struct.pack("<BHH", 0, len(piece), len(piece) ^ 0xFFFF) + piece for piece in pieces]
    end = struct.pack("<BHHII", 1, 0, 0xFFFF, zlib.crc32(content), len(content))
    return b"\x1f\x8b\x08\0\0\0\0\0\0\xff" + b"".join(blocks) + end


def shards_of(kind):
    return [f"{kind}/part-{place:03d}.tfrecord" for place in range(len(SETS[kind][0]))]


def write_data(folder):
    for kind, (sizes, first) in SETS.items():
        edges = pairwise(accumulate([first, *sizes]))
        for name, (start, stop) in zip(shards_of(kind), edges, strict=True):
            with wt.TFRecordWriter(path := folder / name) as writer:
                for number in range(start, stop):
                    writer.write(wire.example(_features(kind, number)))
            if kind == "gzip":
                path.write_bytes(_gzipped(path.read_bytes()))
    content = bytearray((path := folder / shards_of("damaged")[2]).read_bytes())
    for number in (3, 100, 101, 250):
        content[content.index(wire.example(_features("damaged", 230 + number))) + 5] ^= 1
    path.write_bytes(content)


class Reader(NamedTuple):
    """Makes the datasets of one rank. `endpoint` is that of a server for the data's folder."""

    rank: int
    ranks: int
    endpoint: str

    def __call__(self, kind="plain", features=ID, **options):
        urls = shards_of(kind)
        if kind == "bucket":  # unlike an http: URL, this holds no port, which a state would note
            urls = [f"gs://{url}" for url in urls]
            options["storage_options"] = gcs_options(self.endpoint)
        place = {"rank": self.rank, "world_size": self.ranks}
        return wt.TFRecordDataset(urls, features=features, **place, **options)


def thrice(sample):
    return [{"id": 3 * sample["id"] + part} for part in range(3)]


def two_in_three(sample):
    return sample["id"] % 3


def first_few(sample):
    return sample["id"] < 6100


def lone(sample):
    return sample["id"] == 7010


def by_chance(sample, rng):
    return rng.random() < 0.7


def none_at_times(sample):
    return sample if sample["id"] % 150 else None


def fussy(sample):
    if sample["id"] % 61 == 3:
        raise ValueError("not this one")
    return sample


def swapped(samples):
    while pair := list(islice(samples, 2)):
        yield from reversed(pair)


def documents(read, **options):
    return read("documents", {"tokens": wt.Feature("int64", (-1,))}, **options)


def frames(read):
    return read("episodes", {"id": wt.Feature("int64", (-1,))}).frames({"id": 0})


def with_manifest(read):
    return read("bucket", index=str(MANIFEST))


def with_counts(read):
    return read("bucket", counts=list(SETS["bucket"][0]))


def selected(read):
    def own(urls):
        return urls[read.rank :: read.ranks]

    return read("small", shard_selection=own, equal_steps=False)


def mixed(read, weights=None, names=("gzip", "small", "tiny")):
    return wt.mix({name: read(name) for name in names}, weights)


def items(read):
    return read("small").flat_map(thrice).counted("thrice.json")


CHAINS = {
    "in order": lambda r: r().batched(50, pad=True),
    "in order, short last": lambda r: r("small").batched(8),
    "in order, lanes": lambda r: r(interleave=3).batched(50, pad=True),
    "in order, short epochs": lambda r: r("small").batched(10).with_epoch(12),
    "shardshuffle": lambda r: r("gzip", shardshuffle=True).batched(25, pad=True),
    "blocks": lambda r: r().shuffle(1100).batched(50, pad=True),
    "blocks, seeds": lambda r: r(seed=7).shuffle(300, seed=3).batched(50),
    "blocks, dropped tail": lambda r: r().shuffle(1100).batched(64, partial=False),
    "blocks, unbatched": lambda r: r("small").shuffle(64),
    "blocks, unequal": lambda r: r("small", equal_steps=False).shuffle(64).batched(10),
    "block_bytes": lambda r: r().shuffle(400, block_bytes=9000).batched(50, pad=True),
    "max_bytes": lambda r: r().shuffle(3000, max_bytes=30_000).batched(50, pad=True),
    "interleave": lambda r: r(interleave=3).shuffle(300).batched(50, pad=True),
    "interleave, max_bytes": lambda r: (
        r("small", interleave=2).shuffle(300, max_bytes=4000).batched(10, pad=True)
    ),
    "interleave, short epochs": lambda r: (
        r("small", interleave=2).shuffle(50).batched(10).with_epoch(12)
    ),
    "no shardshuffle": lambda r: r(shardshuffle=False).shuffle(300).batched(50, pad=True),
    "gzip": lambda r: r("gzip").shuffle(200).batched(25, pad=True),
    "gzip, dropped tail": lambda r: r("gzip").shuffle(200).batched(25, partial=False),
    "gzip, scanned": lambda r: r("gzip", counts="scan").shuffle(200).batched(25, pad=True),
    "gzip, max_bytes": lambda r: r("gzip").shuffle(900, max_bytes=9000).batched(25, pad=True),
    "gzip, short epochs": lambda r: r("gzip").shuffle(200).batched(25).with_epoch(14),
    "gzip, max_bytes, short epochs": lambda r: (
        r("gzip").shuffle(900, max_bytes=9000).batched(25).with_epoch(14)
    ),
    "gzip, repeat": lambda r: r("gzip").shuffle(200).repeat(2).batched(50, pad=True),
    "manifest": lambda r: with_manifest(r).shuffle(100).batched(20, pad=True),
    "manifest, short epochs": lambda r: with_manifest(r).shuffle(100).batched(20).with_epoch(14),
    "remote, counts": lambda r: with_counts(r).shuffle(100).batched(20, pad=True),
    "remote": lambda r: r("bucket", equal_steps=False).shuffle(100).batched(20),
    "remote, short epochs": lambda r: r("bucket").shuffle(100).batched(20).with_epoch(14),
    "slice": lambda r: r().slice(777, 4000).shuffle(1100).batched(30, pad=True),
    "fold": lambda r: r().fold(1, of=4)[0].shuffle(1100).batched(40, pad=True),
    "fold of gzip": lambda r: r("gzip").fold(1, of=4)[1].shuffle(60).batched(6, pad=True),
    "counted": lambda r: items(r).shuffle(300).batched(20, pad=True),
    "counted, shuffled first": lambda r: (
        r("small").shuffle(100).flat_map(thrice).counted("thrice.json").batched(20, pad=True)
    ),
    "counted, gzip": lambda r: (
        r("gzip").select(two_in_three).counted("kept.json").shuffle(200).batched(20, pad=True)
    ),
    "counted, short epochs": lambda r: items(r).shuffle(300).batched(20).with_epoch(14),
    "packed": lambda r: documents(r).pack({"tokens": 32}).shuffle(90).batched(6, pad=True),
    "packed, split": lambda r: (
        documents(r).shuffle(90).pack({"tokens": 32}, split=True).batched(6, pad=True)
    ),
    "frames": lambda r: frames(r).shuffle(200).batched(16, pad=True),
    "frames, max_bytes": lambda r: frames(r).shuffle(900, max_bytes=5000).batched(16, pad=True),
    "mix": lambda r: mixed(r).shuffle(300).batched(30, pad=True),
    "mix in order": lambda r: mixed(r).batched(30, pad=True),
    "mix, repeat": lambda r: mixed(r).shuffle(300).repeat(2).batched(60, pad=True),
    "mix, short epochs": lambda r: mixed(r).shuffle(300).batched(30).with_epoch(14),
    "mix, own shuffles": lambda r: wt.mix([r("gzip").shuffle(50), items(r).shuffle(400)]).batched(
        40, pad=True
    ),
    "weights": lambda r: mixed(r, [5, 3, 1]).shuffle(300).batched(30, partial=False),
    "weights, short epochs": lambda r: mixed(r, [5, 3, 1]).shuffle(300).batched(30).with_epoch(14),
    "other weights": lambda r: mixed(r, [1, 4, 0]).shuffle(300).batched(30).with_epoch(14),
    "other sources": lambda r: (
        mixed(r, [1, 1], ("small", "gzip")).shuffle(300).batched(30).with_epoch(14)
    ),
    "weights, for ever": lambda r: mixed(r, [5, 3, 1]).shuffle(300).repeat().batched(30),
    "weights, late shuffle": lambda r: (
        mixed(r, [5, 3, 1]).map(dict).shuffle(40).batched(10).with_epoch(14)
    ),
    "weights, select": lambda r: (
        mixed(r, [5, 3, 1]).shuffle(300).select(two_in_three).batched(10).with_epoch(14)
    ),
    "short epochs": lambda r: r().shuffle(1100).batched(50).with_epoch(14),
    "short epochs, counted in rows": lambda r: r("small").shuffle(64).with_epoch(125).batched(10),
    "long epochs": lambda r: r("tiny").shuffle(20).repeat().batched(10).with_epoch(30),
    "padded epochs": lambda r: r("small").shuffle(64).batched(10, pad=True).with_epoch(75),
    "repeat": lambda r: r("small").shuffle(64).repeat(3).batched(25, pad=True),
    "repeat last": lambda r: r("small").shuffle(64).batched(25, pad=True).repeat(3),
    "for ever": lambda r: r("small").shuffle(64).repeat().batched(25),
    "select": lambda r: r("small").shuffle(64).select(two_in_three).batched(6, pad=True),
    "select, filled": lambda r: r("small").shuffle(64).select(two_in_three).batched(6),
    "select by chance": lambda r: (
        r("small").shuffle(64).select(by_chance, rng=True).batched(6, pad=True)
    ),
    "select, short epochs": lambda r: (
        r("gzip").shuffle(200).select(two_in_three).batched(10).with_epoch(14)
    ),
    "select, repeat": lambda r: (
        r("small").shuffle(64).select(two_in_three).repeat(2).batched(12, pad=True)
    ),
    "late shuffle": lambda r: r("small").map(dict).shuffle(64).batched(10, pad=True),
    "late shuffle, short epochs": lambda r: (
        r("small").map(dict).shuffle(64).batched(10).with_epoch(12)
    ),
    "shuffled batches": lambda r: r("small").batched(10).shuffle(5),
    "compose": lambda r: r("small").shuffle(64).compose(swapped).batched(10).with_epoch(14),
    "uncounted pack": lambda r: (
        documents(r, equal_steps=False).shuffle(90).map(dict).pack({"tokens": 32}).batched(6)
    ),
    "shard_selection": lambda r: selected(r).shuffle(64).batched(10),
    "shard_shuffle": lambda r: (
        r("gzip", shard_shuffle=lambda urls: urls[::-1], equal_steps=False).shuffle(64).batched(25)
    ),
    "by shards": lambda r: r("gzip", split_by="shards").shuffle(200).batched(25).with_epoch(14),
    "by shards, unequal": lambda r: (
        r(split_by="shards", equal_steps=False).shuffle(300).batched(50)
    ),
    "damage": lambda r: r("damaged", handler=SKIP).shuffle(64).batched(10, pad=True),
    "damage, short epochs": lambda r: (
        r("damaged", handler=SKIP).shuffle(64).batched(10).with_epoch(12)
    ),
    "map skips": lambda r: r("small").shuffle(64).map(fussy, handler=SKIP).batched(10, pad=True),
    "map drops": lambda r: r("small").shuffle(64).map(none_at_times).batched(10, pad=True),
    "map drops, for ever": lambda r: r("small").map(none_at_times).repeat().batched(15),
    "10**9 steps, as if for ever": lambda r: r().shuffle(1100).batched(50).with_epoch(10**9),
    "repeat last, dropped tail": lambda r: (
        r("small").shuffle(64).batched(25, partial=False).repeat(3)
    ),
    "with_epoch, repeat": lambda r: r("small").shuffle(64).batched(10).with_epoch(6).repeat(3),
    "with_epoch, for ever": lambda r: r("small").shuffle(64).batched(10).with_epoch(6).repeat(),
    "select, empty shares": lambda r: r("small").select(first_few).batched(6),
    "select, empty shares of blocks": lambda r: r("tiny").shuffle(20).select(lone).batched(2),
    "select, empty shares of a mix": lambda r: (
        mixed(r, None, ("small", "tiny")).select(first_few).batched(6)
    ),
    "compose, batches": lambda r: r("small").shuffle(64).compose(wds.batched(10)).with_epoch(14),
    "unlisted": lambda r: r("small").map(dict).batched(5).listed(2).unlisted().shuffle(3),
    "damage, stopping": lambda r: r("damaged", handler=wds.ignore_and_stop).batched(10, pad=True),
    "damage in a mix": lambda r: (
        wt.mix([r("damaged", handler=SKIP), r("tiny")]).shuffle(64).batched(10, pad=True)
    ),
}


class Part(NamedTuple):
    """A stretch of a job on one layout."""

    ranks: int
    steps: int | None  # None for the rest of the epoch
    workers: int = 0
    chain: str = ""  # if it is not the job's


class Job(NamedTuple):
    chain: str
    parts: tuple[Part, ...]  # the state is from the end of the last
    is_from_version_1: bool = False

    @property
    def name(self):
        parts = ", ".join(
            f"{'the rest' if steps is None else steps} on {ranks} x {workers} {chain}".strip()
            for ranks, steps, workers, chain in self.parts
        )
        return f"{self.chain}: {'version 1, ' * self.is_from_version_1}{parts}"

    @property
    def can_resize(self):
        """Whether another layout may finish the epoch, whatever has been dropped so far."""
        is_limited = "max_bytes" in self.chain and self.is_from_version_1
        is_uncounted = self.chain in ("remote", "remote, short epochs")
        is_uneven = "unequal" in self.chain and (self.parts[-1].ranks > 1 or "shards" in self.chain)
        is_replayed = any(words in self.chain for words in _REPLAYED)
        return not (is_limited or is_uncounted or is_uneven or is_replayed)


def ids_in(batch):
    """Of the real rows. A packed row has those of the documents that begin in it."""
    values = np.asarray(batch["tokens"] - 1 if "tokens" in batch else batch["id"])
    if "__mask__" in batch:
        values = values[np.asarray(batch["__mask__"])]
    return values[values >= 0].tolist()


class Outcome(NamedTuple):
    items: Counter  # of all ranks
    steps: list[int]  # of each rank
    repeats: int  # the rows that only filled a quota
    states: list[dict]  # of each rank


def run_part(chain, part, states, endpoint):
    """A rank loads its own state if the ranks are as many as before, or else that of rank 0."""
    items, steps, repeats, saved = Counter(), [], 0, []
    for rank in range(part.ranks):
        dataset = CHAINS[part.chain or chain](Reader(rank, part.ranks, endpoint))
        loader = wt.Loader(dataset, num_workers=part.workers, num_threads=1)
        if states:
            loader.load_state_dict(states[rank if len(states) == part.ranks else 0])
        batches = [ids_in(batch) for batch in islice(loader, part.steps)]
        items.update(number for batch in batches for number in batch)
        steps.append(len(batches))
        repeats += loader.stats()["repeats"]
        saved.append(through_json(loader.state_dict()))
    return Outcome(items, steps, repeats, saved)


def packed(items):
    """How often each id has come, as short text."""
    first, last = min(items, default=0), max(items, default=0)
    times = bytes(items[number] for number in range(first, last + 1))
    return f"{first} {base64.b64encode(zlib.compress(times, 9)).decode()}"


def unpacked(text):
    first, times = text.split()
    return +Counter(dict(enumerate(zlib.decompress(base64.b64decode(times)), int(first))))


_WHOLE = Part(2, None)
_RESIZED = (Part(3, 4), Part(1, 3, 2), Part(2, 2))
_REPLAYED = (
    *("select", "late shuffle", "shuffled batches", "compose", "uncounted", "shard_", "by shards"),
    *("damage", "map ", "gzip, max_bytes", "interleave, max_bytes"),
    *("with_epoch, ", "unlisted"),
)


def _jobs():
    for chain in CHAINS:
        if chain != "select, empty shares of blocks":  # which gives one rank a single step
            yield Job(chain, (Part(1, 9),))
        later = Part(2 if chain == "remote" else 3, 7)  # a third rank might get the empty shard
        yield Job(chain, (later,) if "for ever" in chain else (_WHOLE, later))
        if Job(chain, _RESIZED).can_resize:
            yield Job(chain, _RESIZED)
    for chain in ("blocks", "gzip", "mix", "select", "by shards", "short epochs", "repeat last"):
        yield Job(chain, (Part(2, 7, 2),))
    for chain in ("gzip", "late shuffle", "shard_shuffle", "remote", "weights"):
        yield Job(chain, (Part(1, 11, 3),))
    for chain in ("gzip", "gzip, dropped tail", "remote, short epochs", "blocks"):
        yield Job(chain, (Part(1, None), Part(1, 5)))
    for chain in ("gzip", "gzip, repeat", "in order"):  # alone, they began without counts
        yield Job(chain, (Part(1, 30), Part(3, 5)))
    for chain in ("repeat", "repeat last", "for ever", "mix, repeat", "select, repeat"):
        yield Job(chain, (Part(2, 30),))
    for chain in ("blocks", "max_bytes", "manifest", "damage", "map drops", "counted"):
        yield Job(chain, (Part(1, 63),))
    for chain in CHAINS:
        if ("weights" in chain or "epochs" in chain) and "for ever" not in chain:
            yield Job(chain, (_WHOLE, Part(3, None)))
    for chain in ("short epochs", "gzip, short epochs", "long epochs", "weights, short epochs"):
        yield Job(chain, (*_RESIZED, Part(3, None)))
        yield Job(chain, (*_RESIZED, Part(3, None), *[_WHOLE] * 4, Part(2, 5), Part(3, 2)))
    yield Job("blocks", (_WHOLE,))
    yield Job("mix", (_WHOLE,))
    yield Job("blocks", tuple(Part(1 + number % 3, 1) for number in range(12)))
    before = Part(2, 5, chain="weights, short epochs")
    for chain in ("other weights", "other sources"):
        yield Job(chain, (before, Part(2, 4)))
        yield Job(chain, (before._replace(steps=None), Part(3, None)))
    yield Job("weights, short epochs", (before, Part(2, 3, chain="other sources"), Part(2, 2)))
    for chain in ("blocks", "gzip", "short epochs", "repeat", "select", "max_bytes", "compose"):
        yield Job(chain, (Part(1, 9),), True)
        yield Job(chain, (_WHOLE, Part(3, 7)), True)
    for chain in ("blocks", "gzip", "short epochs", "repeat"):
        yield Job(chain, _RESIZED, True)
    yield Job("short epochs", (_WHOLE,), True)
    for chain in ("compose, batches", "unlisted", "select, empty shares"):
        yield Job(chain, (Part(2, 9),), True)
    yield Job("select, filled", (Part(3, 35),))  # among its repeats


JOBS = {job.name: job for job in _jobs()}


def _jobs_of_version_3():
    for chain in CHAINS:
        if Job(chain, _RESIZED).can_resize:
            yield Job(chain, _RESIZED)
        elif "for ever" in chain or chain == "remote, short epochs":
            yield Job(chain, (Part(2, 7),))
        elif "by chance" in chain or chain == "shard_selection":  # ranks would not keep in step
            yield Job(chain, (Part(1, None), Part(1, 7)))
        elif "empty shares" not in chain:  # which a filter that counts itself does not leave
            yield Job(chain, (_WHOLE, Part(2, 7)))


JOBS_OF_VERSION_3 = {job.name: job for job in _jobs_of_version_3()}
ENDLESS_STEPS = 12  # that stand for the rest of an epoch which has no end
