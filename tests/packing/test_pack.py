"""`pack` through real shards, against a model in plain Python."""

import json
import os
import pickle
import random
import threading
from functools import partial
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
import webdataset as wds
from packing_model import packed_rows
from shards import assert_resumes_everywhere

import wds_tfrec as wt
from wds_tfrec.features.declared import DeclaredParser
from wds_tfrec.packing import fallback, rows
from wds_tfrec.verbs.pack import Pack

TOKENS = wt.Feature("int32", (-1,))


def same(sample):
    return sample


@pytest.fixture
def stored(tmp_path):
    def store(documents, features=None, **options):
        path = str(tmp_path / f"{len(list(tmp_path.iterdir()))}.tfrecord")
        with wt.TFRecordWriter(path) as writer:
            for document in documents:
                writer.write({key: np.array(each, np.int64) for key, each in document.items()})
        features = features or dict.fromkeys(documents[0], TOKENS)
        return wt.TFRecordDataset(path, features=features, **options)

    return store


@pytest.fixture(params=["columns", "samples"])
def source(request, stored):
    """Like `stored`, on the fast path and off it. The hook keeps `pack` from counting."""
    if request.param == "columns":
        return partial(stored, shard_shuffle=list)
    return lambda *arguments, **options: stored(*arguments, **options).map(same)


@pytest.fixture
def given(stored):
    """A dataset of any Python values, one for each record."""

    def dataset(samples, **options):
        numbers = stored([{"n": [n]} for n in range(len(samples))], **options)
        return numbers.map(lambda sample: samples[sample["n"][0]])

    return dataset


def listed(dataset):
    return [{key: row[key].tolist() for key in row if key[:2] != "__"} for row in dataset]


def documents_of(count, seed=0, **longest):
    generator = random.Random(seed)
    return [
        {
            key: [generator.randrange(1, 70_000) for _ in range(generator.randint(0, most))]
            for key, most in longest.items()
        }
        for _ in range(count)
    ]


def labelled(documents):
    return [{"x": each["x"], "labels": [-token for token in each["x"]]} for each in documents]


CASES = {
    "whole": (documents_of(1300, x=16), {"x": 16}, {}),
    "truncated": (documents_of(900, x=24), {"x": 16}, {"overflow": "truncate"}),
    "mostly cut off": (documents_of(40, x=200), {"x": 16}, {"overflow": "truncate"}),
    "dropped": (documents_of(1300, x=24, y=5), {"x": 16, "y": 4}, {"overflow": "drop"}),
    "split": (documents_of(1300, x=40), {"x": 16}, {"split": True}),
    "rows of one": (documents_of(500, x=3), {"x": 1}, {"split": True}),
    "labels": (
        labelled(documents_of(200, x=9)),
        {"x": 9, "labels": 9},
        {"value": {"labels": -100}},
    ),
    "split labels": (labelled(documents_of(200, x=30)), {"x": 9, "labels": 9}, {"split": True}),
    "two lengths": (documents_of(1100, a=12, b=5), {"b": 4, "a": 16}, {"overflow": "truncate"}),
}


@pytest.mark.parametrize("case", CASES)
def test_rows_are_those_of_the_model_on_each_path(stored, case):
    documents, lengths, options = CASES[case]
    expected = packed_rows(documents, lengths, **options)
    fast = stored(documents, shard_shuffle=list).pack(lengths, **options)
    assert listed(fast) == expected
    assert listed(stored(documents).map(same).pack(lengths, **options)) == expected
    with mock.patch.object(rows, "loops", fallback):
        assert listed(fast) == expected
    for threads in 1, 3:
        batches = listed(wt.Loader(fast.batched(7), num_threads=threads))
        for key in expected[0]:
            assert [row for each in batches for row in each[key]] == [row[key] for row in expected]


@pytest.mark.parametrize("case", CASES)
def test_counted_rows_are_those_of_the_model_for_each_block(stored, case, tmp_path):
    documents, lengths, options = CASES[case]
    mapped = stored(documents).map(same).pack(lengths, **options).counted(tmp_path / "counts")
    [shard] = json.loads((tmp_path / "counts").read_text())["shards"]
    blocks = [documents[start:stop] for start, stop in pairwise(shard["records"])]
    expected = [row for block in blocks for row in packed_rows(block, lengths, **options)]
    assert listed(mapped) == listed(stored(documents).pack(lengths, **options)) == expected


