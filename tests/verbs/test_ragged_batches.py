"""`Feature(ragged=True)` through the verbs, held against the lists that were written."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from processes import XLA, need_xla, python
from shards import assert_resumes_everywhere

import wds_tfrec as wt

WORDS = ["a", "b", "c"]
FEATURES = {
    "id": wt.Feature("int64"),
    "items": wt.Feature("int32", (-1,), ragged=True),
    "tags": wt.Feature("str", ragged=True, default=[], vocabulary=WORDS),
    "boxes": wt.Feature("float64", (-1, 2), ragged=True),
    "names": wt.Feature("str", ragged=True),
}


def written(number):
    """The first 8 have 2 items each, which a batch could be stacked from."""
    length = 2 if number < 8 else number % 5
    return {
        "items": [100 * number + n for n in range(length)],
        "tags": [(number + n) % 3 for n in range(number % 4)],
        "boxes": [[number, n] for n in range(number % 3)],
        "names": [f"n{number}"] * (number % 2),
    }


def write(path, numbers):
    with wt.TFRecordWriter(path) as writer:
        for number in numbers:
            row = written(number)
            row |= {"tags": [WORDS[n] for n in row["tags"]], "boxes": np.float32(row["boxes"])}
            writer.write({"id": number, **row})
    return str(path)


@pytest.fixture
def urls(tmp_path):
    return [write(tmp_path / "a", range(20)), write(tmp_path / "b", range(20, 43))]


@pytest.fixture(params=["fast", "general"])
def data(request, urls):
    dataset = wt.TFRecordDataset(urls, features=FEATURES)
    return dataset if request.param == "fast" else dataset.map(dict)


def cut(values, offsets):
    values = values if isinstance(values, list) else values.tolist()
    assert str(offsets.dtype).endswith("int64") and (offsets[0], offsets[-1]) == (0, len(values))
    return [values[start:stop] for start, stop in pairwise(offsets.tolist())]


def checked_ids(batches, keys=("items", "tags", "boxes", "names")):
    found = []
    for batch in batches:
        ids = batch["id"].tolist()
        for key in keys:
            assert cut(batch[key], batch[f"{key}/offsets"]) == [written(n)[key] for n in ids]
        found += batch["id"][batch["__mask__"]].tolist() if "__mask__" in batch else ids
    return found


@pytest.mark.parametrize("size", [1, 4, 100])
def test_values_lie_end_to_end_whatever_their_lengths(data, size):
    batches = list(data.batched(size))
    assert checked_ids(batches) == list(range(43))
    forms = {
        (b["items"].dtype, b["tags"].dtype, b["boxes"].dtype, b["boxes"].shape[1]) for b in batches
    }
    assert forms == {(torch.int32, torch.int64, torch.float64, 2)}
    assert {type(batch["names"]) for batch in batches} == {list}


def test_an_embedding_bag_takes_them(data):
    batch = list(data.batched(8))[1]
    weights = torch.arange(5000.0)[:, None]
    bag = torch.nn.EmbeddingBag.from_pretrained(weights, mode="sum", include_last_offset=True)
    sums = bag(batch["items"].long(), batch["items/offsets"])
    assert sums[:, 0].tolist() == [sum(written(number)["items"]) for number in range(8, 16)]


def test_samples_lists_and_collators_get_their_own_lists(data):
    for samples in data, next(iter(data.listed(50))), next(iter(data.batched(50, tuple))):
        assert [s["items"].tolist() for s in samples] == [written(n)["items"] for n in range(43)]
        assert not any("items/offsets" in sample for sample in samples)


def test_padded_batches_on_several_ranks(urls):
    ranks = [wt.TFRecordDataset(urls, features=FEATURES, rank=n, world_size=3) for n in range(3)]
    batches = [batch for rank in ranks for batch in rank.batched(7, pad=True)]
    assert {len(batch["items/offsets"]) for batch in batches} == {8}
    assert sorted(checked_ids(batches)) == list(range(43))
    lengths = [wt.gather(b["items/offsets"].diff(), mask=b["__mask__"]) for b in batches]
    assert torch.cat(lengths).sum() == sum(len(written(n)["items"]) for n in range(43))


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        {"num_workers": 1, "multiprocessing_context": "spawn"},
        {"arrays": "numpy"},
        {"arrays": "numpy", "num_workers": 2},
    ],
    ids=str,
)
def test_loaders(urls, options):
    dataset = wt.TFRecordDataset(urls, features=FEATURES).shuffle(10)
    batches = list(wt.Loader(dataset, batch_size=5, **options))
    assert sorted(checked_ids(batches)) == list(range(43))
    kinds = {type(batch[key]) for batch in batches for key in ("items", "items/offsets")}
    assert kinds == {np.ndarray if "arrays" in options else torch.Tensor}


def test_resuming(data):
    assert_resumes_everywhere(lambda: wt.Loader(data.shuffle(10).batched(9)))


def test_a_bad_record_costs_only_its_row(urls):
    known = FEATURES | {"names": wt.Feature("str", ragged=True, vocabulary=["n1", "n3"])}
    dataset = wt.TFRecordDataset(urls, features=known, handler=lambda error: True)
    assert checked_ids(dataset.batched(6), ["items"]) == [0, 1, 2, 3, *range(4, 43, 2)]


@pytest.mark.parametrize(
    "other",
    [
        lambda url: wt.TFRecordDataset(url, features=FEATURES),
        lambda url: wt.TFRecordDataset(url, features=dict(reversed(FEATURES.items()))),
        lambda url: wt.TFRecordDataset(url, features=FEATURES).map(dict),
        lambda url: wt.TFRecordDataset(url, features=FEATURES | {"items": wt.Feature("int32", -1)}),
        lambda url: wt.TFRecordDataset(url, features=FEATURES).rename(x="tags").rename(tags="x"),
    ],
    ids=["alike", "reordered", "mapped", "plain", "renamed"],
)
@pytest.mark.parametrize("size", [1, 6])
def test_mixes(urls, other, size):
    mixed = wt.mix([wt.TFRecordDataset(urls[0], features=FEATURES), other(urls[1])])
    assert sorted(checked_ids(mixed.shuffle(10).batched(size))) == list(range(43))


def test_rename_moves_the_offsets(data):
    for renamed in (
        data.rename(items="tags", tags="nothing;items").batched(4),
        data.batched(4).rename(items="tags", tags="nothing;items"),
        data.batched(4).rename(keep=False, id="id", items="tags", tags="items"),
        data.batched(4).rename(items="tags", tags="items").unbatched().batched(3),
    ):
        for batch in renamed:
            rows = [written(number) for number in batch["id"].tolist()]
            assert cut(batch["items"], batch["items/offsets"]) == [row["tags"] for row in rows]
            assert cut(batch["tags"], batch["tags/offsets"]) == [row["items"] for row in rows]
    assert "items/offsets" not in next(iter(data.batched(4).rename(items="id")))
    named = data.batched(4).rename(values="items", borders="items/offsets")
    assert not {"items/offsets", "values/offsets"} & next(iter(named)).keys()
    rows = [sample["values"].tolist() for sample in named.unbatched()]
    assert rows == [written(number)["items"] for number in range(43)]


@pytest.mark.parametrize("keys", ["id items", "id items items/offsets"])
def test_a_tuple_keeps_the_offsets(data, keys):
    for tuples in (
        data.to_tuple(keys).batched(4),
        data.batched(4).to_tuple(keys),
        data.batched(5, pad=True).to_tuple(keys).unbatched().map_tuple(int).batched(4),
        data.to_tuple(keys).batched(5).unbatched().batched(4),
    ):
        found = []
        for ids, *rest in tuples:
            rest = rest[: len(keys.split()) - 1]  # less a mask
            assert cut(*(rest if "offsets" in keys else rest[0])) == [
                written(number)["items"] for number in ids.tolist()
            ]
            found += ids.tolist()
        assert found == list(range(43))


@pytest.mark.parametrize("keys", ["id items/offsets", "items items/offsets items/offsets"])
def test_a_sample_has_no_offsets_of_its_own(data, keys):
    with pytest.raises(ValueError, match="takes 'items/offsets' once, and only with 'items'"):
        data.to_tuple(keys)
    assert next(iter(data.batched(2).to_tuple(keys)))[1].tolist() == [0, 2, 4]


@pytest.mark.parametrize("pad", [False, True])
def test_unbatched_gives_the_lists_back(data, pad):
    samples = data.batched(6, pad=pad).unbatched()
    assert [s["boxes"].tolist() for s in samples] == [written(n)["boxes"] for n in range(43)]
    assert checked_ids(samples.batched(4)) == list(range(43))
    nested = data.batched(6).listed(2).unlisted().unbatched()
    assert checked_ids(nested.batched(4)) == list(range(43))


def test_unbatched_refuses_offsets_that_no_longer_fit(data):
    with pytest.raises(ValueError, match="the 7 values of 'items' into rows.*end at 8"):
        list(data.batched(4).map_dict(items=lambda values: values[1:]).unbatched())


@pytest.mark.parametrize("change", [np.copy, np.ndarray.tolist, torch.tensor])
def test_it_stays_ragged_under_its_key(data, change):
    mapped = data.map(lambda sample: {"id": sample["id"], "items": change(sample["items"])})
    assert checked_ids(mapped.batched(4), ["items"]) == list(range(43))


def test_a_batch_of_empty_lists_has_the_form_of_the_others(data):
    lists = data.map_dict(**dict.fromkeys(["items", "tags", "boxes"], np.ndarray.tolist))
    batches = list(lists.batched(1))
    for key in "items", "tags", "boxes":
        assert any(len(batch[key]) == 0 for batch in batches)
        assert len({(batch[key].dtype, batch[key].shape[1:]) for batch in batches}) == 1
    assert batches[0]["names"] == []


def test_what_a_function_can_undo(data):
    assert "items/offsets" not in next(iter(data.map_dict(items=len).batched(4)))
    with pytest.raises(wt.DataError, match="shapes differ.*move it only by rename or to_tuple"):
        list(data.map(lambda sample: {"moved": sample["items"]}).batched(4))
    with pytest.raises(wt.DataError, match="would replace 'items/offsets'"):
        list(data.map(lambda sample: {**sample, "items/offsets": 1}).batched(4))


def test_pad_to_and_pack_end_it(data):
    for padded in data.pad_to({"items": 4, "tags": 3}), data.pad_to({"items": "longest"}):
        batch = list(padded.batched(8))[1]
        assert batch["items"].shape == (8, 4) and "items/offsets" not in batch
        assert checked_ids([batch], ["boxes"]) == list(range(8, 16))
    batch = next(iter(data.pack({"tags": 8}).batched(2)))
    assert batch["tags"].shape == (2, 8) and "tags/offsets" not in batch


@pytest.mark.parametrize("size", [None, 3, 4])
@pytest.mark.parametrize("pad", [False, True])
def test_statistics_are_those_of_the_values(data, size, pad):
    """Batches of 3 have as many boxes as rows."""
    found = wt.statistics(data.batched(size, pad=pad) if size else data, ["items", "boxes"])
    for key in found:
        values = [value for number in range(43) for value in written(number)[key]]
        assert found[key]["count"] == len(values)
        assert found[key]["mean"] == pytest.approx(np.mean(values, axis=0).tolist())


def test_spmd_refuses_it_and_names_pad_to(urls):
    need_xla()
    source = f"""
