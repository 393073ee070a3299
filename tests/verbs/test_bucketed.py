"""`bucketed`. The guarantees through random resizes are in dataset/test_model_buckets.py."""

import json
import os
import pickle
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pytest
import webdataset as wds
from bucket_data import FEATURES, LIMITS, SIZES, bucket_of, log_normal, values, write_lengths
from legs import run_leg, run_legs
from servers import HttpServer
from shards import assert_resumes_everywhere, flat, ids, plain, steps
from torch.utils.data import DataLoader

import wds_tfrec as wt
from wds_tfrec.cli import main

LENGTHS = log_normal(2000)
ALL = list(range(len(LENGTHS)))


@pytest.fixture(scope="module")
def pattern(tmp_path_factory):
    return write_lengths(tmp_path_factory.mktemp("lengths"), LENGTHS)


@pytest.fixture
def records(pattern):
    return lambda **options: wt.TFRecordDataset(pattern, **{"features": FEATURES, **options})


def batches_of(samples, **tail):
    return samples.pad_to({"x": LIMITS}).batched(SIZES, **tail)


def tokens_of(sample):
    return len(sample["x"])


# The batches.


def test_a_number_a_list_and_a_function_give_the_same_batches(records, tmp_path):
    found = [
        batches_of(records().bucketed(length, LIMITS, counts=counts).shuffle(300))
        for length, counts in [("n", None), ("x", None), (tokens_of, tmp_path / "counts")]
    ]
    assert ["fast path: yes" in repr(dataset) for dataset in found] == [True, True, False]
    first, *others = ([plain(batch) for batch in dataset] for dataset in found)
    assert others == [first, first]


def test_a_length_that_equals_a_limit_fits_it(tmp_path):
    dataset = wt.TFRecordDataset(write_lengths(tmp_path, [8, 9, 16, 0, 8]), features=FEATURES)
    batches = dataset.bucketed("x", [8, 16]).pad_to({"x": [8, 16]}).batched(4)
    found = {batch["x"].shape[1]: ids(batch) for batch in batches}
    assert found == {8: [0, 3, 4], 16: [1, 2]}


@pytest.mark.parametrize("is_slow", [False, True])
def test_padding_takes_its_options_for_each_bucket(records, is_slow):
    samples = records().bucketed("n", LIMITS)
    samples = samples.map(dict) if is_slow else samples
    widths, rounded = [5, 16, 17, 30], [6, 18, 18, 30]
    padded = samples.pad_to({"x": widths}, value=-1, overflow="truncate", multiple_of=3)
    for batch in padded.batched(SIZES):
        bucket = bucket_of(batch)
        rows = [values(i, min(LENGTHS[i], widths[bucket])) for i in ids(batch)]
        assert batch["x"].tolist() == [row + [-1] * (rounded[bucket] - len(row)) for row in rows]
        assert batch["x/length"].tolist() == list(map(len, rows))
    with pytest.raises(wt.DataError, match=r"record \d+.*pad_to allows"):
        list(samples.pad_to({"x": widths}).batched(SIZES))


def test_truncating_later_moves_no_sample_to_another_bucket(records):
    dataset = records().bucketed("x", LIMITS).pad_to({"x": 4}, overflow="truncate")
    assert Counter(map(bucket_of, dataset.batched(1))) == Counter(np.searchsorted(LIMITS, LENGTHS))


def test_tuples_lists_collators_and_a_loaders_batch_size(records):
    samples = records().bucketed("n", LIMITS).shuffle(100)
    padded, due = samples.pad_to({"x": LIMITS}), steps(batches_of(samples))

    def first_epoch(dataset, **options):
        dataset.set_epoch(0)
        return list(wt.Loader(dataset, **options))

    assert [i.tolist() for i, _ in first_epoch(padded.to_tuple("id", "x").batched(SIZES))] == due
    assert [flat(map(ids, each)) for each in first_epoch(samples.listed(SIZES))] == due
    assert first_epoch(samples.batched(np.array(SIZES), len)) == list(map(len, due))
    assert steps(first_epoch(padded, batch_size=8)) == steps(first_epoch(padded.batched([8] * 4)))


def test_a_stock_loader_with_workers_gives_each_sample_once(records):
    dataset = pickle.loads(pickle.dumps(batches_of(records().bucketed("n", LIMITS).shuffle(100))))
    batches = list(DataLoader(dataset, batch_size=None, num_workers=2))
    assert len(batches) == len(dataset) and sorted(flat(steps(batches))) == ALL


