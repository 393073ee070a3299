import io
import random
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import PIL.Image
import pytest
import torch
import wire
from code_paths import each_path, records_of  # noqa: F401
from wire import example, floats, ints, plain, texts

from wds_tfrec.errors import ParseError
from wds_tfrec.features import Feature, make_parser
from wds_tfrec.features.dtypes import INTEGERS, integer_range
from wds_tfrec.images import Image


def parse(feature, stored):
    """The value of one feature, checked to be the same in a sample and in each row of a batch."""
    payload = example({"x": stored} if stored is not None else {"other": ints(1)})
    parser = make_parser({"x": feature})
    column = parser.columns(records_of([payload] * 10), None)["x"]
    value = parser.sample(payload, 0)["x"]
    assert [plain(row) for row in column] == [plain(value)] * 10
    return value


@pytest.mark.parametrize(
    ("feature", "stored", "expected"),
    [
        (Feature("int64"), ints(-7), np.int64(-7)),
        (Feature(np.int16, (2, 2)), ints(1, 2, 3, -4), np.int16([[1, 2], [3, -4]])),
        (Feature("int64", (-1, 2)), ints(1, 2, 3, 4), np.int64([[1, 2], [3, 4]])),
        (Feature("int32", -1), b"", np.int32([])),
        (Feature("int32", 0), ints(), np.int32([])),
        (Feature("float32"), floats(0.1), np.float32(0.1)),
        (Feature("float64", 1), floats(0.5), np.float64([0.5])),
        (Feature("float16"), floats(0.1), np.float16(0.1)),
        (Feature("bytes"), texts(b"\xff\0"), b"\xff\0"),
        (Feature("bytes", -1), texts(b"a\0"), [b"a\0"]),
        (Feature(str), texts("é".encode()), "é"),
        (Feature("str", (2, -1)), texts(b"a", b""), [["a"], [""]]),
        (Feature("int8", default=-1), None, np.int8(-1)),
        (Feature("float32", 2, default=1.5), b"", np.float32([1.5, 1.5])),
        (Feature("int64", (-1, 4), default=[]), None, np.empty((0, 4), "i8")),
        (Feature("int64", -1, default=[5]), ints(), np.int64([])),
        (Feature("str", default="none"), None, "none"),
        (Feature("bytes", 2, default=b"\0"), None, [b"\0", b"\0"]),
    ],
)
def test_values(feature, stored, expected):
    value = parse(feature, stored)
    assert (type(value), plain(value)) == (type(expected), plain(expected))


def test_bfloat16_rounds_as_torch_does():
    torch = pytest.importorskip("torch")
    values = [1.00390625, 1.01171875, -0.1, 1e30, float("inf"), float("nan")]
    expected = torch.tensor(values).bfloat16()
    for shape in 6, -1:
        assert plain(parse(Feature(torch.bfloat16, shape), floats(*values))) == plain(expected)
    assert plain(parse(Feature("bfloat16", default=-0.1), None)) == plain(expected[2])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_fit_up_to_their_limits_and_no_further(dtype):
    low, high = integer_range(dtype)
    for shape, rest in ((), []), (50, [0] * 49):
        for value in low, min(high, 2**63 - 1):
            assert np.ravel(parse(Feature(dtype, shape), ints(value, *rest))).tolist()[0] == value
        for value in {low - 1, high + 1} - {-(2**63) - 1, 2**63, 2**64}:
            payloads = [example({"x": ints(v, *rest)}) for v in [0, value] + [0] * 10]
            with pytest.raises(ParseError, match=f"'x' holds {value}, which does not fit {dtype}"):
                make_parser({"x": Feature(dtype, shape)}).columns(records_of(payloads), None)


