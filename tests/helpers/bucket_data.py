"""Shards of token lists of many lengths, whose values tell their record."""

from bisect import bisect_left

import numpy as np

import wds_tfrec as wt

FEATURES = {"id": wt.Feature("int64"), "n": wt.Feature("int64"), "x": wt.Feature("int32", (-1,))}
LIMITS, SIZES = [8, 16, 32, 64], [16, 8, 4, 2]


def log_normal(count, median=12):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.7, count)
    return lengths.clip(1, median * 16 / 3).astype(int).tolist()


def values(number, length):
    return [100 * number + place + 1 for place in range(length)]


def write_lengths(folder, lengths, shards=3, **options):
    """Gives their pattern."""
    folder.mkdir(exist_ok=True)
    for shard, numbers in enumerate(np.array_split(np.arange(len(lengths)), shards)):
        with wt.TFRecordWriter(folder / f"part-{shard}", **options) as writer:
            for number in numbers.tolist():
                length = lengths[number]
                writer.write({"id": number, "n": length, "x": values(number, length)})
    return f"{folder}/part-*"


def bucket_of(batch, limits=LIMITS):
    [bucket] = {bisect_left(limits, length) for length in batch["n"].tolist()}
    return bucket
