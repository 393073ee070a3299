"""Verbs at their edges: ending, spinning, odd names and odd items."""

import itertools

import numpy as np
import pytest
from accounts import SIZES, chained
from shards import ID, assert_resumes_everywhere, flat, steps, write_shards

import wds_tfrec as wt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("limits"), SIZES)


@pytest.fixture
def dataset(paths):
    return wt.TFRecordDataset(paths, features=ID)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("chain", "delivered"),
    [
        (".repeat().map(fails, wds.ignore_and_stop)", 7),
        (".repeat(3).map(fails, wds.ignore_and_stop)", 7),
        (".repeat().map(dict).map(fails, wds.ignore_and_stop).batched(4)", 7),
        (".repeat().batched(4).map(fails, wds.ignore_and_stop)", 4),
        (".repeat().flat_map(lambda s: [fails(s)], handler=wds.ignore_and_stop)", 7),
    ],
)
def test_a_handler_after_repeat_stops_the_stream(dataset, chain, delivered, workers):
    loader = wt.Loader(chained(dataset, chain), num_workers=workers)
    assert flat(steps(itertools.islice(loader, 200))) == list(range(delivered))


@pytest.mark.parametrize(
    "chain",
    [
        ".select(lambda s: False).repeat()",
        ".repeat().select(lambda s: False)",
        ".repeat().map(lambda s: None).batched(4).with_epoch(3)",
        ".rsample(0).with_epoch(3)",
        ".repeat().map(lambda s: None)",
        ".repeat().batched(4).select(lambda b: False)",
        ".repeat().flat_map(lambda s: [])",
        ".repeat().compose(wds.select(lambda s: False))",
    ],
)
@pytest.mark.timeout(60)
def test_a_filter_that_passes_nothing_raises_and_does_not_spin(dataset, chain):
    with pytest.raises(ValueError, match="empty stream"):
        next(iter(chained(dataset, chain)))


def test_a_filter_that_passes_little_goes_on(dataset):
    assert len(list(itertools.islice(dataset.repeat().batched(1).rsample(0.004), 5))) == 5


@pytest.mark.parametrize("between", ["", ".batched(1)", ".shuffle(5)", ".listed(2).unlisted()"])
def test_each_round_of_repeat_has_draws_of_its_own(dataset, between):
    chain = chained(dataset.map(dict).repeat(2), between)
    assert len(set(chain.map(lambda item, rng: rng.random(), rng=True))) == 2 * sum(SIZES)


@pytest.mark.parametrize("count", [0, 1, 2, 3])
@pytest.mark.parametrize("before", ["", ".batched(2).unbatched()"])
def test_unbatched_gives_the_dicts_of_a_list_as_they_are(dataset, before, count):
    episode = [{"a": [step, 1], "b": [step, 2]} for step in range(count)]
    assert list(chained(dataset, before).map(lambda _: episode).unbatched()) == episode * 61


def test_unbatched_still_takes_a_list_of_columns(dataset):
    columns = dataset.batched(2).map(lambda batch: [batch["id"], -batch["id"]])
    assert [(int(a), int(b)) for a, b in columns.unbatched()] == [(n, -n) for n in range(61)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "before",
    [
        ".with_epoch(20)",
        ".map(dict).with_epoch(20)",
        ".batched(4).with_epoch(5)",
        ".repeat().with_epoch(20)",
        ".shuffle(8).with_epoch(20)",
    ],
)
def test_a_shuffle_after_with_epoch_keeps_the_same_items(dataset, before, workers):
    cut = chained(dataset, before)
    kept, mixed = (flat(steps(wt.Loader(d, num_workers=workers))) for d in (cut, cut.shuffle(99)))
    assert sorted(mixed) == sorted(kept) and mixed != kept


@pytest.mark.parametrize("name", ["data", "self", "f", "source", "args", "kw"])
@pytest.mark.parametrize("tail", ["", ".batched(1)"])
def test_a_feature_may_have_any_name(tmp_path, name, tail):
    with wt.TFRecordWriter(tmp_path / "shard") as writer:
        writer.write({name: 3})
    dataset = wt.TFRecordDataset(str(tmp_path / "shard"), features={name: wt.Feature("int64")})
    chains = [dataset.map_dict(**{name: abs}), dataset.rename(x=name).rename(**{name: "x"})]
    assert [int(next(iter(chained(chain, tail)))[name]) for chain in chains] == [3, 3]


def test_select_draws_from_seed_epoch_and_record(dataset):
    def kept(chain, **options):
        chain = chain.select(lambda sample, rng: rng.random() < 0.5, rng=True)
        loader = wt.Loader(chain, **options)
        return [sorted(flat(steps(loader))) for _ in range(2)]

    first, second = kept(dataset)
    assert 15 < len(first) < 46 and first != second
    assert kept(dataset.shuffle(9), num_workers=2) == [first, second]


def test_select_and_map_draw_apart_and_anew_in_each_round(dataset):
    halved = dataset.select(lambda sample, rng: rng.random() < 0.5, rng=True)
    assert max(halved.map(lambda sample, rng: rng.random(), rng=True)) > 0.5
    assert len(steps(halved.rsample(0.5))) < len(steps(halved))
    for twice in (halved.repeat(2), dataset.repeat(2).rsample(0.5)):
        assert 1 in np.bincount(flat(steps(twice)))
    assert_resumes_everywhere(lambda: wt.Loader(halved.batched(8)))


def test_a_cut_within_the_first_pass_goes_on_in_the_next_epoch(dataset):
    chain = dataset.repeat(2).batched(4).with_epoch(15)
    keys = [[key for batch in chain for key in batch["__key__"]] for _ in range(2)]
    assert keys[1][1:] == keys[0][:-1] and keys[1][0] not in keys[0]


def test_a_resume_does_not_take_its_trial_of_a_stage_for_an_empty_stream(tmp_path):
    data = wt.TFRecordDataset(write_shards(tmp_path, [2000]), features=ID)
    batches = data.batched(1000).repeat().compose(lambda batches: batches)
    first, second = wt.Loader(batches), wt.Loader(batches)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert next(iter(second))["id"].tolist() == list(range(1000, 2000))