@pytest.mark.parametrize(
    ("feature", "good", "bad", "words"),
    [
        (Feature("int64"), ints(1), floats(1), "stored as float32, but is declared as Feature"),
        (Feature("float32"), floats(1), ints(2**21), "stored as int64"),
        (Feature("bytes"), texts(b""), ints(1), "stored as int64"),
        (Feature("uint8"), ints(1), texts(b"1"), "stored as bytes.*encoding="),
        (Feature("int64"), ints(1), ints(1, 2), r"has 2 values, but its shape \(\) needs 1.*-1"),
        (Feature("int64"), ints(1), ints(), "has 0 values.*give it a default="),
        (Feature("int64", 3), ints(1, 2, 3), ints(*range(5000)), "has 5000 values"),
        (Feature("float32", 2), floats(1, 2), floats(1), "has 1 values"),
        (Feature("int64", (-1, 2)), ints(), ints(1), "needs a multiple of 2"),
        (Feature("bytes"), texts(b""), texts(b"a", b"b"), "has 2 values"),
        (Feature("str"), texts(b""), texts(b"a\xff"), 'not UTF-8 at byte 1; declare it as "bytes"'),
        (Feature("float16"), floats(1), floats(1e9), "does not fit float16"),
    ],
    ids=range(12),
)
def test_errors_name_the_feature_and_the_row(feature, good, bad, words):
    payloads = [example({"x": bad if row == 3 else good}) for row in range(20)]
    with pytest.raises(ParseError, match=f"feature 'x' .*{words}") as caught:
        make_parser({"x": feature}).columns(records_of(payloads), None)
    assert caught.value.row == 3


def test_a_missing_feature_lists_those_present():
    payload = example({"b": ints(1), "a\x1b": ints(1)}, {"steps": []})
    for key, feature, words in [
        ("x", Feature("int64", -1), r"'x' is missing: .* has 'a\\x1b', 'b', 'steps'.*default="),
        ("steps", Feature("int64"), "with sequence=True"),
        ("b", Feature("int64", sequence=True), "without sequence=True"),
    ]:
        with pytest.raises(ParseError, match=words):
            make_parser({key: feature}).sample(payload, 0)


def test_defaults_do_not_hide_records_of_another_type():
    parser = make_parser({"x": Feature("int64", default=4)})
    assert parser.columns(records_of([b"", b"\x0a\0"]), None)["x"].tolist() == [4, 4]
    for payload in b"\x08\x01", wire.part(1, example({"x": ints(1)})):
        with pytest.raises(ParseError, match="parse="):
            parser.columns(records_of([payload] * 10), None)


def test_defaults_are_not_shared_between_samples():
    parser = make_parser({"x": Feature("int64", -1, default=np.array([1]))})
    parser.sample(b"", 0)["x"][0] = 9
    assert parser.sample(b"", 0)["x"].tolist() == [1]


def test_a_wide_table_with_keys_in_any_order(each_path):  # noqa: F811
    rng = random.Random(0)
    names = ["n" * size for size in range(1, 40)] + [f"long/{i:03}/" + "x" * 20 for i in range(60)]
    table = {}
    for name in names:
        dtype = rng.choice(["float32", "int64", "int32", "uint8"])
        bits = 8 * np.dtype(dtype).itemsize
        values = np.uint64([rng.getrandbits(rng.randint(1, bits)) for _ in range(40)])
        table[name] = values.astype(dtype)
    encode = {name: floats if table[name].dtype.kind == "f" else ints for name in names}
    payloads = [
        example({name: encode[name](table[name][row].item()) for name in rng.sample(names, 99)})
        for row in range(40)
    ]
    parser = make_parser({name: Feature(table[name].dtype) for name in names[::2]})
    records = wire.open_reader(wire.shard(payloads)).read()
    with ThreadPoolExecutor(3) as pool:
        for columns in pool.map(parser.columns, [records] * 3, [None] * 3):
            assert plain(columns) == plain({name: table[name] for name in names[::2]})
            assert all(c.flags.writeable and c.flags.c_contiguous for c in columns.values())
    assert each_path == "python" or parser._parse_together(records), "the compiled core declined"


def test_columns_take_every_legal_wire_form():
    for seed in range(200):
        payload = wire.OddWriter(random.Random(seed)).record()
        expected = {
            name: value
            for name, value in wire.protobuf_values(payload)[0].items()
            if isinstance(value, np.ndarray)
        }
        if expected:
            features = {name: Feature(value.dtype, value.shape) for name, value in expected.items()}
            columns = make_parser(features).columns(records_of([payload] * 9), None)
            assert plain({name: column[0] for name, column in columns.items()}) == plain(expected)


