"""Counting shards that cache_dir holds."""

import gzip
import shutil

import pytest
import wire
from compressing import payloads
from servers import HttpServer

import wds_tfrec as wt


def write(path, ids):
    with wt.TFRecordWriter(path) as writer:
        for number in ids:
            writer.write({"id": number})


@pytest.mark.parametrize("new_ids", [range(15), range(5), range(10, 20)])
def test_a_replaced_object_is_counted_and_read_anew(tmp_path, new_ids):
    options = {"counts": "scan", "features": {"id": wt.Feature("int64")}}
    with HttpServer(tmp_path) as server:
        for ids in (range(10), new_ids):
            write(tmp_path / "s", ids)
            dataset = wt.TFRecordDataset(f"{server.url}/s", cache_dir=tmp_path / "c", **options)
            assert len(dataset) == len(ids)
            server.log.clear()
            assert [int(sample["id"]) for sample in dataset] == list(ids)
            assert not server.log  # counting has filled the cache
        shutil.rmtree(tmp_path / "c")
        assert len(wt.TFRecordDataset(f"{server.url}/s", **options)) == len(new_ids)


def test_an_offline_node_indexes_its_copies_and_shuffles_them_alike(tmp_path):
    (tmp_path / "s").write_bytes(gzip.compress(wire.shard(payloads(0, 1_000_000))))

    def order(url):
        options = {"parse": "raw", "cache_dir": tmp_path / "c", "retries": 0}
        dataset = wt.TFRecordDataset(url, **options).shuffle(50, max_bytes=200_000)
        return [sample["__key__"] for sample in dataset]

    with HttpServer(tmp_path) as server:
        online = order(f"{server.url}/s")
        server.fault_rate, server.faults = 1, [503]
        with pytest.warns(UserWarning, match="used unchecked"):
            assert order(f"{server.url}/s") == online
