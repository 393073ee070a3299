"""The plan as a pure function, over many layouts, with no I/O."""

import random
from collections import Counter
from itertools import zip_longest

import numpy as np
import pytest
from wds_tfrec.plan.sharing import share_of_shards

from wds_tfrec.plan.blend import count_before, places_by_source, whole_weights
from wds_tfrec.plan.blocks import BlockOrder, Blocks
from wds_tfrec.plan.lanes import LaneOrder
from wds_tfrec.plan.lines import RunLine
from wds_tfrec.plan.runs import COUNT, Visit, size, table, visits_of
from wds_tfrec.plan.seeds import derive, permutation, record_seeds
from wds_tfrec.plan.steps import Layout, Partition
from wds_tfrec.plan.subsets import Fold, Slice, Subset


def records_of(visits):
    visits = visits_of(visits) if isinstance(visits, np.ndarray) else visits
    return [(shard, int(number)) for shard, numbers, _ in visits for number in numbers]


def in_turn(lanes):
    def turns(visits, speed):
        records = records_of(visits)
        return [records[at : at + speed] for at in range(0, len(records), speed)]

    rounds = zip_longest(*(turns(*lane) for lane in lanes), fillvalue=[])
    return [record for one_round in rounds for turn in one_round for record in turn]


def delivery(order):
    """The order spelled out, record by record."""
    result = []
    if isinstance(order, BlockOrder):
        for window in order.windows(0):
            assert window.start == len(result) and 0 < window.size <= order.window
            records = records_of(window.runs)
            result += [records[i] for i in window.shuffled(len(records))]
        return result
    stream = in_turn(order.lanes)
    for number, at in enumerate(range(0, len(stream), order.window)):
        window = stream[at : at + order.window]
        result += [window[i] for i in order.shuffled(number, len(window))]
    return result


def random_line(rng):
    shards = rng.choice([1, 1, 2, 5, 30])
    counts = np.array([rng.choice([0, 0, 1, 3, 20, 400]) for _ in range(shards)])
    runs = table(np.arange(shards), 0, counts)[permutation(rng.getrandbits(32), shards)]
    line = RunLine(runs, rng.getrandbits(32))
    return line, [(s, n) for s in range(shards) for n in range(counts[s])]


def random_order(rng, line, seed):
    window = rng.choice([1, 7, 64])
    if rng.random() < 0.5:
        visits = visits_of(line(0, line.size))
        return LaneOrder(visits, rng.choice([1, 3, 8]), window, seed, rng.random() < 0.5)
    blocks = Blocks(line(0, line.size), lambda runs: runs[:, COUNT].sum(), rng.choice([1, 256]))
    return BlockOrder(line, line.size, blocks, window, seed, rng.choice([None, 5]))


