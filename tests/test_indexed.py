import os
import pickle
import random
from functools import partial
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import wire
from compressing import COMPRESSORS, payloads
from pictures import encode
from servers import HttpServer
from shards import ID, UNEVEN, flat, plain, steps, write_shards
from torch.utils.data import DataLoader, DistributedSampler

import wds_tfrec as wt
from wds_tfrec.cli import main


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("indexed"), UNEVEN)


def test_indices_follow_the_stream(urls):
    dataset = wt.IndexedDataset(urls)
    assert [plain(dataset[i]) for i in range(len(dataset))] == list(
        map(plain, wt.TFRecordDataset(urls))
    )
    assert dataset[-1]["__key__"] == "3:12"
    assert sum(bounds.nbytes for bounds in dataset._bounds) == 8 * (1011 + len(urls))
    for index in (1011, -1012):
        with pytest.raises(IndexError):
            dataset[index]


@pytest.mark.parametrize("method, ranks", [("fork", 3), ("spawn", 1)])
def test_with_a_distributed_sampler(urls, method, ranks):
    dataset = wt.IndexedDataset(urls, features=ID, transform=lambda s: {"id": s["id"] + 1})
    dataset[0]  # the parent has read before its workers start
    seen = []
    for rank in range(ranks):
        sampler = DistributedSampler(dataset, ranks, rank)
        seen += steps(
            DataLoader(dataset, 50, sampler=sampler, num_workers=2, multiprocessing_context=method)
        )
    assert sorted(flat(seen)) == list(range(1, 1012))


@pytest.fixture
def cropped(tmp_path):
    """Makes a dataset of one picture, so large that two random crops are never the same."""
    with wt.TFRecordWriter(tmp_path / "picture") as writer:
        writer.write({"image": encode(np.zeros((1500, 1500), np.uint8))})
    features = {"image": wt.Image(8, crop="random", mode="L", return_box=True)}
    return partial(wt.IndexedDataset, tmp_path / "picture", features=features)


def boxes(samples):
    return [tuple(sample["image/box"].tolist()) for sample in samples]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_each_read_draws_a_new_crop_until_an_epoch_is_set(cropped, options):
    dataset = cropped()
    loader, seen = DataLoader(dataset, None, sampler=[0] * 4, **options), boxes([dataset[0]])
    with torch.random.fork_rng():
        for _ in range(3):
            torch.manual_seed(0)  # so each epoch's workers get the same seeds
            seen += boxes(loader)
    assert len(set(seen)) == 13
    epochs = []
    for epoch in 0, 1, 0:
        dataset.set_epoch(epoch)
        epochs.append(set(boxes(loader)))
        assert epochs[-1] == set(boxes([dataset[0]]))
    assert epochs[0] == epochs[2] != epochs[1]


def test_the_seed_and_the_epoch_fix_the_crops(cropped):
    datasets = cropped(), cropped(), cropped(seed=1)
    for dataset in datasets:
        dataset.set_epoch(3)
    first, again, other = boxes(dataset[0] for dataset in datasets)
    assert first == again != other


@pytest.mark.parametrize("manifest", [None, [], ["--every-record"]])
@pytest.mark.parametrize("writer", ["gzip", "zlib", "members"])
def test_a_compressed_record_is_read_from_the_point_before_it(tmp_path, writer, manifest):
    records = payloads(0, 1_500_000)
    (tmp_path / "s").write_bytes(stored := COMPRESSORS[writer](wire.shard(records)))
    if manifest is not None:
        assert main(["index", f"{tmp_path}/s", "-o", f"{tmp_path}/m.json", *manifest]) == 0
    with HttpServer(tmp_path) as server:
        name = "s" if manifest is None else "m.json"
        dataset = wt.IndexedDataset(f"{server.url}/{name}", parse="raw")
        assert (server.bytes_served < len(stored)) == bool(manifest)
        dataset = pickle.loads(ForkingPickler.dumps(dataset))
        numbers = [0, *random.Random(0).sample(range(len(records)), 30), len(records) - 1]
        server.log.clear()
        assert [dataset[n]["record"] for n in numbers] == [records[n] for n in numbers]
        assert server.bytes_served < len(numbers) * len(stored) / 4


