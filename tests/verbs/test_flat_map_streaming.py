"""`flat_map` where nothing has counted its items."""

from itertools import islice

import pytest
import webdataset as wds
from accounts import RECORDS, SIZES, fails_on_7_and_40
from shards import ID, assert_resumes_everywhere, flat, steps, write_shards

import wds_tfrec as wt

ITEMS = [10 * record + item for record in range(RECORDS) for item in range(record % 4)]


def items(sample):
    for item in range(sample["id"] % 4):
        yield {"id": 10 * sample["id"] + item}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("flat_map"), SIZES)


@pytest.fixture
def dataset(paths):
    return wt.TFRecordDataset(paths, features=ID)


def test_it_gives_all_items_in_order_with_keys_of_their_own(dataset):
    found = list(dataset.flat_map(items))
    assert flat(steps(found)) == ITEMS
    assert [item["__key__"] for item in found[:3]] == ["0:1:0", "0:2:0", "0:2:1"]


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_and_workers_get_each_item_once(paths, workers):
    found = []
    for rank in range(2):
        share = wt.TFRecordDataset(paths, features=ID, rank=rank, world_size=2, equal_steps=False)
        chain = share.shuffle(9).flat_map(items).shuffle(9).batched(4)
        found += flat(steps(wt.Loader(chain, num_workers=workers)))
    assert sorted(found) == ITEMS


def test_it_promises_neither_a_length_nor_equal_steps(dataset, paths):
    with pytest.raises(TypeError, match="length is not known"):
        len(dataset.flat_map(items))
    with pytest.raises(ValueError, match="with_epoch"):
        steps(wt.TFRecordDataset(paths, features=ID, rank=0, world_size=2).flat_map(items))


def test_it_resumes_within_a_record(dataset):
    chain = dataset.shuffle(9).flat_map(items).map(lambda s, rng: {"x": rng.random()}, rng=True)
    assert_resumes_everywhere(lambda: wt.Loader(chain.batched(7)))


@pytest.mark.parametrize(
    "chain",
    [
        lambda d: d.flat_map(lambda s: [s, s]).flat_map(lambda s: [s, s]),
        lambda d: d.repeat(2).flat_map(lambda s: [s, s]),
        lambda d: d.flat_map(lambda s: [s, s]).shuffle(50).flat_map(lambda s: [s, s]),
        lambda d: d.compose(iter).flat_map(lambda s: [s] * 4),
    ],
    ids=["twice", "repeat", "shuffled between", "compose"],
)
def test_each_item_has_draws_of_its_own(dataset, chain):
    draws = list(chain(dataset).map(lambda item, rng: rng.random(), rng=True))
    assert len(set(draws)) == len(draws) == 4 * RECORDS


def test_it_takes_batches_apart(dataset):
    halves = dataset.batched(4).flat_map(lambda batch: batch["id"].split(2))
    assert flat([half.tolist() for half in wt.Loader(halves)]) == list(range(RECORDS))


def test_a_sample_that_fails_gives_none_of_its_items(dataset):
    def fails_late(sample):
        yield from items(sample)
        fails_on_7_and_40(sample)

    loader = wt.Loader(dataset.flat_map(fails_late, handler=wds.ignore_and_continue))
    assert flat(steps(loader)) == [item for item in ITEMS if item // 10 != 7]
    assert loader.stats()["lost"] == 2
    with pytest.raises(ValueError, match="a fault of the user's") as raised:
        list(islice(dataset.flat_map(fails_late), 99))
    assert "flat_map" in raised.value.__notes__[0] and "record 7" in raised.value.__notes__[0]


@pytest.mark.parametrize("result", [None, {"id": 1}, "text", b"bytes"])
def test_a_function_that_gives_one_item_is_refused(dataset, result):
    with pytest.raises(TypeError, match="use map"):
        list(dataset.flat_map(lambda sample: result))
