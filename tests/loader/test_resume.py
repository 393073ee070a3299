"""state_dict and load_state_dict."""

import json
import random
from itertools import islice

import pytest
import webdataset as wds
from batch_paths import both_paths
from resume_chains import CHAINS, augment
from shards import ID, assert_resumes_everywhere, flat, steps, through_json, write_shards

import wds_tfrec as wt

SIZES = (1, 0, 37, 13, 9)
N = sum(SIZES)


@pytest.fixture(scope="module", params=[None, "gzip"])
def any_urls(request, tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("resume"), SIZES, request.param)


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("resume"), SIZES)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CHAINS)
@both_paths
@pytest.mark.parametrize("rank, ranks", [(0, 1), (2, 3)])
def test_every_step_of_every_chain(any_urls, name, features, rank, ranks):
    def loader():
        dataset = wt.TFRecordDataset(any_urls, features=features, rank=rank, world_size=ranks)
        if name == "map drops" and ranks > 1:  # so many may only be masked
            return wt.Loader(dataset.map(lambda s: s if s["id"] % 5 else None).batched(4, pad=True))
        return wt.Loader(CHAINS[name](dataset), num_threads=1)

    def some(count):
        return range(0, count + 1, 1 if count < 50 else 7)

    assert_resumes_everywhere(loader, only=some)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["shuffled", "select", "filled", "repeat", "repeat last"])
def test_the_plan_by_shards_without_counts(urls, name):
    piped = [f"pipe:cat {url}" for url in urls[2:4]]
    options = {"rank": 2, "world_size": 3, "equal_steps": False}
    assert_resumes_everywhere(lambda: wt.Loader(CHAINS[name](wt.TFRecordDataset(piped, **options))))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_repeat_their_augmentation(any_urls, method):
    dataset = wt.TFRecordDataset(any_urls).shuffle(7).map(lambda s: augment(s)).batched(8)
    loader = wt.Loader(
        dataset, num_workers=2, multiprocessing_context=method, persistent_workers=True
    )

    def restarted():
        loader.set_epoch(0)
        return loader

    assert_resumes_everywhere(restarted)


@pytest.mark.parametrize(
    "chain",
    [
        lambda d: d.shuffle(7).batched(12),
        lambda d: d.map(augment).shuffle(5).map(augment).batched(12),
        lambda d: d.select(lambda s: random.random() < 0.8).map(augment).batched(12),
        lambda d: d.select(lambda s: s["id"] > 12).map(augment).batched(12),
    ],
)
def test_fresh_workers_and_stages_that_replay(urls, chain):
    assert_resumes_everywhere(lambda: wt.Loader(chain(wt.TFRecordDataset(urls)), num_workers=2))


def test_workers_that_end_at_different_steps(urls):
    dataset = wt.TFRecordDataset(urls, split_by="shards").batched(5)
    assert_resumes_everywhere(lambda: wt.Loader(dataset, num_workers=3, persistent_workers=True))


def state_after(loader, count):
    taken = steps(islice(loader, count))
    return taken, through_json(loader.state_dict())


def test_a_resume_seeks_and_decodes_nothing_twice(tmp_path):
    big, calls = write_shards(tmp_path, [4000] * 3), []
    chain = wt.TFRecordDataset(big).shuffle(100).map(lambda s: calls.append(1) or s)
    for dataset, position in [(chain.batched(50), 230), (chain.repeat().batched(50), 500)]:
        _, state = state_after(wt.Loader(dataset), position)
        calls.clear()
        loader = wt.Loader(dataset, num_threads=1)
        loader.load_state_dict(state)
        next(iter(loader))
        assert len(calls) == 100  # this batch, and the one looked ahead to


def test_a_replay_skips_the_stages_after_the_filter(urls):
    calls = []
    dataset = (
        wt.TFRecordDataset(urls).select(lambda s: s["id"] % 2).map(lambda s: calls.append(1) or s)
    )
    loader = wt.Loader(dataset.batched(5))
    _, state = state_after(loader, 4)
    calls.clear()
    loader.load_state_dict(state)
    assert len(flat(steps(loader))) == 10
    assert len(calls) == 15  # and the last batch before the state, which is checked


def ranks_of(urls, ranks, workers=0, chain=lambda d: d.shuffle(7).batched(2, pad=True), **options):
    datasets = [wt.TFRecordDataset(urls, rank=r, world_size=ranks, **options) for r in range(ranks)]
    return [wt.Loader(chain(dataset), num_workers=workers) for dataset in datasets]


