"""Threads change where the work is done, and nothing else."""

import copy
import gc
import multiprocessing
import os
import threading
import time
from itertools import islice

import PIL.Image
import pytest
import torch
import webdataset as wds
from processes import eventually
from servers import HttpServer
from shards import ID, flat, plain, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.dataset.run import Run
from wds_tfrec.loader.background import Background
from wds_tfrec.stages.sizes import nbytes_of


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("wds_tfrec")]


@pytest.fixture
def passes(monkeypatch):
    """The epoch and the thread of each pass that is begun."""
    begun, iterate = [], Run.__iter__

    def noted(run):
        begun.append((run.schedule.state.epoch, threading.current_thread()))
        yield from iterate(run)

    monkeypatch.setattr(Run, "__iter__", noted)
    return begun


@pytest.fixture
def time_to_spare(monkeypatch):
    monkeypatch.setattr(Background, "has_time_to_spare", True)


def outcome(dataset, threads):
    loader, seen = wt.Loader(dataset, num_threads=threads), []
    try:
        for _ in range(2):
            seen += [(plain(batch), loader.state_dict()) for batch in loader]
    except wt.DataError as error:
        seen.append(str(error))
    return seen


@pytest.mark.usefixtures("time_to_spare")
@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_output_states_and_errors_are_the_same_with_any_threads(tmp_path, compression, is_damaged):
    paths = write_shards(tmp_path, [1500] * 3, compression)
    if is_damaged:
        with wt.TFRecordWriter(paths[1], compression=compression) as writer:
            for number in range(1500):
                writer.write({"id": [1, 2] if number == 777 else number})
    source = wt.TFRecordDataset(paths, features=ID)
    for dataset in (source.shuffle(999), wt.mix([source, source], [2, 1]).shuffle(999)):
        alone = outcome(dataset.batched(200), 1)
        assert isinstance(alone[-1], str) == is_damaged
        assert alone == outcome(dataset.batched(200), 2) == outcome(dataset.batched(200), 7)


