"""Counting shards that cache_dir holds."""

import shutil

import pytest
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
