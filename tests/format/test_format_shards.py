import csv
import gzip
import hashlib
import io
import os
import random
import subprocess
import sys
import zlib

import crc32c
import numpy as np
import pytest
import wire
from code_paths import each_path, records_of  # noqa: F401
from wire import open_reader

from wds_tfrec.errors import DataError
from wds_tfrec.format import frames, read_frame, source


@pytest.mark.parametrize("samples", ["data", "public"])
def test_every_sample_shard_reads_as_in_tensorflow(request, samples):
    folder = request.getfixturevalue(samples)
    folder = folder.parent if samples == "public" else folder
    with open(folder / "expected.tsv") as table:
        for row in csv.DictReader(table, delimiter="\t"):
            reader = open_reader((folder / row["file"]).read_bytes())
            payloads = list(reader)
            digest = hashlib.sha256(b"".join(payloads)).hexdigest()
            assert [row["file"], reader.compression, str(len(payloads)), digest] == [*row.values()]


@pytest.mark.parametrize(
    ("name", "compression", "count"),
    [
        ("empty.tfrecord", "none", 0),
        ("starts-like-gzip.tfrecord", "none", 1),
        ("starts-like-zlib.tfrecord", "none", 1),
        ("gzip-plain-name.tfrecord", "gzip", 5),
        ("two-gzip-members.tfrecord.gz", "gzip", 5),
        ("zlib-plain-name.tfrecord", "zlib", 5),
    ],
)
def test_compression_is_found_by_content(data, name, compression, count):
    reader = open_reader(wire.Trickle((data / name).read_bytes(), 1))
    assert (len(list(reader)), reader.compression) == (count, compression)


def test_checksums_of_every_length_and_alignment():
    data = memoryview(random.Random(0).randbytes(900))
    for size in range(800):
        piece = data[size % 9 :][:size]
        assert frames.loops.crc32c(piece, size) == crc32c.crc32c(piece, size)


@pytest.mark.parametrize("compress", [bytes, lambda d: gzip.compress(d, 1), zlib.compress])
def test_records_of_all_sizes_across_buffers(compress):
    rng = random.Random(1)
    sizes = [0, 1, 2, 8191, 8192, 262_128, 262_129, 700_000, *range(300)] + [5] * 14_000
    payloads = [rng.randbytes(size) for size in rng.sample(sizes, len(sizes))]
    data = compress(wire.shard(payloads))
    offsets = np.cumsum([0] + [len(payload) + 16 for payload in payloads]).tolist()
    expected = list(zip(range(len(payloads)), offsets, payloads, strict=False))
    assert wire.read_all(open_reader(wire.Trickle(data, 70_001))) == expected
    scan = open_reader(data).scan()
    assert ([*scan.offsets, scan.end], scan.damage) == (offsets, [])


@pytest.mark.parametrize("compress", [bytes, lambda d: gzip.compress(d, 1)])
def test_large_records_outgrow_what_is_reserved_for_them(monkeypatch, compress):
    monkeypatch.setattr("wds_tfrec.format.reader._RESERVED", 300)
    payloads = [random.Random(size).randbytes(size) for size in (299, 300, 301, 600, 5000, 1)]
    data = compress(wire.shard(payloads))
    for buffer_size in 64, 512:
        assert list(open_reader(wire.Trickle(data, 170), buffer_size=buffer_size)) == payloads


@pytest.mark.parametrize("step", [13, 14, 15, 16, 17, 29])
def test_gzip_headers_and_trailers_may_straddle_steps(monkeypatch, step):
    monkeypatch.setattr(source, "_INPUT_STEP", step)
    data = io.BytesIO()
    for i in range(30):
        with gzip.GzipFile("name" * i, "wb", fileobj=data) as member:
            member.write(wire.shard([b"x" * i] * (i % 3)))
    assert list(open_reader(data.getvalue())) == [b"x" * i for i in range(30) for _ in range(i % 3)]


def test_limit_skip_and_a_start_in_the_middle():
    data = wire.shard([b"%d" % i for i in range(10)])
    reader = open_reader(data)
    assert list(reader.read(2)) == [b"0", b"1"]
    assert (reader.skip(0), reader.skip(3), reader.number, reader.offset) == (0, 3, 5, 85)
    assert (reader.skip(99), len(reader.read())) == (5, 0)
    records = open_reader(data[85:], shard=7, number=5, offset=85).read(2)
    assert records.places().tolist() == [[7, 5, 85, 1], [7, 6, 102, 1]]


def test_skipping_seeks_over_large_payloads():
    class Counting(io.BytesIO):
        received = 0

        def readinto(self, buffer):
            count = super().readinto(buffer)
            self.received += count
            return count

    stream = Counting(wire.shard([bytes([i]) * 100_000 for i in range(50)]))
    reader = open_reader(stream)
    assert reader.skip(49) == 49
    assert stream.received < 500_000
    assert list(reader) == [bytes([49]) * 100_000]


def test_closing_closes_the_stream():
    with open_reader(stream := io.BytesIO()):
        pass
    assert stream.closed


def test_records_are_a_sequence():
    records = records_of([b"a", b"", b"ccc", b"dd"], shard=2, number=10, offset=100)
    assert (len(records), records.nbytes, records[-1], records[0]) == (4, 6, b"dd", b"a")
    taken = records.take(np.array([3, 9, 0, 9, 3])[::2])
    joined = type(records).concat([taken, records[1:3], records[9:], records[::-3]])
    del records, taken
    assert (list(joined), joined.nbytes) == ([b"dd", b"a", b"dd", b"", b"ccc", b"dd", b"a"], 11)
    assert joined[3:5].places().tolist() == [[2, 11, 117, 0], [2, 12, 133, 3]]
    assert joined[:0].places().shape == (0, 4)
    with pytest.raises(IndexError):
        joined.take(np.array([0, 7]))


def test_one_frame_is_checked_whole():
    frame = wire.frame(b"payload")
    assert read_frame(frame, "u", 3, 40) == b"payload"
    assert read_frame(frame[:-1] + b"?", "u", 3, 40, verify=False) == b"payload"
    flips = [frame[:i] + bytes([frame[i] ^ 1]) + frame[i + 1 :] for i in range(len(frame))]
    for bad in [frame + b"!", *flips, *(frame[:i] for i in range(len(frame)))]:
        with pytest.raises(DataError, match="u, record 3, byte offset 40: "):
            read_frame(bad, "u", 3, 40)


@pytest.mark.parametrize("each_path", ["python"], indirect=True)
def test_without_the_compiled_core_there_is_one_warning(data, each_path):  # noqa: F811
    code = """if True:
        import subprocess, sys
        from wds_tfrec.format import RecordReader, active_paths, parse_example
        print(len([parse_example(p) for p in RecordReader(open(sys.argv[1], "rb"), "")]))
        print(active_paths()["varints"])
        subprocess.run([sys.executable, "-c", "import wds_tfrec.format"], check=True)"""
    env = {**os.environ, "WDS_TFREC_NO_NATIVE": "1", "_WDS_TFREC_WARNED": ""}
    command = [sys.executable, "-c", code, data / "values.tfrecord"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert done.stdout == "5\nprotobuf\n"
    assert done.stderr.count("without its compiled core") == 1
