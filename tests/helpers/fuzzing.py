"""Seeded mutation fuzzing: `python tests/helpers/fuzzing.py SECONDS [FIRST_SEED]`.

Each target holds for any input, so a failure names the seed that repeats it.
"""

import functools
import gzip
import io
import itertools
import os
import random
import sys
import tempfile
import time
import zlib
from pathlib import Path

import compressing
import numpy as np
import wire
from code_paths import PATHS, records_of, running_on

from wds_tfrec.errors import DataError, InflateError, ParseError
from wds_tfrec.features import Feature, Padding, make_parser
from wds_tfrec.features.dtypes import NAMES, TEXT
from wds_tfrec.features.parsers import WHOLE_SAMPLES
from wds_tfrec.features.ragged import Ragged
from wds_tfrec.features.words import vocabulary_of, word_ids
from wds_tfrec.format import NATIVE, RecordReader, Records, extents, parse_example
from wds_tfrec.format.point_finder import PointFinder
from wds_tfrec.format.records import LEAD
from wds_tfrec.format.restart_points import BEGINNING, inflate_range
from wds_tfrec.index.points import Points, PointTable

TENSORS = (Path(__file__).parents[1] / "data" / "tensors.tfrecord").read_bytes()


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        start = rng.randrange(len(data) + 1)
        removed, added = rng.choice(
            [
                (1, bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])),
                (1, bytes([rng.choice([0, 1, 8, 10, 11, 12, 18, 26, 127, 128, 255])])),
                (11, b"\xff" * 11),
                (0, rng.randbytes(rng.randrange(1, 9))),
                (0, data[start : start + rng.randrange(60)]),
                (rng.choice([1, 5, len(data)]), b""),
            ]
        )
        data[at : at + removed] = added
    return bytes(data)


def outcome(function):
    try:
        return wire.plain(function())
    except ParseError as error:
        return str(error), error.row


def assert_paths_agree(function):
    outcomes = []
    for path in PATHS:
        with running_on(path):
            outcomes.append(outcome(function))
    assert all(other == outcomes[0] for other in outcomes), outcomes


def framing(rng):
    payloads = [rng.randbytes(rng.choice([0, 3, 50, 700, 20_000])) for _ in range(rng.randrange(8))]
    compress = rng.choice([bytes, bytes, gzip.compress, zlib.compress])
    data = wire.shard(payloads)
    data = mutate(rng, compress(data)) if rng.random() < 0.6 else compress(mutate(rng, data))
    step, limit = rng.choice([7, 1000]), {"max_record_size": rng.choice([600, 1 << 31])}

    def check():
        found = wire.read_all(wire.open_reader(wire.Trickle(data, step), **limit))
        assert [number for number, _, _ in found] == list(range(len(found)))
        assert all(isinstance(item, DataError) or item in payloads for _, _, item in found)
        scan = wire.open_reader(io.BytesIO(data), **limit).scan()
        assert scan.offsets.tolist() == [offset for _, offset, _ in found]
        return [item if isinstance(item, bytes) else str(item) for _, _, item in found]

    assert_paths_agree(check)