def test_a_counted_pack_skips_an_unfit_document_or_names_it(stored):
    documents = [{"x": [1]}, {"x": [2] * 5}, {"x": []}, {"x": [3]}]
    with pytest.raises(wt.DataError, match="record 1, .* has length 5"):
        list(stored(documents).pack({"x": 4}))
    loader = wt.Loader(stored(documents, handler=wds.ignore_and_continue).pack({"x": 4}))
    assert [row["x"] for row in listed(loader)] == [[1, 3, 0, 0]]
    assert loader.stats()["skips"] == 1


def test_the_example_of_the_guide(given):
    documents = given([{"x": [1, 2, 3]}, {"x": [4, 5, 6, 7]}, {"x": [8]}, {"x": [9, 10]}])
    assert listed(documents.pack({"x": 6})) == [
        {
            "x": [1, 2, 3, 8, 0, 0],
            "x/segments": [1, 1, 1, 2, 0, 0],
            "x/positions": [0, 1, 2, 0, 0, 0],
        },
        {
            "x": [4, 5, 6, 7, 9, 10],
            "x/segments": [1, 1, 1, 1, 2, 2],
            "x/positions": [0, 1, 2, 3, 0, 1],
        },
    ]
    assert listed(documents.pack({"x": 6}, split=True)) == [
        {
            "x": [1, 2, 3, 4, 5, 6],
            "x/segments": [1, 1, 1, 2, 2, 2],
            "x/positions": [0, 1, 2, 0, 1, 2],
        },
        {
            "x": [7, 8, 9, 10, 0, 0],
            "x/segments": [1, 2, 3, 3, 0, 0],
            "x/positions": [0, 0, 0, 1, 0, 0],
        },
    ]


def test_declared_features_are_never_parsed_one_sample_at_a_time(stored):
    dataset = stored(documents_of(50, x=8, unnamed=3)).pack({"x": 8}).batched(4)
    with mock.patch.object(DeclaredParser, "sample", side_effect=AssertionError):
        batch = next(iter(pickle.loads(pickle.dumps(dataset))))
    assert {key: value.dtype for key, value in batch.items() if key[:2] != "__"} == {
        "x": torch.int32,
        "x/segments": torch.int32,
        "x/positions": torch.int64,
    }


@pytest.mark.parametrize("split, least", [(True, 0.99), (False, 0.985)])
@pytest.mark.parametrize("sigma", [0.5, 1.0, 1.5])
def test_even_the_smallest_blocks_are_full(given, split, least, sigma):
    generator, real, slots = np.random.default_rng(0), 0, 0
    for _ in range(4):
        lengths = generator.lognormal(np.log(500), sigma, 1000).astype(int)
        tokens = np.cumsum(lengths if split else np.minimum(lengths, 2048))
        lengths = lengths[tokens < Pack.least_block_items * 2048]
        dataset = given([{"x": np.ones(length, np.int8)} for length in lengths])
        for row in dataset.pack({"x": 2048}, split=split, overflow="truncate"):
            real, slots = real + int(row["x"].sum()), slots + 2048
    assert real / slots >= least


def test_token_counts_sum_over_the_packed_keys(given):
    samples = [{"a": [0, 0, 0], "b/segments": [5]}, {"a": [1, 1], "b/segments": [5, 5]}]
    loader = wt.Loader(given(samples).pack({"a": 4, "b/segments": 3}).batched(2))
    assert len(list(loader)) == 1 and loader.stats()["token_share"] == 8 / 14


def test_rows_have_their_own_keys_though_one_record_spans_chunks(stored):
    pieces = stored([{"x": [1]}] * 2).flat_map(lambda sample: [{"x": [1, 2]}] * 700)
    keys = [row["__key__"] for row in pieces.pack({"x": 2})]
    assert keys == [f"0:{row // 700}:{row}" for row in range(1400)]


def test_repeats_that_fill_an_epoch_get_rows_of_their_own(stored):
    dataset = stored([{"x": [1]}, {"x": [2]}, {"x": [3]}]).with_epoch(5).pack({"x": 8})
    (batch,) = dataset.batched(2, pad=True)
    assert batch["x"][batch["__mask__"]].tolist() == [[1, 2, 3, 0, 0, 0, 0, 0]]


def test_a_streaming_pack_resumes(stored):
    dataset = stored(documents_of(40, x=8)).shuffle(10).pack({"x": 8}).shuffle(5).batched(4)
    assert_resumes_everywhere(lambda: wt.Loader(dataset))


