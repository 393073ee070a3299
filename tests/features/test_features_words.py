"""Strings, hashes, vocabularies and lists, with TensorFlow as the oracle."""

import copy
import gc
import json
import pickle
import random
import tracemalloc

import numpy as np
import pytest
from code_paths import compiled_code_alone, each_path, records_of  # noqa: F401
from wire import example, floats, ints, part, plain, shard, texts

from wds_tfrec.errors import ParseError
from wds_tfrec.features import Feature, Padding, make_parser, words

# Each length up to three blocks of 64 bytes, so all of the hash's classes with their borders.
STRINGS = [random.Random(size).randbytes(size) for size in [*range(200), 255, 256, 257, 5000]]
BUCKETS = [1, 2, 1_000_003, 2**32, 2**63 - 1]
VOCABULARY = ["", "é", *(f"word{number}" * (1 + number % 9) for number in range(300))]
TABLE = {
    "price": Feature("float32", default=-1),
    "site": Feature("bytes", default=b"none", hash_buckets=1_000_003),
    "name": Feature("bytes", default=b""),
    "country": Feature("str", default="é", vocabulary=VOCABULARY, hash_buckets=5),
    "known": Feature("str", vocabulary=VOCABULARY),
    "pair": Feature("bytes", 2, hash_buckets=97),
    "history": Feature("int64", default=[], ragged=True),
    "weights": Feature("float32", default=[], ragged=True),
    "tags": Feature("bytes", default=[], ragged=True, vocabulary=VOCABULARY, hash_buckets=5),
    "query": Feature("str", default=[], ragged=True, hash_buckets=2**40),
}
ORACLE = """
import json, sys, tensorflow as tf
Fixed, Ragged, hashed = tf.io.FixedLenFeature, tf.io.RaggedFeature, tf.strings.to_hash_bucket_fast
strings, buckets, words = json.load(open(sys.argv[2]))
strings = list(map(bytes.fromhex, strings))
pairs = tf.lookup.KeyValueTensorInitializer(words, tf.range(len(words), dtype=tf.int64))
look_up = tf.lookup.StaticVocabularyTable(pairs, 5).lookup
table = tf.io.parse_example(next(iter(tf.data.TFRecordDataset(sys.argv[1]).batch(1000))), {
    "price": Fixed((), tf.float32, -1), "site": Fixed((), tf.string, "none"),
    "name": Fixed((), tf.string, ""), "country": Fixed((), tf.string, "\\xe9"),
    "known": Fixed((), tf.string), "pair": Fixed((2,), tf.string), "history": Ragged(tf.int64),
    "weights": Ragged(tf.float32), "tags": Ragged(tf.string), "query": Ragged(tf.string),
})
for key in "history", "weights", "tags", "query":
    table[key], table[key + "/offsets"] = table[key].values, table[key].row_splits
for key, count in {"site": 1_000_003, "pair": 97, "query": 2**40}.items():
    table[key] = hashed(table[key], count)
for key in "country", "known", "tags":
    table[key] = look_up(table[key])
table = {key: column.numpy().tolist() for key, column in table.items()}
table["name"] = [name.hex() for name in table["name"]]
print(json.dumps([[hashed(strings, count).numpy().tolist() for count in buckets], table]))
"""


def random_row(rng):
    def word():
        return rng.choice([rng.choice(VOCABULARY).encode(), rng.choice(STRINGS)])

    def some(make):
        return [make() for _ in range(rng.choice([0, 1, 2, 6, 6, 30]))]

    row = {
        "price": floats(rng.random()),
        "history": ints(*some(lambda: rng.getrandbits(rng.choice([7, 24, 64])))),
        "weights": floats(*some(rng.random)),
        **{key: texts(word()) for key in ("site", "name", "country", "unused")},
        **{key: texts(*some(word)) for key in ("tags", "query")},
    }
    row = {key: value for key, value in row.items() if rng.random() < 0.85}
    row |= {"known": texts(rng.choice(VOCABULARY).encode()), "pair": texts(word(), word())}
    return example(rng.sample(list(row.items()), len(row)))


ROWS = [random_row(random.Random(seed)) for seed in range(300)]