def framing_extents(rng):
    """Any extents of a damaged shard, from a file or from memory, give only sound records."""
    payloads = [rng.randbytes(rng.choice([0, 3, 50, 700, 40_000])) for _ in range(rng.randrange(9))]
    starts = [*itertools.accumulate((len(payload) + 16 for payload in payloads), initial=0)]
    data = mutate(rng, wire.shard(payloads)) if rng.random() < 0.6 else wire.shard(payloads)
    table, bodies = np.zeros((rng.randrange(1, 5), extents.WIDTH), np.int64), []
    for row in table:
        offset = rng.choice([*starts, rng.randrange(len(data) + 9)])
        length = rng.choice([0, 15, 16, 100, len(data), len(data) + 1])
        start = LEAD + sum(table[:, extents.LENGTH])
        bodies.append((start, data[offset : offset + length]))
        skip, count = rng.choice([0, 0, 1, 3]), rng.choice([0, 1, 2, 1 << 40])
        row[extents.OFFSET : extents.FOUND] = offset, skip, count, length, start, len(bodies[-1][1])
    is_local, limit = rng.random() < 0.5, rng.choice([600, 1 << 31])

    def check():
        own, chunk = table.copy(), np.zeros(LEAD + sum(table[:, extents.LENGTH]), np.uint8)
        for start, body in [] if is_local else bodies:
            chunk[start : start + len(body)] = np.frombuffer(body, np.uint8)
        records = extents.framed(own, chunk, limit, True, files if is_local else None)
        assert len(records) == own[:, extents.FOUND].sum()
        for payload, offset in zip(records, records.places()[:, 2].tolist(), strict=True):
            assert data[offset : offset + len(payload) + 16] == wire.frame(payload)
        twice = Records.concat([records[1:], records]).take(np.arange(len(records))[::-2].copy())
        assert list(twice.compacted()) == [*list(records)[1:], *records][: len(records)][::-2]
        return [own.tolist(), records.table.tolist()]

    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        files = (extents.local_file(file.name, len(data), os.stat(file.name).st_mtime_ns),)
        assert_paths_agree(check)


def examples(rng):
    payload = mutate(rng, wire.OddWriter(rng).record())
    assert_paths_agree(lambda: parse_example(payload))


def columns(rng):
    features, makers = {}, {}
    for name in rng.sample(wire.OddWriter.NAMES, rng.randrange(1, 7)):
        dtype = rng.choice(["int64", "int32", "uint8", "bool", "uint64", "float32", "float64"])
        shape = rng.choice([(), (), (), (3,), (-1,), (-1, 2)])
        encoding = rng.choice([None] * 5 + ["raw"])
        default = rng.choice([None, [] if -1 in shape else 1])
        feature = Feature(dtype, shape, default=default, encoding=encoding)
        makers[name] = feature
        if rng.random() < 0.8 or not features:
            features[name] = feature
    rows = [_row(rng, makers) for _ in range(rng.choice([1, 12]))]
    if rng.random() < 0.7:
        row = rng.randrange(min(4, len(rows)))
        rows[row] = rng.choice([mutate(rng, rows[row])] * 4 + [rows[row] + rows[-1]])
    lengths = {name: rng.choice([2, 70]) for name, f in features.items() if -1 in f.shape}
    padding = Padding(lengths, 1, rng.choice(["error", "truncate", "truncate"]))

    def parse():
        parser = make_parser(features)
        return (parser.padded(padding) or parser).columns(records_of(rows), None)

    assert_paths_agree(parse)
    if NATIVE:
        together = outcome(lambda: _rows_of(make_parser(None).columns(records_of(rows), None)))
        apart = outcome(lambda: [parse_example(row) for row in rows])
        assert together == apart or together[0] == apart[0] == str(apart[0])  # or the same error


def _rows_of(columns):
    rows = zip(*columns.values(), strict=True)
    return columns.get(WHOLE_SAMPLES) or [dict(zip(columns, row, strict=True)) for row in rows]


def _row(rng, features):
    row = {}
    for name, feature in rng.sample(list(features.items()), len(features)):
        if feature.default is not None and rng.random() < 0.2:
            continue
        count = rng.choice([0, 2, 60]) if -1 in feature.shape else (feature.shape or (1,))[0]
        bits, size = {"bool": (1, 1), "uint8": (8, 1), "int32": (31, 4), "float32": (0, 4)}.get(
            feature.dtype, (63, 8)
        )
        if feature.encoding:
            row[name] = wire.texts(bytes(rng.randrange(2) for _ in range(count * size)))
        elif feature.dtype.startswith("float"):
            row[name] = wire.floats(*(rng.random() for _ in range(count)))
        else:
            row[name] = wire.ints(*(rng.getrandbits(rng.randint(1, bits)) for _ in range(count)))
    return wire.example(row)


