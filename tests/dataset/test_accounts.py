"""`len` is the number of steps, and delivered - repeats + dropped + filtered + lost the records."""

from pathlib import Path

import pytest
import webdataset as wds
from accounts import RECORDS, SIZES, chained, run_epoch
from shards import ID, write_shards

import wds_tfrec as wt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PLANS = {
    "alone": {},
    "ranks": {"ranks": 3},
    "shards": {"ranks": 3, "split_by": "shards"},
    "unequal": {"ranks": 3, "equal_steps": False},
    "workers": {"workers": 2},
}
KEEPING = [
    "",
    ".batched(4)",
    ".map(dict).batched(4, partial=False)",
    ".shuffle(9).batched(4, partial=False)",
    ".batched(7, partial=False).unbatched().batched(4)",
    ".batched(7, pad=True).unbatched().rename(id='id', keep=False).batched(4, partial=False)",
    ".listed(7, partial=False).unlisted().shuffle(5).batched(4)",
    ".with_epoch(15).batched(4, partial=False)",
    ".with_epoch(90).batched(4)",
    ".batched(4).with_epoch(3)",
    ".batched(4, pad=True).with_epoch(40)",
    ".repeat(2).batched(4, partial=False)",
    ".batched(4, partial=False).repeat(2)",
    ".with_epoch(15).repeat(2)",
    ".compose(iter).batched(4).with_epoch(3)",
    ".batched(7, partial=False).unbatched().repeat(2)",
    ".batched(4).compose(iter).with_epoch(3)",
    ".batched(4).compose(iter).with_epoch(40)",
    ".compose(wds.batched(4)).with_epoch(3)",
]
REMOVING = [
    ".select(not_thirds).batched(4)",
    ".select(not_thirds).batched(4, partial=False)",
    ".batched(4).select(not_thirds)",
    ".map(lambda s: s if not_thirds(s) else None).batched(4)",
    ".rsample().with_epoch(15)",
    ".map(fails, wds.ignore_and_continue).batched(4)",
    ".batched(4).map(fails, wds.ignore_and_continue)",
    ".map(fails, wds.ignore_and_stop).batched(4)",
    ".repeat(2).map(fails, wds.ignore_and_stop).batched(4).select(not_thirds)",
]
UNFIT_FOR_EQUAL_STEPS = {
    chain: "over 1%.*select" if "None" in chain else "How many items select keeps"
    for chain in REMOVING
    if "None" in chain or ".batched(4).select" in chain
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("accounts"), SIZES)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("chain", KEEPING + REMOVING)
def test_the_accounts_add_up(paths, chain, plan):
    if plan in ("ranks", "shards") and (reason := UNFIT_FOR_EQUAL_STEPS.get(chain)):
        with pytest.raises(ValueError, match=reason):
            run_epoch(paths, chain, **PLANS[plan])
        return
    epoch = run_epoch(paths, chain, **PLANS[plan])
    assert epoch.accounted == RECORDS * (2 if "repeat" in chain else 1)
    if "repeat" not in chain and not epoch.stats["repeats"]:
        assert len(set(epoch.delivered)) == len(epoch.delivered)
    if plan != "unequal":
        assert len(set(epoch.steps)) == 1
    if chain in KEEPING and not ("repeat" in chain and plan == "unequal"):
        assert [len(loader) for loader in epoch.loaders] == epoch.steps


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        (".batched(7, partial=False).unbatched().batched(4)", {"dropped": 5}),
        (".batched(4).with_epoch(3)", {"dropped": 49}),
        (".with_epoch(90)", {"repeats": 29}),
        (".batched(4, pad=True).with_epoch(20)", {"padded": 19}),
        (".batched(7, pad=True).unbatched()", {}),
        (".batched(4).listed(3).unbatched().with_epoch(3)", {"dropped": 49}),
        (".batched(4).listed(3).unbatched().with_epoch(18)", {"repeats": 8}),
        (".batched(4).listed(3).unbatched().select(lambda b: 0 not in b['id'])", {"filtered": 4}),
        (".batched(4).compose(iter).with_epoch(18)", {"repeats": 8}),
        (".to_tuple('id').batched(4).compose(iter).with_epoch(3)", {"dropped": 49}),
        (".batched(4).listed(2).compose(iter).with_epoch(3)", {"dropped": 37}),
        (".batched(4).compose(wds.unbatched()).with_epoch(3)", {"dropped": 58}),
        (".batched(4, pad=True).compose(iter).with_epoch(20)", {"padded": 19}),
        (".batched(4, pad=True).listed(1).unbatched().with_epoch(20)", {"padded": 19}),
        (".select(not_thirds)", {"filtered": 21}),
        (".map(fails, wds.ignore_and_continue)", {"lost": 2, "skips": 2}),
        (".batched(4).map(fails, wds.ignore_and_continue)", {"lost": 8, "skips": 2}),
        (".map(fails, wds.ignore_and_stop)", {"lost": 54, "skips": 1}),
    ],
)
def test_each_record_is_under_the_right_heading(paths, chain, expected):
    loader = wt.Loader(chained(wt.TFRecordDataset(paths, features=ID, counts=SIZES), chain))
    list(loader)
    stats = loader.stats()
    headings = ("dropped", "filtered", "lost", "padded", "repeats", "skips")
    assert {key: stats[key] for key in headings if stats[key]} == expected


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("handler", [wds.ignore_and_continue, wds.ignore_and_stop])
@pytest.mark.parametrize("chain", [".batched(4)", ".map(dict).batched(4)"])
@pytest.mark.parametrize("damage", ["flipped", "cut"])
def test_they_add_up_over_a_damaged_shard(tmp_path, damage, chain, handler, plan):
    paths = write_shards(tmp_path, SIZES)
    content = bytearray(Path(paths[2]).read_bytes())
    content[-10] ^= 1
    Path(paths[2]).write_bytes(content if damage == "flipped" else content[:-200])
    epoch = run_epoch(paths, chain, handler=handler, **PLANS[plan])
    assert 52 not in epoch.delivered
    assert epoch.accounted == RECORDS


@pytest.mark.parametrize("seed", range(3))
def test_a_stand_in_that_fails_too_is_not_another_lost_record(tmp_path, seed):
    path = tmp_path / "shard"
    with wt.TFRecordWriter(path) as writer:
        for number in range(20):
            writer.write({"id": [number] if number == 1 else [number] * 2})
    content = bytearray(path.read_bytes())
    content[14] ^= 1  # in record 0
    path.write_bytes(content)
    dataset = wt.TFRecordDataset(str(path), features=ID, seed=seed, handler=wds.ignore_and_continue)
    loader = wt.Loader(dataset.batched(4).with_epoch(5))
    assert [batch["id"].tolist() for batch in loader] == [[1] * 4] * 5
    assert (loader.stats()["lost"], loader.stats()["repeats"]) == (19, 19)


def test_what_a_stop_leaves_of_a_short_epoch_is_lost(tmp_path):
    dataset = wt.TFRecordDataset(write_shards(tmp_path, [30]), features=ID).with_epoch(10)
    loader = wt.Loader(dataset.map(lambda s: 1 // (int(s["id"]) - 4), handler=wds.ignore_and_stop))
    assert len(list(loader)) == 4
    assert (loader.stats()["lost"], loader.stats()["dropped"]) == (6, 20)
