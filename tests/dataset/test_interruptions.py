"""A pass that is left, resumed or broken gives the right records, or says why it can't."""

import multiprocessing
import os
import random
import time
from contextlib import contextmanager
from itertools import islice

import pytest
import torch
import webdataset as wds
from processes import python
from shards import ID, flat, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write_noise(path, records, size, **options):
    noise = random.Random(0)
    with wt.TFRecordWriter(path, **options) as writer:
        for number in range(records):
            writer.write({"id": 1000 + number, "noise": noise.randbytes(size)})
    return str(path)


@contextmanager
def one_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="the race needs one busy core")
def test_a_read_ahead_that_is_left_behind_never_touches_the_next_file(tmp_path):
    paths = [write_noise(tmp_path / str(n), 100, 15_000, compression="gzip") for n in range(2)]
    chain = wt.TFRecordDataset(paths, features=ID).select(bool).batched(1).with_epoch(3)
    loader = wt.Loader(chain, num_threads=2)
    with one_core():
        for _ in range(400):
            loader.set_epoch(0)
            assert flat(steps(loader)) == [1000, 1001, 1002]


HOLDS_AN_ITERATOR = """
import sys, time, wds_tfrec as wt
dataset = wt.TFRecordDataset(sys.argv[1]).map(dict).batched(10)
batches = iter(wt.Loader(dataset, num_threads=2))
for _ in range(94):
    next(batches)
time.sleep(0.5)
"""


def test_a_stalled_source_does_not_block_the_exit(tmp_path):
    path, woke = write_noise(tmp_path / "shard", 2000, 1500, compression="gzip"), tmp_path / "woke"
    python("-c", HOLDS_AN_ITERATOR, f"pipe:head -c 1500000 {path}; sleep 60; touch {woke}")
    assert not woke.exists()


def unseeded(samples):
    samples = list(samples)
    yield from random.Random().sample(samples, len(samples))


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (lambda d: d.shuffle(50), lambda d: d.map(dict).shuffle(50), "shuffle"),
        (lambda d: d.map(dict).shuffle(50), lambda d: d.shuffle(50), "shuffle"),
        (lambda d: d.compose(wds.shuffle(50)), None, "no seed"),
        (lambda d: d.compose(unseeded), None, "other samples each time"),
    ],
    ids=["map added", "map removed", "wds.shuffle", "unseeded"],
)
def test_a_resume_refuses_what_it_cannot_continue(tmp_path, before, after, reason):
    dataset = wt.TFRecordDataset(write_shards(tmp_path, [50, 50]), features=ID)
    first, second = (wt.Loader(chain(dataset).batched(4)) for chain in (before, after or before))
    list(islice(first, 5))
    state = first.state_dict()
    with pytest.raises(ValueError, match=reason):
        second.load_state_dict(state)
        next(iter(second))


def test_a_resume_does_not_hide_a_wrong_count(tmp_path):
    dataset = wt.TFRecordDataset(write_shards(tmp_path, [10]), counts=[8]).batched(2)
    loader, states = wt.Loader(dataset), []
    with pytest.raises(wt.DataError, match="its count is 8"):
        for _ in loader:
            states.append(loader.state_dict())
    assert states
    for state in states:
        loader = wt.Loader(dataset)
        loader.load_state_dict(state)
        with pytest.raises(wt.DataError, match="its count is 8"):
            list(loader)


@pytest.mark.parametrize("handler", [wds.reraise_exception, wds.ignore_and_continue])
def test_a_manifest_whose_shard_was_rewritten_is_called_stale(tmp_path, handler):
    manifest = str(tmp_path / "manifest.json")
    main(["index", write_noise(tmp_path / "shard", 400, 1000), "-o", manifest])
    write_noise(tmp_path / "shard", 400, 2045)
    with pytest.raises(ValueError, match="stale"):
        list(wt.TFRecordDataset(manifest, rank=1, world_size=4, handler=handler).batched(10))


def test_looking_ahead_spares_a_tensor_that_the_collation_reuses(tmp_path):
    buffer = torch.zeros(2, dtype=torch.int64)

    def collate(samples):
        return torch.stack([torch.as_tensor(sample["id"]) for sample in samples], out=buffer)

    dataset = wt.TFRecordDataset(write_shards(tmp_path, [6]), features=ID).batched(2, collate)
    assert [batch.tolist() for batch in wt.Loader(dataset)] == [[0, 1], [2, 3], [4, 5]]


def test_the_retry_after_a_persistent_worker_died_is_exact(tmp_path):
    dataset = wt.TFRecordDataset(write_shards(tmp_path, [400]), features=ID).batched(10)
    loader = wt.Loader(dataset, num_workers=2, persistent_workers=True)
    others, received = set(multiprocessing.active_children()), []
    with pytest.raises(RuntimeError, match="worker"):
        for batch in loader:
            received += batch["id"].tolist()
            if len(received) == 50:
                (set(multiprocessing.active_children()) - others).pop().kill()
                time.sleep(30)  # the training step, in which torch raises at once
    loader.load_state_dict(loader.state_dict())
    assert sorted(received + flat(steps(loader))) == list(range(400))
