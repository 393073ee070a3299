"""Epochs, workers, errors and clean-up."""

import multiprocessing
import os
import random
import signal
import threading
import time
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
import webdataset as wds
from processes import HELPERS, python
from shards import ID, flat, plain, steps, write_shards
from torch.utils.data import DataLoader

import wds_tfrec as wt

Pair = namedtuple("Pair", "left right")
any_workers = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("loader"), [10] * 6)


@pytest.fixture
def dataset(urls):
    return wt.TFRecordDataset(urls, features=ID).shuffle(8).batched(10)


def test_epochs_differ_and_are_the_same_however_they_are_loaded(dataset):
    loader = wt.Loader(dataset, num_workers=2)
    expected = [steps(loader) for _ in range(3)]
    assert len({str(epoch) for epoch in expected}) == 3
    dataset.set_epoch(0)
    persistent = wt.Loader(dataset, num_workers=2, persistent_workers=True)
    assert [steps(persistent) for _ in range(3)] == expected
    for is_persistent in (False, True):
        stock = DataLoader(
            dataset, batch_size=None, num_workers=2, persistent_workers=is_persistent
        )
        for epoch in range(3):
            dataset.set_epoch(epoch)
            assert steps(stock) == expected[epoch]
    assert len(stock) == 6


@any_workers
def test_the_epoch_advances_with_its_last_batch(dataset, workers):
    loader = wt.Loader(dataset, num_workers=workers)
    assert [loader.epoch for _ in loader] == [0, 0, 0, 0, 0, 1]
    list(islice(loader, 6))
    assert loader.epoch == 2


def test_two_passes_at_once_are_refused(dataset):
    loader = wt.Loader(dataset)
    with pytest.raises(RuntimeError, match="one pass at a time"):
        for _ in loader:
            list(loader)


def test_workers_draw_differently_and_the_training_process_is_left_alone(urls):
    def draw(_):
        return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, drawn = states(), []
    for rank in range(2):
        loader = wt.Loader(
            wt.TFRecordDataset(urls, rank=rank, world_size=2).map(draw), num_workers=2
        )
        drawn += [value for _ in range(2) for values in loader for value in values]
    list(wt.Loader(wt.TFRecordDataset(urls).shuffle(9).map(dict).shuffle(9).batched(4)))
    assert len(set(drawn)) == 360
    assert states() == before


@any_workers
@pytest.mark.parametrize("size", [3, 50_000])
def test_batches_keep_their_structure(urls, workers, size):
    batch = (
        Pair(torch.arange(size), ["é\0", b"\xff"]),
        {
            "half": torch.ones(2, 3, dtype=torch.bfloat16).T,
            "none": torch.empty(0, 2),
            "flag": torch.tensor(True),
        },
    )
    [got] = wt.Loader(
        wt.TFRecordDataset(urls[0]).batched(10, lambda _: batch), num_workers=workers, device="cpu"
    )
    assert (type(got), type(got[0])) == (tuple, Pair)
    assert plain(got) == plain(batch)


@pytest.mark.parametrize("width", [2000, 300_000])
def test_batches_that_are_kept_stay_intact(urls, width):
    dataset = (
        wt.TFRecordDataset(urls, features=ID).map(lambda s: np.full(width, s["id"])).batched(3)
    )
    loader = wt.Loader(dataset, num_workers=2, persistent_workers=True)
    next(iter(loader))
    kept = torch.cat(list(loader))
    assert sorted(kept.amin(1).tolist()) == sorted(kept.amax(1).tolist()) == list(range(60))


@any_workers
def test_keys_read_like_lists(urls, workers):
    batch = next(
        iter(wt.Loader(wt.TFRecordDataset(urls, features=ID).batched(2), num_workers=workers))
    )
    keys = batch["__key__"]
    assert keys == ["0:0", "0:1"] == [keys[0], keys[-1]] == keys[:] == [] + keys  # noqa: RUF005
    assert batch["__url__"] == urls[:1] * 2
    assert type(keys)(["a"]) == ["a"]  # as Lightning rebuilds it
    stock = DataLoader(
        wt.TFRecordDataset(urls, features=ID).batched(2), batch_size=None, num_workers=workers
    )
    assert next(iter(stock))["__key__"] == ["0:0", "0:1"]


@any_workers
def test_an_error_comes_after_the_good_batches_with_its_type(data, workers):
    dataset = wt.TFRecordDataset(data / "bad" / "flipped-payload.tfrecord", split_by="shards")
    loader = wt.Loader(dataset, num_workers=workers)
    batches = iter(loader)
    assert next(batches)["__key__"] == "0:0"
    with pytest.raises(
        wt.DataError, match="flipped-payload.tfrecord, record 1, byte offset 77"
    ) as caught:
        next(batches)
    assert (caught.value.record, loader.epoch) == (1, 0)


def test_what_cannot_be_pickled_raises_and_does_not_hang(urls):
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)

    def fail(_):
        raise Odd("two ", "parts")

    with pytest.raises(RuntimeError, match="Odd: two parts"):
        list(wt.Loader(wt.TFRecordDataset(urls).map(fail), num_workers=1))
    with pytest.raises(TypeError, match="pickle"):
        list(wt.Loader(wt.TFRecordDataset(urls).map(lambda _: threading.Lock()), num_workers=1))


def test_classes_of_the_main_script_come_back_as_themselves(urls):
    python(HELPERS / "jobs" / "own_classes.py", urls[0])


