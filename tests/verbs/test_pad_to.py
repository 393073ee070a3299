"""`pad_to` in a chain, and `flat_map(rng=True)`, which cuts the windows that it pads."""

import numpy as np
import pytest
import torch
from shards import assert_resumes_everywhere
from wire import plain

import wds_tfrec as wt

LENGTHS = [0, 0, 3, 1, 0, 6, 2]
FEATURES = {"x": wt.Feature("int32", -1), "y": wt.Feature("float32", (-1, 2))}


@pytest.fixture
def url(tmp_path):
    with wt.TFRecordWriter(tmp_path / "s") as writer:
        for length in LENGTHS:
            writer.write({"x": np.arange(1, length + 1), "y": np.ones(2 * length, np.float32)})
    return str(tmp_path / "s")


@pytest.fixture(params=["fast", "general"])
def data(request, url):
    dataset = wt.TFRecordDataset(url, features=FEATURES)
    return dataset if request.param == "fast" else dataset.map(dict)


def rows(lengths, width, value=0):
    return [[*range(1, length + 1), *[value] * (width - length)] for length in lengths]


@pytest.mark.parametrize(
    ("multiple", "widths"), [(1, [0, 3, 6, 2]), (4, [0, 4, 8, 4]), (300, [0, 300, 300, 300])]
)
def test_each_batch_is_as_long_as_its_longest_row(data, multiple, widths):
    padded = data.pad_to({"x": "longest", "y": "longest"}, value={"x": -1}, multiple_of=multiple)
    assert ("fast path: yes" in repr(padded.batched(2))) == ("yes" in repr(data.batched(2)))
    for start, width, batch in zip(range(0, 7, 2), widths, padded.batched(2), strict=True):
        lengths = LENGTHS[start : start + 2]
        assert plain(batch["x"]) == plain(torch.tensor(rows(lengths, width, -1)).int())
        assert batch["y"].shape == (len(lengths), width, 2)
        assert batch["y"].sum(dim=(1, 2)).tolist() == [2 * length for length in lengths]
        assert batch["x/length"].tolist() == batch["y/length"].tolist() == lengths


def test_the_longest_is_found_after_other_verbs(data):
    padded = data.pad_to({"x": "longest"}, value=9).pad_to({"y": 6})
    nested = data.map(lambda sample: {"a": {"x": sample["x"]}}).pad_to({"a/x": "longest"}, value=9)
    for batches, pick in [
        (padded.rename(z="x").batched(7), lambda batch: batch["z"]),
        (padded.to_tuple("x/length", "x").batched(7), lambda batch: batch[1]),
        (padded.map(dict).batched(7), lambda batch: batch["x"]),
        (padded.batched(2).unbatched().batched(7), lambda batch: batch["x"]),
        (padded.batched(9, pad=True), lambda batch: batch["x"][:7]),
        (padded.listed(7), lambda batch: np.stack([sample["x"] for sample in batch])),
        (padded.batched(7, torch.utils.data.default_collate), lambda batch: batch["x"]),
        (nested.rename(b="a").batched(7), lambda batch: batch["b"]["x"]),
    ]:
        assert [pick(batch).tolist() for batch in batches] == [rows(LENGTHS, 6, 9)]


def test_the_longest_in_a_mix(data):
    lengths = {"x": "longest", "y": "longest"}
    for mixed in wt.mix([data, data]).pad_to(lengths), wt.mix([data.pad_to(lengths)] * 2):
        batches = list(mixed.batched(5))
        found = [batch["x/length"].tolist() for batch in batches]
        assert [batch["x"].tolist() for batch in batches] == [rows(n, max(n)) for n in found]
        assert sorted(n for each in found for n in each) == sorted(LENGTHS * 2)
    with pytest.raises(ValueError, match="batch 'x' in different ways"):
        wt.mix([data.pad_to(lengths), data.pad_to(lengths, value=1)])


