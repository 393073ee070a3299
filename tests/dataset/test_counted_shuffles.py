"""Counted items are shuffled as the chain is written."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset as wds
from legs import run_leg, run_legs
from servers import HttpServer
from shards import ID, assert_resumes_everywhere, flat, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main
from wds_tfrec.verbs.counted import Counted

pytestmark = pytest.mark.usefixtures("no_other_warnings")
TOKENS = {"ids": wt.Feature("int32", (-1,))}
TOPICS, EACH = 40, 200
LENGTHS = np.random.default_rng(0).integers(8, 56, TOPICS * EACH)
ALL_TOKENS = np.repeat(np.arange(1, len(LENGTHS) + 1), LENGTHS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Of documents that are sorted by topic, one topic to a shard. Each token is its document."""
    folder = tmp_path_factory.mktemp("documents")
    for name, compression in ("plain", None), ("gzip", "gzip"):
        options = {"maxcount": EACH, "compression": compression}
        with wt.ShardWriter(f"{folder}/{name}-%02d", **options) as writer:
            for number, length in enumerate(LENGTHS):
                writer.write({"ids": np.full(length, number + 1)})
        assert main(["index", *writer.paths, "-o", f"{folder}/{name}.json"]) == 0
    with HttpServer(folder) as server:
        yield server


def documents(server, where="disk/plain-{00..39}", **options):
    urls = where.replace("disk", str(server.folder)).replace("store", server.url)
    return wt.TFRecordDataset(urls, features=TOKENS, **options)


def tokens_of(batches):
    found = np.concatenate([batch["ids"][batch["__mask__"]].numpy().ravel() for batch in batches])
    return np.sort(found[found > 0])


