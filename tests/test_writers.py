import contextlib
import gzip
import json
import os
import resource
import warnings
import zlib

import numpy as np
import pytest
import wire

from wds_tfrec import ShardWriter, TFRecordWriter
from wds_tfrec.format import parse_example

RECORD = {
    "int": -(2**63),
    "bools": [True, False],
    "float": 0.5,
    "mixed": [1, 2.5],
    "text": "é",
    "bytes": b"\xff\0",
    "texts": ["a", b""],
    "grid": np.arange(4, dtype="u8").reshape(2, 2).T,
    "nested": [[1, 2], (3, np.int8(4))],
    "strings": np.array(["x", "yz"]),
    "no floats": np.empty(0),
    "nothing": [],
}
STORED = {
    "int": ["int64_list", [-(2**63)]],
    "bools": ["int64_list", [1, 0]],
    "float": ["float_list", [0.5]],
    "mixed": ["float_list", [1, 2.5]],
    "text": ["bytes_list", ["c3a9"]],
    "bytes": ["bytes_list", ["ff00"]],
    "texts": ["bytes_list", ["61", ""]],
    "grid": ["int64_list", [0, 2, 1, 3]],
    "nested": ["int64_list", [1, 2, 3, 4]],
    "strings": ["bytes_list", ["78", "797a"]],
    "no floats": ["float_list", []],
    "nothing": [None, []],
}


def read(path):
    return list(wire.open_reader(path.read_bytes()))


def test_tensorflow_reads_what_is_written(tmp_path, tensorflow):
    for compression in None, "gzip", "zlib":
        with TFRecordWriter(tmp_path / str(compression), compression=compression) as writer:
            writer.write(RECORD)
            writer.write({})
    source = """if True:
        import json, sys, tensorflow as tf
        def stored(feature):
            kind = feature.WhichOneof("kind")
            values = getattr(feature, kind).value if kind else []
            return kind, [v.hex() if isinstance(v, bytes) else v for v in values]
        found = []
        for name, compression in ("None", ""), ("gzip", "GZIP"), ("zlib", "ZLIB"):
            for record in tf.data.TFRecordDataset(f"{sys.argv[1]}/{name}", compression):
                tf.io.parse_single_example(record, {"grid": tf.io.VarLenFeature(tf.int64)})
                features = tf.train.Example.FromString(record.numpy()).features.feature
                found.append({key: stored(feature) for key, feature in features.items()})
        print(json.dumps(found))"""
    assert json.loads(tensorflow(source, tmp_path)) == [STORED, {}] * 3


def test_bytes_messages_and_tensors(tmp_path):
    torch = pytest.importorskip("torch")
    payload = wire.example({"x": wire.ints(1)})
    with TFRecordWriter(path := tmp_path / "new" / "folder") as writer:
        writer.write(b"any bytes")
        writer.write(wire.message_classes()["SequenceExample"].FromString(payload))
        writer.write({"f": torch.ones(2, requires_grad=True).bfloat16(), "b": torch.tensor(True)})
    assert read(path)[:2] == [b"any bytes", payload]
    expected = {"f": np.float32([1, 1]), "b": np.int64([1])}
    assert wire.plain(parse_example(read(path)[2])) == wire.plain(expected)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (2**63, "does not fit int64"),
        ([1, -(2**63) - 1], "does not fit int64"),
        (np.uint64([2**63]), "does not fit int64"),
        (1e39, "does not fit float32"),
        ([0.5, 2**24 + 1], "float32 would change"),
        ([1, "a"], "mixes numbers with text"),
        ([[1], [2, 3]], "differ in length"),
        (np.complex64([1]), "no list of complex64"),
        (np.ma.masked_equal([1, 2], 1), "masked"),
        ("\ud800", "surrogates"),
        (None, "not NoneType"),
        ({"inner": 1}, "not dict"),
    ],
)
def test_what_would_be_lost_is_refused_and_costs_only_its_record(tmp_path, value, words):
    with TFRecordWriter(tmp_path / "out") as writer:
        with pytest.raises((TypeError, ValueError), match=f"feature 'x' can't be written.*{words}"):
            writer.write({"x": value})
        writer.write(b"next")
    assert read(tmp_path / "out") == [b"next"]


def test_shards_by_count_and_size(tmp_path):
    with ShardWriter(tmp_path / "out-%02d.tfrecord", maxcount=3, maxsize=100) as writer:
        for size in 1, 1, 1, 34, 34, 1, 500, 1, 1, 1:
            writer.write(bytes(size))
    paths = sorted(tmp_path.iterdir())
    assert writer.paths == [str(tmp_path / f"out-0{i}.tfrecord") for i in range(5)]
    assert [[*map(len, read(path))] for path in paths] == [[1] * 3, [34, 34], [1], [500], [1] * 3]
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"")