def test_a_fixed_length_is_the_limit_and_is_rounded_up(data):
    padded = data.pad_to({"x": 5, "y": 5}, overflow="truncate", multiple_of=4)
    (batch,) = padded.batched(7)
    assert batch["x"].tolist() == rows([min(length, 5) for length in LENGTHS], 8)


@pytest.mark.parametrize("length", [6, "longest"])
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_another_axis(data, length, axis, kind):
    columns = data.map(lambda sample: {"y": kind(sample["y"].T)})
    (batch,) = columns.pad_to({"y": length}, axis=axis, value=2).batched(7)
    assert batch["y"].tolist() == [[[1] * n + [2] * (6 - n)] * 2 for n in LENGTHS]
    assert batch["y/length"].tolist() == LENGTHS


@pytest.mark.parametrize("length", [6, "longest"])
def test_nested_and_empty_lists(data, length):
    def as_lists(sample):
        return {"x": sample["x"].tolist(), "y": sample["y"].tolist(), "z": ["a"] * len(sample["x"])}

    padded = data.map(as_lists).pad_to(dict.fromkeys("xyz", length), value={"y": -1, "z": ""})
    (batch,) = padded.batched(7)
    assert plain(batch["x"]) == plain(torch.tensor(rows(LENGTHS, 6)))
    expected = [[[1, 1]] * n + [[-1, -1]] * (6 - n) for n in LENGTHS]
    assert plain(batch["y"]) == plain(torch.tensor(expected, dtype=torch.float64))
    assert batch["z"] == [["a"] * n + [""] * (6 - n) for n in LENGTHS]
    alone = list(padded.batched(1))[4]["y"]  # it is empty, and follows others
    assert (alone.dtype, alone.shape[2]) == (torch.float64, 2)


def test_an_empty_list_that_a_function_writes_to_keeps_its_values(data):
    def with_start(values):
        values[0] = 7
        return values

    padded = data.map(lambda sample: {"x": sample["x"].tolist()}).pad_to({"x": 6})
    assert next(iter(padded.map_dict(x=with_start).batched(3)))["x"][0].tolist() == [7, *[0] * 5]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda data: data.pad_to({"x": "max"}), 'over 0, or "longest"'),
        (lambda data: data.pad_to({"x": 3}, value={"y": 1}), "names 'y', but it pads"),
        (lambda data: data.pad_to({"x": 3}, multiple_of=0), "multiple_of must be"),
        (lambda data: data.pad_to({"x": 3}, axis=None), "axis must be"),
        (lambda data: data.pad_to({"x": 9}, axis=1), "axis is 1, but 'x' has 1"),
        (lambda data: data.batched(2).pad_to({"x": "longest"}), "put it before batched"),
        (lambda data: data.pad_to({"x": "longest"}, value=0.5).batched(1), "does not fit 'x'"),
    ],
)
def test_errors(data, build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(build(data))


def draws(sample, rng):
    return [{"draw": rng.integers(1 << 60)} for _ in range(2)]


@pytest.mark.parametrize("is_counted", [False, True])
def test_flat_map_draws_by_seed_epoch_and_record(url, tmp_path, is_counted):
    def items(seed=0, **rank):
        made = wt.TFRecordDataset(url, seed=seed, **rank).flat_map(draws, rng=True)
        return made.counted(tmp_path / "counts") if is_counted else made

    def by_key(*datasets):
        return {item["__key__"]: int(item["draw"]) for dataset in datasets for item in dataset}

    first, second = (by_key(dataset) for dataset in [items()] * 2)
    others = [*first.values(), *second.values(), *by_key(items(seed=1)).values()]
    assert len(set(others)) == 3 * 14
    assert by_key(*(items(rank=n, world_size=2, equal_steps=False) for n in (0, 1))) == first
    assert_resumes_everywhere(lambda: wt.Loader(items().batched(3)))