@both_paths
@pytest.mark.parametrize(
    "layouts",
    [
        [(4, 0), (3, 0)],
        [(1, 0), (2, 2)],
        [(2, 2), (1, 0)],
        [(3, 0), (2, 2), (2, 2), (5, 0), (1, 2)],
    ],
)
def test_other_layouts_get_each_remaining_record_once(any_urls, features, layouts):
    state, seen = None, []
    for number, (ranks, workers) in enumerate(layouts, 1):
        group = ranks_of(any_urls, ranks, workers, features=features)
        for loader in group:
            if state:
                loader.load_state_dict(state)
            seen.append(steps(islice(loader, 2 if number < len(layouts) else None)))
        assert len({len(rank) for rank in seen[-ranks:]}) == 1
        state = through_json(group[0].state_dict())
        assert all(loader.state_dict() == state for loader in group)
    assert sorted(flat(seen)) == list(range(N))
    fresh = ranks_of(any_urls, *layouts[-1], features=features)[0]
    fresh.set_epoch(1)
    assert steps(group[0]) == steps(fresh)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_rank_0s_state_serves_ranks_that_filtered_otherwise(urls):
    def chain(dataset):
        return dataset.select(lambda s: s["id"] < 30 or s["id"] % 2).batched(3)

    expected = steps(ranks_of(urls, 2, chain=chain)[1])
    first, second = ranks_of(urls, 2, chain=chain)
    second.load_state_dict(state_after(first, 3)[1])
    second.load_state_dict(state_after(second, 1)[1])
    assert steps(second) == expected[4:]


def test_rank_0s_state_serves_a_rank_whose_map_has_dropped_samples(tmp_path):
    paths = write_shards(tmp_path, [1000] * 4)

    def ranks():
        return ranks_of(paths, 2, chain=lambda d: d.map(drop_some).batched(20))

    def drop_some(sample):
        return None if 2100 <= sample["id"] < 2115 or sample["id"] == 2700 else sample

    resumed = ranks()[1]
    resumed.load_state_dict(state_after(ranks()[0], 30)[1])
    assert steps(resumed) == steps(ranks()[1])[30:]


def test_a_job_goes_on_with_the_same_global_batch_on_more_ranks(urls):
    def ranks(count, rows):
        return ranks_of(urls, count, chain=lambda d: d.shuffle(7).batched(rows, pad=True))

    seen, states = zip(*(state_after(loader, 2) for loader in ranks(2, 6)), strict=True)
    for loader in (later := ranks(3, 4)):
        loader.load_state_dict(states[0])
    rest = [steps(loader) for loader in later]
    assert sorted(flat([*seen, *rest])) == list(range(N)) and set(map(len, rest)) == {3}


def test_skipped_records_are_skipped_again(tmp_path):
    [path] = write_shards(tmp_path, [30])
    content = bytearray(open(path, "rb").read())  # noqa: SIM115
    content[200] ^= 1
    (tmp_path / "part-000.tfrecord").write_bytes(content)
    dataset = wt.TFRecordDataset(path, features=ID, handler=wds.ignore_and_continue)
    expected = assert_resumes_everywhere(lambda: wt.Loader(dataset.shuffle(5).batched(4)))
    assert sum(len(batch["__key__"]) for batch in expected) == 58


@pytest.mark.parametrize(
    "saving, loading, message",
    [
        ({}, {"seed": 7}, "seed is 0.*is 7"),
        ({}, {"chain": lambda d: d.shuffle(8).batched(2, pad=True)}, r"shuffle\(7\).*shuffle\(8\)"),
        ({}, {"chain": lambda d: d.shuffle(7).batched(2)}, r"pad=True.*batched\(n\)"),
        ({"split_by": "shards"}, {"split_by": "shards", "ranks": 3}, "2 ranks.*now 3.*by shards"),
        ({"equal_steps": False}, {"equal_steps": False}, "rank 0's.*rank 1.*its own state"),
        ({"chain": CHAINS["pad"]}, {"chain": CHAINS["pad"], "ranks": 1}, "select counts itself"),
        (
            {"chain": lambda d: d.batched(2).shuffle(3)},
            {"chain": lambda d: d.batched(2).shuffle(3), "workers": 2},
            "1 workers.*x 2.*reorders",
        ),
    ],
)
def test_what_cannot_be_exact_is_refused_with_both_values(urls, saving, loading, message):
    _, state = state_after(ranks_of(urls, **{"ranks": 2, **saving})[0], 1)
    with pytest.raises(ValueError, match=message):
        ranks_of(urls, **{"ranks": 2, **loading})[-1].load_state_dict(state)


def test_other_data_is_refused_and_a_moved_folder_is_not(tmp_path):
    def loader(name):
        return wt.Loader(wt.TFRecordDataset(tmp_path / name / "part-*").batched(2))

    write_shards(tmp_path / "a", [10], first=10)
    write_shards(tmp_path / "b", [10], first=20)  # the same names, counts and sizes
    _, state = state_after(loader("a"), 2)
    with pytest.raises(ValueError, match="fingerprint.*fingerprint"):
        loader("b").load_state_dict(state)
    (tmp_path / "a").rename(tmp_path / "c")
    (moved := loader("c")).load_state_dict(state)
    assert flat(steps(moved)) == list(range(14, 20))


