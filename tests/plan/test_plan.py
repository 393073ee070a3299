"""The plan as pure functions, over many layouts, with no I/O."""

import random
from collections import Counter
from itertools import islice, pairwise, zip_longest

import numpy as np
import pytest

from wds_tfrec.plan import bundles, cutting
from wds_tfrec.plan.blend import Blend, shares_of, whole_weights
from wds_tfrec.plan.blocks import loads
from wds_tfrec.plan.bundles import Bundles
from wds_tfrec.plan.cursor import Cursor, Slice, split
from wds_tfrec.plan.dealing import Deal
from wds_tfrec.plan.epoch import ENDLESS, Epoch
from wds_tfrec.plan.lanes import Lanes
from wds_tfrec.plan.lines import RunLine
from wds_tfrec.plan.order import Order
from wds_tfrec.plan.runs import COUNT, FIRST, SHARD, Visit, table, visits_of
from wds_tfrec.plan.seeds import derive, permutation, record_seeds
from wds_tfrec.plan.shards import in_order, rotated, share_of_shards
from wds_tfrec.plan.steps import Layout, Partition, in_turn
from wds_tfrec.plan.subsets import Fold, Subset
from wds_tfrec.plan.subsets import Slice as Stretch

INDEXED = Order("indexed", 1, shuffles=True, block=1, window=10, buffer=10)
SEQUENTIAL = Order("sequential", 1)


def records_of(visits):
    visits = visits_of(visits) if isinstance(visits, np.ndarray) else visits
    return [(shard, int(number)) for shard, numbers, _ in visits for number in numbers]


def positions_of(slices):
    """Each window has a shuffle of its own, so one that is cut anew gives other items."""
    return [
        part.start + place
        for part in slices
        for place in permutation(derive(part.start, part.stop, part.order), part.stop - part.start)[
            part.lo : part.hi
        ].tolist()
    ]


def first_positions(deal, consumer, items, skip=0):
    found = (p for part in deal.slices(consumer, skip) for p in positions_of([part]))
    return list(islice(found, items))


def random_order(rng):
    return rng.choice([SEQUENTIAL, INDEXED._replace(window=rng.choice([1, 4, 30]))])


def random_partition(rng, items):
    ranks, workers, batch = rng.choice([1, 2, 3, 7]), rng.choice([1, 2, 3]), rng.choice([1, 2, 5])
    return Partition(items, ranks, workers, batch, rng.choice(["drop", "fill", "free"]))


def global_steps(epoch, steps):
    """For each step, the (source, position) of the rows of all ranks."""
    partition, result = epoch.partition, [[] for _ in range(steps)]
    for rank, worker in np.ndindex(partition.ranks, partition.workers):
        own = range(worker, steps, partition.workers)
        edges = [partition.taken(rank, worker, batches) for batches in range(len(own) + 1)]
        sources = epoch.blend.sources(rank, worker, 0, edges[-1]).tolist()
        consumer = rank * partition.workers + worker
        lines = [
            iter(first_positions(deal, consumer, sources.count(source)))
            for source, deal in enumerate(epoch.deals)
        ]
        for step, (start, stop) in zip(own, pairwise(edges), strict=True):
            result[step] += [(source, next(lines[source])) for source in sources[start:stop]]
    return result


def undelivered(cursor):
    return sorted(positions_of(cursor.pending))


# Cursors and dealing.


def test_the_example_of_the_docs_is_dealt_as_shown():
    epoch = Epoch(Partition(22, 2, 2, 3, "fill"), 0, [1], [22], [Cursor()], [SEQUENTIAL])
    windows = [[part[:2] for part in epoch.deals[0].slices(consumer)] for consumer in range(4)]
    assert windows == [[(0, 6)], [(6, 11)], [(11, 17)], [(17, 22)]]
    [cursor] = epoch.after((1, 1))
    left = [(part.start + part.lo, part.start + part.hi) for part in cursor.pending]
    assert (cursor.position, left) == (22, [(3, 6), (9, 11), (14, 17), (20, 22)])


