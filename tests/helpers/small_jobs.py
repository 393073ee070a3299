"""The jobs whose states, as release e1029f0 saved them, lie in tests/data/formats/states-2.json."""

from shards import ID
from stored_jobs import FORMATS

import wds_tfrec as wt


def records(kind="plain", **place):
    return wt.TFRecordDataset(f"{FORMATS}/{kind}/part-*", features=ID, **place)


def thrice(sample):
    return [{"id": 3 * sample["id"] + part} for part in range(3)]


def mixed(weights, **place):
    sources = {"first": records(**place).slice(20), "rest": records("gzip", **place).slice(20, 99)}
    return wt.mix(sources, weights).shuffle(30).batched(3)


CHAINS = {
    "blocks": lambda **place: records(**place).shuffle(20).batched(3, pad=True),
    "lanes": lambda **place: records("gzip", **place).shuffle(20).batched(3, pad=True),
    "bytes": lambda **place: records(**place).shuffle(50, max_bytes=400).batched(3, pad=True),
    "short epochs": lambda **place: records(**place).shuffle(20).batched(3).with_epoch(6),
    "repeat": lambda **place: records(**place).shuffle(20).repeat(2).batched(3, pad=True),
    "fold": lambda **place: records(**place).fold(1, of=4)[0].shuffle(9).batched(2, pad=True),
    "items": lambda **place: (
        records(**place).flat_map(thrice).counted("counts").shuffle(20).batched(7, pad=True)
    ),
    "mix": lambda **place: mixed(None, **place),
    "weights": lambda **place: mixed([3, 1], **place).with_epoch(6),
}
# The ranks and steps up to the state, and those of the batches that are stored beside it.
BEFORE, AFTER = [(3, 2), (2, 2)], [(2, 1), (1, None), (2, None)]