@pytest.mark.parametrize("is_sorted", [False, True])
def test_buckets_take_turns_at_random_in_proportion_to_their_steps(tmp_path, is_sorted):
    lengths = log_normal(8000)
    pattern = write_lengths(tmp_path, sorted(lengths) if is_sorted else lengths)
    samples = wt.TFRecordDataset(pattern, features=FEATURES).bucketed("n", LIMITS)
    dataset = batches_of(samples.shuffle(1000))
    epochs = [list(dataset), list(dataset)]
    turns, later = (np.array([*map(bucket_of, epoch)]) for epoch in epochs)
    shares = np.bincount(turns) / len(turns)
    for quarter in np.array_split(turns, 4):
        assert np.bincount(quarter) / len(quarter) == pytest.approx(shares, abs=0.1)
    by_chance = pytest.approx(shares @ shares, abs=0.06)
    assert np.mean(turns[1:] == turns[:-1]) == by_chance
    assert np.mean(turns == later) == by_chance
    pairs = [{pair for b in epoch for pair in pairwise(sorted(ids(b)))} for epoch in epochs]
    assert len(pairs[0] & pairs[1]) < 0.15 * len(pairs[0])


def test_a_shuffle_gives_new_turns_also_without_shardshuffle(records):
    dataset = batches_of(records(shardshuffle=False).bucketed("n", LIMITS).shuffle(100))
    assert list(map(bucket_of, dataset)) != list(map(bucket_of, dataset))


def test_without_a_shuffle_each_epoch_is_the_same(records):
    loader = wt.Loader(batches_of(records(rank=1, world_size=2).bucketed("n", LIMITS)))
    assert steps(loader) == steps(loader)


def test_a_bucket_with_fewer_samples_than_ranks(tmp_path):
    pattern = write_lengths(tmp_path, [1] * 12 + [40])

    def job(**tail):
        def make(**place):
            samples = wt.TFRecordDataset(pattern, features=FEATURES, **place)
            return batches_of(samples.bucketed("n", LIMITS), **tail)

        return sorted(flat(steps(run_legs(make, [(3, None)])[0])))

    assert job(pad=True) == list(range(13))
    with pytest.warns(UserWarning, match="too few samples left"):
        assert job() == [*range(13), 12, 12]


def test_it_resumes_at_every_step(records):
    def make():
        return wt.Loader(batches_of(records().slice(90).bucketed("n", LIMITS).shuffle(20)))

    assert_resumes_everywhere(make)


def test_a_state_stays_small_through_many_resizes(records):
    def make(**place):
        return batches_of(records(**place).bucketed("n", LIMITS).shuffle(40), pad=True)

    batches, state = run_legs(make, [(2 + leg % 3, 3) for leg in range(20)])
    assert len(json.dumps(state)) < 5000
    assert sorted(flat(steps(batches + run_legs(make, [(2, None)], state)[0]))) == ALL


def test_masked_steps_fill_an_evaluation_up(records):
    dataset = batches_of(records().slice(50).bucketed("n", LIMITS), pad=True).with_epoch(30)
    batches = list(wt.Loader(dataset))
    assert len(batches) == 30 and sorted(flat(steps(batches))) == ALL[:50]
    assert {tuple(batch["x"].shape) for batch in batches} <= {*zip(SIZES, LIMITS, strict=True)}


@pytest.mark.parametrize(
    "tail", [lambda d: d, lambda d: d.repeat(), lambda d: d.with_epoch(50), lambda d: d.repeat(2)]
)
def test_the_check_accounts_for_all_samples(records, tail):
    samples = records().bucketed("n", LIMITS[:3], overflow="drop").shuffle(100)
    dataset = tail(samples.pad_to({"x": LIMITS[:3]}).batched(SIZES[:3], partial=False))
    report = wt.check_uniqueness(wt.Loader(dataset))
    assert report.ok, report


def test_statistics_see_the_samples_that_are_kept(records):
    samples = records().bucketed("n", [8, 16], overflow="drop").shuffle(100)
    due = np.mean([length for length in LENGTHS if length <= 16])
    for dataset in samples, samples.pad_to({"x": [8, 16]}).batched([4, 2]):
        assert wt.statistics(dataset, ["n"])["n"]["mean"] == pytest.approx(due)


