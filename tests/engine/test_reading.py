"""What the engine reads, holds and notices, on a disk and in a store."""

import io
import os
import random
import threading
import weakref
from itertools import islice

import numpy as np
import PIL.Image
import pytest
import torch
import webdataset as wds
from processes import eventually
from servers import HttpServer
from shards import ID, flat, plain, steps

import wds_tfrec as wt
from wds_tfrec.cli import main
from wds_tfrec.engine import fetching
from wds_tfrec.engine.shards import ShardReader
from wds_tfrec.errors import StaleError
from wds_tfrec.images import Image
from wds_tfrec.index import shard as index_shard

BLOB = {**ID, "blob": wt.Feature("bytes")}


def blob(number, size):
    return random.Random(number).randbytes(size)


def write(path, numbers, size_of=lambda number: 200, compression=None):
    with wt.TFRecordWriter(path, compression=compression) as writer:
        for number in numbers:
            writer.write({"id": number, "blob": blob(number, size_of(number))})
    return str(path)


def indexed(pattern, folder):
    assert not main(["index", pattern, "-o", str(folder / "index.json")])
    return str(folder / "index.json")


@pytest.fixture
def server(tmp_path):
    with HttpServer(tmp_path) as server:
        yield server


@pytest.mark.parametrize("threads", [1, 3])
def test_slices_between_far_offsets_are_read_without_the_careful_reader(
    tmp_path, monkeypatch, threads
):
    """Some records are a hundred times the mean, so lengths are often guessed too short."""

    def size_of(number):
        return 30_000 if number % 173 == 0 else number % 300

    monkeypatch.setattr(index_shard, "_MOST_MARKS", 16)
    data = wt.TFRecordDataset(write(tmp_path / "a", range(8000), size_of), features=BLOB)
    loader = wt.Loader(data.shuffle(500).batched(100), num_threads=threads)
    assert len(loader) == 80
    assert data._recipe.catalog.marks.strides.tolist() == [512]
    monkeypatch.setattr(ShardReader, "start", None)
    found = [pair for batch in loader for pair in zip(batch["id"].tolist(), batch["blob"])]  # noqa: B905
    assert sorted(found) == [(number, blob(number, size_of(number))) for number in range(8000)]
    assert len({number // 512 for number, _ in found[:100]}) > 8


CHAINS = {
    "blocks": lambda data: data.shuffle(100, block_bytes=8192),
    "in order": lambda data: data,
    "counted": lambda data: data.select(lambda sample: True).counted(data.counts).shuffle(100),
}


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("way", ["renamed", "in place", "remote"])
def test_a_shard_that_is_replaced_is_never_blended(tmp_path, server, chain, way):
    numbers = range(1000, 13_000)  # of one length, so that no offset changes
    path, other = write(tmp_path / "a", numbers), write(tmp_path / "other", numbers[::-1])
    os.utime(path, (1, 1))
    url = f"{server.url}/a" if way == "remote" else path
    options = {"index": indexed(path, tmp_path), "handler": wds.ignore_and_continue}
    data = wt.TFRecordDataset(url, features=ID, **options)
    data.counts = tmp_path / "counts"
    batches = iter(wt.Loader(CHAINS[chain](data).batched(50), prefetch_bytes=50_000))
    found = flat(steps(islice(batches, 3)))
    if way == "in place":
        with open(path, "r+b") as file:
            file.write((tmp_path / "other").read_bytes())
    else:
        os.replace(other, path)
    try:
        found += flat(steps(batches))
    except StaleError as error:
        assert "changed while it was being read" in str(error)
    else:  # the old file was held open, or had been read whole
        assert (way, chain) in [("renamed", "in order"), ("remote", "counted")]
        assert sorted(found) == list(numbers)


def test_damage_in_a_local_shard_among_remote_ones_costs_one_record(tmp_path, server):
    path = write(tmp_path / "a", range(3000))
    write(tmp_path / "b", range(3000, 6000))
    options = {"index": indexed(f"{tmp_path}/[ab]", tmp_path), "handler": wds.ignore_and_continue}
    with open(path, "r+b") as file:
        file.seek(file.read().index(blob(1500, 200)))
        file.write(bytes(200))
    data = wt.TFRecordDataset([path, f"{server.url}/b"], features=ID, **options)
    found = flat(steps(wt.Loader(data.shuffle(100).batched(50))))
    assert sorted(found) == [number for number in range(6000) if number != 1500]


@pytest.mark.parametrize("chain", ["blocks", "in order"])
@pytest.mark.parametrize("threads", [1, 8])
def test_a_store_is_read_ahead_by_the_budget_and_no_further(tmp_path, server, chain, threads):
    for shard in range(8):
        write(tmp_path / f"a-{shard}", range(shard * 400, shard * 400 + 400), lambda _: 10_000)
    manifest = indexed(f"{tmp_path}/a-*", tmp_path)
    data = wt.TFRecordDataset(server.url + "/a-{0..7}", index=manifest, features=BLOB)
    data = data.shuffle(100, max_bytes=1e6) if chain == "blocks" else data
    batches = iter(wt.Loader(data.batched(20), num_threads=threads, prefetch_bytes=6e6))
    for used, _ in enumerate(islice(batches, 60), 1):
        # Besides: a shuffle buffer, or the buffer of the one lane.
        assert server.bytes_served <= used * 200_000 + 6e6 + 1.2e6
    eventually(lambda: server.bytes_served > used * 200_000 + 1.5e6)


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_batch_is_made_without_holding_all_of_its_records(tmp_path, monkeypatch, shuffles):
    data = wt.TFRecordDataset(write(tmp_path / "a", range(64), lambda _: 300_000), features=ID)
    parsed, parser = [], type(data._recipe.parser)
    columns = parser.columns
    monkeypatch.setattr(
        parser, "columns", lambda *given: parsed.append(given[1].nbytes) or columns(*given)
    )
    data = data.shuffle(1000, max_bytes=2e6) if shuffles else data
    [batch] = wt.Loader(data.batched(64), prefetch_bytes=2e6)
    assert sorted(batch["id"].tolist()) == list(range(64))
    assert max(parsed) < 2e6


def test_a_window_is_gone_before_the_one_after_the_next_is_read(tmp_path, monkeypatch):
    chunks, held = [], []

    def new_chunk(size):
        held.append(sum(len(chunk) for each in chunks if (chunk := each()) is not None))
        chunks.append(weakref.ref(chunk := np.empty(16 + size, np.uint8)))
        return chunk

    monkeypatch.setattr(fetching, "new_chunk", new_chunk)
    data = wt.TFRecordDataset(write(tmp_path / "a", range(10_000), lambda _: 1000), features=ID)
    loader = wt.Loader(data.shuffle(2000).batched(64), num_threads=1, prefetch_bytes=1e6)
    assert sorted(flat(steps(loader))) == list(range(10_000))
    assert len(held) > 20
    assert max(held) < 1.25 * 2000 * 1050  # one window, and never two


def test_all_threads_share_a_batch_of_pictures(tmp_path, monkeypatch):
    with wt.TFRecordWriter(tmp_path / "a") as writer:
        for number in range(130):
            PIL.Image.new("RGB", (20, 16), (number, 9, 9)).save(picture := io.BytesIO(), "PNG")
            writer.write({"id": number, "name": f"n{number}", "image": picture.getvalue()})
    features = {
        **ID,
        "name": wt.Feature("str"),
        "image": wt.Image(8, crop="random", return_box=True),
    }

    def batches(threads):
        data = wt.TFRecordDataset(tmp_path / "a", features=features).batched(130)
        return list(map(plain, wt.Loader(data, num_threads=threads)))

    expected, columns, met, seen = batches(1), Image.columns, threading.Barrier(4), set()

    def meeting(image, name, datas, seeds):
        if len(datas) > 1 and threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            met.wait(20)
        return columns(image, name, datas, seeds)

    monkeypatch.setattr(Image, "columns", meeting)
    assert batches(4) == expected
    assert len(seen) == 4
    assert not met.broken


def test_neighbouring_batches_are_apart_for_autograd(tmp_path):
    with wt.TFRecordWriter(tmp_path / "a") as writer:
        for number in range(400):
            writer.write({"x": float(number)})
    data = wt.TFRecordDataset(tmp_path / "a", features={"x": wt.Feature("float32")})
    weight = torch.ones((), requires_grad=True)
    sum((batch["x"].mul_(2) * weight).sum() for batch in wt.Loader(data.batched(4))).backward()
    assert weight.grad == 2 * sum(range(400))