@pytest.mark.parametrize("seed", range(60))
def test_a_line_comes_once_and_pass_after_pass_through_any_resizes(seed):
    rng = random.Random(seed)
    size, cursor, seen = rng.choice([7, 37, 200]), Cursor(), []
    for _ in range(8):
        partition = random_partition(rng, rng.choice([size, 3 * size, 90, ENDLESS]))
        epoch = Epoch(partition, 0, [1], [size], [cursor], [random_order(rng)])
        steps = min(rng.choice([0, 1, 2, 5, 10]), partition.steps(0))
        for step in global_steps(epoch, steps):
            due = range(len(seen), len(seen) + len(step))
            assert sorted(position // size for _, position in step) == [n // size for n in due]
            seen += [position for _, position in step]
        [cursor] = epoch.after(in_turn(steps, partition.workers))
        assert sorted(seen + undelivered(cursor)) == list(range(cursor.position))
        assert cursor.delivered == len(seen)
        assert (cursor.order is None) == (cursor.position % size == 0)


@pytest.mark.parametrize("seed", range(40))
def test_each_source_of_a_mix_comes_once_through_other_weights_and_layouts(seed):
    rng = random.Random(seed)
    sizes, phase = [rng.choice([7, 37, 200]) for _ in range(3)], 0
    cursors, seen = [Cursor()] * 3, [[], [], []]
    for _ in range(6):
        partition = random_partition(rng, rng.choice([50, 333, ENDLESS]))
        weights = whole_weights([rng.choice([0, 1, 4]), rng.choice([0, 1]), rng.random()])
        epoch = Epoch(partition, phase, weights, sizes, cursors, [random_order(rng) for _ in sizes])
        steps = min(rng.choice([1, 2, 5, 10]), partition.steps(0))
        for source, position in (row for step in global_steps(epoch, steps) for row in step):
            seen[source].append(position)
        cursors, phase = epoch.after(in_turn(steps, partition.workers)), sum(map(len, seen))
        for cursor, own in zip(cursors, seen, strict=True):
            assert sorted(own + undelivered(cursor)) == list(range(cursor.position))


@pytest.mark.parametrize("seed", range(30))
def test_a_consumer_starts_anywhere_and_a_whole_epoch_moves_the_cursor_by_its_items(seed):
    rng = random.Random(seed)
    size, order = rng.choice([5, 37, 200]), random_order(rng)
    earlier = Epoch(random_partition(rng, 500), 0, [1], [size], [Cursor()], [order])
    [cursor] = earlier.after(in_turn(2, earlier.partition.workers))
    quotas = np.array([[rng.choice([0, 3, 40]) for _ in range(2)] for _ in range(3)])
    deal, seen = Deal(cursor, size, order, quotas, rng.choice([1, 4])), []
    for consumer, quota in enumerate(quotas.ravel().tolist()):
        own, skip = first_positions(deal, consumer, None), rng.randint(0, quota)
        assert len(own) == quota and first_positions(deal, consumer, None, skip) == own[skip:]
        seen += own
    after = cursor.moved(len(seen), size, order)
    assert deal.after(quotas.ravel()) == after
    due = undelivered(cursor) + list(range(cursor.position, after.position))
    assert sorted(seen + undelivered(after)) == due


@pytest.mark.parametrize(
    "order", [INDEXED._replace(window=1000), SEQUENTIAL], ids=["indexed", "sequential"]
)
def test_a_cursor_stays_small_after_thousands_of_resizes(order):
    rng, cursor, size, most, delivered = random.Random(0), Cursor(), 100_003, 0, 0
    for _ in range(2000):
        ranks, workers, batch = rng.randint(1, 8), rng.randint(1, 3), rng.randint(1, 16)
        partition, steps = Partition(10**9, ranks, workers, batch, "drop"), rng.randint(1, 12)
        epoch = Epoch(partition, 0, [1], [size], [cursor], [order])
        [cursor] = epoch.after(in_turn(steps, workers))
        most, delivered = max(most, len(cursor.pending)), delivered + steps * ranks * batch
    assert cursor.delivered == delivered > 3 * size
    assert most <= 3 * 24  # a few slices for each consumer of the largest layout


def test_a_pass_keeps_its_line_under_another_buffer_and_the_next_has_the_new_one():
    other = INDEXED._replace(block=2, window=25, buffer=25)
    deal = Deal(Cursor().moved(30, 100, INDEXED), 100, other, np.array([[100]]), 1)
    orders = {part.start // 100: part.order for part in deal.slices(0)}
    assert orders == {0: other._replace(block=1), 1: other}


def test_slices_are_split_at_an_item_and_joined_again():
    first, second = Slice(0, 10, 4, 10, INDEXED), Slice(10, 20, 0, 10, INDEXED)
    taken, rest = split([first, second], 9)
    assert (taken, rest) == ([first, second._replace(hi=3)], [second._replace(lo=3)])
    # The second window is whole again, so it goes back to the line.
    assert Cursor(20, tuple(rest), INDEXED).with_pending(taken, 50) == Cursor(10, (first,), INDEXED)


def test_the_billionth_step_of_a_large_job_is_found_without_walking_there():
    size, order = 10**10 + 7, INDEXED._replace(window=10_000)
    epoch = Epoch(Partition(ENDLESS, 512, 4, 256, "free"), 0, [1], [size], [Cursor()], [order])
    [cursor] = epoch.after(in_turn(10**9, 4))
    assert cursor.delivered == 10**9 * 512 * 256 and len(cursor.pending) <= 2048
    assert next(epoch.deals[0].slices(2047, 10**9 // 4 * 256)) in cursor.pending


# Steps.


@pytest.mark.parametrize("seed", range(120))
def test_each_row_has_one_consumer_and_ranks_have_equal_steps(seed):
    rng = random.Random(seed)
    ranks = 4096 if seed % 40 == 0 else rng.choice([1, 2, 3, 8, 61])
    workers, batch = rng.choice([1, 2, 3]), rng.choice([1, 2, 7, 32])
    tail, total = rng.choice(["drop", "fill", "short", "free"]), rng.choice([0, 3, 65, 449, 5000])
    steps = total // (ranks * batch) if tail == "drop" else -(-total // (ranks * batch))
    if tail == "short" and total < steps * ranks:
        with pytest.raises(ValueError, match="pad=True"):
            Partition(total, ranks, workers, batch, tail)
        return
    cut, seen = Partition(total, ranks, workers, batch, tail), 0
    for rank in range(ranks):
        assert tail == "free" or cut.steps(rank) == steps
        batches = [
            cut.rows(rank, worker, *(cut.taken(rank, worker, n) for n in (number, number + 1)))
            for number, worker in (divmod(step, workers) for step in range(cut.steps(rank)))
        ]
        sizes = [len(rows) for rows in batches]
        assert set(sizes if tail == "drop" else sizes[:-2]) <= {batch}
        assert all((tail != "fill") <= rows <= batch for rows in sizes)
        assert [row for rows in batches for row in rows] == list(range(cut.rank_size(rank)))
        seen += sum(sizes)
    assert seen == (steps * ranks * batch if tail == "drop" else total)


# Mixes.


@pytest.mark.parametrize("seed", range(60))
def test_each_step_and_each_batch_of_a_mix_has_each_share_to_within_a_row(seed):
    rng = random.Random(seed)
    totals = [rng.choice([0, 1, 30, 500, rng.randrange(900)]) for _ in range(rng.choice([2, 3, 9]))]
    totals[0] += 100
    partition, shares = random_partition(rng, sum(totals)), np.array(totals) / sum(totals)
    partition = Partition(sum(totals), partition.ranks, partition.workers, partition.batch, "fill")
    blend = Blend(totals, partition, rng.getrandbits(64))
    found = np.zeros((partition.steps(0), partition.ranks, len(totals)), int)
    for rank, worker in np.ndindex(partition.ranks, partition.workers):
        size = partition.size(rank, worker)
        sources, stop = blend.sources(rank, worker, 0, size), rng.randint(0, size)
        np.add.at(
            found, (partition.rows(rank, worker, 0, size) // partition.batch, rank, sources), 1
        )
        counts = np.bincount(sources[:stop], minlength=len(totals))
        assert list(blend.counts(rank, worker, stop)) == counts.tolist()
        assert blend.sources(rank, worker, stop, size).tolist() == sources[stop:].tolist()
    assert found.sum((0, 1)).tolist() == totals
    for rows in found, found.sum(1):
        # A last step that is not full takes its rounded share first.
        assert np.abs(rows - rows.sum(-1, keepdims=True) * shares).max() < 1 + 1 / (len(found) - 1)


@pytest.mark.parametrize("seed", range(30))
def test_the_passes_of_a_source_in_a_mix_overlap_by_a_few_rows_at_most(seed):
    rng = random.Random(seed)
    partition, size = random_partition(rng, rng.choice([2000, ENDLESS])), 61
    weights = whole_weights([rng.random(), rng.random()])
    epoch = Epoch(partition, seed, weights, [size, 10**6], [Cursor()] * 2, [SEQUENTIAL] * 2)
    most = partition.ranks * (4 * partition.workers + (partition.workers - 1) * partition.batch)
    seen = []
    for step in global_steps(epoch, min(partition.steps(0), 200)):
        seen += [position // size for source, position in step if source == 0]
        assert sum(number > len(seen) // size for number in seen) <= most


def test_no_rank_or_worker_is_starved_of_a_source():
    partition = Partition(8 * 4 * 1000, 8, 4, 1, "drop")
    blend = Blend([25_600, 6400], partition, 0)
    small = [blend.counts(rank, worker, 200)[1] for rank, worker in np.ndindex(8, 4)]
    assert 35 <= min(small) <= max(small) <= 45


@pytest.mark.parametrize("seed", range(30))
def test_the_stretches_of_a_mix_add_up_and_each_has_its_shares(seed):
    rng = random.Random(seed)
    given = [rng.choice([0, 1e-6, 0.1, 1, 3, rng.random()]) for _ in range(rng.choice([2, 5, 100]))]
    given[0] += 1
    weights, start, cut = whole_weights(given), rng.choice([0, 999, 10**13]), rng.randint(0, 3000)
    parts = shares_of(weights, start, cut), shares_of(weights, start + cut, 3000 - cut)
    whole = shares_of(weights, start, 3000)
    assert np.min(parts) >= 0 and np.sum(parts, 0).tolist() == whole and sum(whole) == 3000
    for found, weight in zip(whole, given, strict=True):
        assert abs(found - 3000 * weight / sum(given)) <= (4 if weight else 0)


def test_a_weight_of_one_in_a_million_comes_once_in_a_million():
    assert shares_of(whole_weights([999_999, 1]), 0, 50_000_000)[1] == 50


# Windows.


def random_runs(rng):
    shards = rng.choice([1, 1, 2, 5, 30])
    counts = np.array([rng.choice([0, 0, 1, 3, 20, 400]) for _ in range(shards)])
    counts[0] += 1
    runs = table(np.arange(shards), 0, counts)[permutation(rng.getrandbits(32), shards)]
    line = RunLine(runs, rng.getrandbits(32))
    return line(0, line.size), [(s, n) for s in range(shards) for n in range(counts[s])]


def delivery(part, runs):
    """An indexed slice, record by record. Each takes 10 bytes."""
    result = []
    for load in loads(part, runs, lambda runs: 10 * runs[:, COUNT].sum()):
        records = records_of(load.runs)
        assert records == sorted(records) and len(records) <= part.order.buffer
        assert 10 * len(records) <= (part.order.max_bytes or np.inf) + 10
        result += [records[place] for place in load.shuffled(len(records))]
    return result


@pytest.mark.parametrize("seed", range(40))
def test_the_loads_of_a_window_hold_each_item_once_and_any_slice_of_it(seed):
    rng = random.Random(seed)
    runs, everything = random_runs(rng)
    order = INDEXED._replace(buffer=rng.choice([3, 64, 5000]), max_bytes=rng.choice([0, 205]))
    window = Slice(70, 70 + len(everything), 0, len(everything), order)
    whole = delivery(window, runs)
    assert sorted(whole) == everything
    lo, hi = sorted(rng.sample(range(len(whole) + 1), 2))
    assert delivery(window._replace(lo=lo, hi=hi), runs) == whole[lo:hi]


def test_a_load_reaches_many_places_though_the_blocks_are_large():
    size = cutting.spread_window(cutting.Data(10**9, 50, is_local=True), 10_000, 5000)
    runs = RunLine(table(np.arange(1000), 0, 5000))(0, size)
    load = next(loads(Slice(0, size, 0, size, INDEXED._replace(buffer=10_000)), runs, len))
    assert len(set(load.runs[:, SHARD])) == 256 and load.runs[:, COUNT].sum() == 10_000


def in_lanes(lanes):
    def turns(visits, speed):
        records = records_of(visits)
        return [records[at : at + speed] for at in range(0, len(records), speed)]

    rounds = zip_longest(*(turns(*lane) for lane in lanes), fillvalue=[])
    return [record for one_round in rounds for turn in one_round for record in turn]


@pytest.mark.parametrize("seed", range(40))
def test_what_is_left_of_lanes_can_be_named_without_walking_them(seed):
    rng = random.Random(seed)
    runs, everything = random_runs(rng)
    order = SEQUENTIAL._replace(shuffles=rng.random() < 0.5, lanes=rng.choice([1, 3, 8]))
    lanes = Lanes.of(visits_of(runs), order, seed, 0, None)
    whole, done = in_lanes(lanes.lanes), rng.randrange(len(everything))
    assert sorted(whole) == everything and len(lanes.lanes) <= order.lanes
    start, rest = lanes.lanes_from(done)
    assert 0 <= done - start < sum(lane.speed for lane in rest)
    assert in_lanes(rest) == whole[start:]


def test_lanes_are_balanced():
    visits = [Visit(shard, range(5)) for shard in range(10)]
    lanes = Lanes.of(visits, SEQUENTIAL._replace(lanes=8), 0, 0, None).lanes
    assert [len(lane.visits) for lane in lanes] == [2] * 5


# Blocks.


@pytest.mark.parametrize("seed", range(30))
def test_blocks_cover_the_records_and_start_where_it_is_cheap_to_seek(seed):
    rng = random.Random(seed)
    records, strides, sizes = (
        np.array(rng.choices(choices, k=4)) for choices in ([0, 1, 50, 333], [1, 16], [10, 9000])
    )
    parts = [range(count) for count in records]
    subset = rng.choice([None, Subset(parts).narrowed(Fold(1, 3, seed, rng.random() < 0.5))])
    order = INDEXED._replace(block=rng.choice([1, 5, 40]), block_bytes=rng.choice([0, 20_000]))
    is_local = rng.random() < 0.5
    points = np.array(rng.choices([0, 0, 8, 64], k=4))
    data = cutting.Data(10**9, 100, is_local, point_bytes=points.mean())
    shards = cutting.Shards(records, sizes, strides, points)
    blocks = Bundles(cutting.RecordBlocks(order, data, shards, subset)).runs
    counts = subset.counts if subset else records
    assert records_of(blocks) == [(s, n) for s in range(4) for n in range(counts[s])]
    assert subset or blocks[:, COUNT].all()
    assert subset or not (blocks[:, FIRST] % points[blocks[:, SHARD]].clip(1)).any()
    is_dear = (not is_local) | (sizes[blocks[:, SHARD]] == 9000)
    assert subset or not (blocks[:, FIRST] % strides[blocks[:, SHARD]] * is_dear).any()


def test_counted_blocks_are_joined_and_never_cut():
    shards = [([3, 0, 4, 2, 6], [0, 10, 20, 30, 40, 50]), ([], [0]), ([0, 2], [0, 5, 9])]
    by_items = cutting.blocks_of_items(INDEXED._replace(block=5), shards)
    assert by_items[:, :3].tolist() == [[0, 0, 7], [0, 7, 8], [2, 0, 2]]
    by_bytes = cutting.blocks_of_items(INDEXED._replace(block_bytes=20), shards)
    assert by_bytes[:, :3].tolist() == [[0, 0, 3], [0, 3, 6], [0, 9, 6], [2, 0, 2]]


@pytest.mark.parametrize("seed", range(20))
def test_bundles_hold_each_item_once_and_any_stretch_of_their_line(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(bundles, "MOST_BUNDLES", rng.choice([1, 3, 7]))
    runs, everything = random_runs(rng)
    bundled = Bundles(runs)
    line = RunLine(bundled.runs[::-1], seed)
    whole = records_of(bundled.in_shards(line(0, line.size)))
    assert len(bundled.runs) <= 7 and sorted(whole) == everything
    start, stop = sorted(rng.sample(range(len(whole) + 1), 2))
    assert records_of(bundled.in_shards(line(start, stop))) == whole[start:stop]


@pytest.mark.parametrize("is_local", [False, True])
def test_ten_billion_records_have_blocks_as_small_as_their_offsets_allow(is_local):
    shards = cutting.Shards(*(np.full(100_000, n) for n in (100_000, 1000, 4096, 0)))
    data = cutting.Data(10**10, 1000, is_local)
    block, block_bytes = cutting.block_size(data, 10_000, ranks=8, quota=0, max_bytes=0)
    order = INDEXED._replace(block=block, block_bytes=block_bytes)
    bundled = Bundles(cutting.RecordBlocks(order, data, shards, None))
    assert len(bundled.runs) < 300_000 and bundled.runs[:, COUNT].sum() == 10**10
    window = cutting.least_buffer(data, 4096, workers=1, max_bytes=0)
    window = cutting.spread_window(data, 10_000, 4096) if is_local else window
    runs = bundled.in_shards(RunLine(bundled.runs)(0, window))
    assert runs[:, COUNT].max() == 4096 and len(set(runs[:, SHARD])) >= 10


@pytest.mark.parametrize("workers", [1, 2, 8])
def test_large_data_in_a_store_gets_large_blocks_and_bounded_buffers(workers):
    data = cutting.Data(10**8, 1000, is_local=False)
    assert cutting.block_size(data, 10_000, ranks=8, quota=0, max_bytes=0)[1] == 1 << 20
    assert 125e6 < cutting.least_buffer(data, 1000, workers, 0) * 1000 * workers < 270e6
    assert cutting.least_buffer(data, 1000, workers, max_bytes=20_000_000) == 20_000


# Whole shards, subsets and seeds.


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


def test_each_pass_has_all_shards_in_an_order_of_its_own():
    shards = list(range(3, 23))
    assert in_order(shards, SEQUENTIAL, 5) == shards
    for order in SEQUENTIAL._replace(shuffles=True), SEQUENTIAL._replace(rotates=True):
        passes = [in_order(shards, order, number) for number in range(200)]
        assert all(sorted(each) == shards for each in passes)
        assert {each[0] for each in passes} == set(shards)


def test_rotated_visits_start_at_any_record_and_keep_all():
    visits = [Visit(shard, range(count)) for shard, count in enumerate([0, 3, 0, 1, 4, 0])]
    records = records_of(visits)
    for seed in range(16):
        assert records_of(rotated(visits, seed)) == records[seed % 8 :] + records[: seed % 8]


@pytest.mark.parametrize("seed", range(30))
def test_subsets_number_their_members_both_ways(seed):
    rng = random.Random(seed)
    parts = [range(rng.choice([0, 3]), rng.choice([3, 4, 50])) for _ in range(4)]
    members, subset = [(s, n) for s, part in enumerate(parts) for n in part], Subset(parts)
    for _ in range(3):
        if rng.random() < 0.4:
            start, stop = sorted(rng.randint(0, 120) for _ in range(2))
            members, subset = members[start:stop], subset.narrowed(Stretch(start, stop))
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


def test_neighbouring_seeds_and_records_share_nothing():
    assert len({derive(seed, epoch) for seed in range(30) for epoch in range(30)}) == 900
    shards, numbers = np.divmod(np.arange(10_000), 100)
    assert (
        len({*record_seeds(0, shards, numbers), *record_seeds(derive(1), shards, numbers)})
        == 20_000
    )