def test_shards_that_are_listed_twice_weigh_twice(pattern):
    dataset = wt.TFRecordDataset([pattern, pattern.replace("*", "0")], features=FEATURES)
    found = flat(steps(batches_of(dataset.bucketed("n", LIMITS).shuffle(100))))
    assert sorted(found) == sorted(ALL + ALL[:667])


# Samples that are too long, or lost.


@pytest.mark.parametrize("length", ["n", "x"])
def test_a_sample_that_is_too_long_is_named(tmp_path, length):
    dataset = wt.TFRecordDataset(write_lengths(tmp_path, [3, 4, 5, 70, 6, 7]), features=FEATURES)
    with pytest.raises(wt.DataError, match=r"length 70.*last limit is 64") as caught:
        dataset.bucketed(length, LIMITS)
    assert (Path(caught.value.url).name, caught.value.record) == ("part-1", 1)


def test_a_float_that_is_stored_just_over_the_last_limit_is_not_lost(tmp_path):
    with wt.TFRecordWriter(tmp_path / "clips") as writer:
        writer.write({"seconds": 16.7})
    clips = wt.TFRecordDataset(tmp_path / "clips", features={"seconds": wt.Feature("float32")})
    with pytest.raises(wt.DataError, match=r"length 16\.70000"):
        clips.bucketed("seconds", [2, 16.7])


@pytest.mark.parametrize("place", ["samples", "batches"])
def test_a_handler_of_the_users_can_not_end_one_rank_early(records, place):
    dataset = records().bucketed("n", LIMITS)
    dataset = dataset.listed(4) if place == "batches" else dataset
    dataset = dataset.map(lambda item: 1 / 0, lambda error: False)
    with pytest.raises(wt.DataError, match="asked to stop"):
        list(dataset if place == "batches" else dataset.listed(4))


def test_dropped_samples_are_counted_once(records):
    found, dropped = [], 0
    for rank in range(2):
        samples = records(rank=rank, world_size=2).bucketed("n", [8, 16], overflow="drop")
        loader = wt.Loader(samples.shuffle(100).pad_to({"x": [8, 16]}).batched(4, pad=True))
        found += flat(steps(loader))
        dropped += loader.stats()["dropped"]
    assert sorted(found) == [number for number in ALL if LENGTHS[number] <= 16]
    assert dropped == len(ALL) - len(found) > 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_counted_first", [False, True])
@pytest.mark.parametrize("is_slow", [False, True])
def test_a_damaged_record_shifts_no_other(tmp_path, is_counted_first, is_slow):
    pattern = write_lengths(tmp_path / "data", LENGTHS[:300])

    def make(**place):
        samples = wt.TFRecordDataset(
            pattern, features=FEATURES, handler=wds.ignore_and_continue, **place
        ).bucketed("n", LIMITS)
        return batches_of((samples.map(dict) if is_slow else samples).shuffle(50), pad=True)

    def damage():
        content = bytearray((path := tmp_path / "data" / "part-1").read_bytes())
        content[-6] ^= 1
        path.write_bytes(content)

    datasets = [make(rank=rank, world_size=2) for rank in range(2 * is_counted_first)]
    damage()
    datasets = datasets or [make(rank=rank, world_size=2) for rank in range(2)]
    first, second = (list(wt.Loader(dataset)) for dataset in datasets)
    assert list(map(bucket_of, first)) == list(map(bucket_of, second))
    assert sorted(flat(steps(first + second))) == [n for n in range(300) if n != 199]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tail", [{}, {"pad": True}, {"partial": False}])
