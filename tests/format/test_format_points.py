"""Restart points, held against zlib's own inflating of the whole shard."""

import io
import zlib

import numpy as np
import pytest
import wire
from compressing import COMPRESSORS, payloads

from wds_tfrec.errors import InflateError
from wds_tfrec.format import point_finder
from wds_tfrec.format.point_finder import PointFinder
from wds_tfrec.format.restart_points import BEGINNING
from wds_tfrec.format.sniff import find_compression
from wds_tfrec.format.source import InflatedStream


def find(stored, records, spacing=4096, step=1 << 17):
    finder, ends = PointFinder(spacing), np.cumsum([len(record) + 16 for record in records])
    compression, size, noted = find_compression(stored[:12]), 0, 0
    steps = (memoryview(stored)[at : at + step] for at in range(0, len(stored), step))
    for piece in finder.inflate(steps, compression):
        size += len(piece)
        finder.note(ends[noted : (noted := int(np.searchsorted(ends, size, "right")))])
    return finder.finish()


def read_from(stored, point, offset, **options):
    rest = wire.Trickle(stored[point.start :], 50_000)
    stream = InflatedStream(rest, find_compression(stored[:12]), point, offset, **options)
    found, buffer = io.BytesIO(), memoryview(bytearray(30_000))
    try:
        while count := stream.readinto(buffer):
            found.write(buffer[:count])
    except InflateError as error:
        return found.getvalue(), str(error)
    return found.getvalue(), None


@pytest.mark.parametrize("writer", COMPRESSORS)
def test_each_point_lies_at_a_record_and_gives_the_rest_of_the_shard(writer):
    records = payloads(len(writer), 500_000)
    plain, offsets = wire.shard(records), np.cumsum([len(record) + 16 for record in records])
    stored = COMPRESSORS[writer](plain)
    found = find(stored, records)
    assert len(found.points) >= 5 and found.is_whole
    assert {point.offset for point in found.points} <= set(offsets.tolist())
    for point in BEGINNING, *found.points:
        assert read_from(stored, point, point.offset) == (plain[point.offset :], None)
        assert read_from(stored, point, point.offset + 77)[0] == plain[point.offset + 77 :]


@pytest.mark.parametrize("writer", COMPRESSORS)
def test_a_point_may_lie_at_any_bit_and_inside_any_code(writer, monkeypatch):
    monkeypatch.setattr(point_finder, "_MOST_COST", 1e9)
    monkeypatch.setattr(point_finder, "_USUAL_COST", 1e9)
    records = payloads(1, 100_000)
    plain = wire.shard(records)
    stored = COMPRESSORS[writer](plain)
    found = find(stored, records, spacing=1)
    assert len(found.points) == len(records) - 1 and found.stride == 1
    for point in found.points:
        assert read_from(stored, point, point.offset) == (plain[point.offset :], None)


def test_zlib_takes_a_primer_for_deflate_data_too():
    records = payloads(2, 500_000)
    plain = wire.shard(records)
    stored = COMPRESSORS["gzip"](plain)
    for point in find(stored, records).points:
        inflated = zlib.decompressobj(-15).decompress(point.primer + stored[point.start :])
        assert inflated[point.skip :] == plain[point.offset :]


def test_the_points_do_not_depend_on_how_the_bytes_arrive():
    records = payloads(3, 900_000)
    stored = COMPRESSORS["members"](wire.shard(records))
    assert find(stored, records, step=1001) == find(stored, records, step=1 << 20)


@pytest.mark.parametrize("values", [256, 16, 2, 1, "repeats"])
def test_points_cost_under_a_twentieth_and_lie_at_multiples_of_the_stride(values):
    rng = np.random.default_rng(0)
    if values == "repeats":  # each copies from all of its window
        words = rng.integers(0, 256, (600, 20), np.uint8)
        records = [words[rng.integers(600, size=50)].tobytes() for _ in range(8000)]
    else:
        records = [rng.integers(0, values, 1000, np.uint8).tobytes() for _ in range(8000)]
    stored = zlib.compress(wire.shard(records), 1)
    found = find(stored, records)
    assert 0 < sum(len(point.primer) + 32 for point in found.points) < len(stored) / 20
    numbers = {point.offset // 1016 for point in found.points}
    due = set(range(found.stride, len(records), found.stride))
    assert len(due - numbers) <= 1 + len(due) // 10


def test_a_point_that_is_left_out_does_not_double_the_stride(monkeypatch):
    monkeypatch.setattr(point_finder, "_MOST_COST", 0.00195)
    rng = np.random.default_rng(0)
    records = [rng.bytes(1000) for _ in range(2048)]
    found = find(zlib.compress(wire.shard(records), 0), records, spacing=48 << 10)
    assert found.stride == 64 and len(found.points) < 31


def test_records_that_are_larger_than_what_is_held_get_points(monkeypatch):
    monkeypatch.setattr(point_finder, "_MOST_BEHIND", 300_000)
    records = [np.random.default_rng(n).bytes(2_000_000) for n in range(3)]
    plain = wire.shard(records)
    stored = zlib.compress(plain, 1)
    found = find(stored, records)
    assert [point.offset for point in found.points] == [2_000_016, 4_000_032]
    assert read_from(stored, found.points[1], 4_000_032) == (plain[4_000_032:], None)


@pytest.mark.parametrize("writer", ["gzip", "zlib", "members"])
@pytest.mark.parametrize("lost", [1, 9, 5000])
def test_a_reader_from_a_point_says_that_the_shard_is_cut_short(writer, lost):
    records = payloads(4, 300_000)
    plain = wire.shard(records)
    stored = COMPRESSORS[writer](plain)
    point = find(stored, records).points[1]
    found, error = read_from(stored[:-lost], point, point.offset)
    assert "cut short" in error and found and plain[point.offset :].startswith(found)


def test_a_reader_from_a_point_stops_where_one_from_the_beginning_did():
    records = payloads(5, 300_000)
    plain = wire.shard(records)
    stored = COMPRESSORS["gzip"](plain)
    point = find(stored, records).points[0]
    found, error = read_from(stored, point, point.offset, damaged_from=200_000)
    assert found == plain[point.offset : 200_000] and "damaged" in error
