"""The parser that gives a feature of many lengths as one array."""

import pickle
import random

import numpy as np
import pytest
from code_paths import compiled_code_alone, each_path, records_of  # noqa: F401
from wire import example, floats, ints, part, texts, varint

import wds_tfrec as wt
from wds_tfrec.errors import ParseError
from wds_tfrec.features.declared import DeclaredParser


def record(value):
    return example([("x", value), ("other", ints(1))])


def rows_of(column):
    places = zip(column.starts, column.lengths, strict=True)
    return [column.values[start : start + length].tolist() for start, length in places]


def parsed(feature, payloads):
    parser = pickle.loads(pickle.dumps(DeclaredParser({"x": feature}).ragged(["x"])))
    return parser.columns(records_of(payloads), None)["x"]


@pytest.fixture
def compiled_alone(each_path):  # noqa: F811
    with compiled_code_alone(each_path):
        yield


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_integers(compiled_alone, dtype):
    generator, limits = random.Random(0), np.iinfo(dtype)
    rows = [
        [generator.randint(limits.min, limits.max) >> shift for _ in range(length)]
        for length in (0, 1, 7, 40, 0, 2500, 3)
        for shift in (0, limits.bits - 7)
    ]
    column = parsed(wt.Feature(dtype, (-1,)), [record(ints(*row)) for row in rows])
    assert (column.values.dtype, rows_of(column)) == (dtype, rows)
    assert rows_of(column[3:9]) == rows[3:9]
    assert not len(parsed(wt.Feature(dtype, (-1,)), []))


def test_other_stored_forms(compiled_alone):
    unpacked = part(3, b"\x08" + varint(300) + part(1, varint(1) + varint(2)) + b"\x08\x05")
    assert rows_of(parsed(wt.Feature("int64", (-1,)), [record(unpacked)])) == [[300, 1, 2, 5]]
    pairs = parsed(wt.Feature("float32", (-1, 2)), [record(floats(1, 2, 3, 4)), record(b"")])
    assert rows_of(pairs) == [[[1, 2], [3, 4]], []]
    raw = [record(texts(b"\1\0\2", b"\1")), record(texts(b""))]
    assert rows_of(parsed(wt.Feature("uint16", (-1,), encoding="raw"), raw)) == [[1, 258], []]


@pytest.mark.parametrize("default", [[], [8, 9]])
def test_defaults(compiled_alone, default):
    payloads = [example([("other", ints(1))]), record(ints(1)), record(b""), record(ints())]
    column = parsed(wt.Feature("int32", (-1,), default=default), payloads)
    assert rows_of(column) == [default, [1], default, []]


@pytest.mark.parametrize(
    "payload, message",
    [
        (record(ints(1, 2**40)), "does not fit int32"),
        (record(ints(1, 2, 3)), "multiple of 2"),
        (record(floats(1, 2)), "stored as float32"),
        (example([("other", ints(1))]), "is missing"),
        (record(part(3, part(1, b"\1\2\x80"))), "Example"),
    ],
)
def test_a_bad_record_is_named(payload, message):
    with pytest.raises(ParseError, match=message) as caught:
        parsed(wt.Feature("int32", (-1, 2)), [record(ints(1, 2)), payload, record(ints(1, 2))])
    assert caught.value.row == 1


def test_damaged_records_parse_as_they_do_one_by_one():
    def outcome(parse):
        try:
            return parse()
        except ParseError as error:
            return str(error)

    generator, feature = random.Random(0), wt.Feature("int32", (-1,), default=[4])
    whole, sound = DeclaredParser({"x": feature}), record(ints(*range(100, 20_000, 700)))
    for _ in range(500):
        payload = bytearray(sound)
        for _ in range(generator.randint(1, 2)):
            payload[generator.randrange(len(payload))] = generator.randrange(256)
        payload = bytes(payload)
        found = outcome(lambda p=payload: rows_of(parsed(feature, [sound, p]))[1])
        assert found == outcome(lambda p=payload: whole.sample(p, 0)["x"].tolist())


@pytest.mark.parametrize(
    "features",
    [
        {"y": wt.Feature("int32", (-1,))},
        {"x": wt.Feature("int32", (4,))},
        {"x": wt.Feature("int32", (-1,), encoding="zlib")},
        {"x": wt.Feature("bytes", (-1,))},
    ],
)
def test_other_features_are_left_to_samples(features):
    assert DeclaredParser(features).ragged(["x"]) is None