def topics_in_a_row(batches):
    rows = [row.numpy() for batch in batches for row in batch["ids"]]
    return np.mean([len(np.unique((row[row > 0] - 1) // EACH)) for row in rows])


def rows_of(dataset):
    return sorted(row["ids"].tolist() for row in dataset)


@pytest.mark.parametrize(
    ("where", "has_map"),
    [
        ("disk/plain-{00..39}", False),
        ("disk/plain-{00..39}", True),
        ("disk/gzip-{00..39}", False),
        ("store/plain.json", True),
        ("store/gzip.json", False),
        ("store/plain-{00..39}", False),
    ],
)
def test_a_shuffle_before_pack_makes_rows_of_documents_from_all_over(
    server, tmp_path, where, has_map
):
    def make(**options):
        data = documents(server, where, **options).shuffle(2000)
        rows = (data.map(dict) if has_map else data).pack({"ids": 512}, split=True)
        return (rows.counted(tmp_path / "c") if has_map or "store" in where else rows).batched(
            8, pad=True
        )

    batches, _ = run_legs(make, [(3, 5), (2, None)])
    assert np.array_equal(tokens_of(batches), ALL_TOKENS)
    # Neighbours give 1.1, and a full shuffle 14.
    assert topics_in_a_row(batches) > (8 if "gzip" in where else 12)


def test_scattered_rows_resume_and_keep_to_their_subset(server, monkeypatch):
    monkeypatch.setattr("wds_tfrec.index.scattering._PART_BYTES", 1)
    monkeypatch.setattr("wds_tfrec.index.scattering._PLACES", 2)
    rest, _ = documents(server).slice(333, 2500).fold(1, of=3)
    rows = rest.shuffle(100).pack({"ids": 64}).batched(32, pad=True)
    members = np.sort(np.concatenate([sample["ids"] for sample in rest]))
    assert np.array_equal(tokens_of(list(rows)), members)
    assert_resumes_everywhere(lambda: wt.Loader(rows), only=lambda steps: range(0, steps, 9))


def test_the_seed_decides_the_rows_unless_a_file_holds_them(server, tmp_path):
    def rows(seed):
        return documents(server, seed=seed).slice(900).shuffle(99).pack({"ids": 64})

    assert rows_of(rows(1)) == rows_of(rows(1)) != rows_of(rows(2))
    assert rows_of(rows(1).counted(tmp_path / "c")) == rows_of(rows(2).counted(tmp_path / "c"))


def test_a_source_has_the_same_rows_in_a_mix(server):
    first, second = (documents(server).slice(n, n + 500) for n in (0, 4000))
    sources = [each.shuffle(99).pack({"ids": 64}) for each in (first, second)]
    assert rows_of(wt.mix(sources).shuffle(50)) == sorted(rows_of(sources[0]) + rows_of(sources[1]))


def test_a_file_keeps_its_rows_whatever_the_chain_says_now(server, tmp_path):
    data = documents(server).slice(900)
    in_order, shuffled = (each.pack({"ids": 64}) for each in (data, data.shuffle(99)))
    stored = rows_of(in_order.counted(tmp_path / "neighbours"))
    with pytest.warns(UserWarning, match="rows of stored neighbours.*Delete it"):
        assert rows_of(shuffled.counted(tmp_path / "neighbours")) == stored
    scattered = shuffled.counted(tmp_path / "scattered")
    with pytest.raises(ValueError, match="shuffled before pack, and this chain keeps their order"):
        in_order.counted(tmp_path / "scattered")
    scattered.shard_shuffle = list
    with pytest.raises(ValueError, match="can't be split by shards or by a hook"):
        list(scattered)


def test_shards_that_cannot_seek_give_rows_of_neighbours_and_say_so(server, tmp_path):
    data = wt.TFRecordDataset(f"pipe:cat {server.folder}/plain-00", features=TOKENS)
    with pytest.warns(UserWarning, match="stored neighbours.*a pipe can't seek"):
        rows = data.shuffle(99).pack({"ids": 64}).counted(tmp_path / "c")
    assert np.array_equal(
        tokens_of(list(rows.batched(8, pad=True))), ALL_TOKENS[ALL_TOKENS <= EACH]
    )


def test_a_stored_file_of_scattered_rows_keeps_them(data, monkeypatch):
    monkeypatch.chdir(data / "formats")
    documents = wt.TFRecordDataset("plain/part-*", features={"id": wt.Feature("int64", (-1,))})
    rows = documents.shuffle(10).pack({"id": 4}, value=-1).counted("item-counts-2.json")
    stored = json.loads(Path("rows-2.json").read_text())
    assert sorted(row["id"].tolist() for row in rows) == stored


def test_damage_that_was_counted_costs_a_scattered_block_only_its_document(server, tmp_path):
    paths = [shutil.copy(server.folder / f"plain-0{number}", tmp_path) for number in range(3)]
    content = bytearray(Path(paths[1]).read_bytes())
    content[-6] ^= 1
    Path(paths[1]).write_bytes(content)

    def rows(**options):
        data = wt.TFRecordDataset(paths, features=TOKENS, **options).shuffle(99)
        return data.pack({"ids": 64}).batched(8, pad=True)

    with pytest.raises(wt.DataError, match=f"plain-01, record {EACH - 1}"):
        list(rows())
    found = tokens_of(list(rows(handler=wds.ignore_and_continue)))
    assert np.array_equal(found, ALL_TOKENS[(ALL_TOKENS <= 3 * EACH) & (ALL_TOKENS != 2 * EACH)])


@pytest.mark.parametrize("where", ["disk/gzip-{00..39}", "store/gzip.json", "store/gzip-{00..39}"])
def test_items_of_compressed_shards_are_shuffled_in_blocks(server, tmp_path, where):
    def make(**options):
        rows = documents(server, where, **options).pack({"ids": 128}).counted(tmp_path / "c")
        return rows.shuffle(500).batched(8, pad=True)

    assert "plan: indexed" in repr(dataset := make())
    assert dataset._recipe.catalog.is_given or not dataset._recipe.catalog.indexes  # not by repr
    assert np.array_equal(tokens_of(run_legs(make, [(3, 5), (2, None)])[0]), ALL_TOKENS)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("is_shuffled_first", [False, True])
def test_very_long_documents_are_read_once_and_apart(tmp_path, threads, is_shuffled_first):
    lengths = [400_000 if number % 40 == 39 else 100 for number in range(200)]
    with wt.TFRecordWriter(tmp_path / "a") as writer:
        for number, length in enumerate(lengths):
            writer.write({"ids": np.full(length, number + 1, np.int32).tobytes()})
    features = {"ids": wt.Feature("int32", (-1,), encoding="raw")}
    with HttpServer(tmp_path) as server:
        data = wt.TFRecordDataset(f"{server.url}/a", features=features)
        data = data.shuffle(1000, max_bytes=500_000) if is_shuffled_first else data
        rows = data.pack({"ids": 512}, split=True).counted(tmp_path / "c")
        rows = rows if is_shuffled_first else rows.shuffle(1000, max_bytes=500_000)
        server.log.clear()
        batches = list(wt.Loader(rows.batched(64, pad=True), num_threads=threads))
        assert server.bytes_served < 1.01 * (tmp_path / "a").stat().st_size
    assert np.bincount(tokens_of(batches))[1:].tolist() == lengths
    content = json.loads((tmp_path / "c").read_text())
    [counted] = content.get("parts", content["shards"])
    assert max(counted["items"]) < 1.25 * 400_000 / 512


class Calls:
    """Its count is no part of a function's fingerprint."""

    count = 0

    def __reduce__(self):
        return int, ()


def odd_ones(paths, calls, **options):
    def is_odd(sample):
        calls.count += 1
        return sample["id"] % 2

    return wt.TFRecordDataset(paths, features=ID, **options).select(is_odd)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_the_buffer_after_a_counted_filter_holds_encoded_records(tmp_path, compression):
    paths, calls = write_shards(tmp_path / "d", [3000] * 2, compression), Calls()
    odd_ones(paths, calls).counted(tmp_path / "c")
    dataset = odd_ones(paths, calls).counted(tmp_path / "c").shuffle(10_000).batched(10)
    assert "runs as: read > shuffle(10000) > parse > counted(select)" in repr(dataset)
    calls.count, batches = 0, iter(dataset)
    first = next(batches)
    assert 10 < calls.count < 1000  # the buffer is full, and some blocks have been checked
    assert sorted(flat(steps([first, *batches]))) == list(range(1, 6000, 2))
    assert calls.count < 4000


def test_a_resume_does_not_run_a_counted_filter_over_what_was_delivered(tmp_path):
    paths, calls = write_shards(tmp_path / "d", [12_000]), Calls()

    def make(**options):
        return odd_ones(paths, calls, **options).counted(tmp_path / "c").shuffle(100).batched(10)

    [before], state = run_leg(make, 1, steps=590)
    calls.count = 0
    [rest], _ = run_leg(make, 1, state)
    assert calls.count < 3000
    assert sorted(flat(steps(before + rest))) == list(range(1, 12_000, 2))


def test_a_filter_that_counts_itself_leaves_an_earlier_shuffle_its_records(tmp_path):
    paths, calls = write_shards(tmp_path / "d", [3000]), Calls()

    def decode(sample):
        calls.count += 1
        return {**sample, "draw": torch.randint(1 << 30, ())}

    def make(**options):
        data = wt.TFRecordDataset(paths, features=ID, **options).shuffle(10_000)
        return data.map(decode).select(lambda sample: sample["id"] % 3).batched(100)

    loader = wt.Loader(make(rank=0, world_size=2))
    assert len(loader) == 10
    calls.count = 0
    next(iter(loader))
    assert calls.count < 400
    before, state = run_leg(make, 2, steps=4, workers=1)
    whole, rest = (run_leg(make, 2, saved, workers=1)[0] for saved in (None, state))
    assert [b["draw"].tolist() for b in before[1] + rest[1]] == [
        b["draw"].tolist() for b in whole[1]
    ]
    assert sorted(flat(steps(whole[0] + whole[1]))) == [n for n in range(3000) if n % 3]


@pytest.mark.parametrize("change", ["fingerprint", "kept"])
def test_without_a_list_of_kept_records_that_it_can_trust_the_filter_finds_them(tmp_path, change):
    paths, file = write_shards(tmp_path / "d", [500]), tmp_path / "c"
    odd_ones(paths, Calls()).counted(file)
    content = json.loads(file.read_text())
    if change == "kept":
        del content["shards"][0]["kept"], content["shards"][0]["checks"]  # as once released
        file.write_text(json.dumps(content))
    data = wt.TFRecordDataset(paths, features=ID)
    even = data.select(lambda sample: sample["id"] % 2 == 0)  # whose counts are the same
    dataset = (odd_ones(paths, Calls()) if change == "kept" else even).counted(file)
    assert sorted(flat(steps(dataset.shuffle(99)))) == list(range(change == "kept", 500, 2))


@pytest.mark.parametrize("limit", [400, 9000])
def test_a_filter_that_changes_unseen_is_an_error_after_the_buffer_too(tmp_path, limit):
    paths, hidden = write_shards(tmp_path / "d", [3000]), Calls()
    data = wt.TFRecordDataset(paths, features=ID, handler=wds.ignore_and_continue)
    hidden.count = 500
    kept = data.select(lambda sample: sample["id"] * 37 % 1000 < vars(hidden)["count"])
    dataset = kept._then(Counted(None)).shuffle(100)
    assert len(dataset) == 1500
    hidden.count = limit
    with pytest.raises(wt.DataError, match="a function has changed"):
        list(dataset)


@pytest.mark.parametrize("relabelled", [[1500], [700, 2999]])
def test_a_record_that_was_relabelled_in_place_is_not_left_out_in_silence(tmp_path, relabelled):
    def counted(kept):
        with wt.TFRecordWriter(tmp_path / "a") as writer:
            for number in range(3000):
                writer.write({"id": int(number in kept)})
        data = wt.TFRecordDataset(tmp_path / "a", features=ID)
        return data.select(lambda sample: sample["id"]).counted(tmp_path / "c").shuffle(100)

    kept = set(range(1001, 2000, 2))
    assert len(counted(kept)) == 500
    with pytest.raises(wt.DataError, match="were counted"):
        list(counted({*kept, *relabelled}))


def test_processes_count_the_same_scattered_blocks(server, tmp_path, monkeypatch):
    monkeypatch.setattr("wds_tfrec.index.scattering._PART_BYTES", 1)
    monkeypatch.setattr("wds_tfrec.index.scattering._PLACES", 2)
    rows = documents(server, "store/plain.json").slice(1500).shuffle(99).map(dict).pack({"ids": 64})
    for cores in 1, 2:
        monkeypatch.setattr("wds_tfrec.dataset.counting.cores_of_a_rank", lambda n=cores: n)
        rows.counted(tmp_path / str(cores))
    alone, forked = (json.loads((tmp_path / name).read_text())["parts"] for name in "12")
    assert alone == forked and len(alone) > 1


def test_a_file_of_scattered_rows_serves_another_host_if_that_can_seek(
    server, tmp_path, monkeypatch
):
    def rows(urls):
        data = wt.TFRecordDataset(urls, features=TOKENS).shuffle(99)
        return rows_of(data.pack({"ids": 64}).counted(tmp_path / "c"))

    paths = [f"{server.folder}/{name}" for name in ("plain-00", "gzip-01")]
    expected = rows(paths)
    monkeypatch.setenv("WDS_TFREC_CACHE", str(tmp_path / "another host"))
    assert rows(paths) == rows([f"{server.url}/plain-00", f"{server.url}/gzip-01"]) == expected
    with pytest.raises(ValueError, match="all over the data, but a pipe can't seek"):
        rows([f"pipe:cat {path}" for path in paths])
