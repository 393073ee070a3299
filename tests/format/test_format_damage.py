import bz2
import gzip
import io
import lzma
import random
import tarfile
import zlib

import pytest
import wire
from code_paths import each_path  # noqa: F401
from wire import open_reader, read_all

from wds_tfrec.errors import DataError

PAYLOADS = [b"first", b"", b"the third record", b"last"]
SHARD = wire.shard(PAYLOADS)
STARTS = [0, 21, 37, 69]


def flip(data, bit):
    damaged = bytearray(data)
    damaged[bit // 8] ^= 1 << bit % 8
    return bytes(damaged)


def outline(data, **options):
    """Payloads, with None for damage. Also checks that scan and skip number them alike."""
    found = read_all(open_reader(data, **options))
    assert [number for number, _, _ in found] == list(range(len(found)))
    assert all(isinstance(item, bytes) or "my.shard, record" in str(item) for _, _, item in found)
    assert open_reader(data, **options).scan().offsets.tolist() == [at for _, at, _ in found]
    assert open_reader(wire.Trickle(data, 999), **options).skip(10**9) == len(found)
    return [item if isinstance(item, bytes) else None for _, _, item in found]


@pytest.mark.parametrize(
    ("name", "place", "words"),
    [
        ("flipped-length", (1, 77), "length fails its checksum"),
        ("flipped-payload", (1, 77), "data fails its checksum"),
        ("cut-in-header", (1, 77), "cut short"),
        ("cut-after-header", (1, 77), "cut short"),
        ("cut-in-payload", (1, 77), "cut short"),
        ("gzip-no-trailer", (5, 360), "cut short"),
        ("lfs-pointer", (0, 0), "Git LFS pointer"),
        ("error-page", (0, 0), "XML page.*AccessDenied"),
    ],
)
def test_bad_samples(data, name, place, words):
    good = []
    with pytest.raises(DataError, match=words) as caught:
        good.extend(open_reader((data / "bad" / f"{name}.tfrecord").read_bytes()))
    assert str(caught.value).startswith("my.shard, record {}, byte offset {}: ".format(*place))
    assert len(good) == place[0]


def test_each_bit_flip_costs_exactly_its_record():
    for bit in range(8 * len(SHARD)):
        hit = sum(start <= bit // 8 for start in STARTS) - 1
        assert outline(flip(SHARD, bit)) == [*PAYLOADS[:hit], None, *PAYLOADS[hit + 1 :]], bit


def test_each_cut_inside_a_record_is_reported():
    for size in set(range(len(SHARD))) - set(STARTS):
        whole = sum(start < size for start in STARTS) - 1
        assert outline(SHARD[:size]) == [*PAYLOADS[:whole], None], size


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_each_flip_and_cut_of_compressed_data_is_reported(compress):
    data = compress(SHARD)
    for size in range(1, len(data)):
        assert outline(data[:size])[-1] is None, size
    for bit in range(8 * len(data)):
        damaged = flip(data, bit)
        if None not in (found := outline(damaged)):
            # Such as in gzip's time stamp. zlib, too, must find the data unchanged.
            assert found == PAYLOADS
            assert bit < 80 or zlib.decompress(damaged, 47) == SHARD


@pytest.mark.parametrize("junk", [b"\0", bytes(100), b"more"])
def test_bytes_after_compressed_data_are_reported(junk):
    assert outline(gzip.compress(SHARD) + junk) == [*PAYLOADS, None]


def test_damage_deep_in_gzip_data_stops_every_reader_at_one_record():
    rng = random.Random(0)
    payloads = [rng.randbytes(500) for _ in range(2000)]
    data = gzip.compress(wire.shard(payloads), 1)
    found = outline(data[:700_000] + b"\xff" * 70_000 + data[770_000:])
    assert found[:1000] == payloads[:1000] and found[-1] is None


@pytest.mark.parametrize("size", [1, 11, 12, 262_040, 262_050, 262_060, 600_000])
@pytest.mark.parametrize("byte", [b"\0", b"\xa5"])
def test_a_hole_takes_one_number(size, byte):
    assert outline(SHARD + byte * size + SHARD) == [*PAYLOADS, None, *PAYLOADS]
    assert outline(SHARD + byte * size) == [*PAYLOADS, None]


def test_large_records_are_checked_too():
    data = wire.shard([bytes(400_000), b"next"])
    assert outline(flip(data, 8 * 300_000)) == [None, b"next"]
    for size in 300_000, 400_012, 400_015:
        assert outline(data[:size]) == [None]
        assert "cut short" in str(*open_reader(data[:size]).scan().damage)


def test_without_verify_only_lengths_are_checked():
    assert outline(flip(SHARD, 8 * 12), verify=False) == [b"girst", *PAYLOADS[1:]]
    assert outline(flip(SHARD, 8 * 21), verify=False) == [b"first", None, *PAYLOADS[2:]]


def test_a_record_over_the_limit_costs_only_itself():
    assert outline(SHARD, max_record_size=5) == [b"first", b"", None, b"last"]


@pytest.mark.parametrize("size", [2**31 + 1, 2**63, 2**64 - 1])
def test_a_huge_length_is_refused_before_its_data_is_read(size):
    stream = wire.Trickle(wire.header(size), 12, error=OSError("read too far"))
    with pytest.raises(DataError, match=r"over the limit of 2,147,483,648.*max_record_size="):
        open_reader(stream).read()
    assert outline(wire.header(size) + SHARD) == [None]


def test_memory_is_not_taken_on_a_length_alone():
    with pytest.raises(DataError, match="cut short"):
        open_reader(wire.header(2**60) + bytes(999), max_record_size=2**62).read()


@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data)[:-8]])
def test_a_failing_stream_gives_its_good_records_and_then_its_error(compress):
    reader = open_reader(wire.Trickle(compress(SHARD[:-2]), 30, error=ConnectionError("gone")))
    good = []
    with pytest.raises(ConnectionError, match="gone"):
        good.extend(reader)
    assert (good, len(reader.read())) == (PAYLOADS[:3], 0)


def tar_of_a_shard():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        member = tarfile.TarInfo("shard")
        member.size = len(SHARD)
        tar.addfile(member, io.BytesIO(SHARD))
    return data.getvalue()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (tar_of_a_shard(), "a tar archive"),
        (gzip.compress(tar_of_a_shard()), "a tar archive"),
        (gzip.compress(gzip.compress(SHARD)), "gzip data inside"),
        (bz2.compress(SHARD), "bzip2"),
        (lzma.compress(SHARD), "xz"),
        (b"\xef\xbb\xbf<!DOCTYPE html>\r\n", "HTML"),
        (b"id,label\n\x1b[2J", r'text (it starts "id,label\n\x1b[2J")'),
        (b"\xa5\0" * 500, "not a TFRecord file"),
    ],
    ids=range(8),
)
def test_other_files_are_named_for_what_they_are(data, words):
    assert outline(data) == [None]
    assert words in str(*open_reader(data).scan().damage)