def test_sequence_features():
    lists = {"x": [ints(1, 2), ints(3, 4)], "words": [texts(b"a")], "ragged": [floats(1), b""]}
    payload = example({"x": ints(9)}, lists)
    features = {
        "x": Feature("int64"),
        "feature_lists/x": Feature("int32", 2, sequence=True),
        "words": Feature("str", sequence=True),
        "ragged": Feature("float32", -1, sequence=True),
        "absent": Feature("int64", 3, sequence=True, default=[]),
    }
    assert plain(make_parser(features).sample(payload, 0)) == plain(
        {
            "x": np.int64(9),
            "feature_lists/x": np.int32([[1, 2], [3, 4]]),
            "words": ["a"],
            "ragged": [np.float32([1]), np.float32([])],
            "absent": np.empty((0, 3), "i8"),
        }
    )
    with pytest.raises(ParseError, match="'ragged' at step 1 has 0 values"):
        make_parser({"ragged": Feature("float32", sequence=True)}).sample(payload, 0)


def test_images_get_their_seeds_and_parsers_pickle():
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    payload = example({"image": texts(png.getvalue()), "label": ints(3)})
    image = Image(8, crop="random", flip=True)
    parser = make_parser({"image": image, "label": Feature("int64")})
    parser = cloudpickle.loads(cloudpickle.dumps(parser))
    assert parser.random and parser.heavy and parser.batchable
    columns = parser.columns(records_of([payload] * 2), np.uint64([11, 2**63]))
    for row, seed in enumerate([11, 2**63]):
        picture = image.sample("image", png.getvalue(), seed)["image"]
        expected = {"image": torch.from_numpy(picture), "label": np.int64(3)}
        assert plain(parser.sample(payload, seed)) == plain(expected)
        assert plain({key: column[row] for key, column in columns.items()}) == plain(expected)


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: Feature("string"), "dtype must be one of"),
        (lambda: Feature(float), "dtype must be one of"),
        (lambda: Feature("int64", (None,)), "-1 for any length"),
        (lambda: Feature("int64", (-1, -1)), "use one -1"),
        (lambda: Feature("int64", (-2,)), "-1 for any length"),
        (lambda: Feature("int64", encoding="gzip"), "encoding must be"),
        (lambda: Feature("bytes", encoding="raw"), "dtype of the numbers"),
        (lambda: Feature("complex64"), "give encoding="),
        (lambda: Feature("uint8", default=-1), "default .* does not fit uint8"),
        (lambda: Feature("int64", default=0.5), "default .* does not fit int64"),
        (lambda: Feature("int64", default="1"), "default .* must be numbers"),
        (lambda: Feature("str", default=0), "default .* must be bytes or str"),
        (lambda: Feature("int64", 3, default=[1, 2]), "default .* has 2 values"),
        (lambda: Feature("int64", sequence=True, default=1), "only default"),
        (lambda: make_parser({}), "features is empty"),
        (lambda: make_parser(["x"]), "must be a dict"),
        (lambda: make_parser({"x": "int64"}), "must be a wds_tfrec.Feature or Image"),
        (lambda: make_parser({"__key__": Feature("str")}), "reserved"),
        (lambda: make_parser({"x": Feature("str")}, "raw"), "can't be combined"),
        (lambda: make_parser(None, "sequence"), "parse must be"),
    ],
)
def test_wrong_declarations_are_refused_at_once(declare, words):
    with pytest.raises((TypeError, ValueError), match=words):
        declare()


def test_other_forms_of_parse():
    payload = example({"x": ints(5)})
    assert make_parser(None, "raw").sample(payload, 0) == {"record": payload}
    assert make_parser(None, lambda data: {"n": len(data)}).sample(b"abc", 0) == {"n": 3}
    messages = make_parser(None, wire.message_classes()["SequenceExample"])
    assert messages.sample(payload, 0)["record"].context.map["x"].int64_list.value == [5]
    assert make_parser(messages) is messages
    for parser, words in [
        (messages, "not a SequenceExample"),
        (make_parser(None, len), "must return a dict, not int"),
        (make_parser(None, int), "raised ValueError"),
    ]:
        with pytest.raises(ParseError, match=words):
            parser.sample(b"\xff", 0)