def tables(rng):
    """Words, lists and missing values."""
    words = list({rng.randbytes(rng.choice([0, 2, 5, 8, 12, 30, 60, 150])) for _ in range(8)})
    words = [*sorted(words), "é".encode()]
    features = {name: _table_feature(rng, words) for name in rng.sample(wire.OddWriter.NAMES, 4)}
    faults = rng.choice([0, 0, 0.02])
    rows = [_table_row(rng, features, words, faults) for _ in range(rng.choice([1, 12, 30]))]
    if rng.random() < 0.5:
        row = rng.randrange(min(4, len(rows)))
        rows[row] = rng.choice([mutate(rng, rows[row])] * 4 + [rows[row] + rows[-1]])
    lists = [name for name, feature in features.items() if -1 in feature.shape]
    lengths = {name: rng.choice([2, 70, "longest"]) for name in lists if rng.random() < 0.3}
    padding = Padding(lengths, 1, rng.choice(["error", "truncate", "truncate"]))

    def parse():
        parser = make_parser(features)
        found = (parser.padded(padding) or parser).columns(records_of(rows), None)
        return {key: c.flat() if isinstance(c, Ragged) else c for key, c in found.items()}

    assert_paths_agree(parse)


def _table_feature(rng, words):
    dtype = rng.choice(["bytes", "bytes", "str", "int64", "int16", "float32", "float64"])
    shape = rng.choice([(), (), (2,), (-1,), (-1,), (-1, 2)])
    options = {"ragged": -1 in shape and rng.random() < 0.5}
    if dtype in TEXT:
        options["hash_buckets"] = rng.choice([None, 1, 7, 2**62 + 1])
        options["vocabulary"] = rng.choice([None, words])
    one = words[-1] if dtype in TEXT else 300
    defaults = [[], [one] * 2] if -1 in shape else [one]
    return Feature(dtype, shape, default=rng.choice([None, *defaults, *defaults]), **options)


def _table_row(rng, features, words, faults):
    row = {}
    for name, feature in rng.sample(list(features.items()), len(features)):
        count = rng.choice([0, 2, 2, 6, 40]) if -1 in feature.shape else (feature.shape or (1,))[0]
        count += rng.random() < faults
        if rng.random() < (faults if feature.default is None else 0.3):
            if rng.random() < 0.5:
                row[name] = rng.choice(
                    [b"", wire.texts(), *[wire.ints()] * (-1 not in feature.shape)]
                )
        elif feature.dtype in TEXT:
            is_decoded = feature.dtype == "str" and not (feature.hash_buckets or feature.vocabulary)
            usual = words[-1:] if is_decoded else words
            chosen = [
                b"\xffnew" if rng.random() < faults else rng.choice(usual) for _ in range(count)
            ]
            row[name] = wire.texts(*chosen)
        elif feature.dtype.startswith("float"):
            row[name] = wire.floats(*(rng.random() for _ in range(count)))
        else:
            most = 15 if feature.dtype == "int16" and rng.random() >= faults else 64
            row[name] = wire.ints(*(rng.getrandbits(rng.randint(1, most)) for _ in range(count)))
    return wire.example(row)


def vocabularies(rng):
    def word():
        return rng.randbytes(rng.choice([0, 1, 1, rng.randrange(20), rng.randrange(300)]))

    words, others = ([word() for _ in range(rng.choice([1, 2, 3, 40]))] for _ in range(2))
    buckets = rng.choice([None, 1, rng.randrange(1, 1 << rng.randint(1, 62))])

    def look_up():
        try:
            vocabulary = vocabulary_of(words)
        except ValueError as error:
            assert len(set(words)) < len(words)
            return str(error)
        assert word_ids(tuple(words), vocabulary, buckets).tolist() == list(range(len(words)))
        return word_ids(tuple(others), vocabulary, buckets)

    assert_paths_agree(look_up)


