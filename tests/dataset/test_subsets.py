"""`slice` and `fold`."""

import numpy as np
import pytest
from legs import run_leg, run_legs
from shards import ID, assert_resumes_everywhere, flat, steps, write_shards

import wds_tfrec as wt

pytestmark = pytest.mark.usefixtures("no_other_warnings")
SIZES, TOTAL = [150, 0, 3, 97, 153], 403


@pytest.fixture(params=[None, "gzip"])
def whole(request, tmp_path):
    paths = write_shards(tmp_path, SIZES, request.param)
    return lambda **options: wt.TFRecordDataset(paths, **{"features": ID, **options})


def ids_of(dataset):
    return flat(steps(dataset))


@pytest.mark.parametrize("ends", [(7,), (149, 155), (153, 250), (400, 9999), (390, None)])
def test_a_slice_is_those_records_of_the_stored_order(whole, ends):
    part, expected = whole().slice(*ends), list(range(TOTAL))[slice(*ends)]
    assert ids_of(part) == expected and len(part) == len(expected)
    assert sorted(ids_of(part.shuffle(20))) == expected
    keys = {sample["id"].item(): sample["__key__"] for sample in whole()}
    assert all(keys[sample["id"].item()] == sample["__key__"] for sample in part)


def test_an_empty_slice_warns(whole):
    with pytest.warns(UserWarning, match="no records.*slice"):
        assert not list(whole().slice(TOTAL, None))


def test_folds_are_even_and_cover_all_whatever_the_seed_of_the_dataset(whole):
    pairs = [[ids_of(part) for part in whole(seed=k).fold(k, of=5)] for k in range(5)]
    assert sorted(flat([fold for _, fold in pairs])) == list(range(TOTAL))
    for rest, fold in pairs:
        assert sorted(rest + fold) == list(range(TOTAL)) and len(fold) in (80, 81)
        assert set(np.bincount(np.array(fold) // 50)[:8]) == {10}  # even over sorted data
        assert len({number % 5 for number in fold}) == 5  # and over data that was dealt in turn
    assert ids_of(whole().fold(0, of=5, seed=1)[1]) != pairs[0][1]


@pytest.mark.parametrize("shuffle", [0, 40])
@pytest.mark.parametrize(
    "choose",
    [
        lambda d: d.fold(1, of=4)[0],
        lambda d: d.fold(1, of=4)[1],
        lambda d: d.slice(100, 333),
        lambda d: d.slice(5, 390).fold(0, of=3)[0].fold(2, of=3)[0].slice(3, 160),
    ],
)
def test_a_subset_has_every_guarantee(whole, choose, shuffle):
    def make(**options):
        return choose(whole(**options)).shuffle(shuffle).batched(4, pad=True)

    expected = ids_of(choose(whole()))
    assert sorted(flat(steps(run_legs(make, [(4, 2), (3, 2), (5, None)])[0]))) == expected
    assert len(run_leg(make, 8)[0][7]) == len(make(rank=7, world_size=8)) == -(-len(expected) // 32)
    assert_resumes_everywhere(lambda: wt.Loader(make(rank=1, world_size=5)))
    report = wt.check_uniqueness(wt.Loader(make()))
    assert (report.ok, report.missing, report.unique) == (True, 0, len(expected))


def test_records_outside_are_not_parsed(whole):
    parsed = []
    _, fold = whole(features=None, parse=lambda payload: parsed.append(1) or {}).fold(0, of=10)
    assert len(list(fold.shuffle(9))) == len(parsed) < 42


def test_a_state_tells_one_fold_from_another(whole):
    _, state = run_leg(lambda **o: whole(**o).fold(0, of=5)[0].batched(4), 1, steps=2)
    with pytest.raises(ValueError, match="its data is"):
        wt.Loader(whole().fold(1, of=5)[0].batched(4)).load_state_dict(state)


@pytest.mark.parametrize(
    "mistake, words",
    [
        (lambda d: d.shuffle(5).slice(9), "with_epoch"),
        (lambda d: d.map(dict).fold(0, of=2), "comes first"),
        (lambda d: d.slice(-1), "at least 0"),
        (lambda d: d.slice(5, 2), "at least 5"),
        (lambda d: d.fold(5, of=5), "from 0 to 4"),
        (lambda d: d.fold(0, of=1), "at least 2"),
        (lambda d: wt.TFRecordDataset("pipe:true").slice(3), "needs the shards' counts"),
    ],
)
def test_mistakes_are_named(whole, mistake, words):
    with pytest.raises(ValueError, match=words):
        mistake(whole())
