"""Stored counts never hide what a changed function would give."""

import json
import random
import shutil
import threading
from pathlib import Path

import pytest
import webdataset as wds
from pictures import encode, noise
from shards import ID, flat, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.dataset import counting
from wds_tfrec.dataset.fingerprint import fingerprint
from wds_tfrec.dataset.items import ItemReader
from wds_tfrec.verbs.counted import Counted

SIZES = [300] * 7
PICTURE = encode(noise("uint8", 3))


@pytest.fixture(params=[None, "gzip"])
def paths(request, tmp_path):
    return write_shards(tmp_path / "d", SIZES, request.param)


@pytest.fixture
def counted_shards(monkeypatch):
    """The shards that have been counted."""
    shards, count = [], counting.count_shard
    monkeypatch.setattr(counting, "count_shard", lambda *a: shards.append(a[-1]) or count(*a))
    return shards


@pytest.fixture
def checked_blocks(monkeypatch):
    blocks, check = set(), ItemReader.check

    def noting(reader, shard, numbers):
        blocks.update((shard, number) for number in numbers)
        return check(reader, shard, numbers)

    monkeypatch.setattr(ItemReader, "check", noting)
    return blocks


def among(wanted):
    return lambda sample: int(sample["id"]) in wanted


def with_a_lock(predicate):
    lock = threading.Lock()
    return lambda sample: lock and predicate(sample)


def selected(paths, predicate, **options):
    return wt.TFRecordDataset(paths, features=ID, **options).select(predicate)


def self_counted(dataset):
    return flat(steps(dataset._then(Counted(None))))


def empty_blocks(file):
    shards = enumerate(json.loads(file.read_text())["shards"])
    return {(n, b) for n, shard in shards for b, items in enumerate(shard["items"]) if not items}


@pytest.mark.parametrize("added", [17, 299, 400, 680, 1301, 1799])
def test_one_more_record_in_any_empty_block_is_an_error(paths, tmp_path, added):
    selected(paths, among({0, 700})).counted(tmp_path / "c")
    for _ in range(2):  # a check that failed is not remembered
        with pytest.raises(wt.DataError, match=f"were counted.*Delete {tmp_path}/c "):
            list(selected(paths, among({0, 700, added})).counted(tmp_path / "c"))


def test_an_empty_block_with_damage_is_checked_too(tmp_path):
    paths = write_shards(tmp_path / "d", SIZES)
    content = bytearray(Path(paths[2]).read_bytes())
    content[content.index(b"n700")] ^= 1
    Path(paths[2]).write_bytes(content)
    selected(paths, among({0}), handler=wds.ignore_and_continue).counted(tmp_path / "c")
    with pytest.raises(wt.DataError, match="gives 1 items, and 0 were counted"):
        selected(paths, among({0, 701}), handler=wds.ignore_and_continue).counted(tmp_path / "c")


@pytest.mark.parametrize("is_old", [False, True])
def test_a_file_for_other_functions_is_checked_once_and_kept(
    paths, tmp_path, checked_blocks, is_old
):
    file = tmp_path / "c"

    def checks_all(predicate):
        checked_blocks.clear()
        assert flat(steps(selected(paths, predicate).counted(file))) == [0, 700]
        return empty_blocks(file) <= checked_blocks

    assert not checks_all(among({0, 700})) and not checks_all(among({0, 700}))
    if is_old:
        content = json.loads(file.read_text())
        del content["fingerprint"]
        file.write_text(json.dumps(content))
    stored, predicate = file.read_bytes(), among({0, 700} if is_old else [0, 700])
    assert checks_all(predicate) and not checks_all(predicate)
    assert checks_all(with_a_lock(predicate)) and checks_all(with_a_lock(predicate))
    assert file.read_bytes() == stored


def test_two_functions_without_a_fingerprint_are_not_taken_for_the_same(paths, tmp_path):
    selected(paths, with_a_lock(among({0}))).counted(tmp_path / "c")
    with pytest.raises(wt.DataError, match="and 0 were counted"):
        selected(paths, with_a_lock(among({0, 700}))).counted(tmp_path / "c")


