import random

import numpy as np
import pytest
import wire
from code_paths import each_path  # noqa: F401
from wire import example, floats, ints, open_reader, part, plain, texts

from wds_tfrec.errors import ParseError
from wds_tfrec.format import parse_example
from wds_tfrec.format.example import decode_example


def test_all_legal_wire_forms_parse_as_in_protobuf():
    for seed in range(500):
        payload = wire.OddWriter(random.Random(seed)).record()
        assert plain(decode_example(payload)) == plain(wire.protobuf_values(payload)), seed


def test_varints_of_every_width_at_every_place():
    rng = random.Random(0)
    for count in range(140):
        for bits in [7], [7, 14, 21, 28], [28], [7] * 50 + [29, 57, 64]:
            values = [rng.getrandbits(rng.choice(bits)) for _ in range(count)]
            assert parse_example(example({"v": ints(*values)}))["v"].view("u8").tolist() == values


def test_sample_shards_parse_as_in_protobuf(data):
    for name in "values", "legal-wire-forms", "images", "tensors":
        for payload in open_reader((data / f"{name}.tfrecord").read_bytes()):
            assert plain(parse_example(payload)) == plain(wire.protobuf_values(payload)[0])


@pytest.mark.parametrize(
    "pattern", ["tfx/*/*", "data/*/*", "datumaro/*/*", "music*/*/*", "lingvo/mt/*"]
)
def test_public_shards_parse_as_in_protobuf(public, pattern):
    payloads = [p for path in public.glob(pattern) for p in open_reader(path.read_bytes()).read(5)]
    assert payloads
    for payload in payloads:
        assert plain(decode_example(payload)) == plain(wire.protobuf_values(payload))


def test_types_of_undeclared_values():
    stored = {"i": ints(-1), "f": floats(), "b": texts(b"x\0"), "bs": texts(b"", b"y"), "no": b""}
    sample = parse_example(example(stored, {"steps": [ints(1), texts(b"t"), b""]}))
    expected = {
        "i": np.array([-1]),
        "f": np.empty(0, "f4"),
        "b": b"x\0",
        "bs": [b"", b"y"],
        "no": [],
    }
    assert plain(sample) == plain(expected | {"steps": [np.array([1]), b"t", []]})
    assert sample["i"].flags.writeable


def test_a_name_in_both_context_and_feature_lists_is_kept_apart():
    payload = example({"x": texts(b"context")}, {"x": [texts(b"step")]})
    assert parse_example(payload) == {"x": b"context", "feature_lists/x": [b"step"]}
    crowded = example({"x": b""}, {"x": [texts(b"1")], "feature_lists/x": [texts(b"2")]})
    assert sorted(parse_example(crowded).values()) == [[], [b"1"], [b"2"]]


@pytest.mark.parametrize("payload", [b"", b"\x0a\0", b"\x0a\0\x12\0"])
def test_an_empty_example_is_an_empty_dict(payload):
    assert parse_example(payload) == {}


@pytest.mark.parametrize(
    "payload",
    [
        b"hello world",
        b"\x08\x01",
        part(1, b"\x10\x01"),
        part(1, example({"wrapped": ints(1)})),
        part(1, part(1, part(1, b"\xff") + part(2, b""))),
        example({"v": part(3, part(1, b"\x80"))}),
        example({"v": part(3, part(1, bytes(50) + b"\x80" * 10 + bytes(50)))}),
        example({"v": part(3, part(1, b"\x80")) + floats(1)}),
        example({"v": part(2, part(1, b"12345"))}),
        example({"v": ints(1)})[:-1],
        b"\x4b" * 100_000,
    ],
    ids=range(11),
)
def test_other_bytes_point_to_parse(payload):
    with pytest.raises(ParseError, match=r"not an Example.*parse="):
        parse_example(payload)


@pytest.mark.parametrize("folder", ["lingvo/events", "ranking/elwc", "magenta/testdata"])
def test_public_records_of_other_types_point_to_parse(public, folder):
    (path,) = (public / folder).iterdir()
    for payload in open_reader(path.read_bytes()):
        with pytest.raises(ParseError, match="parse="):
            parse_example(payload)