@pytest.mark.parametrize(
    "change",
    [
        {"version": 4},
        {"received": "x"},
        {"epoch": -1},
        {"plan": None},
        {"plan": {"orders": [[1]]}},
        {"received": [10**9]},
        {"ranks": 10**9},
        {"batch": 10**9},
        {"received": []},
        {"received": [0, 3]},
    ],
)
def test_a_damaged_state_is_refused(urls, change):
    loader = ranks_of(urls, 2)[0]
    with pytest.raises(ValueError, match="Can't resume"):
        loader.load_state_dict({**state_after(loader, 1)[1], **change})


def test_a_random_hook_cannot_resume_without_workers(urls):
    dataset = wt.TFRecordDataset(urls, shard_shuffle=lambda u: random.sample(u, len(u))).batched(9)
    assert_resumes_everywhere(lambda: wt.Loader(dataset, num_workers=2, persistent_workers=True))
    loader = wt.Loader(dataset)
    loader.load_state_dict(state_after(loader, 2)[1])
    with pytest.raises(ValueError, match="shard_shuffle"):
        list(loader)


def test_the_state_is_small_whatever_the_buffer(urls):
    loader = wt.Loader(wt.TFRecordDataset(urls).shuffle(10**7).batched(2))
    assert len(json.dumps(state_after(loader, 3)[1])) < 1000


def test_damage_that_a_resume_passes_over_is_remembered(tmp_path):
    paths = write_shards(tmp_path, [9, 9, 9])
    with open(paths[1], "r+b") as file:
        file.seek(232)
        file.write(b"!")
    dataset = wt.TFRecordDataset(paths, handler=wds.ignore_and_continue).shuffle(4).batched(1)
    expected = steps(wt.Loader(dataset))
    for first in range(1, 12):
        dataset.set_epoch(0)
        loader, seen = wt.Loader(dataset), []
        for count in (first, 13, None):
            taken, state = state_after(loader, count)
            seen += taken
            loader.load_state_dict(state)
        assert seen == expected


def test_a_fault_that_has_gone_since_the_state_is_noticed(tmp_path):
    paths = write_shards(tmp_path, [10, 10, 10])
    piped = [f"pipe:cat {path}" for path in paths]

    def loader(handler=wds.ignore_and_continue):
        return wt.Loader(wt.TFRecordDataset(piped, handler=handler).batched(5))

    (tmp_path / "part-000.tfrecord").rename(tmp_path / "away")
    _, state = state_after(loader(), 2)
    (tmp_path / "away").rename(paths[0])
    (resumed := loader()).load_state_dict(state)
    with pytest.raises(ValueError, match="other samples are dropped now"):
        list(resumed)
    (strict := loader(wds.reraise_exception)).load_state_dict(state)
    with pytest.raises(ValueError, match="other samples are dropped now"):
        list(strict)


def test_too_few_records_for_more_ranks_are_refused_on_loading(tmp_path):
    paths, chain = write_shards(tmp_path, [34]), lambda d: d.batched(8)
    _, state = state_after(ranks_of(paths, 2, chain=chain)[0], 2)
    with pytest.raises(ValueError, match=r"records left.*4 ranks.*set_epoch\(1\)"):
        ranks_of(paths, 4, chain=chain)[0].load_state_dict(state)


def test_another_selection_is_refused(urls):
    _, state = state_after(wt.Loader(wt.TFRecordDataset(urls, shard_selection=lambda u: u[2:3])), 2)
    with pytest.raises(ValueError, match="shard_selection is '1 shards.*is '2 shards"):
        wt.Loader(wt.TFRecordDataset(urls, shard_selection=lambda u: u[3:])).load_state_dict(state)


def test_no_single_impossible_value_skips_an_epoch_or_hangs(tmp_path):
    paths = write_shards(tmp_path, [400])

    def loader(ranks):
        return ranks_of(paths, ranks, chain=lambda d: d.shuffle(30).batched(10, partial=False))[0]

    def changed(value):
        """Each copy has one number or list changed."""
        yield from [10**9, -1] if isinstance(value, int) else [[]] * isinstance(value, list)
        if isinstance(value, dict):
            yield from ({**value, key: new} for key in value for new in changed(value[key]))
        elif isinstance(value, list):
            for at, part in enumerate(value):
                yield from ([*value[:at], new, *value[at + 1 :]] for new in changed(part))

    (second := loader(2)).load_state_dict(state_after(loader(3), 1)[1])
    refused = 0
    for state in changed(state_after(second, 1)[1]):
        try:
            (resumed := loader(2)).load_state_dict(state)
        except ValueError as error:
            refused += str(error).startswith("Can't resume")
        else:
            assert steps(resumed), state
    assert refused > 60
