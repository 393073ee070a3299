"""A shard is replaced, and no one process reads both of its versions."""

import os
import pickle
from itertools import islice

import pytest
from processes import eventually
from servers import HttpServer
from shards import ID, flat, steps
from torch.utils.data import DataLoader

import wds_tfrec as wt
from wds_tfrec.backends.shared_versions import TABLE
from wds_tfrec.cli import main
from wds_tfrec.errors import CountError, StaleError
from wds_tfrec.plan.state import State
from wds_tfrec.plan.steps import Layout

NUMBERS = range(1000, 4000)  # of one length, so that no offset changes
CHANGED = "changed while it was being read"


def write(path, numbers=NUMBERS, compression=None):
    with wt.TFRecordWriter(path.with_name("new"), compression=compression) as writer:
        for number in numbers:
            writer.write({"id": number, "blob": bytes(200)})
    os.utime(path.with_name("new"), (1, numbers[0]))
    os.replace(path.with_name("new"), path)


@pytest.fixture
def server(tmp_path):
    with HttpServer(tmp_path) as server:
        yield server


@pytest.fixture(params=["local", "remote"])
def folder(request, tmp_path, server):
    return server.url if request.param == "remote" else str(tmp_path)


LOADERS = {
    "no workers": wt.Loader,
    "forked": lambda data: wt.Loader(data, num_workers=2),
    "stock": lambda data: DataLoader(data, batch_size=None, num_workers=2),
}


def assert_short_epochs_stop(path, url, make_loader):
    write(path)
    loader = make_loader(
        wt.TFRecordDataset(url, features=ID).shuffle(100).batched(50).with_epoch(4)
    )
    assert len(steps(loader)) == 4
    write(path, NUMBERS[::-1])
    with pytest.raises(StaleError, match=CHANGED):
        steps(loader)


@pytest.mark.parametrize("loader", LOADERS)
def test_short_epochs_do_not_go_on_in_another_version(tmp_path, folder, loader):
    assert_short_epochs_stop(tmp_path / "a", f"{folder}/a", LOADERS[loader])
    anew = wt.TFRecordDataset(f"{folder}/a", features=ID).shuffle(100).batched(50).with_epoch(4)
    assert len(steps(LOADERS[loader](anew))) == 4


def test_spawned_workers_share_what_they_have_seen(tmp_path):
    def spawning(data):
        return wt.Loader(data, num_workers=1, multiprocessing_context="spawn")

    assert_short_epochs_stop(tmp_path / "a", tmp_path / "a", spawning)


def test_a_worker_does_not_start_on_another_version_than_its_neighbour(tmp_path, folder):
    write(tmp_path / "a")
    data = wt.TFRecordDataset(f"{folder}/a", features=ID, counts=[3000]).batched(50)
    assert len(list(data._run(Layout(0, 1, 0, 2), State()))) == 30
    write(tmp_path / "a", NUMBERS[::-1])
    with pytest.raises(StaleError, match=CHANGED):
        list(data._run(Layout(0, 1, 1, 2), State()))


def test_the_next_whole_pass_may_have_another_version(tmp_path, folder):
    write(tmp_path / "a")
    data = wt.TFRecordDataset(f"{folder}/a", features=ID, counts=[3000])
    loader = wt.Loader(data.batched(50), num_workers=2)
    for numbers in NUMBERS, range(5000, 8000):
        write(tmp_path / "a", numbers)
        assert sorted(flat(steps(loader))) == list(numbers)


def test_a_rank_notices_a_change_to_the_shard_that_its_neighbour_began_with(
    tmp_path, server, folder
):
    """The first rank ends in the last of 21 shards, and the second has its other half."""
    for number in range(41):
        write(tmp_path / str(number), NUMBERS[:300])
    options = {"counts": [300] * 41, "rank": 0, "world_size": 2}
    data = wt.TFRecordDataset(folder + "/{0..40}", features=ID, **options)
    batches = iter(wt.Loader(data.batched(50), num_threads=1, prefetch_bytes=1e4))
    assert len(list(islice(batches, 2))) == 2
    if folder == server.url:
        eventually(lambda: any(request.path == "/20" and request.sent for request in server.log))
    write(tmp_path / "20", NUMBERS[:300][::-1])
    with pytest.raises(StaleError, match=f"20: the shard {CHANGED}"):
        list(batches)


def test_keys_that_share_a_slot_feign_no_change():
    assert all(TABLE.agrees(("many", key), key) for key in range(50_000))
    assert sum(not TABLE.agrees(("many", key), -1) for key in range(49_900, 50_000)) > 90


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_indexed_dataset_keeps_to_the_version_that_it_walked(tmp_path, folder, compression):
    write(tmp_path / "a", compression=compression)
    data = wt.IndexedDataset(f"{folder}/a", features=ID)
    assert pickle.loads(pickle.dumps(data))[5]["id"] == 1005
    write(tmp_path / "a", NUMBERS[::-1], compression)
    for index in 5, -1:
        with pytest.raises(StaleError, match=CHANGED):
            data[index]


def test_the_workers_of_an_indexed_dataset_keep_to_one_version(tmp_path, folder):
    write(tmp_path / "a")
    assert not main(["index", str(tmp_path / "a"), "--every-record", "-o", f"{tmp_path}/a.json"])
    data = wt.IndexedDataset(f"{folder}/a.json", features=ID)
    loader = DataLoader(data, sampler=[5, 2999], num_workers=1)
    assert steps(loader) == [[1005], [3999]]
    write(tmp_path / "a", NUMBERS[::-1])
    with pytest.raises(StaleError, match=CHANGED):
        steps(loader)


@pytest.mark.parametrize("counted", [0, 2999])
def test_an_indexed_dataset_holds_its_walk_against_the_manifest(tmp_path, counted):
    write(tmp_path / "b")
    with wt.TFRecordWriter(tmp_path / "a") as writer:
        for number in NUMBERS[:counted]:
            writer.write({"id": number})
    assert not main(["index", f"{tmp_path}/[ab]", "-o", f"{tmp_path}/a.json"])
    write(tmp_path / "a")
    with pytest.raises(CountError, match=f"3000 records, but its count is {counted}"):
        wt.IndexedDataset(tmp_path / "a.json")
