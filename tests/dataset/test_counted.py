"""Counted items are as exact as records."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import webdataset as wds
from legs import run_leg, run_legs
from servers import HttpServer, gcs_bucket, s3_bucket
from shards import ID, assert_resumes_everywhere, flat, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.engine.blocks import BlockReader

pytestmark = pytest.mark.usefixtures("no_other_warnings")
SIZES = [300, 0, 3, 197]
ITEMS = [number * 10 + part for number in range(500) for part in range(number % 4)]
TOKENS = {"ids": wt.Feature("int32", (-1,))}


def parts(sample):
    return [{"id": sample["id"] * 10 + part} for part in range(sample["id"] % 4)]


def write_documents(folder, compression=None, documents=(900, 0, 700), first=1):
    """Every token is another number. Returns the paths, and the number of tokens."""
    folder.mkdir(exist_ok=True)
    rng, paths, token = np.random.default_rng(0), [], first
    for shard, count in enumerate(documents):
        paths.append(str(folder / f"documents-{shard}"))
        with wt.TFRecordWriter(paths[-1], compression=compression) as writer:
            for length in rng.integers(1, 33, count).tolist():
                writer.write({"ids": np.arange(token, token + length)})
                token += length
    return paths, token - first


def tokens_of(batches):
    real = [
        batch["ids"][batch["__mask__"]] if "__mask__" in batch else batch["ids"]
        for batch in batches
    ]
    found = np.concatenate([ids.numpy().ravel() for ids in real])
    return np.sort(found[found > 0])


@pytest.fixture(params=[None, "gzip"])
def compression(request):
    return request.param


@pytest.fixture
def counted(tmp_path, compression):
    paths = write_shards(tmp_path / "d", SIZES, compression)

    def make(function=parts, **options):
        dataset = wt.TFRecordDataset(paths, features=ID, **options)
        return dataset.flat_map(function).counted(tmp_path / "counts")

    return make


@pytest.mark.parametrize("shuffle", [0, 10, 300])
def test_each_item_comes_once_over_changing_layouts(counted, shuffle):
    def make(**options):
        return counted(**options).shuffle(shuffle).batched(8, pad=True)

    assert sorted(flat(steps(run_legs(make, [(4, 5), (3, 9), (5, None)])[0]))) == ITEMS
    assert len(make(rank=0, world_size=8)) == len(run_leg(make, 8)[0][0]) == 12
    assert_resumes_everywhere(lambda: wt.Loader(make(rank=2, world_size=7)))
    report = wt.check_uniqueness(wt.Loader(make()))
    assert (report.ok, report.missing, report.unique) == (True, 0, len(ITEMS))


def test_unshuffled_items_come_as_they_would_without_counts(counted):
    assert flat(steps(counted())) == ITEMS
    assert [sample["__key__"] for sample in counted()][:3] == ["0:1:0", "0:2:0", "0:2:1"]


@pytest.mark.parametrize("split", [False, True])
def test_each_token_comes_once_over_changing_layouts(tmp_path, compression, split):
    paths, tokens = write_documents(tmp_path, compression)

    def make(**options):
        data = wt.TFRecordDataset(paths, features=TOKENS, **options)
        return data.pack({"ids": 32}, split=split).shuffle(200).batched(8, pad=True)

    batches, _ = run_legs(make, [(4, 5), (3, 9), (5, None)])
    assert tokens_of(batches).tolist() == list(range(1, tokens + 1))
    assert "fast path: yes" in repr(make())
    loader = wt.Loader(make(), num_threads=3)
    rows = sum(int(batch["__mask__"].sum()) for batch in loader)
    assert loader.stats()["token_share"] == tokens / (rows * 32) > 0.97


def test_pack_follows_a_tokeniser_and_a_fold(tmp_path):
    paths = write_shards(tmp_path / "d", SIZES)

    def make(**options):
        rest, _ = wt.TFRecordDataset(paths, **options).fold(0, of=5)
        tokenised = rest.map(lambda s: {"ids": np.full(len(s["name"]), s["id"] + 1)})
        return tokenised.pack({"ids": 9}).counted(tmp_path / "c").shuffle(50).batched(4, pad=True)

    rest = flat(steps(wt.TFRecordDataset(paths).fold(0, of=5)[0]))
    found = Counter(tokens_of(run_legs(make, [(2, 3), (3, None)])[0]).tolist())
    assert found == {number + 1: len(f"n{number}") for number in rest}


def test_a_counted_select_is_exact(tmp_path):
    paths = write_shards(tmp_path / "d", SIZES)

    def make(**options):
        data = wt.TFRecordDataset(paths, features=ID, **options).select(lambda s: s["id"] % 5)
        return data.counted(tmp_path / "c").shuffle(50).batched(10)

    seen = flat(steps(run_legs(make, [(8, 2), (3, None)])[0]))
    assert sorted(seen) == [number for number in range(500) if number % 5]


def test_short_epochs_of_items_continue(counted):
    loader = wt.Loader(counted().shuffle(100).batched(25).with_epoch(10))
    assert Counter(flat([steps(loader) for _ in range(6)])) == dict.fromkeys(ITEMS, 2)


def test_a_resume_does_not_run_the_function_on_what_went_before(tmp_path):
    calls, paths = [], write_shards(tmp_path / "d", [2000, 2000])

    def make(**options):
        data = wt.TFRecordDataset(paths, features=ID, **options)
        items = data.flat_map(lambda sample: calls.append(1) or parts(sample))
        return items.counted(tmp_path / "c").shuffle(200).batched(100)

    _, state = run_leg(make, 1, steps=58)
    calls.clear()
    assert len(run_leg(make, 1, state)[0][0]) == 2 and len(calls) < 500


def test_a_changed_function_is_an_error_that_names_the_file(counted, tmp_path):
    counted()
    with pytest.raises(wt.DataError, match=f"were counted.*Delete.*{tmp_path}/counts"):
        counted(lambda sample: [sample])
    # One that the blocks at the start don't show fails at its block, past any handler.
    sly = counted(lambda s: parts(s)[int(s["id"] == 123) :], handler=wds.ignore_and_continue)
    with pytest.raises(wt.DataError, match="were counted"):
        list(sly)


def test_counts_for_something_else_are_refused_and_kept(counted, tmp_path):
    counted()
    path, stored = tmp_path / "counts", (tmp_path / "counts").read_bytes()
    paths = sorted(map(str, (tmp_path / "d").iterdir()))
    others = {
        "for the verbs": wt.TFRecordDataset(paths).select(bool).flat_map(parts),
        "for 4 shards": wt.TFRecordDataset(paths[1:]).flat_map(parts),
        "another slice": wt.TFRecordDataset(paths).slice(9).flat_map(parts),
        "other data": wt.TFRecordDataset(write_shards(tmp_path / "e", [9] * 4)).flat_map(parts),
    }
    for words, dataset in others.items():
        with pytest.raises(ValueError, match=f"{words}.*Delete it"):
            dataset.counted(path)
    with pytest.raises(ValueError, match="can't be read as JSON"):
        others["other data"].counted(paths[0])
    assert path.read_bytes() == stored
    content = json.loads(stored)
    for change, words in [({"version": 3}, "version 3"), ({"shards": [{}]}, "damaged")]:
        path.write_text(json.dumps(content | change))
        with pytest.raises(ValueError, match=words):
            counted()


def test_a_stored_file_of_counts_keeps_its_meaning(data, tmp_path, monkeypatch):
    monkeypatch.chdir(data / "formats")
    stored = json.loads(Path("items-1.json").read_text())
    items = wt.TFRecordDataset("plain/part-*", features=ID).flat_map(parts)
    assert flat(steps(items.counted("item-counts-1.json"))) == sorted(stored)
    items.counted(tmp_path / "fresh")
    fresh = json.loads((tmp_path / "fresh").read_text())
    assert all(shard.pop("version") for shard in fresh["shards"])
    assert fresh.pop("fingerprint") and fresh == json.loads(Path("item-counts-1.json").read_text())


def test_counts_taken_on_a_disk_serve_shards_on_a_server(counted, tmp_path):
    counted()
    shutil.copy(tmp_path / "counts", tmp_path / "d")
    with HttpServer(tmp_path / "d") as server:
        urls = [f"{server.url}/part-{shard:03d}.tfrecord" for shard in range(4)]

        def make(name="counts", **options):
            items = wt.TFRecordDataset(urls, features=ID, **options).flat_map(parts)
            return items.counted(f"{server.url}/{name}").shuffle(99).batched(8, pad=True)

        assert sorted(flat(steps(run_legs(make, [(2, 9), (3, None)])[0]))) == ITEMS
        with pytest.raises(FileNotFoundError, match="none can be written"):
            make("absent")


@pytest.mark.parametrize("start", [gcs_bucket, s3_bucket])
def test_counts_are_written_to_a_bucket(tmp_path, start):
    write_shards(tmp_path / "d", SIZES)
    with start() as bucket:
        folder, calls = bucket.upload(tmp_path / "d", "d"), []
        options = {"features": ID, "storage_options": bucket.storage_options}
        data = wt.TFRecordDataset(f"{folder}/part-*", **options)
        items = data.flat_map(lambda sample: calls.append(1) or parts(sample))
        assert len(items.counted(f"{folder}/counts")) == len(ITEMS)
        calls.clear()
        again = items.counted(f"{folder}/counts")
        assert 0 < len(calls) < 200 and sorted(flat(steps(again.shuffle(99)))) == ITEMS


def test_processes_count_the_same_blocks(counted, tmp_path, monkeypatch):
    counted()
    alone = json.loads((tmp_path / "counts").read_text())["shards"]
    os.remove(tmp_path / "counts")
    monkeypatch.setattr("wds_tfrec.dataset.counting._WORTH_PROCESSES", 0)
    monkeypatch.setattr("wds_tfrec.dataset.counting.cores_of_a_rank", lambda: 2)
    here = os.getpid()
    counted(lambda sample: parts(sample) if os.getpid() != here else 1 / 0)
    assert json.loads((tmp_path / "counts").read_text())["shards"] == alone


def test_damage_that_was_counted_costs_its_record_and_new_damage_its_block(tmp_path):
    [path] = write_shards(tmp_path / "d", [500])

    def damage(name):
        content = bytearray(Path(path).read_bytes())
        content[content.index(name)] ^= 1
        Path(path).write_bytes(content)

    def make(**options):
        data = wt.TFRecordDataset(path, features=ID, **options).flat_map(parts)
        return wt.Loader(data.counted(tmp_path / "c").shuffle(99))

    damage(b"n123")
    with pytest.raises(wt.DataError, match="record 123"):
        make()
    loader = make(handler=wds.ignore_and_continue)
    assert sorted(flat(steps(loader))) == [item for item in ITEMS if item // 10 != 123]
    assert loader.stats()["skips"] >= 1
    damage(b"n323")
    seen = flat(steps(loader))
    assert len(set(seen)) == len(seen) == len(ITEMS) - 3 - loader.stats()["lost"] > 600


def test_pack_counts_again_when_its_shards_change(tmp_path):
    for documents in ([50], [90]):
        paths, tokens = write_documents(tmp_path, documents=documents)
        rows = wt.TFRecordDataset(paths, features=TOKENS).pack({"ids": 32}, split=True)
        assert len(rows) == -(-tokens // 32)


def test_items_without_counts_on_several_ranks_name_the_cure(tmp_path):
    data = wt.TFRecordDataset(write_shards(tmp_path, [9]), rank=0, world_size=2)
    with pytest.raises(ValueError, match=r"\.counted\(path\)"):
        list(data.flat_map(parts))
    with pytest.raises(ValueError, match="batched can't be"):
        data.batched(2).counted(tmp_path / "c")


def test_an_item_that_comes_again_has_not_been_changed_by_a_later_map(tmp_path):
    def scaled(sample):
        sample["id"] = sample["id"] + 1000
        return sample

    data = wt.TFRecordDataset(write_shards(tmp_path / "d", [9]), features=ID, rank=0, world_size=2)
    items = data.flat_map(parts).counted(tmp_path / "c").map(scaled).with_epoch(40)
    assert set(flat(steps(items))) <= {item + 1000 for item in ITEMS}


def test_a_filter_that_was_widened_is_found_in_the_blocks_that_it_had_emptied(
    tmp_path, compression
):
    data = wt.TFRecordDataset(write_shards(tmp_path / "d", [200] * 4, compression), features=ID)
    data.select(lambda sample: sample["id"] < 200).counted(tmp_path / "c")
    with pytest.raises(wt.DataError, match="and 0 were counted"):
        data.select(lambda sample: sample["id"] < 800).counted(tmp_path / "c")


def test_max_bytes_bounds_the_records_that_are_read_ahead_for_a_function(tmp_path, monkeypatch):
    with wt.TFRecordWriter(tmp_path / "data") as writer:
        for number in range(4000):
            writer.write({"id": number, "unused": bytes(2000)})
    begun, begun_at_call, start = [], [], BlockReader.job
    data = wt.TFRecordDataset(tmp_path / "data", features={"id": wt.Feature("int64", (-1,))})
    data = data.map(lambda sample: begun_at_call.append(len(begun)) or sample)
    rows = data.pack({"id": 1}).counted(tmp_path / "counts").shuffle(64, max_bytes=100_000)
    begun_at_call.clear()
    monkeypatch.setattr(BlockReader, "job", lambda *a, **k: begun.append(1) or start(*a, **k))
    next(iter(wt.Loader(rows, num_threads=8)))
    assert 1 <= begun_at_call[0] <= 2  # each block is over max_bytes, though its rows are not


def test_the_time_of_a_counted_function_is_booked_under_its_name(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("wds_tfrec.stages.tally.perf_counter", lambda: clock[0])

    def slow(sample):
        clock[0] += 1
        return [sample]

    data = wt.TFRecordDataset(write_shards(tmp_path / "d", [100]), features=ID)
    list(loader := wt.Loader(data.flat_map(slow).counted(tmp_path / "c").batched(10)))
    assert +Counter(loader.stats()["stage_seconds"]) == {"flat_map": 100}


def test_a_remote_shard_that_was_empty_when_it_was_counted_is_checked(tmp_path):
    write_shards(tmp_path, [9, 0])
    with HttpServer(tmp_path) as server:
        data = wt.TFRecordDataset(server.url + "/part-00{0..1}.tfrecord", features=ID)
        items = data.flat_map(parts)
        items.counted(tmp_path / "c")
        write_shards(tmp_path, [9, 5])
        with pytest.raises(wt.DataError, match=r"part-001.*has records, and had none"):
            items.counted(tmp_path / "c")
