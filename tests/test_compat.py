"""The reader that torch_xla removed."""

import pytest
import servers
import torch
from shards import plain

import wds_tfrec as wt
from wds_tfrec.compat import TfRecordReader


@pytest.fixture
def shard(tmp_path):
    record = {"id": 7, "xs": [0.5, 1.5], "name": "é", "tags": [b"a", b"\xff\0"], "blank": b""}
    with wt.TFRecordWriter(tmp_path / "shard") as writer:
        writer.write(record | {"words": ["a", "b"], "none": []})
        writer.write({})
        writer.write(b"")
    return tmp_path / "shard"


def test_examples_are_flat_tensors_with_int8_for_bytes(shard):
    reader = TfRecordReader(shard)
    example = reader.read_example()
    assert list(map(plain, example.pop("tags"))) == [("torch.int8", [97]), ("torch.int8", [-1, 0])]
    del example["words"]
    assert plain(example) == {
        "id": ("torch.int64", [7]),
        "xs": ("torch.float32", [0.5, 1.5]),
        "name": ("torch.int8", [-61, -87]),
        "blank": ("torch.int8", []),
        "none": [],
    }
    rest = reader.read_example(), reader.read_record(), reader.read_record(), reader.read_example()
    assert rest == ({}, b"", None, None)


def test_transforms(shard):
    transforms = {"id": int, "name": "STR", "words": "STR", "xs": None, "absent": "STR"}
    example = TfRecordReader(str(shard), "", 1024, transforms).read_example()
    assert (example["id"], example["name"], example["words"]) == (7, "é", ["a", "b"])
    assert torch.equal(example["xs"], torch.tensor([0.5, 1.5]))
    with pytest.raises(RuntimeError, match="Invalid transform: 'INT'"):
        TfRecordReader(shard, transforms={"id": "INT"}).read_example()
    with pytest.raises(wt.DataError, match=r"record 0.*'tags' is not UTF-8"):
        TfRecordReader(shard, transforms={"tags": "STR"}).read_example()


def records(path, *arguments, **options):
    return list(iter(TfRecordReader(path, *arguments, **options).read_record, None))


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
@pytest.mark.parametrize("name", ["values", "gzip-plain-name", "zlib-plain-name"])
def test_the_content_decides_the_compression(data, name, compression):
    raw = wt.TFRecordDataset(data / "values.tfrecord", parse="raw")
    assert records(data / f"{name}.tfrecord", compression) == [s["record"] for s in raw]


def test_from_a_bucket(shard):
    with servers.gcs_bucket() as bucket:
        url = bucket.put("shard", shard.read_bytes())
        assert records(url, storage_options=bucket.storage_options) == records(shard)


def test_errors_name_the_place(data, tmp_path):
    reader = TfRecordReader(data / "bad/flipped-payload.tfrecord")
    assert reader.read_record()
    with pytest.raises(wt.DataError, match=r"flipped-payload\.tfrecord, record 1, byte offset"):
        reader.read_record()
    with wt.TFRecordWriter(tmp_path / "text") as writer:
        writer.write({"id": 1})
        writer.write(b"\xff")
    with pytest.raises(wt.DataError, match=r"record 1.*read_record"):
        list(iter(TfRecordReader(tmp_path / "text").read_example, None))
    with pytest.raises(FileNotFoundError):
        TfRecordReader(tmp_path / "absent")
