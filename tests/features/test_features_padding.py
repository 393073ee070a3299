import cloudpickle
import numpy as np
import pytest
from code_paths import each_path, records_of  # noqa: F401
from wire import example, floats, ints, plain, texts

from wds_tfrec.errors import ParseError
from wds_tfrec.features import Feature, Padding, make_parser


def raw(*values):
    return texts(np.int16(values).tobytes())


@pytest.mark.parametrize(
    ("dtype", "encoding", "encode"),
    [("int64", None, ints), ("int8", None, ints), ("float32", None, floats), ("int16", "raw", raw)],
)
def test_the_batch_path_pads_as_the_stage_does(dtype, encoding, encode):
    parser = make_parser({"x": Feature(dtype, (-1, 2), encoding=encoding, default=[[7, 8]])})
    payloads = [example({"x": encode(*range(size))}) for size in (0, 2, 4, 100)] + [b""]
    padding = Padding({"x": 2}, -1, "truncate")
    padded = cloudpickle.loads(cloudpickle.dumps(parser.padded(padding)))
    columns = padded.columns(records_of(payloads), None)
    rows = [[-1] * 4, [0, 1, -1, -1], [0, 1, 2, 3], [0, 1, 2, 3], [7, 8, -1, -1]]
    expected = {"x": np.array(rows, dtype).reshape(5, 2, 2), "x/length": np.int64([0, 1, 2, 2, 1])}
    assert plain(columns) == plain(expected)
    for row, payload in enumerate(payloads):
        sample = padding.apply(parser.sample(payload, 0))
        assert plain(sample) == plain({key: column[row] for key, column in columns.items()})
    with pytest.raises(ParseError, match=r"'x' has length 50, but pad_to allows 2.*truncate") as e:
        parser.padded(Padding({"x": 2})).columns(records_of(payloads), None)
    assert e.value.row == 3


def test_what_the_batch_path_leaves_to_the_stage():
    parser = make_parser(
        {"s": Feature("str", -1), "n": Feature("int64"), "u": Feature("uint8", -1)}
    )
    for key in "s", "n", "unknown":
        assert parser.padded(Padding({key: 3})) is None
    assert parser.padded(Padding({"u": 3}, -1)) is None


def test_text_steps_and_tensors():
    assert Padding({"x": 2}, "").apply({"x": ["a"]}) == {"x": ["a", ""], "x/length": 1}
    steps = [np.int64([1, 2])]
    assert Padding({"x": 2}).apply({"x": steps})["x"].tolist() == [[1, 2], [0, 0]]
    torch = pytest.importorskip("torch")
    for dtype in torch.bfloat16, torch.int32:
        padded = Padding({"x": 2}, -1).apply({"x": torch.ones(1, dtype=dtype)})["x"]
        assert plain(padded) == plain(torch.tensor([1, -1], dtype=dtype))


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"y": 1}, r"no 'x'; the sample has \['y'\]"),
        ({"x": np.uint8([1])}, "value -1 does not fit 'x', which is uint8"),
        ({"x": np.int64(1)}, "can't pad 'x'"),
        ({"x": b"text"}, "can't pad 'x'"),
        ({"x": [b"a", b"b"]}, "can't pad 'x'"),
        ({"x": [np.ones(1), np.ones(2)]}, "can't pad 'x'"),
        ({"x": np.ones(1), "x/length": 1}, "would overwrite"),
        ((np.ones(1),), "before to_tuple"),
    ],
)
def test_errors(sample, words):
    with pytest.raises(ParseError, match=words):
        Padding({"x": 3}, -1).apply(sample)


@pytest.mark.parametrize(
    "arguments", [(5,), ({"x": 0},), ({"x": 1.5},), ({"x": 1}, None), ({"x": 1}, 0, "cut")]
)
def test_wrong_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=r"pad_to|overflow"):
        Padding(*arguments)