@pytest.mark.parametrize("seed", range(120))
def test_each_record_has_one_consumer_and_ranks_have_equal_steps(seed):
    rng = random.Random(seed)
    line, everything = random_line(rng)
    ranks = 4096 if seed % 12 == 0 else rng.choice([1, 2, 3, 8, 61, 512])
    workers, batch = rng.choice([1, 2, 3]), rng.choice([1, 2, 7, 32])
    tail, total = rng.choice(["drop", "fill", "short", "free"]), len(everything)
    steps = total // (ranks * batch) if tail == "drop" else -(-total // (ranks * batch))
    if tail == "short" and total < steps * ranks:
        with pytest.raises(ValueError, match="pad=True"):
            Partition(total, ranks, workers, batch, tail)
        return
    cut, seen = Partition(total, ranks, workers, batch, tail), []
    for rank in range(ranks):
        assert tail == "free" or cut.steps(rank) == steps
        sizes = [
            cut.taken(rank, s % workers, s // workers + 1)
            - cut.taken(rank, s % workers, s // workers)
            for s in range(cut.steps(rank))
        ]
        assert set(sizes if tail == "drop" else sizes[:-2]) <= {batch}
        assert all((tail != "fill") <= rows <= batch for rows in sizes)
        share = [r for w in range(workers) for r in records_of(line(*cut.span(rank, w)))]
        assert len(share) == sum(sizes)
        seen += share
    assert len(seen) == len(set(seen)) == (steps * ranks * batch if tail == "drop" else total)
    assert set(seen) <= set(everything)


@pytest.mark.parametrize("seed", range(120))
def test_what_is_left_of_an_order_can_be_named_without_walking_it(seed):
    rng = random.Random(seed)
    line, everything = random_line(rng)
    order = random_order(rng, line, seed)
    spelled_out = delivery(order)
    assert sorted(spelled_out) == everything
    for _ in range(5 if everything else 0):
        done = rng.randrange(len(everything))
        rest, left = order.rest(done), len(everything) - done
        cut = rng.randint(0, left)
        parts = [records_of(rest(a, b)) for a, b in ((0, cut), (cut, left)) if a < b]
        assert sorted(record for part in parts for record in part) == sorted(spelled_out[done:])
        assert len(parts[0]) == (cut or left)
        if isinstance(order, LaneOrder):
            start, lanes = order.lanes_from(done)
            assert start <= done and in_turn(lanes) == in_turn(order.lanes)[start:]
        else:
            first = next(order.windows(done))
            assert first.start <= done < first.start + first.size


def test_a_window_reaches_many_places_though_the_blocks_are_large():
    runs = table(np.arange(1000), 0, 5000)
    order = BlockOrder(RunLine(runs), 5_000_000, Blocks(runs, len, places=256), 10_000, 0)
    window = next(order.windows(2_000_000))
    assert len(window.runs) >= 240 and 9000 < window.size <= 10_000


@pytest.mark.parametrize("seed", range(40))
def test_every_stretch_of_a_mix_has_each_share_to_within_a_few_items(seed):
    rng = random.Random(seed)
    given = [rng.choice([0, 1e-6, 0.1, 1, 3, rng.random()]) for _ in range(rng.choice([2, 5, 100]))]
    given[0] += 1
    weights, start = whole_weights(given), rng.choice([0, 999, 10**13])
    found = places_by_source(weights, start, 3000)
    assert sorted(np.concatenate(list(found.values()))) == list(range(3000))
    for source, weight in enumerate(given):
        places, stop = found.get(source, np.empty(0)), rng.randint(0, 3000)
        before = [count_before(weights, source, start + at) for at in (0, stop)]
        assert (places < stop).sum() == before[1] - before[0]
        assert abs(len(places) - 3000 * weight / sum(given)) <= (4 if weight else 0)


def test_a_weight_of_one_in_a_million_comes_once_in_a_million():
    assert count_before(whole_weights([999_999, 1]), 1, 50_000_000) == 50


@pytest.mark.parametrize("seed", range(30))
def test_subsets_number_their_members_both_ways(seed):
    rng = random.Random(seed)
    parts = [range(rng.choice([0, 3]), rng.choice([3, 4, 50])) for _ in range(4)]
    members, subset = [(s, n) for s, part in enumerate(parts) for n in part], Subset(parts)
    for _ in range(3):
        if rng.random() < 0.4:
            start, stop = sorted(rng.randint(0, 120) for _ in range(2))
            members, subset = members[start:stop], subset.narrowed(Slice(start, stop))
            continue
        fold = Fold(rng.randrange(3), 3, seed, False)
        chosen = set(fold.places(np.arange(len(members))).tolist())
        fold = fold._replace(is_rest=rng.random() < 0.7)
        members = [each for at, each in enumerate(members) if (at in chosen) != fold.is_rest]
        subset = subset.narrowed(fold)
    for shard, count in enumerate(subset.counts):
        own = [number for place, number in members if place == shard]
        assert subset.record_numbers(shard, np.arange(count)).tolist() == own
        assert np.flatnonzero(subset.holds(shard, np.arange(60))).tolist() == own


@pytest.mark.parametrize("shards", [1, 3, 8, 50, 5000])
@pytest.mark.parametrize("ranks, workers", [(1, 1), (3, 2), (8, 4), (4096, 1)])
def test_the_plan_by_shards_covers_each_record_once(shards, ranks, workers):
    counts, seen = np.arange(shards) % 7 + 3, Counter()
    whole = [Visit(shard, range(count)) for shard, count in enumerate(counts)]
    for rank in range(ranks):
        for worker in range(workers):
            visits = share_of_shards(whole, Layout(rank, ranks, worker, workers))
            seen.update(records_of(visits))
            if shards >= ranks * workers:
                assert [visit.shard for visit in visits] == list(range(shards))[rank::ranks][
                    worker::workers
                ]
    assert len(seen) == counts.sum()
    assert set(seen.values()) == {1}


def test_ten_billion_records_are_planned_without_listing_them():
    line = RunLine(table(permutation(1, 100_000), 0, 100_000), 12345)
    cut = Partition(line.size, 4096, 8, 256, "drop")
    assert size(visits_of(line(*cut.span(4095, 7)))) == 1192 * 256


def test_lanes_are_balanced():
    visits = [Visit(shard, range(5)) for shard in range(10)]
    assert [len(lane.visits) for lane in LaneOrder(visits, 8, 1, 0).lanes] == [2] * 5


def test_neighbouring_seeds_and_records_share_nothing():
    assert len({derive(seed, epoch) for seed in range(30) for epoch in range(30)}) == 900
    shards, numbers = np.divmod(np.arange(10_000), 100)
    assert (
        len({*record_seeds(0, shards, numbers), *record_seeds(derive(1), shards, numbers)})
        == 20_000
    )
