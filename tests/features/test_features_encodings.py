import json
import zlib

import numpy as np
import pytest
import wire
from wire import example, part, plain, tensor, texts

from wds_tfrec.errors import ParseError
from wds_tfrec.features import Feature, make_parser
from wds_tfrec.features.dtypes import NAMES, TEXT
from wds_tfrec.format import Records

NUMBERS = [name for name in NAMES if name not in TEXT]


def parse(feature, *values):
    return make_parser({"x": feature}).sample(example({"x": texts(*values)}), 0)["x"]


def counting(dtype):
    """arange(6).reshape(2, 3) in this dtype, and its bytes."""
    if dtype == "bfloat16":
        torch = pytest.importorskip("torch")
        values = torch.arange(6).reshape(2, 3).bfloat16()
        return values, values.view(torch.int16).numpy().tobytes()
    values = np.arange(6).reshape(2, 3).astype(dtype)
    return values, values.tobytes()


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("shape", [(2, 3), (-1, 3), (2, -1)])
def test_raw_and_zlib(dtype, shape):
    expected, data = counting(dtype)
    for encoding, pack in ("raw", bytes), ("zlib", zlib.compress):
        for pieces in [data], [data[:3], data[3:]]:
            value = parse(Feature(dtype, shape, encoding=encoding), *map(pack, pieces))
            assert plain(value) == plain(expected)
            value[0, 0] = 1


def test_the_sample_tensors(data):
    (payload,) = wire.open_reader((data / "tensors.tfrecord").read_bytes())
    expected = {
        name: counting(name)[0] for name in wire.protobuf_values(payload)[0] if name in NAMES
    }
    assert len(expected) > 5
    features = {name: Feature(name, (2, 3), encoding="tensor") for name in expected}
    features["string"] = Feature("str", -1, encoding="tensor")
    features["scalar"] = Feature("float32", encoding="tensor")
    features["raw_int16"] = Feature("int16", 24, encoding="raw")
    expected |= {"string": ["a", "bc"], "scalar": np.float32(7)}
    expected["raw_int16"] = np.arange(24, dtype="i2")
    assert plain(make_parser(features).sample(payload, 0)) == plain(expected)


def test_tensors_of_every_dtype_in_both_of_tensorflows_forms(tensorflow):
    source = """if True:
        import json, sys, numpy as np, tensorflow as tf
        found = {}
        for name in sys.argv[1:]:
            values = np.arange(6).reshape(2, 3).astype(tf.as_dtype(name).as_numpy_dtype)
            listed = tf.make_tensor_proto(values[0, :1], shape=[2, 3])
            for value in values.flat[1:]:
                one = tf.make_tensor_proto(value)
                one.ClearField("tensor_shape")
                listed.MergeFrom(one)
            assert not listed.tensor_content
            found[name] = [tf.io.serialize_tensor(values).numpy().hex(),
                           listed.SerializeToString().hex()]
        print(json.dumps(found))"""
    for dtype, forms in json.loads(tensorflow(source, *NUMBERS)).items():
        for form in forms:
            value = parse(Feature(dtype, None, encoding="tensor"), bytes.fromhex(form))
            assert plain(value) == plain(counting(dtype)[0])


def test_a_tensor_may_leave_out_repeats_of_its_last_value():
    feature = Feature("int32", (-1, -1), encoding="tensor")
    assert parse(feature, tensor(3, [2, 2], part(7, b"\1\2"))).tolist() == [[1, 2], [2, 2]]
    assert parse(feature, tensor(3, [1, 2], b"")).tolist() == [[0, 0]]
    assert parse(feature, tensor(3, [0, 2], b"")).shape == (0, 2)


ANY_TENSOR = Feature("int32", None, encoding="tensor")
ANY_ZLIB = Feature("uint8", -1, encoding="zlib", max_bytes=1000)


@pytest.mark.parametrize(
    ("feature", "stored", "words"),
    [
        (Feature("int32", 1, encoding="raw"), b"12345", "5 bytes, which is no whole number"),
        (Feature("int16", 3, encoding="raw"), b"1234", "has 2 values"),
        (Feature("bool", 1, encoding="raw"), b"\2", "holds 2, which does not fit bool"),
        (ANY_ZLIB, b"not zlib", "not sound zlib"),
        (ANY_ZLIB, zlib.compress(b"abc")[:-2], "cut short"),
        (ANY_ZLIB, zlib.compress(b"abc") + b"!", "more bytes after"),
        (ANY_ZLIB, zlib.compress(bytes(1001)), "more than 1,000 bytes; raise max_bytes="),
        (Feature("int16", 4, encoding="zlib"), zlib.compress(bytes(9)), "more than the 8 bytes"),
        (ANY_TENSOR, b"\xff\xd8", "not a serialized tensor"),
        (ANY_TENSOR, tensor(1, [], b""), "tensor of float32, but is declared as int32"),
        (ANY_TENSOR, tensor(3, [2], part(4, b"1234")), r"shape \(2,\), but has 1 values"),
        (ANY_TENSOR, tensor(3, [-1], b""), "impossible shape"),
        (ANY_TENSOR, tensor(3, [2**62, 0, 2**62], b""), "impossible shape"),
        (ANY_TENSOR, tensor(3, [1] * 99, b""), "impossible shape"),
        (ANY_TENSOR, tensor(3, [2**40], b""), "unfolds to more than 268,435,456 bytes"),
        (Feature("str", None, encoding="tensor"), tensor(7, [2**40, 0], b""), "unfolds to more"),
        (Feature("int32", encoding="tensor"), tensor(3, [2], b""), r"shape \(2,\).*shape=None"),
        (Feature("int32", 2, encoding="tensor"), tensor(3, [1, 2], b""), "shape=None"),
    ],
    ids=range(18),
)
def test_errors(feature, stored, words):
    with pytest.raises(ParseError, match=f"feature 'x' .*{words}"):
        parse(feature, stored)


def parse_steps(feature, values):
    payload = wire.example({}, {"x": [texts(value) for value in values]})
    return make_parser({"x": feature}).sample(payload, 0)["x"]


@pytest.mark.parametrize("shape", [-1, 400])
@pytest.mark.parametrize(
    ("encoding", "step"), [("zlib", zlib.compress(bytes(400))), ("tensor", tensor(4, [400], b""))]
)
def test_the_limit_holds_for_all_steps_together(shape, encoding, step):
    feature = Feature("uint8", shape, encoding=encoding, sequence=True, max_bytes=1200)
    assert np.shape(parse_steps(feature, [step] * 3)) == (3, 400)
    with pytest.raises(
        ParseError, match="step 3 .* 1,200 bytes with the values before.*max_bytes="
    ):
        parse_steps(feature, [step] * 4)


def test_each_record_has_the_whole_limit_and_a_fixed_shape_always_fits():
    payload = example({"x": texts(zlib.compress(bytes(1000)))})
    for feature in ANY_ZLIB, Feature("uint8", 1000, encoding="zlib", max_bytes=10):
        columns = make_parser({"x": feature}).columns(Records.of([payload] * 3), None)
        assert np.shape(columns["x"]) == (3, 1000)


def test_a_repeated_string_counts_with_its_length():
    feature = Feature("str", None, encoding="tensor", max_bytes=10_000)
    assert parse(feature, tensor(7, [50], part(8, b"a" * 100))) == ["a" * 100] * 50
    with pytest.raises(ParseError, match="unfolds to more than 10,000 bytes"):
        parse(feature, tensor(7, [500], part(8, b"a" * 100)))