def test_a_check_that_could_not_read_a_shard_is_not_remembered(tmp_path, monkeypatch):
    paths, options = write_shards(tmp_path / "d", SIZES), {"handler": wds.ignore_and_continue}
    selected(paths, among({0}), **options).counted(tmp_path / "c")
    widened = selected(paths, among({0, 700}), **options)

    def fail(*arguments, **options):
        raise OSError("The disk is away.")

    with monkeypatch.context() as patch:
        patch.setattr("wds_tfrec.storage.Storage.open", fail)
        widened.counted(tmp_path / "c")
    with pytest.raises(wt.DataError, match="and 0 were counted"):
        widened.counted(tmp_path / "c")


def test_the_cache_serves_only_the_same_function(paths, counted_shards):
    for wanted, times in ({0}, 1), ({0}, 1), ({0, 700}, 2), ({0}, 2):
        assert self_counted(selected(paths, among(wanted))) == sorted(wanted)
        assert len(counted_shards) == times * len(paths)


def test_the_cache_never_serves_a_function_without_a_fingerprint(paths, counted_shards):
    predicate = with_a_lock(among({0, 700}))
    assert fingerprint(predicate) is None
    for times in 1, 2:
        assert self_counted(selected(paths, predicate)) == [0, 700]
        assert len(counted_shards) == times * len(paths)


def test_the_cache_tells_apart_all_else_that_decides_a_count(tmp_path):
    [path] = write_shards(tmp_path / "d", [500])
    content = bytearray(Path(path).read_bytes())
    content[content.index(b"n300") + 1] ^= 1
    Path(path).write_bytes(content)

    def kept(default=0, **options):
        features = ID | {"absent": wt.Feature("int64", default=default)}
        data = wt.TFRecordDataset(
            path, features=features, handler=wds.ignore_and_continue, **options
        )
        return self_counted(data.select(lambda s: s["id"] in (0, 300 + s["absent"])))

    assert [kept(), kept(verify=False), kept(default=-200)] == [[0], [0, 300], [0, 100]]


@pytest.mark.parametrize(
    "build",
    [
        lambda data: data.pack({"id": 8}),
        lambda data: data.pad_to({"id": 2}).rename(ids="id").pack({"ids": 8}),
        lambda data: data.decode({"picture": wt.Image(8)}).frames({"id": [0]}),
        lambda data: data.decode().map_dict(id=abs).to_tuple("id").map_tuple(abs),
    ],
)
def test_our_own_verbs_have_a_fingerprint_that_use_does_not_change(tmp_path, build, counted_shards):
    paths = write_shards(tmp_path / "d", [50])
    features = {"id": wt.Feature("int64", (-1,)), "picture": wt.Feature("bytes", default=PICTURE)}
    for _ in range(2):
        assert len(build(wt.TFRecordDataset(paths, features=features))._then(Counted(None)))
    assert counted_shards == [0]


@pytest.mark.parametrize("wrap", [lambda predicate: predicate, with_a_lock])
def test_a_filter_that_draws_by_chance_is_told_to_use_with_epoch(paths, wrap):
    draws = random.Random(0)
    with pytest.raises(wt.DataError, match="draws by chance.*with_epoch"):
        self_counted(selected(paths, wrap(lambda sample: draws.random() < 0.5)))


def test_a_function_that_reads_a_changed_file_is_told_what_to_delete(paths, tmp_path):
    limit = tmp_path / "limit"
    dataset = selected(paths, lambda sample: sample["id"] < int(limit.read_text()))
    limit.write_text("10")
    assert len(self_counted(dataset)) == 10
    limit.write_text("12")
    with pytest.raises(wt.DataError, match="reads a file that has changed") as caught:
        self_counted(dataset)
    shutil.rmtree(str(caught.value).rpartition("delete ")[2].removesuffix("."))
    assert len(self_counted(dataset)) == 12