@pytest.fixture(scope="module")
def expected(tensorflow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    (folder / "shard").write_bytes(shard(ROWS))
    (folder / "words").write_text(json.dumps([[s.hex() for s in STRINGS], BUCKETS, VOCABULARY]))
    return json.loads(tensorflow(ORACLE, folder / "shard", folder / "words"))


def column(feature, *values):
    """A value of None is absent. Enough rows follow for the compiled parser's quickest way."""
    payloads = [example({"y": ints(1)} if value is None else {"x": value}) for value in values]
    return make_parser({"x": feature}).columns(records_of(payloads * 9), None)["x"][: len(values)]


def test_hashes_equal_tensorflows_at_every_length(expected, each_path):  # noqa: F811
    for buckets, ids in zip(BUCKETS, expected[0], strict=True):
        assert words.word_ids(tuple(STRINGS), None, buckets).tolist() == ids
        with compiled_code_alone(each_path):
            found = column(Feature("bytes", hash_buckets=buckets), *map(texts, STRINGS))
        assert (found.dtype, found.tolist()) == ("int64", ids)


def test_the_example_in_tensorflows_manual():
    stored = texts(b"Hello", b"TensorFlow", b"2.x")
    assert column(Feature("str", 3, hash_buckets=3), stored).tolist() == [[0, 2, 2]]


def test_a_random_table_equals_tensorflows(expected, each_path):  # noqa: F811
    parser, found = pickle.loads(pickle.dumps(make_parser(TABLE))), {}
    with compiled_code_alone(each_path):
        columns = parser.columns(records_of(ROWS), None)
    for key, values in columns.items():
        if TABLE[key].ragged:
            values, offsets = values.flat()
            found[f"{key}/offsets"] = offsets.tolist()
        found[key] = [name.hex() for name in values] if key == "name" else values.tolist()
    assert found == expected[1]
    for row in range(0, len(ROWS), 7):
        assert plain(parser.sample(ROWS[row], 0)) == plain({k: c[row] for k, c in columns.items()})


@pytest.mark.parametrize(
    ("feature", "stored", "rows"),
    [
        (Feature("bytes"), [texts(b"a"), texts(b""), texts(b"b" * 300)], [b"a", b"", b"b" * 300]),
        (Feature("str", default="é"), [None, texts(), b"", texts(b"a")], ["é", "é", "é", "a"]),
        (Feature("str", -1), [texts(b"a", b""), texts(), b""], [["a", ""], [], []]),
        (Feature("bytes", -1, default=["x", "y"]), [None, texts(b"a")], [[b"x", b"y"], [b"a"]]),
        (Feature("str", 2, default="x"), [None, texts(b"a", b"b")], [["x", "x"], ["a", "b"]]),
    ],
)
def test_text_takes_no_python_for_each_value(each_path, monkeypatch, feature, stored, rows):  # noqa: F811
    if each_path != "python":
        monkeypatch.setattr("wds_tfrec.features.field.Field.value", None)
    assert column(feature, *stored) == rows


@pytest.mark.parametrize("dtype", ["int8", "int64", "bool", "float32", "float64"])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_an_empty_list_of_numbers_takes_the_default(each_path, dtype, shape):  # noqa: F811
    encode, kind = (floats, 2) if "float" in dtype else (ints, 3)
    zeros = encode(*[0] * max(shape, default=1))
    with compiled_code_alone(each_path):
        found = column(Feature(dtype, shape, default=1), encode(), zeros, part(kind, b""), None)
    assert found.reshape(4, -1).min(axis=1).tolist() == [1, 0, 1, 1]


def test_an_empty_list_of_any_kind_takes_a_default_but_is_a_value_where_lengths_vary():
    assert column(Feature("str", default="x"), ints(), floats()) == ["x", "x"]
    assert column(Feature("int64", default=5), floats(), texts()).tolist() == [5, 5]
    assert plain(column(Feature("int8", -1, default=[5]), ints(), None)) == plain(
        [np.int8([]), np.int8([5])]
    )


def test_ids_of_padded_lists_feature_lists_and_defaults():
    options = {"vocabulary": ["a", "b", b"\xff"], "hash_buckets": 1}
    payloads = [example({"x": texts(b"b", b"?", b"\xff")}, {"y": [texts(b"b"), texts(b"a")]}), b""]
    features = {
        "x": Feature("bytes", -1, default=["b"], **options),
        "y": Feature("str", sequence=True, default=[], **options),
    }
    parser = make_parser(features).padded(Padding({"x": 2}, -1, "truncate"))
    assert plain(parser.columns(records_of(payloads), None)) == plain(
        {
            "x": np.int64([[1, 3], [1, -1]]),
            "x/length": np.int64([2, 1]),
            "y": [np.int64([1, 0]), np.int64([])],
        }
    )


@pytest.mark.parametrize("shape", [(), (-1,)])
def test_an_unknown_word_is_named_with_its_row(shape):
    payloads = [example({"x": texts(b"a\x1b" if row == 3 else b"a")}) for row in range(20)]
    parser = make_parser({"x": Feature("str", shape, vocabulary=["a"])})
    with pytest.raises(ParseError, match=r"'x' holds b'a\\x1b', which is not in.*buckets=1") as e:
        parser.columns(records_of(payloads), None)
    assert e.value.row == 3


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("str", {"vocabulary": ["a", "é", "c", "é".encode()]}, "twice, at the places 1 and 3"),
        ("str", {"vocabulary": []}, "is empty"),
        ("str", {"vocabulary": "words.txt"}, "the words themselves.*got a str"),
        ("str", {"vocabulary": {"a", "b"}}, "in the order of their ids.*got a set"),
        ("str", {"vocabulary": {"a": 1, "b": 0}}, "got a dict"),
        ("str", {"vocabulary": ["a", None]}, "str or bytes; got None"),
        ("str", {"vocabulary": ["a"], "default": ""}, "default of .*<1 words>.* not in its voc"),
        ("str", {"vocabulary": ["a"], "hash_buckets": 2**63 - 1}, "more ids than int64"),
        ("str", {"hash_buckets": 5, "default": 0}, "must be bytes or str"),
        *(("str", {"hash_buckets": n}, "whole number from 1") for n in (0, -1, 1e6, True, 2**63)),
        ("int64", {"hash_buckets": 5}, 'for "bytes" and "str", not int64'),
        ("int64", {"ragged": True, "shape": 3}, "only that may vary"),
        ("int64", {"ragged": True, "shape": (2, -1)}, "only that may vary"),
        ("int64", {"ragged": True, "shape": -1, "sequence": True}, "only that may vary"),
    ],
)
def test_wrong_declarations(dtype, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Feature(dtype, **options)


def test_offsets_replace_no_feature():
    with pytest.raises(ValueError, match="would overwrite 'x/offsets'"):
        make_parser({"x": Feature("int64", ragged=True), "x/offsets": Feature("int64")})


def test_a_process_holds_a_vocabulary_once_and_only_while_it_is_used():
    given = [["one", "two"], np.array(["one", "two"]), (word for word in [b"one", "two"])]
    first, *others = (Feature("str", vocabulary=each) for each in given)
    others += [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    assert all(other.vocabulary is first.vocabulary for other in others)
    other_borders = Feature("str", vocabulary=["on", "etwo"])
    assert make_parser({"x": first}).parses_like(make_parser({"x": others[0]}))
    assert not make_parser({"x": first}).parses_like(make_parser({"x": other_borders}))
    gc.collect()
    held = len(words._in_use)
    del first, others
    gc.collect()
    assert len(words._in_use) == held - 1


def test_a_large_vocabulary_has_no_object_for_each_word(each_path):  # noqa: F811
    if each_path != "fastest":
        pytest.skip("the twin is a dict")
    count = 200_000
    tracemalloc.start()
    feature = Feature("str", vocabulary=map("{:08}".format, range(count)), hash_buckets=1)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 14 * count and len(pickle.dumps(feature)) < 13 * count
    asked = tuple(b"%08d" % number for number in range(count + 1000))
    assert words.word_ids(asked, feature.vocabulary, 1).tolist() == [*range(count), *[count] * 1000]