def test_only_complete_shards_get_their_names(tmp_path):
    (tmp_path / "out-1").write_bytes(b"older")
    with pytest.raises(KeyError), ShardWriter(tmp_path / "out-%d", maxcount=2) as writer:
        for _ in range(3):
            writer.write(b"record")
        (partial,) = {path.name for path in tmp_path.iterdir()} - {"out-0", "out-1"}
        assert partial.startswith(".") and "out" not in partial
        raise KeyError
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out-0", "out-1"]
    assert read(tmp_path / "out-0") == [b"record"] * 2
    assert (tmp_path / "out-1").read_bytes() == b"older"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_writer_that_is_never_closed_warns(tmp_path):
    with pytest.warns(RuntimeWarning, match="never closed"):
        TFRecordWriter(tmp_path / "out").write(b"record")
    assert not (tmp_path / "out").exists()


@contextlib.contextmanager
def full_disk():
    """No file may grow past 10 bytes. Python ignores the signal, so writing raises OSError."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize(
    ("limits", "size"),
    [({"maxcount": 3}, 1), ({"maxsize": 51}, 2), ({"maxcount": 3}, 100_000)],
    ids=["a shard is full", "the next record does not fit", "within a shard"],
)
def test_a_lost_shard_stops_the_writer_even_if_its_error_is_caught(tmp_path, limits, size):
    writer = ShardWriter(tmp_path / "out-%d", **limits)
    for _ in range(5):
        writer.write(b"x")
    with pytest.raises(OSError, match=r"too large.*out-1"), full_disk():
        writer.write(bytes(size))
    with pytest.raises((OSError, ValueError), match=r"out-1.*too large.*written again"):
        writer.write(b"x")
    with pytest.raises(OSError, match=r"out-1.*too large.*written again"), writer:
        pass
    assert writer.paths == [str(path) for path in tmp_path.iterdir()] == [f"{tmp_path}/out-0"]


def test_closing_a_single_shard_that_was_lost_raises(tmp_path):
    (path := tmp_path / "out").write_bytes(b"older")
    with pytest.raises(OSError, match="the 2 records in it"), TFRecordWriter(path) as writer:
        writer.write(b"a")
        writer.write(b"b")
        with contextlib.suppress(OSError), full_disk():
            writer.write(bytes(100_000))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"older"]


@pytest.mark.parametrize("pattern", ["[a] 100%%-%02d.tfrecord", "/%d/data", "x%d"])
def test_shards_of_an_earlier_run_get_a_warning_and_stay(tmp_path, pattern):
    def write(count):
        with ShardWriter(f"{tmp_path}/{pattern}", maxcount=1) as writer:
            for _ in range(count):
                writer.write(b"record")
        return writer.paths

    (tmp_path / "x1.json").touch()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        write(2)
        paths = write(6)
    os.remove(paths[2])
    with pytest.warns(UserWarning, match=r"3 other shards, from '.*3\D*' to '.*5\D*'"):
        write(2)
    assert all(map(os.path.exists, paths[3:]))


@pytest.mark.parametrize(
    ("name", "inflate"),
    [("%d.gz", gzip.decompress), ("%d.GZIP", gzip.decompress), ("%d.zlib", zlib.decompress)],
)
def test_compression_follows_the_name(tmp_path, name, inflate):
    with ShardWriter(tmp_path / name) as writer:
        writer.write(b"record")
    assert inflate((tmp_path / (name % 0)).read_bytes()) == wire.frame(b"record")


@pytest.mark.parametrize(
    ("name", "compression", "words"),
    [("x.gz", "zlib", "promises gzip.*gets zlib"), ("x.zst", None, "promises zstd.*gets plain")],
)
def test_a_name_that_misleads_gets_a_warning(tmp_path, name, compression, words):
    with pytest.warns(UserWarning, match=words):
        TFRecordWriter(tmp_path / name, compression=compression).close()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda folder: TFRecordWriter(folder), "is a folder"),
        (lambda folder: TFRecordWriter("gs://bucket/x"), "local paths"),
        (lambda folder: TFRecordWriter(folder / "x", compression="zstd"), "compression must be"),
        (lambda folder: ShardWriter(folder / "x"), "%05d"),
        (lambda folder: ShardWriter(folder / "%d", maxcount=0), "at least 1"),
    ],
)
def test_wrong_arguments(tmp_path, make, words):
    with pytest.raises(ValueError, match=words):
        make(tmp_path)
    assert not any(tmp_path.iterdir())
