"""The plan as a pure function, over many layouts, with no I/O."""

import random
from collections import Counter
from itertools import zip_longest

import numpy as np
import pytest
from wds_tfrec.plan.order import Order, Visit, size
from wds_tfrec.plan.shares import Remainder, ShardLine, share_of_shards

from wds_tfrec.plan.seeds import derive, permutation, record_seeds
from wds_tfrec.plan.steps import Layout, Partition, dealt


def records_of(visits):
    return [(shard, int(number)) for shard, numbers in visits for number in numbers]


def in_turn(lanes):
    return [r for row in zip_longest(*map(records_of, lanes)) for r in row if r is not None]


def delivery(order):
    """The order spelled out, record by record."""
    stream, result = in_turn(order.lanes()), []
    for number, at in enumerate(range(0, len(stream), order.window)):
        window = stream[at : at + order.window]
        result += [window[i] for i in order.shuffled(number, len(window))]
    return result


def random_line(rng):
    shards = rng.choice([1, 1, 2, 5, 30])
    counts = np.array([rng.choice([0, 0, 1, 3, 20, 400]) for _ in range(shards)])
    line = ShardLine(permutation(rng.getrandbits(32), shards), counts, rng.getrandbits(32))
    return line, [(s, n) for s in range(shards) for n in range(counts[s])]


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
        share = [r for w in range(workers) for r in records_of(line.between(*cut.span(rank, w)))]
        assert len(share) == sum(sizes)
        seen += share
    assert len(seen) == len(set(seen)) == (steps * ranks * batch if tail == "drop" else total)
    assert set(seen) <= set(everything)


@pytest.mark.parametrize("seed", range(60))
def test_any_stretch_of_the_order_can_be_named_without_walking_it(seed):
    rng = random.Random(seed)
    line, everything = random_line(rng)
    order = Order(
        line.between(0, line.records), rng.choice([1, 3, 8]), rng.choice([1, 7, 64]), seed
    )
    spelled_out = delivery(order)
    assert sorted(spelled_out) == everything
    for _ in range(5):
        start, stop = sorted(rng.randint(0, len(everything)) for _ in range(2))
        assert sorted(records_of(order.delivered(start, stop))) == sorted(spelled_out[start:stop])
        assert in_turn(order.lanes_from(start)) == in_turn(order.lanes())[start:]


@pytest.mark.parametrize("seed", range(60))
def test_changes_of_layout_lose_and_repeat_nothing(seed):
    rng = random.Random(seed)
    line, everything = random_line(rng)
    batch, window, seen = rng.choice([1, 4, 9]), rng.choice([1, 5, 50]), []
    for stint in range(4):
        tail = "fill" if stint == 3 else rng.choice(["drop", "fill", "free"])
        cut = Partition(
            line.records,
            1 if tail == "free" else rng.choice([2, 3, 17]),
            rng.randint(1, 3),
            batch,
            tail,
        )
        steps = cut.steps(0) if stint == 3 else rng.randint(0, cut.steps(0) // 2 + 1)

        def order_of(visits, rank, worker, stint=stint):
            return Order(visits, 4, window, derive(stint, rank, worker))

        for rank in range(cut.ranks):
            for worker in range(cut.workers):
                order = order_of(line.between(*cut.span(rank, worker)), rank, worker)
                seen += delivery(order)[
                    : cut.taken(rank, worker, dealt(steps, worker, cut.workers))
                ]
        line = Remainder(line, cut, steps, order_of)
    assert sorted(seen) == everything
    assert line.records == 0


@pytest.mark.parametrize("shards", [1, 3, 8, 50, 5000])
@pytest.mark.parametrize("ranks, workers", [(1, 1), (3, 2), (8, 4), (4096, 1)])
def test_the_plan_by_shards_covers_each_record_once(shards, ranks, workers):
    counts, seen = np.arange(shards) % 7 + 3, Counter()
    for rank in range(ranks):
        for worker in range(workers):
            visits = share_of_shards(range(shards), counts, Layout(rank, ranks, worker, workers))
            seen.update(records_of(visits))
            if shards >= ranks * workers:
                assert [visit.shard for visit in visits] == list(range(shards))[rank::ranks][
                    worker::workers
                ]
    assert len(seen) == counts.sum()
    assert set(seen.values()) == {1}


def test_ten_billion_records_are_planned_without_listing_them():
    line = ShardLine(permutation(1, 100_000), np.full(100_000, 100_000), 12345)
    cut = Partition(line.records, 4096, 8, 256, "drop")
    assert size(line.between(*cut.span(4095, 7))) == 1192 * 256


def test_lanes_are_balanced():
    visits = [Visit(shard, range(5)) for shard in range(10)]
    assert [len(lane) for lane in Order(visits, 8, 1, 0).lanes()] == [2] * 5


def test_neighbouring_seeds_and_records_share_nothing():
    assert len({derive(seed, epoch) for seed in range(30) for epoch in range(30)}) == 900
    shards, numbers = np.divmod(np.arange(10_000), 100)
    assert (
        len({*record_seeds(0, shards, numbers), *record_seeds(derive(1), shards, numbers)})
        == 20_000
    )