@pytest.mark.parametrize("lost", ["a shard", "a bucket"])
def test_all_ranks_keep_to_one_shape_after_a_large_loss(tmp_path, tail, lost):
    pattern, datasets = write_lengths(tmp_path / "data", LENGTHS[:600], shards=2), []
    is_lost = (lambda i: i < 300) if lost == "a shard" else (lambda i: LENGTHS[i] > 32)
    for rank in range(2):
        options = {"handler": wds.ignore_and_continue, "rank": rank, "world_size": 2}
        samples = wt.TFRecordDataset(pattern, features=FEATURES, **options).bucketed("n", LIMITS)
        if lost == "a bucket":
            samples = samples.map(lambda s: 1 / 0 if s["n"] > 32 else s, wds.ignore_and_continue)
        datasets.append(batches_of(samples.shuffle(50), **tail))
    [length] = set(map(len, datasets))
    if lost == "a shard":
        os.remove(tmp_path / "data" / "part-0")
    first, second = (list(wt.Loader(dataset)) for dataset in datasets)
    assert len(first) == length and list(map(bucket_of, first)) == list(map(bucket_of, second))
    shapes = {tuple(batch["x"].shape) for batch in first + second}
    assert not tail or shapes <= {*zip(SIZES, LIMITS, strict=True)}
    found, due = flat(steps(first + second)), [i for i in range(600) if not is_lost(i)]
    assert set(found) <= set(due) if "partial" in tail else set(found) == set(due)
    assert "pad" not in tail or len(found) == len(due)


def test_an_epoch_of_only_too_long_samples_says_so(tmp_path):
    samples = wt.TFRecordDataset(write_lengths(tmp_path, [70] * 3), features=FEATURES)
    with pytest.warns(UserWarning, match="no batch: all samples are too long"):
        assert list(wt.Loader(samples.bucketed("n", LIMITS, overflow="drop").batched(2))) == []


# Counting.


def test_a_function_is_counted_once_into_its_file(records, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="Name a file"):
        records().bucketed(tokens_of, LIMITS)
    due = len(records().bucketed(tokens_of, LIMITS, counts=tmp_path / "counts").batched(SIZES))
    monkeypatch.setattr("wds_tfrec.dataset.counting.count_shard", None)
    dataset = records().bucketed(tokens_of, LIMITS, counts=tmp_path / "counts")
    assert len(dataset.batched(SIZES)) == due
    with pytest.raises(ValueError, match="Delete"):
        records().bucketed(tokens_of, [8, 64], counts=tmp_path / "counts")


@pytest.mark.parametrize("changed, stored", [(1500, 10), (1500, 100)])
def test_a_length_that_has_changed_is_found(records, tmp_path, changed, stored):
    def dataset(length):
        samples = records().bucketed(
            lambda sample: length if sample["id"] == changed else sample["n"],
            LIMITS,
            overflow="drop",
            counts=tmp_path / "counts",
        )
        return samples.listed(SIZES)

    list(dataset(stored))
    with pytest.raises(wt.DataError, match=r"was when the buckets were counted|other lengths"):
        list(dataset(20))


def test_a_state_is_refused_for_other_buckets(records, tmp_path):
    def make(length, limits=LIMITS, name="counts"):
        return wt.Loader(records().bucketed(length, limits, counts=tmp_path / name).listed(4))

    loader = make(tokens_of)
    list(islice(loader, 20))
    with pytest.raises(ValueError, match="chain"):
        make(tokens_of, [9, 16, 32, 64], "limits").load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="counts or the offsets"):
        make(lambda sample: 65 - sample["n"], name="other").load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="steps don't fit"):
        make(tokens_of).load_state_dict({**loader.state_dict(), "batch": [4, 4]})


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_pass_that_began_without_buckets_is_not_begun_again_in_silence(records, shuffles):
    samples = records().shuffle(50 * shuffles)
    list(loader := wt.Loader(samples.listed(4).with_epoch(10)))
    bucketed = wt.Loader(samples.bucketed("n", LIMITS).listed(4).with_epoch(10))
    with pytest.raises(ValueError, match="To go on with a new pass"):
        bucketed.load_state_dict(loader.state_dict())


def test_a_list_needs_no_declaring_and_a_number_never_passes_for_one(records, tmp_path):
    found = records(features=None).bucketed("x", LIMITS).pad_to({"x": LIMITS}).batched(SIZES)
    due = batches_of(records().bucketed("n", LIMITS))
    assert [batch["x"].tolist() for batch in found] == [batch["x"].tolist() for batch in due]
    mapped = records(features=None).shuffle(10).map(dict)
    renamed = records(features={"id": wt.Feature("int64", (1,))}).rename(n="id")
    for dataset in mapped, renamed:
        with pytest.raises(ValueError, match="a length or a list"):
            dataset.bucketed("n", LIMITS, counts=tmp_path / "counts")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stock_loader_may_not_make_the_batches(records, workers):
    with pytest.raises(ValueError, match="would mix the buckets"):
        list(DataLoader(records().bucketed("n", LIMITS), 4, collate_fn=list, num_workers=workers))


