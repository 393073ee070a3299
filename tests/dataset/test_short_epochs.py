"""`with_epoch` takes the next stretch of an endless line, and `repeat` resumes on any layout."""

import random
from collections import Counter

import pytest
from legs import run_leg, run_legs
from servers import HttpServer
from shards import ID, flat, steps, write_shards
from torch.utils.data import DataLoader

import wds_tfrec as wt

pytestmark = pytest.mark.usefixtures("no_other_warnings")
SIZES, TOTAL = [150, 0, 3, 97, 150], 400

SHORT = {
    "repeat first": lambda d: d.shuffle(30).repeat().batched(5).with_epoch(9),
    "repeat last": lambda d: d.shuffle(30).batched(5).repeat().with_epoch(9),
    "no repeat": lambda d: d.shuffle(30).map(dict).batched(5).with_epoch(9),
    "in samples": lambda d: d.shuffle(30).with_epoch(43).batched(5),
    "unbatched": lambda d: d.shuffle(30).with_epoch(9),
    "in order": lambda d: d.batched(5).with_epoch(9),
    "shards only": lambda d: d.shuffle(1).repeat().batched(5, pad=True).with_epoch(9),
}


@pytest.fixture(params=[None, "gzip"])
def paths(request, tmp_path):
    return write_shards(tmp_path, SIZES, request.param)


def maker(paths, chain):
    return lambda **options: chain(wt.TFRecordDataset(paths, features=ID, **options))


def spread(seen):
    times = [seen[number] for number in range(TOTAL)]
    return max(times) - min(times)


@pytest.mark.parametrize("name", SHORT)
def test_no_record_gets_ahead_of_another_whatever_the_layouts(paths, name):
    rng, seen, state = random.Random(name), Counter(), None
    for epoch in range(7):
        left = 9
        while left:
            some = rng.choice([left, rng.randint(1, left)])
            taken, state = run_leg(maker(paths, SHORT[name]), rng.randint(1, 5), state, some)
            assert len(taken[0]) == some
            seen.update(flat([steps(own) for own in taken]))
            left -= some
        assert state["epoch"] == epoch + 1
    # Once an epoch has passed on one layout, nothing that was left behind is still waiting.
    for _ in range(2):
        batches, state = run_legs(maker(paths, SHORT[name]), [(5, None)], state)
        seen.update(flat(steps(batches)))
    assert spread(seen) <= 1 and state["plan"]["sources"][""]["pending"] == []


def test_forty_quarters_are_ten_passes(paths):
    make, seen = maker(paths, lambda d: d.shuffle(30).batched(10).with_epoch(5)), Counter()
    loaders = [wt.Loader(make(rank=rank, world_size=2)) for rank in range(2)]
    for _ in range(40):
        seen.update(flat([steps(loader) for loader in loaders]))
        assert spread(seen) <= 1
    assert set(seen.values()) == {10}


def test_a_stock_loader_gets_the_stretch_of_its_epoch(tmp_path):
    data = maker(write_shards(tmp_path, SIZES), SHORT["repeat first"])()
    ours = wt.Loader(data, num_workers=2)
    epochs = [steps(ours) for _ in range(3)]
    for epoch in (2, 0):
        data.set_epoch(epoch)
        assert steps(DataLoader(data, batch_size=None, num_workers=2)) == epochs[epoch]


def test_the_line_goes_on_with_another_batch_size_and_epoch_length(tmp_path):
    paths = write_shards(tmp_path, SIZES)
    first, state = run_legs(maker(paths, SHORT["no repeat"]), [(2, None)])
    later = maker(paths, lambda d: d.shuffle(30).batched(31).with_epoch(10))
    assert sorted(flat(steps(first + run_legs(later, [(1, None)], state)[0]))) == list(range(TOTAL))


@pytest.mark.parametrize("buffers", [(30, 99), (2000, 7), (30, 0), (0, 30)])
def test_another_buffer_finishes_the_pass_under_way(paths, buffers):
    before, after = (
        maker(paths, lambda d, n=n, rows=rows: d.shuffle(n).batched(rows).with_epoch(5))
        for n, rows in zip(buffers, (5, 31), strict=True)
    )
    first, state = run_legs(before, [(2, 1), (4, None)])
    rest, state = run_legs(after, [(2, None)], state)
    assert sorted(flat(steps(first + rest))) == list(range(TOTAL))


@pytest.mark.parametrize(
    "chain",
    [
        lambda d: d.shuffle(30).repeat(3).batched(7, pad=True),
        lambda d: d.repeat(3).batched(7, pad=True),
        lambda d: d.shuffle(30).batched(7, pad=True).repeat(3),
        lambda d: d.batched(7).repeat(3),
    ],
)
def test_some_passes_are_finished_on_other_layouts(paths, chain):
    batches, state = run_legs(maker(paths, chain), [(4, 17), (3, 2), (1, 30), (5, None)])
    assert Counter(flat(steps(batches))) == dict.fromkeys(range(TOTAL), 3) and state["epoch"] == 1