def test_a_state_knows_what_decides_the_rows():
    def described(lengths, split=False, value=0, overflow="error"):
        return Pack(wds.reraise_exception, lengths, split, value, overflow).describe()

    assert described({"a": 4, "b": 2}) == described({"b": 2, "a": np.int32(4)}, value=1)
    others = [described({"a": 5}), described({"b": 4}), described({"a": 4}, split=True)]
    others += [described({"a": 4}, overflow="truncate"), described({"a": 4})]
    assert len({*others, described({"a": 4}, overflow="drop")}) == 6
    # Stored states and files of counts hold these words.
    assert others[2:] == [
        "pack({'a': 4}, split=True)",
        "pack({'a': 4}, overflow='truncate')",
        "pack({'a': 4})",
    ]
    assert described({"a": 4}, split=True, overflow="truncate") == others[2]


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
@pytest.mark.parametrize("split", [False, True])
def test_a_map_may_give_any_sequence(given, kind, split):
    samples = [{"x": kind(x), "in": {"mask": kind([True] * len(x))}} for x in ([], [1, 2], [], [3])]
    (row,) = given(samples).pack({"x": 4, "in/mask": 4}, split=split)
    assert (row["x"].dtype, row["x"].tolist()) == (np.int64, [1, 2, 3, 0])
    assert (row["in/mask"].dtype, row["in/mask"].tolist()) == (bool, [True, True, True, False])


def test_a_map_may_use_one_array_again(stored):
    array = np.zeros(1, np.int64)

    def overwrite(sample):
        array[:] = sample["x"]
        return {"x": array}

    (row,) = stored([{"x": [1]}, {"x": [2]}]).map(overwrite).pack({"x": 2})
    assert row["x"].tolist() == [1, 2]


@pytest.mark.parametrize("split", [False, True])
def test_trailing_dimensions_stay(source, split):
    dataset = source([{"x": [1, 2, 3, 4]}, {"x": [5, 6]}], {"x": wt.Feature("int16", (-1, 2))})
    (row,) = listed(dataset.pack({"x": 4}, split=split, value=-1))
    assert (row["x"], row["x/segments"]) == ([[1, 2], [3, 4], [5, 6], [-1, -1]], [1, 1, 2, 0])