def tensors(rng):
    seeds = parse_example(next(iter(wire.open_reader(TENSORS))))
    seeds |= {"int8": wire.tensor(6, [9], wire.part(7, b"\1\2")), "zlib": zlib.compress(bytes(99))}
    name = rng.choice(sorted(seeds))
    dtype = name if name in NAMES else rng.choice(["str", "bytes", "float32", "int16"])
    if name == "zlib":
        feature = Feature("uint8", (-1,), encoding="zlib", max_bytes=1 << 16)
    else:
        feature = Feature(dtype, None, encoding="tensor", max_bytes=1 << 16)
    if dtype != "bfloat16":  # which would import torch, and is read as float16 is
        payload = wire.example({"t": wire.texts(mutate(rng, seeds[name]))})
        outcome(lambda: make_parser({"t": feature}).sample(payload, 0))


@functools.cache
def _with_points():
    plain = wire.shard(compressing.payloads(0, 400_000))
    finder, stored = PointFinder(20_000), gzip.compress(plain)
    scan = RecordReader(io.BytesIO(stored), "s", finder=finder).scan()
    return plain, stored, scan.offsets.tolist(), Points.of(finder.finish())


def restart_points(rng):
    """The checksums are made to fit, so that what lies behind them is reached."""
    plain, stored, offsets, points = _with_points()
    table = points.file[: points.table_size]
    if is_harmed := rng.random() < 0.5:
        table = mutate(rng, table)[: len(table)].ljust(len(table), b"\0")
    try:
        known = PointTable(points._replace(check=zlib.crc32(table)), len(plain), table)
    except ValueError:
        return
    start, stop = sorted(rng.sample(offsets, 2))
    stretch = known.stretch(start, stop)
    assert stretch.point.offset <= start and 0 <= stretch.point.start <= len(stored)
    assert 0 <= stretch.primer[0] <= stretch.primer[1] <= len(points.file)
    primer = points.file[slice(*stretch.primer)]
    if not is_harmed and (is_harmed := rng.random() < 0.7):
        primer = mutate(rng, primer)
    point = stretch.point._replace(primer=primer).moved_to(start)
    try:
        pieces = inflate_range(stored[point.start : stretch.stop], "gzip", point, stop - start)
    except InflateError:
        assert is_harmed
    else:
        found = b"".join(pieces)
        assert found == plain[start:stop] or (is_harmed and len(found) <= stop - start)


def finding_points(rng):
    """Whatever a reader gets of a harmed shard, each point gives the same."""
    plain = wire.shard(compressing.payloads(rng.randrange(9), 100_000))
    compress = rng.choice(list(compressing.COMPRESSORS.values()))
    stored = mutate(rng, compress(plain)) if rng.random() < 0.5 else compress(mutate(rng, plain))
    reader = RecordReader(io.BytesIO(stored), "s", finder=(finder := PointFinder(100)))
    end = reader.scan().end
    for point in (found := finder.finish()).points:
        due = b"".join(inflate_range(stored, reader.compression, BEGINNING, end))[point.offset :]
        rest = inflate_range(stored[point.start :], reader.compression, point, len(due) or 1)
        assert b"".join(rest).startswith(due) and found.stored <= len(stored)


TARGETS = [framing, examples, columns, tables, vocabularies, tensors]
TARGETS += [framing_extents, restart_points, finding_points]


def run(target, seed):
    try:
        target(random.Random(seed))
    except Exception as error:
        raise AssertionError(f"fuzzing.{target.__name__} failed on seed {seed}") from error


if __name__ == "__main__":
    deadline = time.monotonic() + float(sys.argv[1])
    first = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for seed in itertools.count(first):
        for target in TARGETS:
            run(target, seed)
        if time.monotonic() > deadline:
            print(f"no finding in seeds {first} to {seed} of each of {len(TARGETS)} targets")
            break