@pytest.mark.parametrize("shuffle", [0, 30])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_repeat_goes_on_with_what_its_pass_had_left(tmp_path, shuffle, workers):
    make = maker(write_shards(tmp_path, SIZES), lambda d: d.shuffle(shuffle).repeat().batched(5))
    before, state = run_legs(make, [(2, 54)], workers=workers)
    seen = Counter(flat(steps(before)))
    assert set(seen.values()) == {1, 2}
    seen.update(flat(steps(run_legs(make, [(4, 20)], state)[0])))
    assert min(seen.values()) == 2 and spread(seen) == 1


def test_an_unshuffled_epoch_takes_its_remaining_steps_with_no_repeat(tmp_path):
    make = maker(write_shards(tmp_path, SIZES), lambda d: d.batched(5).with_epoch(12))
    seen = flat(steps(run_legs(make, [(2, 5), (3, None)])[0]))
    assert len(seen) == len(set(seen)) == (2 * 5 + 3 * 7) * 5


def test_lanes_get_through_their_shards_where_an_epoch_can_not_continue(tmp_path):
    data = wt.TFRecordDataset(write_shards(tmp_path, [50] * 32), features=ID, split_by="shards")
    loader = wt.Loader(data.shuffle(40).select(bool).batched(50).with_epoch(8))
    assert len({n for _ in range(30) for n in flat(steps(loader))}) == 1600


@pytest.mark.parametrize("options", [{}, {"split_by": "shards"}])
@pytest.mark.parametrize("shuffle", [0, 20])
def test_a_fresh_sample_starves_nothing(paths, shuffle, options):
    data = wt.TFRecordDataset(paths, features=ID, **options).shuffle(shuffle)
    chain = data.select(lambda sample: sample["id"] % 2).batched(10).with_epoch(4)
    assert "fresh sample" in repr(chain)
    assert {n for _ in range(60) for n in flat(steps(chain))} == set(range(1, TOTAL, 2))


@pytest.mark.parametrize("shuffle", [0, 2])
def test_shards_without_counts_start_elsewhere_or_are_refused(tmp_path, shuffle):
    urls = [f"pipe:cat {path}" for path in write_shards(tmp_path, [20] * 4)]
    data = wt.TFRecordDataset(urls, features=ID).shuffle(shuffle)
    longer, shorter = (wt.Loader(data.batched(5).with_epoch(count)) for count in (6, 2))
    assert {n for _ in range(15) for n in flat(steps(longer))} == set(range(80))
    assert len(set(flat(steps(shorter)))) == 10
    with pytest.raises(ValueError, match="never be seen.*wds-tfrec index"):
        steps(shorter)


def test_short_epochs_on_a_few_remote_shards_without_counts_starve_nothing(tmp_path):
    write_shards(tmp_path, [1000] * 4)
    with HttpServer(tmp_path) as server:
        data = wt.TFRecordDataset(server.url + "/part-{000..003}.tfrecord", features=ID)
        loader = wt.Loader(data.shuffle(50).batched(50).with_epoch(10))
        assert sorted(flat([steps(loader) for _ in range(8)])) == list(range(4000))


@pytest.mark.parametrize("shards", [40, 130])
def test_a_short_epoch_on_remote_counts_draws_from_many_shards(tmp_path, shards):
    [path] = write_shards(tmp_path, [2000])
    for number in range(shards):
        (tmp_path / str(number)).symlink_to(path)
    with HttpServer(tmp_path) as server:
        urls = [f"{server.url}/{number}" for number in range(shards)]
        data = wt.TFRecordDataset(urls, features=ID, counts=[2000] * shards)
        loader = wt.Loader(data.shuffle(1000).batched(100).with_epoch(15))
        assert min(len({url for b in loader for url in b["__url__"]}) for _ in range(3)) >= 8


@pytest.mark.parametrize("is_mix", [False, True])
def test_a_very_long_epoch_finishes_each_pass_before_the_next(paths, is_mix):
    def make(**options):
        data = wt.TFRecordDataset(paths, features=ID, **options)
        data = wt.mix([data.slice(100), data.slice(100, TOTAL)], [1, 3]) if is_mix else data
        return data.shuffle(30).batched(10).with_epoch(10**9)

    taken, _ = run_leg(make, 4, steps=20)
    for half in slice(10), slice(10, 20):
        seen = flat([steps(own[half]) for own in taken])
        assert len(set(seen)) >= TOTAL - 16 * is_mix  # two rows for each rank and source


def test_repeats_are_reported_after_a_change_of_layout(tmp_path):
    paths = write_shards(tmp_path, [8])

    def loader(ranks):
        data = wt.TFRecordDataset(paths, features=ID, rank=0, world_size=ranks)
        return wt.Loader(data.shuffle(4).with_epoch(6))

    first, second = loader(1), loader(2)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 5
    assert second.stats()["repeats"] == 1 + 2 * 5 - 8