@pytest.mark.parametrize("groups", [None, "", "not base 64", 7, "eJxjAAAAAQAB"])
def test_a_file_with_damaged_buckets_is_refused(records, tmp_path, groups):
    records().bucketed("n", LIMITS, counts=(path := tmp_path / "counts"))
    content = json.loads(path.read_text())
    content["shards"][1]["groups"] = groups
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="damaged"):
        records().bucketed("n", LIMITS, counts=path)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_four_ranks_fetch_little_more_than_the_data(tmp_path, has_manifest):
    lengths = log_normal(10_000, median=384)
    pattern, limits = write_lengths(tmp_path / "data", lengths), [256, 512, 1024, 2048]
    size = sum(map(os.path.getsize, (tmp_path / "data").iterdir()))
    assert main(["index", pattern, "-o", str(tmp_path / "data" / "index.json")]) == 0
    with HttpServer(tmp_path / "data") as server:

        def make(**place):
            urls = f"{server.url}/" + ("index.json" if has_manifest else "part-{0..2}")
            samples = wt.TFRecordDataset(urls, features=FEATURES, **place)
            samples = samples.bucketed("x", limits, counts=tmp_path / "counts")
            return samples.shuffle(500).pad_to({"x": limits}).batched(SIZES, pad=True)

        make()
        before = server.bytes_served
        assert sorted(flat(map(steps, run_leg(make, 4)[0]))) == list(range(len(lengths)))
        assert server.bytes_served - before < 1.5 * size


# What is refused.

REFUSED = {
    "rising lengths": lambda make: make().bucketed("n", [8, 8]),
    "list of 1 to 255": lambda make: make().bucketed("n", 64),
    "key or a function": lambda make: make().bucketed(3, LIMITS),
    '"error" or "drop"': lambda make: make().bucketed("n", LIMITS, overflow="truncate"),
    "there is no 'm'": lambda make: make().bucketed("m", LIMITS),
    "a length or a list": lambda make: make(features=None).bucketed("n", LIMITS),
    "each of the 4 buckets": lambda make: make().bucketed("n", LIMITS).batched([1, 2]),
    "pad_to needs a size": lambda make: make().bucketed("n", LIMITS).pad_to({"x": [8]}),
    "batched takes a list": lambda make: make().batched([1, 2]),
    "pad_to takes a list": lambda make: make().pad_to({"x": [1, 2]}),
    "put it before": lambda make: make().bucketed("n", LIMITS).listed(2).pad_to({"x": LIMITS}),
    "at least 1": lambda make: make().bucketed("n", LIMITS).batched([1, 2, 0, 1]),
    "shards of all sources": lambda make: wt.mix([make(), make()]).bucketed("n", LIMITS),
    "within its sources": lambda make: wt.mix([make().bucketed("n", LIMITS), make()]),
    "Leave out split_by": lambda make: make(split_by="shards").bucketed("n", LIMITS),
    "does not stop": lambda make: make(handler=wds.warn_and_stop).bucketed("n", LIMITS),
    "select can't follow": lambda make: make().bucketed("n", LIMITS).select(bool),
    "unbatched can't follow": lambda make: make().bucketed("n", LIMITS).listed(2).unbatched(),
    "bucketed can't follow": lambda make: make().bucketed("n", LIMITS).bucketed("n", LIMITS),
    "shuffle before batched": lambda make: make().bucketed("n", LIMITS).listed(2).shuffle(9),
    "after batched": lambda make: make().bucketed("n", LIMITS).with_epoch(9).listed(2),
    "Put bucketed before": lambda make: make().listed(2).bucketed("n", LIMITS),
    "must be batches": lambda make: list(make(rank=0, world_size=2).bucketed("n", LIMITS)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_can_not_work_is_refused_with_the_cure(records, words):
    with pytest.raises((ValueError, TypeError), match=words):
        REFUSED[words](records)


def test_pipes_are_refused(pattern, tmp_path):
    samples = wt.TFRecordDataset(f"pipe:cat {pattern.replace('*', '0')}", features=FEATURES)
    with pytest.raises(ValueError, match="a pipe can't seek"):
        list(samples.bucketed("n", LIMITS, counts=tmp_path / "counts"))