def test_arrays_in_any_memory_order(given):
    (row,) = given([{"x": np.arange(6.0).reshape(2, 3).T}]).pack({"x": 3})
    assert row["x"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_empty_documents_are_counted_and_take_no_segment(source):
    documents = [{"a": [], "b": []}, {"a": [], "b": [7]}, {"a": [], "b": []}, {"a": [1], "b": [8]}]
    loader = wt.Loader(source(documents).pack({"a": 2, "b": 2}))
    (row,) = listed(loader)
    assert (row["a/segments"], row["b/segments"]) == ([2, 0], [1, 2])
    assert loader.stats()["empty_documents"] == 2
    with pytest.warns(UserWarning, match="no batch: the stages drop them all|pack left nothing"):
        assert not listed(source(documents[:1]).pack({"a": 2}, split=True))


@pytest.mark.parametrize(
    "split, message",
    [(False, "'b' has length 5, but pack's rows hold 4"), (True, "{'a': 1, 'b': 5}")],
)
def test_an_unfit_document_goes_to_the_handler(source, split, message):
    documents = [{"a": [n], "b": [n] * (5 if n in (2, 4) else 1)} for n in range(1, 6)]

    def tokens(**options):
        dataset = source(documents, **options).pack({"a": 4, "b": 4}, split=split)
        return [row["a"] for row in listed(dataset)]

    with pytest.raises(wt.DataError, match=r"\.tfrecord, record 1, byte offset \d+: ") as caught:
        tokens()
    assert message in str(caught.value)
    errors = []
    assert tokens(handler=lambda error: errors.append(error) or True) == [[1, 3, 5, 0]]
    assert [error.record for error in errors] == [1, 3]
    assert tokens(handler=wds.ignore_and_stop) == [[1, 0, 0, 0]]


def test_a_bad_feature_that_is_not_packed_still_loses_its_record(source):
    documents = [{"x": [1], "y": [1]}, {"x": [2], "y": [1, 1]}, {"x": [3], "y": [1]}]
    features = {"x": TOKENS, "y": wt.Feature("int64")}
    (row,) = source(documents, features, handler=wds.ignore_and_continue).pack({"x": 3})
    assert row["x"].tolist() == [1, 3, 0]


@pytest.mark.parametrize(
    "sample, message",
    [
        ({"y": [1]}, r"there is no 'x'; the sample has \['y'"),
        ({"x": "some text"}, "Tokenise text"),
        ({"x": ["a", 1]}, "sequences of numbers"),
        ({"x": ["a"]}, "is str, but was int64"),
        ({"x": 3}, "sequences of numbers"),
        ({"x": [2**70]}, "sequences of numbers"),
        ({"x": np.zeros((2, 0))}, "sequences of numbers"),
        ({"x": [[1], [1, 2]]}, "can't make one NumPy array"),
        ({"x": torch.ones(2, dtype=torch.bfloat16)}, "is bfloat16, but was int64"),
        ({"x": [[1, 2]]}, "batch axis"),
        ({"x": [0.5]}, "is float64, but was int64"),
        (([1],), "needs dict samples"),
    ],
)
def test_a_bad_sample_names_its_record(given, sample, message):
    samples = [{"x": [1]}, sample, {"x": [2]}]
    with pytest.raises(wt.DataError, match=f"record 1, .*{message}"):
        list(given(samples).pack({"x": 3}))
    for handler, tokens in (wds.ignore_and_continue, [1, 2, 0]), (wds.ignore_and_stop, [1, 0, 0]):
        (row,) = given(samples, handler=handler).pack({"x": 3})
        assert row["x"].tolist() == tokens


def test_batches_are_refused(stored):
    with pytest.raises(ValueError, match="put it before batched"):
        list(stored([{"x": [1]}] * 2).batched(2).pack({"x": 4}))


@pytest.mark.parametrize(
    "lengths, options, message",
    [
        (2048, {}, "takes a dict"),
        ({}, {}, "takes a dict"),
        ({"x": 0}, {}, "whole lengths"),
        ({"x": 2.0}, {}, "whole lengths"),
        ({"x": True}, {}, "whole lengths"),
        ({"x": 2**31}, {}, "whole lengths"),
        ({"__key__": 4}, {}, "reserved"),
        ({"x": 4, "x/positions": 4}, {}, "would overwrite 'x/positions'"),
        ({"x": 4, "y": 2}, {"split": True}, "need one length"),
        ({"x": 4}, {"split": "no"}, "True or False"),
        ({"x": 4}, {"overflow": "skip"}, "overflow must be"),
        ({"x": 4}, {"value": None}, "must be a number"),
        ({"x": 4}, {"value": "0"}, "does not fit 'x', which is int32"),
        ({"x": 4}, {"value": {"y": 1}}, "value names 'y'"),
        ({"x": 4}, {"value": 0.5}, "does not fit 'x', which is int32"),
        ({"x": 4}, {"value": 2**40}, "does not fit 'x', which is int32"),
    ],
)
def test_bad_arguments_fail_where_they_are_written(stored, lengths, options, message):
    dataset = stored([{"x": [1]}])
    with pytest.raises((TypeError, ValueError), match=message):
        dataset.pack(lengths, **options)


def test_a_value_that_fits_no_sample_is_no_error_of_a_record(given):
    dataset = given([{"x": np.ones(1, np.uint16)}], handler=wds.ignore_and_continue)
    with pytest.raises(ValueError, match="-100 does not fit 'x', which is uint16"):
        list(dataset.pack({"x": 2}, value=-100))


def test_a_long_row_does_not_keep_its_whole_chunk_alive(tmp_path):
    with wt.TFRecordWriter(tmp_path / "data") as writer:
        for _ in range(40):
            writer.write({"t": np.ones(1 << 16, int)})
    documents = wt.TFRecordDataset(tmp_path / "data").map(dict)
    row = next(iter(documents.pack({"t": 1 << 16}, split=True)))["t"]
    assert row.nbytes <= row.base.nbytes <= 8 << 20


def test_a_named_pipe_is_packed_in_one_reading(tmp_path):
    with wt.TFRecordWriter(tmp_path / "plain") as writer:
        for number in range(50):
            writer.write({"t": [number + 1] * 3})
    os.mkfifo(fifo := tmp_path / "fifo")
    content = (tmp_path / "plain").read_bytes()
    threading.Thread(target=fifo.write_bytes, args=(content,), daemon=True).start()
    packed = wt.TFRecordDataset(fifo, features={"t": TOKENS}).pack({"t": 6})
    # Before the pass, which would wait for ever if counting had used the pipe up.
    assert not any(verb.ends_head for verb in packed._recipe.verbs)
    tokens = np.concatenate([row["t"] for row in packed])
    assert sorted(tokens) == np.repeat(np.arange(1, 51), 3).tolist()
