"""How well a shuffle mixes, what it reads for that."""

import gzip
import json
import os
import re
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import webdataset as wds
from legs import run_leg, run_legs
from servers import HttpServer
from shards import ID, assert_resumes_everywhere, flat, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main
from wds_tfrec.dataset.schedule import Schedule
from wds_tfrec.plan.state import State
from wds_tfrec.plan.steps import Layout

pytestmark = pytest.mark.usefixtures("no_other_warnings")


def write(folder, shard_of, records, padding=0, compression=None):
    """Records with rising ids, each in the shard that `shard_of` names."""
    folder.mkdir(exist_ok=True)
    writers = {}
    for number in range(records):
        if (shard := shard_of(number)) not in writers:
            writers[shard] = wt.TFRecordWriter(folder / f"s-{shard:03d}", compression=compression)
        writers[shard].write({"id": number, "padding": bytes(padding)})
    for writer in writers.values():
        writer.close()
    return str(folder / "s-*")


ARRANGEMENTS = {
    "one file": lambda number: 0,
    "8 files": lambda number: number // 5000,
    "a file per class": lambda number: number // 400,
    "dealt in turn": lambda number: number % 100,
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_sorted_classes_are_mixed_however_they_were_sharded(tmp_path, arrangement):
    urls = write(tmp_path, ARRANGEMENTS[arrangement], 40_000, padding=1000)
    for ranks in (1, 8):
        data = wt.TFRecordDataset(urls, features=ID, rank=ranks - 1, world_size=ranks)
        batches = steps(wt.Loader(data.shuffle(10_000).batched(256, partial=False)))
        assert np.mean([len({n // 400 for n in batch}) for batch in batches]) >= 75


def test_lanes_do_not_move_in_step(tmp_path):
    urls = write(tmp_path, lambda number: number % 40, 40_000, compression="gzip")

    def classes(**options):
        data = wt.TFRecordDataset(urls, features=ID, split_by="shards", **options)
        data = data.shuffle(500).batched(256)
        return np.mean([len({n // 400 for n in batch}) for batch in steps(wt.Loader(data))])

    assert classes() > 2 * classes(interleave=31, shardshuffle=False)


@pytest.mark.parametrize("options", [{}, {"verify": False}])
@pytest.mark.parametrize("padding", [0, 3000, 20_000, 200_000])
def test_blocks_bring_the_stored_bytes_whatever_their_size(tmp_path, padding, options):
    count, rng = 40 if padding > 5000 else 3000, np.random.default_rng(padding)
    payloads = [rng.bytes(rng.integers(padding + 9)) for _ in range(count)]
    with wt.TFRecordWriter(tmp_path / "s") as writer:
        for payload in payloads:
            writer.write(payload)
    for size in (5, 700):
        samples = list(wt.TFRecordDataset(tmp_path / "s", parse="raw", **options).shuffle(size))
        found = {int(sample["__key__"].split(":")[1]): sample["record"] for sample in samples}
        assert len(samples) == count and found == dict(enumerate(payloads))


def test_a_manifest_with_few_offsets_still_gives_many_places(tmp_path):
    urls = write(tmp_path, lambda number: 0, 32_768, padding=300)
    main(["index", urls, "-o", str(tmp_path / "m.json")])
    manifest = json.loads((tmp_path / "m.json").read_text())
    [shard] = manifest["shards"]
    shard.update(offsets=shard["offsets"][:: 512 // shard["stride"]], stride=512)
    (tmp_path / "m.json").write_text(json.dumps(manifest))

    def make(**options):
        return wt.TFRecordDataset(tmp_path / "m.json", features=ID, **options).shuffle(1024)

    batches = steps(wt.Loader(make().batched(256)))
    assert min(len({n // 512 for n in batch}) for batch in batches) >= 55
    batches, _ = run_legs(lambda **o: make(**o).batched(256, pad=True), [(2, 9), (3, 7), (1, None)])
    assert sorted(flat(steps(batches))) == list(range(32_768))


def test_the_order_is_the_same_from_a_cache_with_other_offsets(tmp_path, monkeypatch):
    urls = write(tmp_path / "d", lambda number: number // 2000, 4000, padding=500)

    def order():
        return steps(wt.TFRecordDataset(urls, features=ID).shuffle(2000).batched(500))

    fresh = order()
    for most_marks in 16, 1 << 30:
        monkeypatch.setenv("WDS_TFREC_CACHE", str(tmp_path / f"cache-{most_marks}"))
        with monkeypatch.context() as patch:
            patch.setattr("wds_tfrec.index.shard._MOST_MARKS", most_marks)
            patch.setattr("wds_tfrec.index.shard._CLOSEST_MARKS", 1)
            assert len(wt.TFRecordDataset(urls)) == 4000
        assert order() == fresh


@pytest.mark.parametrize("limits", [{}, {"max_bytes": 30_000}])
def test_a_resume_fetches_about_one_buffer(tmp_path, limits, monkeypatch):
    monkeypatch.setattr("wds_tfrec.plan.cutting._BUFFERS_OF_A_RANK", 2 << 20)
    urls = write(tmp_path, lambda number: number // 5000, 20_000, padding=1000)
    main(["index", urls, "-o", str(tmp_path / "m.json")])
    with HttpServer(tmp_path) as server:

        def make(**options):
            data = wt.TFRecordDataset(f"{server.url}/m.json", features=ID, **options)
            return data.shuffle(500, **limits).batched(50)

        _, state = run_leg(make, 1, steps=390)
        before = server.bytes_served
        assert len(run_leg(make, 1, state)[0][0]) == 10
        assert server.bytes_served - before < 2_500_000  # of 21 MB


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_limit_in_bytes_holds_and_resumes(tmp_path, compression):
    with wt.TFRecordWriter(tmp_path / "s", compression=compression) as writer:
        for number in range(120):
            writer.write({"id": number, "padding": bytes(20_000 if number > 60 else 500)})
    data = wt.TFRecordDataset(tmp_path / "s", features=ID).shuffle(1000, max_bytes=100_000)
    loader, delivered = wt.Loader(data, num_threads=1), 0
    for sample in loader:
        delivered += 20_000 if sample["id"] > 60 else 500
        assert loader.stats()["bytes"] - delivered < 100_000 + 300_000  # a lane holds one read
    assert_resumes_everywhere(lambda: wt.Loader(data.batched(11)), only=lambda _: [2, 7, 13])


def test_a_missing_shard_is_one_skip_and_not_one_for_each_block(tmp_path):
    paths = write_shards(tmp_path / "d", [3000, 3000])
    main(["index", *paths, "-o", str(tmp_path / "m.json")])
    errors = []
    data = wt.TFRecordDataset(
        paths, index=tmp_path / "m.json", features=ID, handler=lambda e: errors.append(e) or True
    )
    os.remove(paths[1])
    loader = wt.Loader(data.shuffle(600).batched(100))
    assert sorted(flat(steps(loader))) == list(range(3000))
    assert [type(error) for error in errors] == [FileNotFoundError]
    assert loader.stats()["lost"] == 3000


def test_damage_in_a_block_is_named_or_costs_only_its_record(tmp_path):
    [path] = write_shards(tmp_path, [3000])
    content = bytearray(Path(path).read_bytes())
    content[content.index(b"n1234")] ^= 1
    Path(path).write_bytes(content)
    with pytest.raises(wt.DataError, match="record 1234.*checksum"):
        list(wt.TFRecordDataset(path).shuffle(2000))
    data = wt.TFRecordDataset(path, features=ID, handler=wds.ignore_and_continue).shuffle(2000)
    assert sorted(flat(steps(data))) == [n for n in range(3000) if n != 1234]


def test_an_epoch_over_http_fetches_the_data_about_once_in_few_requests(tmp_path):
    urls = write(tmp_path, lambda number: number // 4000, 32_000, padding=1000)
    main(["index", urls, "-o", str(tmp_path / "m.json")])
    total = sum(path.stat().st_size for path in tmp_path.glob("s-*"))
    with HttpServer(tmp_path) as server:
        shards = [f"{server.url}/s-{shard:03d}" for shard in range(8)]

        def fetched(ranks, **shuffle):
            def make(**options):
                data = wt.TFRecordDataset(shards, index=tmp_path / "m.json", features=ID, **options)
                return data.shuffle(500, **shuffle).batched(100)

            before = server.bytes_served, len(server.log)
            assert sorted(flat(steps(run_legs(make, [(ranks, None)])[0]))) == list(range(32_000))
            return server.bytes_served - before[0], len(server.log) - before[1]

        nbytes, requests = fetched(4)
        assert nbytes < 1.1 * total and requests < 4 * 300
        assert fetched(1, block_bytes=2 << 20)[1] < 70 < 300 < fetched(1, block_bytes=50_000)[1]


def test_a_lone_consumer_counts_only_in_order_to_shuffle(tmp_path):
    data = wt.TFRecordDataset(write_shards(tmp_path, [100] * 9), features=ID)
    loader = wt.Loader(data.batched(9))
    assert flat(steps(islice(loader, 20))) == list(range(180)) and loader.state_dict()
    assert not list(Path(os.environ["WDS_TFREC_CACHE"]).iterdir())
    batch = next(iter(wt.Loader(data.shuffle(50).batched(50))))
    assert len(set((batch["id"] // 100).tolist())) >= 8


@pytest.mark.parametrize(
    "compression, options, chain, words",
    [
        (None, {}, lambda d: d.shuffle(9), "indexed, since it shuffles.*one pass.*seekable"),
        (None, {}, lambda d: d.repeat(2), "sequential, since there is no shuffle.*2 passes"),
        ("gzip", {}, lambda d: d.shuffle(9).with_epoch(3), "indexed, since.*next stretch"),
        (None, {"split_by": "shards"}, lambda d: d.repeat(), "sharded, since split_by.*endless"),
        (None, {}, lambda d: d.select(bool).with_epoch(3), "fresh sample.*replayed, since select"),
    ],
)
def test_repr_names_the_strategy_and_counts_nothing(tmp_path, compression, options, chain, words):
    data = wt.TFRecordDataset(write_shards(tmp_path, [9, 9], compression), **options)
    assert re.search(words, repr(chain(data)), re.DOTALL)
    assert not list(Path(os.environ["WDS_TFREC_CACHE"]).iterdir())


@pytest.mark.parametrize("kind", ["gzip", "gzip in a store", "manifest", "no counts", "counts"])
def test_sorted_classes_are_mixed_from_gzip_and_from_a_store(tmp_path, kind):
    shards, compression = (1, "gzip") if "gzip" in kind else (8, None)
    with wt.ShardWriter(tmp_path / "s-%d", maxcount=40_000 // shards, compression=compression) as w:
        for number in range(40_000):
            w.write({"id": number, "padding": os.urandom(200)})
    main(["index", f"{tmp_path}/s-*", "-o", f"{tmp_path}/m.json"])
    with HttpServer(tmp_path) as server:
        urls = {"gzip": f"{tmp_path}/s-0", "counts": server.url + "/s-{0..7}"}
        urls = urls.get(kind.removeprefix("no "), f"{server.url}/m.json")
        options = {"features": ID, "counts": [5000] * 8 if kind == "counts" else None}
        for ranks in (1,) if kind == "gzip in a store" else (1, 8):
            data = wt.TFRecordDataset(urls, rank=ranks - 1, world_size=ranks, **options)
            batches = steps(wt.Loader(data.shuffle(2000).batched(256, partial=False)))
            assert np.mean([len({n // 400 for n in batch}) for batch in batches]) >= 68


def test_a_long_download_for_an_index_is_announced_and_made_once(tmp_path, monkeypatch):
    monkeypatch.setattr("wds_tfrec.index.scanning._LONG_DOWNLOAD", 1000)
    write(tmp_path, lambda number: 0, 1000)
    with HttpServer(tmp_path) as server:
        with pytest.warns(UserWarning, match="downloads them once.*wds-tfrec index"):
            assert len(wt.TFRecordDataset(f"{server.url}/s-000").shuffle(9)) == 1000
        server.log.clear()
        assert len(wt.TFRecordDataset(f"{server.url}/s-000").shuffle(9)) == 1000
        assert server.bytes_served < 100


def test_many_remote_shards_are_not_indexed_and_are_read_in_many_lanes(tmp_path):
    write(tmp_path, lambda number: number // 100, 20_000)
    with HttpServer(tmp_path) as server:
        data = wt.TFRecordDataset(server.url + "/s-{000..199}", features=ID).shuffle(500)
        batches = steps(wt.Loader(data.batched(256), num_threads=1))
        assert np.mean([len({n // 100 for n in batch}) for batch in batches]) >= 35
        assert server.bytes_served == sum(path.stat().st_size for path in tmp_path.iterdir())


@pytest.mark.parametrize("is_encoded", [False, True])
def test_objects_that_are_served_only_whole_are_read_once(tmp_path, is_encoded):
    urls = write(tmp_path, lambda number: number // 1000, 2000, padding=1000)
    main(["index", urls, "-o", str(tmp_path / "m.json")])
    with HttpServer(tmp_path, ranges=is_encoded) as server:
        data = wt.TFRecordDataset(
            server.url + "/s-{000,001}", index=tmp_path / "m.json", features=ID
        ).shuffle(100)
        for path in tmp_path.glob("s-*") if is_encoded else ():
            path.write_bytes(gzip.compress(path.read_bytes()))
            server.headers = {"Content-Encoding": "gzip"}
        assert "sequential, since the store serves these shards only whole" in repr(data)
        assert sorted(flat(steps(wt.Loader(data, num_threads=1)))) == list(range(2000))
        assert len(server.log) < 8


def huge_manifest(folder, shards, records, stride):
    """All its names are for one file."""
    write(folder, lambda number: 0, 1, padding=1000)
    frame = (folder / "s-000").read_bytes()
    (folder / "s-000").write_bytes(frame * records)
    offsets = list(range(0, records * len(frame), stride * len(frame)))
    entry = {"records": records, "compression": "none", "stride": stride, "offsets": offsets}
    for number in range(shards):
        (folder / str(number)).symlink_to(folder / "s-000")
    head = {"format": "wds_tfrec manifest", "version": 1}
    entries = [{"name": str(number), **entry} for number in range(shards)]
    (folder / "m.json").write_text(json.dumps({**head, "shards": entries}))


@pytest.mark.parametrize("block_bytes", [None, 70_000])
def test_data_of_very_many_blocks_keeps_its_blocks_small(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr("wds_tfrec.plan.bundles.MOST_BUNDLES", 64)
    monkeypatch.setattr("wds_tfrec.plan.cutting._BUFFERS_OF_A_RANK", 40 << 20)
    huge_manifest(tmp_path, shards=300, records=4096, stride=64)
    with HttpServer(tmp_path) as server:
        data = wt.TFRecordDataset(f"{server.url}/m.json", features=ID)
        batch = next(iter(data.shuffle(1000, block_bytes=block_bytes).batched(128)))
    assert len(set(batch["__url__"])) >= (60 if block_bytes else 15)


def test_a_resume_far_from_any_offset_reads_a_few_buffers(tmp_path):
    huge_manifest(tmp_path, shards=300, records=8192, stride=4096)
    data = wt.TFRecordDataset(tmp_path / "m.json", features=ID).shuffle(10_000)
    [order] = Schedule(data._recipe, Layout(), State()).orders
    assert 10 * 4096 < order.window <= 6 * order.buffer == 60_000


def test_a_mix_has_a_bounded_number_of_lanes(tmp_path):
    write(tmp_path, lambda number: number, 20)
    with HttpServer(tmp_path) as server:
        urls = server.url + "/s-{000..019}"
        sources = [wt.TFRecordDataset(urls, counts=[1] * 20).shuffle(9999) for _ in range(30)]
        orders = Schedule(wt.mix(sources)._recipe, Layout(), State()).orders
    assert 30 <= sum(order.lanes for order in orders) <= 64 and not server.log