def test_damage_to_a_compressed_shard_costs_only_the_records_near_it(tmp_path):
    records = payloads(0, 1_500_000)
    (tmp_path / "s").write_bytes(stored := COMPRESSORS["gzip"](wire.shard(records)))
    dataset, lost = wt.IndexedDataset(tmp_path / "s", parse="raw"), 0
    written = (tmp_path / "s").stat().st_mtime_ns
    (tmp_path / "s").write_bytes(stored[:100_000] + bytes(100) + stored[100_100:])
    os.utime(tmp_path / "s", ns=(written, written))  # as a disk's own fault leaves it
    for number, record in enumerate(records):
        try:
            assert dataset[number]["record"] == record
        except wt.DataError as error:
            assert error.record == number
            lost += 1
    assert 0 < lost < len(records) / 5


def test_damaged_shards_are_loud(data):
    with pytest.raises(wt.DataError, match="record 1"):
        wt.IndexedDataset(data / "bad" / "cut-in-payload.tfrecord")
    with pytest.raises(wt.DataError, match="record 1, byte offset 77"):
        wt.IndexedDataset(data / "bad" / "flipped-payload.tfrecord")[1]


@pytest.mark.parametrize("manifest", [None, [], ["--every-record"]])
def test_a_remote_item_is_one_request_of_its_size(tmp_path, manifest, monkeypatch):
    monkeypatch.setattr("wds_tfrec.index.shard._MOST_MARKS", 50)
    generator = random.Random(0)
    payloads = [generator.randbytes(size) for size in (5, 900, 5_000_000, 0, 70, 300_000)]
    payloads += [b"small"] * 199  # so that an ordinary manifest lacks some offsets
    with wt.TFRecordWriter(tmp_path / "s") as writer:
        for payload in payloads:
            writer.write({"b": payload})
    if manifest is not None:
        assert main(["index", f"{tmp_path}/s", "-o", f"{tmp_path}/m.json", *manifest]) == 0
    with HttpServer(tmp_path) as server:
        name = "s" if manifest is None else "m.json"
        dataset = wt.IndexedDataset(f"{server.url}/{name}", features={"b": wt.Feature("bytes")})
        assert (server.bytes_served < 9000) == bool(manifest)
        server.log.clear()
        assert [dataset[i]["b"] for i in range(len(dataset))] == payloads
        assert len(server.log) == len(payloads)
        assert server.bytes_served == (tmp_path / "s").stat().st_size


@pytest.mark.parametrize(("records", "index"), [(6, 4), (4, 4), (3, 3)])
def test_a_stale_manifest_is_loud(tmp_path, records, index):
    [path] = write_shards(tmp_path, [5])
    assert main(["index", path, "-o", f"{tmp_path}/m.json", "--every-record"]) == 0
    write_shards(tmp_path, [records])
    with pytest.raises(wt.DataError, match=f"record {index}"):
        wt.IndexedDataset(f"{tmp_path}/m.json")[index]


def test_every_record_with_empty_compressed_and_damaged_shards(urls, data, tmp_path):
    options = ["-o", f"{tmp_path}/m.json", "--every-record"]
    assert main(["index", *urls, *options]) == 0
    assert flat(steps(wt.IndexedDataset(f"{tmp_path}/m.json"))) == list(range(1011))
    assert flat(steps(wt.TFRecordDataset(f"{tmp_path}/m.json"))) == list(range(1011))
    assert main(["index", f"{data}/bad/flipped-length.tfrecord", *options]) == 2
    assert main(["index", f"{data}/gzip-plain-name.tfrecord", *options]) == 0
    streamed = wt.TFRecordDataset(f"{tmp_path}/m.json")
    assert list(map(plain, wt.IndexedDataset(f"{tmp_path}/m.json"))) == list(map(plain, streamed))
