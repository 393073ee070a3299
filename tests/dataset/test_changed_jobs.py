"""A job whose program has changed between two runs goes on exactly, or is refused."""

from collections import Counter

import pytest
from legs import run_leg, run_legs
from servers import HttpServer
from shards import ID, flat, steps, write_shards

import wds_tfrec as wt

pytestmark = pytest.mark.usefixtures("no_other_warnings")
SIZES = [40, 30, 50, 20, 35, 25]
TOTAL = sum(SIZES)


def maker(paths, chain, **given):
    return lambda **options: chain(wt.TFRecordDataset(paths, features=ID, **given, **options))


@pytest.mark.parametrize(
    "options, chain, legs",
    [
        ({}, lambda d: d.shuffle(30).batched(5), [(1, 7)]),
        ({}, lambda d: d.shuffle(30).batched(5), [(1, 7), (2, 3)]),
        ({"split_by": "shards"}, lambda d: d.shuffle(4).batched(5).with_epoch(30), [(1, 7)]),
    ],
)
@pytest.mark.parametrize("counts", [(None, SIZES), (SIZES, None)])
def test_counts_may_come_or_go(tmp_path, options, chain, legs, counts):
    paths = write_shards(tmp_path, SIZES, "gzip")
    before, after = (maker(paths, chain, counts=each, **options) for each in counts)
    _, state = run_legs(before, legs)
    rest = [(legs[-1][0], None)]
    assert steps(run_legs(after, rest, state)[0]) == steps(run_legs(before, rest, state)[0])


def test_counts_that_change_nothing_may_come(tmp_path):
    paths = write_shards(tmp_path, SIZES)
    before, after = (maker(paths, lambda d: d.shuffle(30), counts=n) for n in (None, SIZES))
    first, state = run_legs(before, [(1, 70)])
    assert steps(first + run_legs(after, [(1, None)], state)[0]) == steps(before())


def test_a_shuffle_that_moves_across_counted_finishes_the_epoch_in_the_saved_order(tmp_path):
    paths = write_shards(tmp_path / "d", SIZES)

    def items(records):
        return records.flat_map(lambda sample: [sample] * 3).counted(tmp_path / "counts")

    before = maker(paths, lambda d: items(d.shuffle(70)))
    first, state = run_legs(before, [(1, 9)])
    rest, _ = run_legs(maker(paths, lambda d: items(d).shuffle(70)), [(1, None)], state)
    assert steps(first + rest) == steps(before())


def test_a_map_ahead_of_the_shuffle_finishes_the_pass(tmp_path):
    paths = write_shards(tmp_path, SIZES, "gzip")
    before = maker(paths, lambda d: d.shuffle(30).batched(5).with_epoch(6))
    first, state = run_legs(before, [(4, 2), (1, None)])
    after = maker(paths, lambda d: d.map(dict).shuffle(30).batched(5).with_epoch(28))
    assert sorted(flat(steps(first + run_legs(after, [(1, None)], state)[0]))) == list(range(TOTAL))


@pytest.mark.parametrize("steps_taken", [3, None])
def test_other_data_is_refused_with_the_way_to_go_on(tmp_path, steps_taken):
    before, after = (
        maker(write_shards(tmp_path / name, sizes), lambda d: d.shuffle(9).batched(5))
        for name, sizes in [("a", SIZES), ("b", SIZES[1:])]
    )
    _, state = run_leg(before, 1, steps=steps_taken)
    with pytest.raises(ValueError, match=rf"load no state, and call set_epoch\({state['epoch']}\)"):
        run_leg(after, 1, state)


def mixer(sources, weights, chain):
    def make(**options):
        named = {name: source(**options) for name, source in sources.items()}
        return chain(wt.mix(named, weights))

    return make


@pytest.fixture
def two(tmp_path):
    return {
        name: maker(write_shards(tmp_path / name, SIZES, None, first), lambda d: d)
        for name, first in [("a", 0), ("b", TOTAL)]
    }


@pytest.mark.parametrize("weights", [(None, [1, 2]), ([1, 2], None)])
def test_weights_may_not_come_or_go_within_an_epoch_that_they_define(two, weights):
    before, after = (mixer(two, each, lambda m: m.shuffle(30).batched(5)) for each in weights)
    _, state = run_leg(before, 1, steps=9)
    with pytest.raises(ValueError, match="with weights and without"):
        run_leg(after, 1, state)


def test_a_mix_goes_on_with_another_batch_size_and_epoch_length(two):
    before = mixer(two, [1, 1], lambda m: m.shuffle(30).batched(5).with_epoch(6))
    first, state = run_legs(before, [(4, 2), (2, None)])
    after = mixer(two, [1, 1], lambda m: m.shuffle(30).batched(32).with_epoch(10))
    later, _ = run_legs(after, [(1, None)], state)
    assert sorted(flat(steps(first + later))) == list(range(2 * TOTAL))


def test_a_remote_source_may_join_a_local_mix(two, tmp_path):
    def chain(mixed):
        return mixed.shuffle(400).batched(10).with_epoch(20)

    first, state = run_legs(mixer({"a": two["a"]}, [1], chain), [(1, 7)])
    with HttpServer(tmp_path / "b") as server:
        urls = f"{server.url}/part-{{000..005}}.tfrecord"
        sources = {"a": two["a"], "b": maker(urls, lambda d: d, counts=SIZES)}
        later, _ = run_legs(mixer(sources, [1, 1], chain), [(2, None)], state)
    seen = Counter(flat(steps(first + later)))
    assert set(seen.values()) == {1} and set(range(TOTAL)) < set(seen)