def test_a_killed_worker_raises(urls):
    def die(sample):
        return os.kill(os.getpid(), signal.SIGKILL) if sample["id"] == 45 else sample

    with pytest.raises(RuntimeError, match="worker"):
        list(wt.Loader(wt.TFRecordDataset(urls).map(die).batched(5), num_workers=2))


def test_passes_that_are_left_early_leave_nothing_behind(urls):
    def census():
        pools = [thread for thread in threading.enumerate() if thread.name.startswith("wds_tfrec_")]
        return len(os.listdir("/dev/fd")), len(pools), len(multiprocessing.active_children())

    group = [
        wt.Loader(wt.TFRecordDataset(source, features=ID).shuffle(4).batched(4), **options)
        for source in (urls, [f"pipe:cat {url}" for url in urls])
        for options in ({"num_threads": 3}, {"num_workers": 1})
    ]

    def run(epochs):
        for loader in group:
            for epoch in range(epochs):
                loader.set_epoch(epoch)
                assert len(steps(islice(loader, 2 if epoch % 2 else None))) in (2, 15)

    run(1)
    before = census()
    run(6)
    for _ in range(200):  # threads end on their own, a moment later
        if all(now <= then for now, then in zip(census(), before, strict=True)):
            break
        time.sleep(0.05)
    else:
        pytest.fail(f"descriptors, threads and children went from {before} to {census()}")


def test_dataloader_arguments(urls):
    base = wt.TFRecordDataset(urls, features=ID)
    loader = wt.Loader(
        base, batch_size=7, drop_last=True, collate_fn=len, shuffle=False, prefetch_factor=1
    )
    assert (len(loader), list(loader)) == (8, [7] * 8)
    for options in (
        {"sampler": range(3)},
        {"shuffle": True},
        {"input_sharding": 1},
        {"drop_last": True},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            wt.Loader(base, **options)
    with pytest.raises(TypeError, match="workrs"):
        wt.Loader(base, workrs=2)
    with pytest.raises(TypeError, match="stock DataLoader"):
        wt.Loader(wt.IndexedDataset(urls))


def test_any_iterable_dataset_even_with_lambdas_under_spawn():
    pipeline = wds.DataPipeline(list, wds.split_by_worker, wds.map(lambda n: {"id": n}))
    pipeline.pipeline[0] = lambda: iter(range(9))
    loader = wt.Loader(pipeline, num_workers=1, batch_size=4, multiprocessing_context="spawn")
    states = [(batch["id"].tolist(), loader.state_dict()) for batch in loader]
    assert flat([batch for batch, _ in states]) == list(range(9))
    loader.load_state_dict(states[-1][1])
    with pytest.raises(ValueError, match="only a TFRecordDataset"):
        loader.load_state_dict(states[0][1])


@any_workers
def test_stats(urls, workers):
    dataset = (
        wt.TFRecordDataset(urls).shuffle(5).select(lambda s: s["id"] < 50).batched(8, pad=True)
    )
    loader = wt.Loader(dataset, num_workers=workers)
    count = len(list(loader))
    stats = loader.stats()
    payloads = sum(map(os.path.getsize, urls)) - 16 * 60
    expected = {
        "batches": count,
        "records": 60,
        "bytes": payloads,
        "filtered": 10,
        "padded": count * 8 - 50,
    }
    assert stats.items() >= {**expected, "skips": 0, "repeats": 0, "dropped": 0}.items()
    assert set(stats["stage_seconds"]) == {"read", "shuffle", "parse", "select", "batched"}
    assert 0 < stats["wait_share"] <= 1


def test_batches_reach_another_device(dataset):
    batch = next(iter(wt.Loader(dataset, device="meta")))
    assert (batch["id"].device.type, len(batch["__key__"])) == ("meta", 10)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@any_workers
def test_batches_reach_cuda(dataset, workers):
    batches = list(wt.Loader(dataset, device="cuda", num_workers=workers))
    assert all(batch["id"].is_cuda for batch in batches)
    assert [b["id"].tolist() for b in batches] == steps(wt.Loader(dataset, num_workers=workers))


def test_a_forked_child_can_load_after_its_parent_has(urls):
    program = """
import multiprocessing, sys, wds_tfrec as wt
def load():
    for workers in (0, 1):
        loader = wt.Loader(wt.TFRecordDataset(sys.argv[1]), num_workers=workers)
        print(len(list(loader)), flush=True)
load()
child = multiprocessing.get_context("fork").Process(target=load)
child.start()
child.join(60)
child.kill()
"""
    assert python("-c", program, urls[0]).stdout.split() == ["10"] * 4


def test_a_loader_follows_the_datasets_set_epoch_unless_a_state_comes_later(dataset):
    loader = wt.Loader(dataset)
    first, state = steps(loader), loader.state_dict()
    dataset.set_epoch(0)
    assert steps(loader) == first
    dataset.set_epoch(7)
    loader.load_state_dict(state)
    assert (len(list(loader)), loader.epoch) == (6, 2)


def test_workers_are_refused_for_a_plain_iterable():
    assert list(wt.Loader([1, 2])) == [1, 2]
    with pytest.raises(TypeError, match="num_workers=0"):
        wt.Loader([1, 2], num_workers=2)


def test_many_datasets_share_few_descriptors(urls):
    before, datasets = len(os.listdir("/dev/fd")), [wt.TFRecordDataset(urls) for _ in range(300)]
    assert len(os.listdir("/dev/fd")) <= before + len(datasets) // 100
