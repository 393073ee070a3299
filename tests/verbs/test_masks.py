"""Around `pad=True`, no padded or repeated row is marked real, and no mask is lost in silence."""

from collections import Counter

import pytest
import torch
import webdataset as wds
from accounts import RECORDS, SIZES, chained, run_epoch
from shards import ID, flat, write_shards

import wds_tfrec as wt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PADDED = ".batched(4, pad=True)"
LAYOUTS = {"alone": {}, "ranks": {"ranks": 3}, "workers": {"workers": 2}}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("masks"), SIZES)


@pytest.fixture
def padded(paths):
    return wt.TFRecordDataset(paths, features=ID).batched(8, pad=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("path", ["", ".map(dict)"], ids=["fast", "general"])
@pytest.mark.parametrize(
    "chain",
    [
        PADDED + ".with_epoch(20)",
        PADDED + ".map(lambda b: {'id': b['id']}).with_epoch(20)",
        PADDED + ".rename(id='id', keep=False).shuffle(3)",
        PADDED + ".compose(wds.map(dict)).with_epoch(20)",
        PADDED + ".repeat(2).with_epoch(40)",
        PADDED + ".with_epoch(20).repeat(2)",
        ".repeat(2)" + PADDED + ".with_epoch(40)",
        ".with_epoch(90)" + PADDED,
        ".with_epoch(90).shuffle(30)" + PADDED,
        ".with_epoch(90).repeat(2)" + PADDED,
        ".with_epoch(90).batched(7).unbatched()" + PADDED,
        ".batched(7, pad=True).unbatched()" + PADDED,
        ".batched(7, pad=True).to_tuple('id').unbatched().map(lambda t: {'id': t[0]})" + PADDED,
        ".flat_map(lambda s: [s])" + PADDED + ".with_epoch(20)",
        ".flat_map(lambda s: [s]).with_epoch(90)" + PADDED,
    ],
)
def test_each_record_is_marked_real_once_a_round(paths, path, chain, layout):
    real = Counter(run_epoch(paths, path + chain, **LAYOUTS[layout]).delivered)
    assert real == dict.fromkeys(range(RECORDS), 2 if "repeat" in chain else 1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tail", ["", ".with_epoch(20)"])
def test_what_a_filter_takes_is_made_up_by_masked_rows(paths, tail, layout):
    real = run_epoch(paths, ".select(not_thirds)" + PADDED + tail, **LAYOUTS[layout]).delivered
    assert sorted(real) == [number for number in range(RECORDS) if number % 3]


@pytest.mark.parametrize(
    "stage",
    [
        ".to_tuple('id')",
        ".to_tuple('id', '__mask__')",
        ".map(lambda b: b).to_tuple('id')",
        ".map(lambda b: {'x': b['id']}).to_tuple('x')",
        ".map(lambda b: (b['id'], b['__mask__']))",
        ".map_dict(id=abs).rename(x='id', keep=False).to_tuple('x')",
        ".decode().to_tuple('id').map_tuple(abs)",
        ".select(bool).to_tuple('id').map(lambda t: t)",
        ".compose(wds.map(dict)).to_tuple('id')",
        ".flat_map(lambda b: [b]).to_tuple('id')",
    ],
)
def test_the_mask_ends_up_as_the_last_item(padded, stage):
    assert flat([ids[mask].tolist() for ids, mask in chained(padded, stage)]) == [*range(RECORDS)]


@pytest.mark.parametrize(
    "stage",
    [
        ".map(lambda b: b['id'])",
        ".map(lambda b: (b['id'], b['id']))",
        ".map(lambda b: (b['id'], b['id'] > 3))",
        ".map(lambda b: (b['id'], b['id'] > 3), wds.ignore_and_continue)",
        ".map(lambda b: {'id': b['id'][::2]})",
        ".to_tuple('id').map(lambda t: t[0])",
        ".to_tuple('id').map(lambda t: t[:-1])",
        ".compose(wds.to_tuple('id'))",
        ".compose(wds.rename(x='id', keep=False))",
        ".compose(lambda batches: (b['id'] for b in batches))",
        ".listed(2).map(lambda batches: [b['id'] for b in batches])",
        ".flat_map(lambda b: b['id'].tolist())",
    ],
)
def test_a_stage_that_loses_the_mask_unread_raises(padded, stage):
    with pytest.raises(ValueError, match="drops the mask"):
        list(chained(padded, stage))


@pytest.mark.parametrize(
    "stage",
    [
        ".map(lambda b: b['id'][b['__mask__']])",
        ".map(lambda b: b['id'][b.pop('__mask__')])",
        ".to_tuple('id').map(lambda t: t[0][t[-1]])",
        ".compose(lambda batches: (b['id'][b['__mask__']] for b in batches))",
    ],
)
def test_a_stage_that_uses_the_mask_may_drop_it(padded, stage):
    assert torch.cat(list(chained(padded, stage))).tolist() == [*range(RECORDS)]


@pytest.mark.parametrize("between", ["", ".map(lambda b: {'id': b['id']})", ".shuffle(2)"])
def test_unbatched_leaves_the_padding_out(padded, between):
    assert sorted(int(row["id"]) for row in chained(padded, between).unbatched()) == [*range(61)]


@pytest.mark.parametrize("collation", [None, wds.filters.default_collation_fn, len])
def test_any_collation_gets_a_mask(paths, collation):
    dataset = wt.TFRecordDataset(paths, features=ID).to_tuple("id").batched(8, collation, pad=True)
    assert [int(batch[-1].sum()) for batch in wt.Loader(dataset)] == [8] * 7 + [5]


@pytest.mark.parametrize(
    "chain",
    [
        ".with_epoch(90).compose(iter)" + PADDED,
        ".with_epoch(90).compose(iter)" + PADDED + ".unbatched()",
        ".with_epoch(90).batched(7).flat_map(lambda b: [{'id': n} for n in b['id']])" + PADDED,
    ],
)
def test_repeats_that_a_stage_hides_are_refused(paths, chain):
    with pytest.raises(ValueError, match="can't mask them"):
        run_epoch(paths, chain)


@pytest.mark.parametrize("path", ["", ".map(dict)"], ids=["fast", "general"])
@pytest.mark.parametrize(
    ("chain", "copies"),
    [
        (PADDED + ".with_epoch(20).unbatched()", 0),
        (PADDED + ".listed(3).with_epoch(9).unbatched().unbatched()", 0),
        (".with_epoch(70)" + PADDED + ".unbatched()", 9),
        (".with_epoch(70).shuffle(30)" + PADDED + ".unbatched()", 9),
        (PADDED + ".unbatched().with_epoch(70)", 9),
        (PADDED + ".compose(iter).unbatched().with_epoch(70)", 9),
    ],
)
def test_after_unbatched_a_copy_is_gone_or_still_masked(paths, path, chain, copies):
    loader = wt.Loader(chained(wt.TFRecordDataset(paths, features=ID), path + chain))
    rows = list(loader)
    assert sorted(int(row["id"]) for row in rows if row["__mask__"]) == [*range(RECORDS)]
    assert len(rows) - RECORDS == loader.stats()["repeats"] == copies


@pytest.mark.parametrize("between", [".batched(7)", ".batched(4).listed(2).unbatched()"])
def test_repeated_batches_are_masked_in_later_ones(paths, between):
    real = run_epoch(paths, between + ".with_epoch(20).unbatched()" + PADDED).delivered
    assert sorted(real) == [*range(RECORDS)]


def test_a_batch_that_a_stage_keeps_is_a_plain_one(padded):
    """What watches the mask must not reach the training loop inside another value."""
    for stage in (".map(lambda b: (b, 1))", ".compose(wds.batched(2, None))"):
        batches = list(wt.Loader(chained(padded, stage), num_workers=1))
        assert {type(batch[0]) for batch in batches} == {dict}
