"""TensorFlow's snappy framing is read, and other codecs are named."""

import errno
import gzip
import lzma
import pickle
import random
import struct

import cramjam
import pytest
import wire
from wire import open_reader, read_all

from wds_tfrec.errors import DataError

SHARD = wire.shard([b"first", b"", b"the third record", b"last"])


@pytest.fixture(scope="module")
def written(tensorflow, tmp_path_factory):
    """By name: payloads, and the bytes that TensorFlow wrote for them."""
    folder, rng = tmp_path_factory.mktemp("snappy"), random.Random(0)
    shards = {
        "one empty record": [b""],
        "small": [b"abc" * i for i in range(5)],
        "many blocks": [rng.randbytes(500) + bytes(500) for _ in range(1000)],
        "large records": [bytes(2_000_000), b"x", rng.randbytes(900_000), rng.randbytes(262_144)],
    }
    (folder / "in").write_bytes(pickle.dumps(shards))
    source = """if True:
        import pickle, sys, tensorflow as tf
        for name, payloads in pickle.load(open(sys.argv[1] + "/in", "rb")).items():
            writer = tf.data.experimental.TFRecordWriter(f"{sys.argv[1]}/{name}", "SNAPPY")
            writer.write(tf.data.Dataset.from_tensor_slices(payloads))"""
    tensorflow(source, folder)
    return {name: (payloads, (folder / name).read_bytes()) for name, payloads in shards.items()}


def test_snappy_that_tensorflow_wrote(written):
    for payloads, data in written.values():
        reader = open_reader(wire.Trickle(data, 7 if len(data) < 1000 else 70_001))
        assert (list(reader), reader.compression) == (payloads, "snappy")
        assert len(open_reader(data).scan().offsets) == len(payloads)


def test_no_cut_or_flip_of_snappy_data_passes_for_other_records(written):
    payloads, data = written["small"]
    variants = [data[:size] for size in range(1, len(data))] + [data + b"\0", data + bytes(99)]
    for at in range(len(data)):
        variants += [data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :] for bit in range(8)]
    for variant in variants:
        found = [item for _, _, item in read_all(open_reader(variant))]
        sound = [item for item in found if isinstance(item, bytes)]
        assert set(sound) <= set(payloads)
        assert len(sound) < len(found) or (found == payloads and len(variant) == len(data))
        assert len(open_reader(variant).scan().offsets) == len(found)


def test_a_damaged_block_length_is_refused_before_the_rest_is_read(written):
    payloads, data = written["many blocks"]
    second = 4 + int.from_bytes(data[:4], "big")
    damaged = data[:second] + b"\x7f" + data[second + 1 :]
    good = []
    with pytest.raises(DataError, match="snappy data is damaged .a block has an impossible length"):
        good.extend(open_reader(wire.Trickle(damaged, 999, error=OSError("read too far"))))
    assert good == payloads[:258]


def hadoop(block):
    return struct.pack(">II", len(SHARD), len(block)) + bytes(block)


@pytest.mark.parametrize(
    ("data", "codec"),
    [
        (cramjam.zstd.compress(SHARD), "zstd"),
        (cramjam.lz4.compress(SHARD), "LZ4"),
        (cramjam.snappy.compress(SHARD), "snappy's own stream format"),
        (lzma.compress(SHARD, lzma.FORMAT_ALONE), "LZMA"),
        (hadoop(cramjam.snappy.compress_raw(SHARD)), "one of Hadoop's"),
        (hadoop(cramjam.lz4.compress_block(SHARD, store_size=False)), "one of Hadoop's"),
    ],
    ids=range(6),
)
def test_other_codecs_are_named_and_not_called_damage(data, codec):
    [error] = open_reader(bytes(data)).scan().damage
    assert f"compressed with {codec}" in error.reason
    assert "decompress it" in error.reason and "damage" not in error.reason


@pytest.mark.parametrize("size", [0, 256, 4096, 65_536, 40_223])
def test_a_damaged_first_length_is_not_taken_for_a_codec(size):
    data = wire.shard([bytes(size), b"next"])
    for bit in range(96):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        assert read_all(open_reader(bytes(damaged)))[-1][2] == b"next", bit


@pytest.mark.parametrize("data", [b"", SHARD, gzip.compress(SHARD)[:-8]], ids=range(3))
@pytest.mark.parametrize("arguments", [(errno.EIO, "bad disk"), ("gone",), ("my.shard: gone",)])
def test_an_error_of_the_stream_names_the_file_once(data, arguments):
    with pytest.raises(OSError, match=arguments[-1]) as caught:
        list(open_reader(wire.Trickle(data, 30, error=OSError(*arguments))))
    assert str(caught.value).count("my.shard") == repr(caught.value).count("my.shard") == 1
    assert caught.value.errno == OSError(*arguments).errno
