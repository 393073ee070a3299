"""Finished batches ahead of the loop: how many there are, and who pins them."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch
from processes import eventually, python
from shards import ID, flat, plain, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.loader.background import Background
from wds_tfrec.loader.parcels import Note
from wds_tfrec.loader.trays import Packer, Unpacker


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("ahead"), [100] * 4)


def at_rest(count):
    """Its value, once that has stopped growing."""
    last = None
    while last != (now := count()):
        last = now
        time.sleep(0.3)
    return now


@pytest.mark.parametrize("room", [1, 3500, 20_000])
def test_the_queue_is_charged_with_each_batchs_size_and_always_takes_one(room):
    sizes = np.random.default_rng(0).choice([10, 100, 1000], 300).tolist()
    made, taken = [], []

    def parcels():
        for size in sizes:
            waiting = made[len(taken) + 1 :]  # but for one that the loop may be taking
            assert not waiting or sum(waiting) <= room
            made.append(size)
            yield size, Note(0, True, nbytes=size)

    batches = Background(parcels(), Background.join, room, 1000).parcels()
    taken.append(next(batches)[0])
    assert sum(at_rest(made.copy)) >= room - 2100
    for size, _ in batches:
        taken.append(size)
    assert taken == sizes


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_run_as_far_ahead_as_the_budget_allows(urls, workers):
    made = multiprocessing.Value("i", 0)

    def enlarge(sample):
        with made.get_lock():
            made.value += 1
        return {"id": sample["id"], "data": np.zeros(100_000, np.uint8)}

    dataset, found = wt.TFRecordDataset(urls, features=ID).map(enlarge), []
    # A quarter of the budget is for batches. Two for each worker, and three more, always go.
    for budget, least, most in (1, 2, 3 + 2 * workers), (24e6, 25, 60):
        made.value = 0
        batches = iter(wt.Loader(dataset, num_workers=workers, prefetch_bytes=budget))
        first = steps(islice(batches, 1))
        eventually(lambda least=least: made.value >= least)
        assert at_rest(lambda: made.value) <= most
        found.append(first + steps(batches))
    assert found[0] == found[1] and sorted(flat(found[0])) == list(range(400))


def test_a_worker_goes_on_while_another_is_busy_with_a_block(urls):
    others_far_ahead = multiprocessing.Event()

    def tokenise(sample):
        if sample["id"] == 5:
            assert others_far_ahead.wait(60)
        if sample["id"] == 300:
            others_far_ahead.set()
        return {"id": sample["id"], "tokens": np.full(10_000, sample["id"])}

    loader = wt.Loader(wt.TFRecordDataset(urls, features=ID).map(tokenise), num_workers=2)
    batches = list(loader)
    assert flat(steps(batches)) == flat(
        list(map(list, zip(range(200), range(200, 400), strict=True)))
    )
    assert all((batch["tokens"] == batch["id"]).all() for batch in batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_seeds_and_states_are_the_same_with_any_budget(urls, workers):
    def outcome(budget):
        dataset = wt.TFRecordDataset(urls, features=ID).shuffle(50).batched(9)
        if workers:
            dataset = dataset.map(lambda batch: {**batch, "noise": torch.rand(3)})
        loader = wt.Loader(dataset, num_workers=workers, num_threads=2, prefetch_bytes=budget)
        return [(plain(batch), loader.state_dict()) for _ in range(2) for batch in loader]

    assert outcome(1) == outcome(5000) == outcome(None)


@pytest.mark.parametrize("budget", [0, -1, True, "1GB", float("nan"), float("inf")])
def test_a_budget_that_is_no_size_is_refused(budget):
    with pytest.raises(ValueError, match="prefetch_bytes must be"):
        wt.Loader([], prefetch_bytes=budget)


def test_a_slow_step_is_no_timeout(urls):
    dataset = wt.TFRecordDataset(urls, features=ID).batched(20)
    batches = iter(wt.Loader(dataset, num_workers=2, timeout=3, prefetch_bytes=1))
    next(batches)
    time.sleep(3.5)
    assert len(list(batches)) == 19


def test_persistent_workers_start_anew_wherever_a_pass_was_left(urls):
    dataset = wt.TFRecordDataset(urls, features=ID).map(lambda s: np.full(9000, s["id"]))
    loader = wt.Loader(dataset, num_workers=2, persistent_workers=True, prefetch_bytes=4e6)
    expected = [int(batch[-1]) for batch in loader]
    for taken in [1, 2, 30, 399, 1, 1, 400] * 2:
        loader.set_epoch(0)
        assert [int(batch[-1]) for batch in islice(loader, taken)] == expected[:taken]


def test_a_pass_that_is_left_ends_a_worker_that_has_stalled(urls, monkeypatch):
    monkeypatch.setattr("wds_tfrec.loader.workers._PATIENCE_SECONDS", 0.1)
    dataset = wt.TFRecordDataset(urls, features=ID).map(
        lambda s: time.sleep(999 * (s["id"] == 9)) or s
    )
    others = set(multiprocessing.active_children())
    assert len(list(islice(wt.Loader(dataset, num_workers=2), 3))) == 3
    eventually(lambda: set(multiprocessing.active_children()) <= others)


def test_workers_that_wait_for_room_end_when_the_training_process_is_killed(urls):
    program = """