import torch_xla, wds_tfrec as wt
torch_xla.runtime.use_spmd()
data = wt.TFRecordDataset({urls}, features={{"items": wt.Feature("int32", ragged=True)}})
for batches in wt.Loader(data, batch_size=8, device="xla"), data.to_tuple("items").batched(8):
    try:
        next(iter(batches))
    except ValueError as error:
        print(error)
print(next(iter(wt.Loader(data.pad_to({{"items": 4}}).batched(8), device="xla")))["items"].shape)
"""
    *errors, shape = python("-c", source, **XLA).stdout.splitlines()
    assert ["SPMD" in error and "pad_to" in error for error in errors] == [True, True]
    assert shape == "torch.Size([8, 4])"


def test_statistics_name_the_record_of_a_bad_value(data):
    def spoiled(sample):
        return {**sample, "boxes": sample["boxes"] * (np.nan if sample["id"] == 4 else 1)}

    with pytest.raises(wt.DataError, match="record 4,.*holds nan"):
        wt.statistics(data.map(spoiled).batched(6), "boxes")


def test_rows_of_signed_and_unsigned_numbers_are_not_rounded(data):
    rows = [np.array([1]), np.array([2**63 + 1])]
    hashes = data.map(lambda sample: {"items": rows[sample["id"] % 2]}).batched(2)
    with pytest.raises(wt.DataError, match="would be rounded"):
        next(iter(hashes))
    rows[1] = np.array([0.5])
    assert next(iter(hashes))["items"].tolist() == [1, 0.5]