def kinds(value):
    if isinstance(value, dict):
        return {key: kinds(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [kinds(each) for each in value]
    return getattr(value, "dtype", None), type(value).__name__


_PICTURE = {"picture": wt.Image(4, missing="zeros", return_box=True)}
_SHAPES_OF_CHAINS = {
    "samples": lambda data: data,
    "tuples": lambda data: data.to_tuple("id", "tokens"),
    "lists": lambda data: data.listed(2),
    "padded": lambda data: data.pad_to({"tokens": 5}).batched(4, pad=True),
    "unbatched": lambda data: data.batched(2).unbatched(),
    "rows": lambda data: data.pack({"tokens": 8}),
    "frames": lambda data: data.frames({"tokens": [-1, 0]}),
    "mixed": lambda data: wt.mix([data, data]),
    "mixed batches": lambda data: wt.mix([data, data]).batched(2),
    "decoded": lambda data: data.decode(_PICTURE),
    "decoded late": lambda data: data.batched(2).decode(_PICTURE),
    "padded late": lambda data: data.batched(2).unbatched().pad_to({"tokens": 5}),
}


@pytest.mark.parametrize("shape", _SHAPES_OF_CHAINS)
def test_numbers_arrive_as_tensors_wherever_the_work_is_done(tmp_path, shape):
    with wt.TFRecordWriter(tmp_path / "data") as writer:
        for number in range(6):
            writer.write({"id": number, "tokens": [1, 2, 3], "picture": b""})
    features = {**ID, "tokens": wt.Feature("int64", (-1,)), "picture": wt.Feature("bytes")}
    dataset = _SHAPES_OF_CHAINS[shape](wt.TFRecordDataset(tmp_path / "data", features=features))
    for options in {"num_workers": 1}, {"num_threads": 1}, {"num_threads": 2}:
        found = str(kinds(next(iter(wt.Loader(dataset, **options)))))
        assert "torch.int64" in found and "dtype(" not in found, options


def test_only_a_chain_with_no_code_of_the_users_leaves_the_training_thread(tmp_path, passes):
    paths = write_shards(tmp_path, [50])
    data, here = wt.TFRecordDataset(paths, features=ID), threading.current_thread()
    leaving = [data.batched(5), wt.TFRecordDataset(paths, handler=wds.warn_and_continue)]
    staying = [
        data.batched(5).map(dict),
        data.flat_map(lambda sample: [sample]).counted(tmp_path / "counts"),
        wt.mix([data, data.map(dict)]),
        wt.TFRecordDataset(paths, handler=lambda error: True),
        data.rename(n="id", handler=lambda error: True),
    ]
    for dataset in leaving + staying:
        list(wt.Loader(dataset, num_threads=2))
    on_this_thread = [thread is here for epoch, thread in passes if not epoch]
    assert on_this_thread == [False] * len(leaving) + [True] * len(staying)


def test_a_counted_function_stays_on_the_training_thread_while_others_read(tmp_path):
    data, callers = wt.TFRecordDataset(write_shards(tmp_path / "d", [900] * 2), features=ID), set()
    noted = data.map(lambda sample: callers.add(threading.current_thread()) or sample)
    loader = wt.Loader(noted.counted(tmp_path / "counts").shuffle(200), num_threads=4)
    assert sorted(flat(steps(loader))) == list(range(1800))
    assert callers == {threading.current_thread()}


@pytest.mark.usefixtures("time_to_spare")
def test_the_next_epoch_starts_early_and_is_given_up_if_another_is_wanted(tmp_path, passes):
    data = wt.TFRecordDataset(write_shards(tmp_path, [100]), features=ID).shuffle(30)
    expected = wt.Loader(data, batch_size=10, num_threads=1)
    expected = [steps(expected) for _ in range(4)]
    passes.clear()
    data.set_epoch(0)
    loader = wt.Loader(data, batch_size=10, num_threads=2)
    assert steps(loader) == expected[0]
    eventually(lambda: [epoch for epoch, _ in passes] == [0, 1])
    assert steps(loader) == expected[1]
    eventually(lambda: len(passes) == 3)
    loader.set_epoch(3)
    assert steps(loader) == expected[3]
    eventually(lambda: [epoch for epoch, _ in passes] == [0, 1, 2, 3, 4])
    del loader
    gc.collect()
    eventually(lambda: not our_threads())


@pytest.mark.usefixtures("time_to_spare")
@pytest.mark.parametrize("budget, epochs", [(None, [0]), (2e6, [0, 1])])
def test_at_most_a_tenth_of_an_epoch_is_fetched_early(tmp_path, passes, budget, epochs):
    for shard in range(16):
        with wt.TFRecordWriter(tmp_path / f"{shard:02}") as writer:
            for number in range(250):
                writer.write({"id": number, "filling": bytes(10_000)})
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    with HttpServer(tmp_path) as server:
        data = wt.TFRecordDataset(server.url + "/{00..15}", features=ID, counts=[250] * 16)
        loader = wt.Loader(data.batched(20), num_threads=2, prefetch_bytes=budget)
        assert len(list(loader)) == 200
        time.sleep(0.5)
        assert [epoch for epoch, _ in passes] == epochs
        assert size <= server.bytes_served <= 1.1 * size


@pytest.mark.usefixtures("time_to_spare")
def test_a_command_is_not_run_early(tmp_path, passes):
    [path] = write_shards(tmp_path, [10])
    assert len(list(wt.Loader(wt.TFRecordDataset(f"pipe:cat {path}"), num_threads=2))) == 10
    assert len(passes) == 1


@pytest.mark.usefixtures("time_to_spare")
def test_an_early_start_is_given_up_if_a_shard_is_rewritten(tmp_path):
    data = wt.TFRecordDataset(write_shards(tmp_path, [50]), features=ID)
    loader = wt.Loader(data.batched(10), num_threads=2)
    assert flat(steps(loader)) == list(range(50))
    eventually(lambda: loader._in_process._early["background"]._ready)
    write_shards(tmp_path, [50], first=60)
    assert flat(steps(loader)) == list(range(60, 110))


@pytest.mark.usefixtures("time_to_spare")
def test_a_copy_and_a_forked_child_begin_their_own_pass_after_an_early_start(tmp_path):
    loader = wt.Loader(wt.TFRecordDataset(write_shards(tmp_path, [50]), features=ID), num_threads=2)
    expected = steps(loader)
    assert steps(copy.deepcopy(loader)) == expected
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: os._exit(steps(loader) != expected))
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("form", [dict, lambda **row: tuple(row.values()), lambda **row: [row]])
def test_bytes_are_weighed_wherever_they_stand(form):
    blobs, picture = [bytes(n) for n in range(64)], PIL.Image.new("RGB", (10, 10))
    assert nbytes_of(form(blobs=blobs, ids=torch.zeros(64), picture=picture)) == 2016 + 256 + 400


def test_a_pass_that_is_left_on_a_stalled_source_ends_its_threads(tmp_path):
    # More than parsing takes ahead, and less than the queue does.
    [path] = write_shards(tmp_path, [900])
    data = wt.TFRecordDataset(f"pipe:cat {path}; sleep 300", features=ID).batched(10)
    batches = iter(wt.Loader(data, num_threads=2))
    assert flat(steps(islice(batches, 3))) == list(range(30))
    time.sleep(0.2)
    del batches
    gc.collect()
    eventually(lambda: not our_threads())
