"""`mix`."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import webdataset as wds
from legs import run_leg, run_legs
from shards import ID, assert_resumes_everywhere, flat, plain, steps, write_shards
from test_counted import TOKENS, tokens_of, write_documents

import wds_tfrec as wt

pytestmark = pytest.mark.usefixtures("no_other_warnings")
# The thousands of an id tell its source.
SOURCES = {"web": ([400, 0, 200], None), "code": ([90, 60], "gzip"), "tiny": ([7], None)}
SOURCES["late"] = ([100], None)
IDS = {name: range(1000 * n, 1000 * n + sum(SOURCES[name][0])) for n, name in enumerate(SOURCES)}
WEIGHTS = {"web": 0.7, "code": 0.2, "tiny": 0.1}


@pytest.fixture
def source(tmp_path):
    paths = {
        name: write_shards(tmp_path / name, sizes, compression, IDS[name].start)
        for name, (sizes, compression) in SOURCES.items()
    }
    return lambda name, **options: wt.TFRecordDataset(paths[name], **{"features": ID, **options})


@pytest.fixture
def mixer(source):
    def mixer(weights, chain, names=None):
        def make(**options):
            return chain(
                wt.mix({name: source(name, **options) for name in names or weights}, weights)
            )

        return make

    return mixer


def short(mixed):
    return mixed.shuffle(60).batched(10).with_epoch(12)


def spreads(seen):
    """For each source, how far one item has got ahead of another."""
    return {name: int(np.ptp([seen[number] for number in ids])) for name, ids in IDS.items()}


def test_every_batch_has_the_shares_and_says_where_its_rows_are_from(mixer):
    make = mixer(WEIGHTS, lambda mixed: mixed.shuffle(60).batched(50, partial=False))
    assert "fast path: yes" in repr(make())
    batches, _ = run_legs(make, [(3, None)])
    assert len(batches) == 3 * len(make(rank=0, world_size=3)) == 15
    for batch in batches:
        assert all(
            n in IDS[name]
            for n, name in zip(batch["id"].tolist(), batch["__source__"], strict=True)
        )
        found = Counter(batch["__source__"])
        assert all(abs(found[name] - 50 * share) <= 1 for name, share in WEIGHTS.items())


def test_the_fast_path_gives_what_samples_give(source):
    def mixed(stage):
        renamed = source("code", features={"label": wt.Feature("int64")}).rename(id="label")
        return wt.mix([stage(source("web")), renamed], [3, 1]).shuffle(40).batched(16)

    fast, slow = mixed(lambda d: d), mixed(lambda d: d.map(dict))
    assert "fast path: yes" in repr(fast) and "the source 0 makes one sample" in repr(slow)
    assert list(map(plain, fast)) == list(map(plain, slow))
    assert next(iter(wt.Loader(fast)))["__source__"].tolist().count(1) == 4


@pytest.mark.parametrize("shuffle", [0, 60])
def test_without_weights_an_epoch_is_each_item_once(mixer, shuffle):
    make = mixer(None, lambda mixed: mixed.shuffle(shuffle).batched(8, pad=True), WEIGHTS)
    everything, state = [number for name in WEIGHTS for number in IDS[name]], None
    for legs in ([(4, 5), (3, 9), (5, None)], [(2, None)]):
        batches, state = run_legs(make, legs, state)
        assert sorted(flat(steps(batches))) == everything
    report = wt.check_uniqueness(wt.Loader(make()))
    assert (report.ok, report.missing, report.later_passes) == (True, 0, 0)


def test_a_small_source_goes_round_in_a_new_order_each_time(mixer):
    seen = flat(steps(wt.Loader(mixer(WEIGHTS, lambda m: m.shuffle(300).batched(10))())))
    tiny = [number for number in seen if number in IDS["tiny"]]
    rounds = [tuple(tiny[at : at + 7]) for at in range(0, 70, 7)]
    assert {tuple(sorted(each)) for each in rounds} == {tuple(IDS["tiny"])}
    assert len(set(rounds)) >= 9


def test_weights_sources_and_layouts_change_and_nothing_is_repeated_or_skipped(mixer):
    legs = [
        (WEIGHTS, 4, 5),
        ({"web": 1, "code": 5, "tiny": 0}, 3, 4),
        ({"late": 1, "web": 1}, 3, None),
        ({"late": 1, "web": 1}, 2, 11),
        ({"tiny": 1, "code": 2, "web": 3, "late": 4}, 5, None),
        ({"tiny": 1, "code": 2, "web": 3, "late": 1}, 5, None),
        ({"tiny": 1, "code": 2, "web": 3, "late": 1}, 5, None),
    ]
    seen, state = Counter(), None
    for weights, ranks, some in legs:
        batches, state = run_legs(mixer(weights, short), [(ranks, some)], state)
        found = Counter(name for batch in batches for name in batch["__source__"])
        for name, weight in weights.items():
            due = found.total() * weight / sum(weights.values())
            assert abs(found[name] - due) <= (2 * ranks if weight else 0)
        seen.update(flat(steps(batches)))
    assert state["epoch"] == 4 and max(spreads(seen).values()) == 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "chain",
    [
        short,
        lambda mixed: mixed.batched(60),
        lambda mixed: mixed.shuffle(60).select(lambda s: s["id"] % 5).batched(10).with_epoch(6),
        lambda mixed: mixed.map(dict).shuffle(60).batched(10).with_epoch(6),
        lambda mixed: mixed.shuffle(60).repeat(2).batched(150),
    ],
)
def test_a_mix_resumes_exactly(mixer, chain, workers):
    make = mixer(WEIGHTS, chain)
    assert_resumes_everywhere(
        lambda: wt.Loader(make(rank=1, world_size=2), num_workers=workers),
        only=(lambda count: [3]) if workers else None,
    )


def test_packed_sources_give_each_token_once(tmp_path):
    (first, some), (second, more) = (
        write_documents(tmp_path / str(n), compression, first=1 + n * 100_000)
        for n, compression in enumerate([None, "gzip"])
    )

    def make(**options):
        corpora = [wt.TFRecordDataset(p, features=TOKENS, **options) for p in (first, second)]
        mixed = wt.mix([corpus.pack({"ids": 32}, split=True) for corpus in corpora])
        return mixed.shuffle(100).batched(8, pad=True)

    found = tokens_of(run_legs(make, [(4, 9), (3, 9), (5, None)])[0])
    assert found.tolist() == [*range(1, some + 1), *range(100_001, 100_001 + more)]


def test_stats_and_the_check_know_of_sources_and_passes(mixer):
    loader = wt.Loader(mixer(WEIGHTS, lambda m: m.shuffle(60).batched(10).with_epoch(21))())
    report = wt.check_uniqueness(loader)
    assert (report.ok, report.missing, report.later_passes) == (True, 0, 14)
    assert "14 in a later pass" in str(report)
    steps(loader), steps(loader)
    assert loader.stats()["sources"] == {
        "web": {"items": 147, "passes": 294 / 600},
        "code": {"items": 42, "passes": 84 / 150},
        "tiny": {"items": 21, "passes": 6},
    }


def test_the_check_finds_a_duplicate_in_a_mix(mixer):
    from wds_tfrec.check.job import _NotSplitPerWorker

    broken = mixer(WEIGHTS, short)()
    broken.__class__ = _NotSplitPerWorker
    report = wt.check_uniqueness(wt.Loader(broken, num_workers=2))
    assert report.duplicates == 120 and "of the source" in str(report)


def test_a_hundred_sources_have_a_small_state(source):
    def make(**options):
        sources = {f"source {n}": source("late", **options) for n in range(100)}
        return short(wt.mix(sources, range(1, 101)))

    _, state = run_legs(make, [(2, 3), (1, 3), (2, 3)])
    assert len(json.dumps(state)) < 32 << 10


def test_a_source_that_skips_keeps_the_steps_and_resumes(source):
    fussy = source("web").map(lambda s: s if s["id"] % 200 else 1 / 0, wds.ignore_and_continue)
    mixed = wt.mix([fussy, source("tiny")], [9, 1]).shuffle(50).batched(50).with_epoch(8)
    assert len(assert_resumes_everywhere(lambda: wt.Loader(mixed))) == 16


def test_a_name_with_other_data_is_refused(mixer, source):
    _, state = run_leg(mixer(WEIGHTS, short), 1)
    with pytest.raises(ValueError, match="'code' has other data.*new name"):
        wt.Loader(short(wt.mix({"code": source("late")}, [1]))).load_state_dict(state)


@pytest.mark.parametrize(
    "second, weights, words",
    [
        (lambda d: d, [1, -1], "'b' needs a weight"),
        (lambda d: d, [1, float("nan")], "'b' needs a weight"),
        (lambda d: d, [1, "2"], "'b' needs a weight"),
        (lambda d: d, {"a": 1}, "'b' has no weight"),
        (lambda d: d, {"a": 1, "b": 1, "c": 1}, "'c', and no such source"),
        (lambda d: d, [1], "1 weights for the 2 sources"),
        (lambda d: d, [0, 0], "all have the weight 0"),
        (lambda d: d.slice(0), [1, 1], "'b' has no items"),
        (lambda d: d.select(bool), None, r"'b' has no counts after select.*counted"),
        (lambda d: d.batched(2), None, "'b' has batched"),
        (lambda d: d.repeat(), None, "'b' has repeat"),
        (lambda d: wt.mix([d]), None, "'b' is a mix"),
        (lambda d: wt.TFRecordDataset("pipe:true"), None, "'b' has no counts"),
        (lambda d: d.rename(other="id"), None, r"'a' and 'b'.*only one has \['id', 'other'\]"),
        (lambda d: d.map_dict(id=np.float32), None, "'a' and 'b'.*int64 in one and float32"),
        (lambda d: d.map_dict(id=lambda n: np.array([n, n])), None, "sources.*'a', 'b'"),
    ],
)
def test_mistakes_name_the_source(source, second, weights, words):
    with pytest.raises(ValueError, match=words):
        list(wt.mix({"a": source("late"), "b": second(source("late"))}, weights).batched(8))


def test_sources_are_batched_together_though_one_makes_dicts_of_its_own(source):
    mixed = wt.mix([source("late"), source("tiny").map(lambda s: {"id": s["id"]})])
    [batch] = mixed.batched(107)
    assert Counter(url.split("/")[-2] for url in batch["__url__"]) == {"late": 100, "tiny": 7}


def test_a_mix_refuses_a_hook(source):
    mixed = wt.mix([source("late"), source("web")])
    mixed.shard_selection = lambda urls: urls[:1]
    with pytest.raises(ValueError, match="mix is split by items"):
        list(mixed)


def test_an_empty_source_does_not_tie_a_mix_to_its_layout(source):
    def make(**options):
        mixed = wt.mix([source("late", **options), source("web", **options).slice(0)])
        return mixed.shuffle(50, max_bytes=900).batched(5)

    assert sorted(flat(steps(run_legs(make, [(2, 3), (1, None)])[0]))) == list(IDS["late"])


@pytest.mark.parametrize("chain", [lambda m: m.repeat(2), lambda m: m.select(bool).with_epoch(99)])
def test_a_mix_that_can_not_continue_still_reaches_all_of_a_large_source(source, chain):
    loader = wt.Loader(chain(wt.mix([source("late"), source("tiny")], [1, 3])).batched(50))
    assert set(flat(step for _ in range(30) for step in steps(loader))) >= set(IDS["late"])


def test_a_tail_that_is_too_short_for_the_new_ranks_opens_the_next_epoch(mixer):
    make = mixer({"late": 1}, lambda mixed: mixed.batched(10, partial=False))
    batches, _ = run_legs(make, [(1, 8), (3, None), (1, 2)])
    assert flat(steps(batches)) == list(IDS["late"])


@pytest.mark.parametrize("chain", [lambda m: m.to_tuple("id"), lambda m: m.rename(n="id")])
@pytest.mark.parametrize("change, kind", [(np.float32, "float32"), (str, "str")])
def test_another_dtype_is_refused_also_behind_a_renaming(source, chain, change, kind):
    mixed = wt.mix([source("late"), source("tiny").map_dict(id=change)])
    with pytest.raises(ValueError, match=f"'(n|item 0)' is int64 in one and {kind} in the other"):
        list(chain(mixed).batched(1))


def test_a_mix_of_large_records_reads_little_ahead(tmp_path):
    with wt.TFRecordWriter(tmp_path / "s") as writer:
        for _ in range(400):
            writer.write({"blob": bytes(100_000)})
    blobs = wt.TFRecordDataset(tmp_path / "s", features={"blob": wt.Feature("bytes")})
    loader = wt.Loader(wt.mix([blobs, blobs]).shuffle(99, max_bytes=1e6).batched(2), num_threads=1)
    assert len(list(islice(loader, 5))) == 5 and loader.stats()["bytes"] < 10e6


def test_passes_are_not_guessed_where_the_steps_do_not_tell(source):
    loader = wt.Loader(wt.mix([source("late")]).select(lambda s: s["id"] % 2).batched(5))
    assert len(steps(loader)) == 10
    assert loader.stats()["sources"] == {0: {"items": 50, "passes": None}}


def test_a_stage_may_give_keys_that_name_no_shard(source):
    def with_own_keys(samples):
        return ({**sample, "__key__": "100000:0"} for sample in samples)

    mixed = wt.mix([source("tiny"), source("late")]).compose(with_own_keys).batched(8)
    assert sorted(flat(steps(wt.Loader(mixed)))) == [*IDS["tiny"], *IDS["late"]]


def test_a_feature_may_be_of_a_local_class(source):
    class Local(wt.Feature):
        pass

    mixed = wt.mix([source(name, features={"id": Local("int64")}) for name in ("tiny", "late")])
    assert sorted(flat(steps(wt.Loader(mixed.batched(8))))) == [*IDS["tiny"], *IDS["late"]]


def test_an_epoch_that_fills_no_step_skips_nothing(mixer):
    def chain(items):
        return items.shuffle(5).batched(4, partial=False)

    make = mixer({"tiny": 1}, chain)
    before, state = run_leg(make, 1, None, None)
    with pytest.warns(UserWarning, match="no batch.*partial=False"):
        nothing, state = run_leg(make, 2, state, None)
    after, _ = run_leg(make, 1, state, None)
    assert nothing == [[], []]
    unbroken = wt.Loader(make())
    due = flat(steps(unbroken) + steps(unbroken))
    assert sorted(flat(steps(before[0] + after[0]))) == sorted(due)


def test_the_rank_comes_from_the_first_source(tmp_path):
    paths = write_shards(tmp_path, [8])
    first, other = wt.TFRecordDataset(paths, rank=1, world_size=2), wt.TFRecordDataset(paths)
    assert sorted(flat(steps(wt.mix([first, other])))) == [4, 4, 5, 5, 6, 6, 7, 7]
    with pytest.raises(ValueError, match="another rank="):
        wt.mix([other, first])


@pytest.mark.parametrize("rows", [1, 3])
def test_each_global_batch_holds_each_share(tmp_path, rows):
    paths = [write_shards(tmp_path / str(n), [n]) for n in (400, 100)]

    def make(**options):
        sources = [wt.TFRecordDataset(each, features=ID, **options) for each in paths]
        return wt.mix(sources, [0.8, 0.2]).shuffle(50).batched(rows).with_epoch(500)

    taken, _ = run_leg(make, 8, steps=40)
    small = {
        sum(int(batch["__source__"].sum()) for batch in step) for step in zip(*taken, strict=True)
    }
    assert small == {int(1.6 * rows), int(1.6 * rows) + 1}