import multiprocessing, os, sys, time, wds_tfrec as wt
batches = iter(wt.Loader(wt.TFRecordDataset(sys.argv[1]), num_workers=2, prefetch_bytes=1))
next(batches)
time.sleep(0.5)
print(len(multiprocessing.active_children()), flush=True)
os.kill(os.getpid(), 9)
"""
    # The output only ends when the workers have.
    assert python("-c", program, urls[0], status=-signal.SIGKILL).stdout == "2\n"


def test_forty_columns_travel_on_a_few_trays_that_are_used_again():
    unpacker = Unpacker(7, unloaded := np.zeros(1, np.int64), 0)
    packer = Packer(7, "torch", 1e9, 2, lambda parcels: unloaded[0] >= parcels)
    batches = [{n: torch.full((8192 if n else 16,), step) for n in range(40)} for step in range(4)]

    def send(batch):
        return pickle.loads(pickle.dumps(packer.pack((batch, Note(0)))))

    sent, arrived = [packer.pack((batch, Note(0))) for batch in batches[:2]], []
    for packed in sent:
        unpacker.arrive(packed)
    for number, packed in enumerate(sent):
        arrived.append(unpacker.unpack(packed)[0])
        if number < 2:
            sent.append(send(batches[number + 2]))
    assert list(map(plain, arrived)) == list(map(plain, batches))
    trays = [(packed.tray, packed.memory is None) for packed in sent]
    assert trays == [(0, False), (1, False), (0, True), (1, True)]


@pytest.mark.parametrize(
    "options, has_function",
    [
        ({"num_threads": 1}, False),
        ({"num_threads": 2}, False),
        ({"num_threads": 2}, True),
        ({"num_workers": 1}, True),
    ],
)
def test_batches_are_pinned_off_the_training_thread(urls, monkeypatch, options, has_function):
    pinners, callers, here = set(), set(), threading.current_thread()

    def pin(tensor):
        pinners.add(threading.current_thread())
        return -tensor

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)
    dataset = wt.TFRecordDataset(urls, features=ID).batched(50)
    if has_function:
        dataset = dataset.map(lambda batch: callers.add(threading.current_thread()) or batch)
    loader = wt.Loader(dataset, pin_memory=True, **options)
    assert flat(steps(loader)) == [-number for number in range(400)]
    assert pinners and here not in pinners and loader.epoch == 1
    assert callers == ({here} if has_function and not loader.num_workers else set())


def test_only_workers_need_shared_memory(urls, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("No space left on device")

    for name in "_new_shared", "share_memory_":
        monkeypatch.setattr(torch.UntypedStorage, name, refuse)
    dataset, indexed = wt.TFRecordDataset(urls, features=ID), wt.IndexedDataset(urls)
    indexed.set_epoch(1)
    for items in dataset, indexed, *(wt.Loader(dataset, num_threads=n) for n in (1, 2)):
        assert flat(steps(items)) == list(range(400))
    with pytest.raises(OSError, match="/dev/shm.*num_workers=0"):
        list(wt.Loader(dataset, num_workers=1))


def test_a_pass_is_refused_in_a_process_that_was_forked_during_it(urls):
    batches = iter(wt.Loader(wt.TFRecordDataset(urls, features=ID), num_workers=1))
    next(batches)

    def go_on():
        with pytest.raises(RuntimeError, match="another process"):
            next(batches)
        os._exit(0)

    child = multiprocessing.get_context("fork").Process(target=go_on)
    child.start()
    child.join()
    assert (child.exitcode, len(list(batches))) == (0, 399)
