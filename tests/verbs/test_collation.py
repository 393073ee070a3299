"""What `batched` makes of lists and mappings, and what a user's collator gets."""

from collections import UserDict
from types import MappingProxyType

import numpy as np
import pytest
import torch
from processes import need
from shards import write_shards
from wire import plain

import wds_tfrec as wt


@pytest.fixture
def data(tmp_path):
    return wt.TFRecordDataset(write_shards(tmp_path, [6]), features={"id": wt.Feature("int64")})


def batch_of(data, rows):
    return next(iter(data.map(lambda sample: {"x": rows[sample["id"] % 2]}).batched(2)))["x"]


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        ([[1, 2], [3, 4]], torch.int64),
        ([[[1], [2]], [[3], [4.5]]], torch.float64),
        ([[True], [False]], torch.bool),
        ([[np.int8(1)], [np.int8(2)]], torch.int8),
    ],
)
def test_lists_of_numbers_become_tensors(data, rows, dtype):
    assert plain(batch_of(data, rows)) == plain(torch.tensor(rows, dtype=dtype))


@pytest.mark.parametrize(
    "rows", [[["a"], []], [[], []], [[1, "a"], [2, "b"]], [[1, None], [2, 3]], [[{"a": 1}], []]]
)
def test_other_lists_stay(data, rows):
    assert batch_of(data, rows) == rows


@pytest.mark.parametrize(
    "rows",
    [[1, 2**63 + 1], [[1, 2**63 + 1], [2, 3]], [np.int64([-1]), np.uint64([2**53 + 1])]],
)
def test_large_hashes_are_not_rounded(data, rows):
    with pytest.raises(wt.DataError, match=r"sample\['x'\]: \d+ would be rounded"):
        batch_of(data, rows)
    for exact in [np.uint64(1), np.uint64(2**63 + 1)], [1, 2**63 - 1], [1, 1e300]:
        assert batch_of(data, exact).tolist() == exact


@pytest.mark.parametrize("verb", ["pack", "frames", "pad_to"])
def test_nor_are_they_by_other_verbs(data, verb):
    hashes = data.map(lambda sample: {"x": [1, 2**63 + 1]})
    with pytest.raises(wt.DataError, match=f"{2**63 + 1} would be rounded"):
        list(getattr(hashes, verb)({"x": [0] if verb == "frames" else 4}))


def test_lists_of_arrays_stay_lists_of_tensors(data):
    found = batch_of(data, [[np.ones(1), np.ones(2)], []])
    assert plain(found) == plain([[torch.ones(1).double(), torch.ones(2).double()], []])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[], [1, 2]], r"\['x'\]: its shapes differ, from \(0,\) to \(2,\).*pad_to"),
        ([[[1], [2, 3]], [[1], [2, 3]]], "the lists within it differ in length.*listed"),
    ],
)
def test_uneven_lists_name_a_cure(data, rows, message):
    with pytest.raises(wt.DataError, match=message):
        batch_of(data, rows)


@pytest.mark.parametrize("kind", [UserDict, MappingProxyType])
def test_any_mapping_is_batched_like_a_dict(data, kind):
    samples = data.map(lambda sample: kind({"x": [int(sample["id"])], "inner": kind({"y": 1})}))
    *_, batch = samples.batched(4, pad=True)
    assert batch["x"].tolist() == [[4], [5], [5], [5]] and batch["inner"]["y"].tolist() == [1] * 4
    assert next(iter(samples.map_dict(x=len).batched(2)))["x"].tolist() == [1, 1]


@pytest.mark.parametrize("kind", [UserDict, MappingProxyType])
def test_a_collators_mapping_gets_the_mask_and_keeps_it(data, kind):
    def collator(rows):
        return kind({"x": torch.tensor([row["id"] for row in rows])})

    batches = data.batched(4, collator, pad=True)
    for chain in batches, batches.map(lambda batch: kind({"x": batch["x"]})):
        *_, batch = chain
        assert type(batch) is (UserDict if kind is UserDict else dict)
        assert batch["__mask__"].tolist() == [True, True, False, False]
        assert [int(sample["x"]) for sample in chain.unbatched()] == list(range(6))


def test_a_collator_gets_only_the_keys_that_were_returned(data):
    def keys_for_collator(samples):
        return next(iter(samples.batched(2, lambda rows: set(rows[0]))))

    left_out = data.map(lambda sample: {"x": 1})
    assert keys_for_collator(left_out) == {"x"}
    assert keys_for_collator(left_out.map(lambda sample: {**sample, "y": 2})) == {"x", "y"}
    assert keys_for_collator(left_out.rename(y="x").shuffle(3)) == {"y"}
    assert keys_for_collator(data.map(lambda s: UserDict(x=1)).map(dict).map(dict)) == {"x"}
    assert keys_for_collator(data.flat_map(lambda sample: [{"x": 1}])) == {"x"}
    assert keys_for_collator(data.map(lambda s: {"__key__": s["__key__"]})) == {"__key__"}
    assert [sample["__key__"] for sample in next(iter(left_out.listed(2)))] == ["0:0", "0:1"]
    keys = next(iter(left_out.batched(2)))["__key__"]
    assert (keys, type(keys[0])) == (["0:0", "0:1"], str)


def test_the_tokenizers_and_collators_of_transformers(data):
    need("transformers")
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"pad": 0, "a": 1}, unk_token="pad"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad")

    def tokenized(**options):
        return data.map(lambda sample: tokenizer("a " * int(1 + sample["id"]), **options))

    collator = transformers.DataCollatorWithPadding(tokenizer)
    for batches in (
        tokenized(padding="max_length", max_length=3).batched(3),
        tokenized().pad_to({"input_ids": "longest", "attention_mask": "longest"}).batched(3),
        tokenized().batched(3, collator, pad=True),
        wt.Loader(tokenized().map(dict).map(dict), batch_size=3, collate_fn=collator),
    ):
        assert next(iter(batches))["input_ids"].tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]


@pytest.mark.parametrize("is_declared", [True, False])
def test_only_what_is_kept_is_batched(tmp_path, is_declared):
    with wt.TFRecordWriter(path := tmp_path / "s") as writer:
        for number in range(4):
            writer.write({"x": [number], "tokens": [7] * (number + 1)})
    features = {"x": wt.Feature("int64", 1), "tokens": wt.Feature("int64", -1)}
    data = wt.TFRecordDataset(path, features=features if is_declared else None)
    assert [x.tolist() for (x,) in data.to_tuple("x").batched(2)] == [[[0], [1]], [[2], [3]]]
    assert [set(batch) for batch in data.rename(y="x", keep=False).batched(4)] == [{"y"}]


def test_the_errors_for_missing_numbers_lead_to_a_default(tmp_path):
    with wt.TFRecordWriter(path := tmp_path / "s") as writer:
        for values in [7], [], [9]:
            writer.write({"x": np.int64(values)})

    def batch(feature):
        return next(iter(wt.TFRecordDataset(path, features={"x": feature}).batched(3)))["x"]

    for shape in (), (-1,):
        with pytest.raises(wt.DataError, match="a default=") as caught:
            batch(wt.Feature("int64", shape))
        assert "(-1,)" not in str(caught.value)
    assert batch(wt.Feature("int64", default=-1)).tolist() == [7, -1, 9]
