"""The table of steps in docs/epochs.md, row by row."""

import warnings
from collections import Counter
from functools import partial
from itertools import islice

import pytest
import webdataset as wds
from batch_paths import both_paths
from shards import ID, UNEVEN, flat, ids, steps, write_shards
from torch.utils.data import DataLoader

import wds_tfrec as wt

N = sum(UNEVEN)


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("uneven"), UNEVEN)


def loaders(urls, ranks, chain, workers=0, **options):
    datasets = [wt.TFRecordDataset(urls, rank=r, world_size=ranks, **options) for r in range(ranks)]
    return [wt.Loader(chain(dataset), num_workers=workers) for dataset in datasets]


def epoch(loaders):
    result = [steps(loader) for loader in loaders]
    assert [len(rank) for rank in result] == [len(loader) for loader in loaders]
    return result


def total(loaders, counter):
    return sum(loader.stats()[counter] for loader in loaders)


def piped(urls):
    return [f"pipe:cat {url}" for url in urls if not url.endswith("001.tfrecord")]


@both_paths
@pytest.mark.parametrize("ranks, workers", [(1, 0), (1, 2), (3, 0), (3, 2)])
def test_partial_false_drops_other_records_each_epoch(urls, features, ranks, workers):
    group = loaders(
        urls, ranks, lambda d: d.shuffle(50).batched(20, partial=False), workers, features=features
    )
    dropped = set()
    for _ in range(3):
        result = epoch(group)
        assert {len(rank) for rank in result} == {N // (20 * ranks)}
        assert len(set(flat(result))) == len(flat(result)) == N - N % (20 * ranks)
        assert total(group, "dropped") == N % (20 * ranks)
        dropped.add(frozenset(range(N)) - set(flat(result)))
    assert len(dropped) == 3


@both_paths
@pytest.mark.parametrize("ranks, size", [(1, 16), (3, 16), (10, 101), (8, 1000)])
def test_pad_scores_each_record_once_in_one_shape(urls, features, ranks, size):
    group = loaders(urls, ranks, lambda d: d.batched(size, pad=True), features=features)
    batches = [list(loader) for loader in group]
    count = -(-N // (size * ranks))
    assert {len(rank) for rank in batches} == {count} == {len(loader) for loader in group}
    assert {len(batch[key]) for batch in flat(batches) for key in batch} == {size}
    assert sorted(flat([ids(batch) for batch in flat(batches)])) == list(range(N))
    assert total(group, "padded") == count * size * ranks - N


@both_paths
def test_fewer_records_than_ranks(tmp_path, features):
    few = write_shards(tmp_path, [3])
    assert epoch(loaders(few, 5, lambda d: d.batched(4, pad=True), features=features)) == [
        [[0]],
        [[1]],
        [[2]],
        [[]],
        [[]],
    ]
    with pytest.raises(ValueError, match="pad=True"):
        list(loaders(few, 5, lambda d: d.batched(4), features=features)[0])
    with pytest.warns(UserWarning, match="no batch.*partial=False"):
        assert not flat(epoch(loaders(few, 5, lambda d: d.batched(4, partial=False))))


@both_paths
@pytest.mark.parametrize("workers", [0, 2])
def test_partial_true_shortens_the_last_two_steps(urls, features, workers):
    result = epoch(loaders(urls, 2, lambda d: d.batched(101), workers, features=features))
    assert [list(map(len, rank)) for rank in result] == [[101] * 5 + [1], [101] * 4 + [51, 50]]
    assert sorted(flat(result)) == list(range(N))


def test_unbatched_ranks_are_evened_by_fewer_repeats_than_ranks(urls):
    group = loaders(urls, 4, lambda d: d.shuffle(10))
    with pytest.warns(UserWarning, match="repeats one"):
        result = epoch(group)
    assert [len(rank) for rank in result] == [253] * 4
    assert set(flat(result)) == set(range(N))
    assert total(group, "repeats") == 1


@both_paths
@pytest.mark.parametrize("workers", [0, 3])
def test_with_epoch_counts_items_per_rank_at_its_place(urls, features, workers):
    after = epoch(
        loaders(
            urls, 2, lambda d: d.shuffle(9).batched(8).with_epoch(7), workers, features=features
        )
    )
    before = epoch(
        loaders(
            urls, 2, lambda d: d.shuffle(9).with_epoch(50).batched(8), workers, features=features
        )
    )
    assert [list(map(len, rank)) for rank in after] == [[8] * 7] * 2
    assert [list(map(len, rank)) for rank in before] == [[8] * 6 + [2]] * 2
    assert len(set(flat(after))) == 112
    assert len(set(flat(before))) == 100


def test_with_epoch_fills_and_plans_afresh(urls):
    [loader] = loaders(urls, 1, lambda d: d.with_epoch(2 * N + 5))
    assert flat(steps(loader)) == [*range(N), *range(N), *range(5)]
    assert loader.stats()["repeats"] == N + 5
    [loader] = loaders(urls[2], 1, lambda d: d.shuffle(10).with_epoch(100))
    assert max(flat([steps(loader) for _ in range(6)])) > 500  # not only the start of the shard


@pytest.mark.parametrize("repeat", [lambda d: d, lambda d: d.repeat()])
def test_short_epochs_go_on_without_a_shuffle(urls, repeat):
    chain = repeat(wt.TFRecordDataset(urls)).with_epoch(3)
    assert [flat(steps(chain)) for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("pad", [False, True])
def test_a_filter_counts_itself_on_several_ranks(urls, pad):
    def keep(sample):
        return sample["id"] < 400  # nothing at all of the last rank's range

    group = loaders(urls, 3, lambda d: d.select(keep).batched(16, pad=pad), features=ID)
    result = epoch(group)
    assert sorted(flat(result)) == list(range(400)) and list(map(len, result)) == [9] * 3
    assert (total(group, "repeats"), total(group, "filtered")) == (0, N - 400)


@pytest.mark.parametrize(
    "chain, is_piped",
    [
        (lambda d, **tail: d.select(lambda s: s["id"] < 400).batched(16, **tail), True),
        (lambda d, **tail: d.rsample(0.5).batched(16, **tail), False),
        (lambda d, **tail: d.batched(16, **tail).select(lambda b: b["id"][0] != 16), False),
    ],
)
def test_a_filter_that_cannot_count_itself_is_masked_or_refused(urls, chain, is_piped):
    options = (
        {"features": ID, "counts": list(filter(None, UNEVEN))} if is_piped else {"features": ID}
    )
    urls = piped(urls) if is_piped else urls
    for loader in loaders(urls, 3, chain, **options):
        with pytest.raises(ValueError, match="select keeps is not known.*counted.*with_epoch"):
            next(iter(loader))
    masked = flat(epoch(loaders(urls, 3, lambda d: chain(d, pad=True), **options)))
    assert 300 < len(masked) == len(set(masked)) < N


@pytest.mark.parametrize("workers", [0, 2])
def test_a_map_that_drops_a_few_keeps_their_rows(urls, workers):
    def chain(gone):
        return lambda d: d.map(lambda s: None if s["id"] in gone else s).batched(16)

    whole, group = (loaders(urls, 3, chain(gone), workers, features=ID) for gone in ([], [5, 700]))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pairs = zip(flat(epoch(whole)), flat(epoch(group)), strict=True)
    assert [due for due, got in pairs if due != got] == [5, 700]
    assert total(group, "repeats") == total(group, "filtered") == 2


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("load", [wt.Loader, partial(DataLoader, batch_size=None)])
def test_a_map_that_drops_many_is_refused_unless_its_rows_are_masked(urls, load, workers):
    data = wt.TFRecordDataset(urls, features=ID, rank=0, world_size=3)
    data = data.map(lambda s: s if s["id"] % 50 else None)
    with pytest.raises(ValueError, match="over 1%.*select"):
        list(load(data.batched(16), num_workers=workers))
    real = flat(steps(load(data.batched(16, pad=True), num_workers=workers)))
    assert sorted(real) == [n for n in range(N // 3) if n % 50]


@pytest.mark.parametrize("counts", [None, [1200, 800]])
@pytest.mark.parametrize("shuffle", [0, 100])
@pytest.mark.filterwarnings("ignore:The shards are uneven", "ignore:Over 1%")
def test_a_selection_gets_equal_steps_and_starves_nothing(tmp_path, shuffle, counts):
    paths, seen = write_shards(tmp_path, [1200, 800]), set()
    for rank in range(2):
        data = wt.TFRecordDataset(paths, features=ID, rank=rank, world_size=2, counts=counts)
        data.shard_selection = lambda urls, rank=rank: urls[rank::2]
        loader = wt.Loader(data.shuffle(shuffle).batched(40))
        epochs = [steps(loader) for _ in range(8)]
        assert set(map(len, epochs)) == {len(loader)} == {25}
        assert (min(flat(epochs)) >= 1200) == (max(flat(epochs)) >= 1200) == bool(rank)
        seen.update(flat(epochs))
    assert len(seen) == 2000


def test_a_selection_far_from_an_even_share_is_refused(tmp_path):
    paths = write_shards(tmp_path, [10] * 9)
    data = wt.TFRecordDataset(paths, rank=0, world_size=2, shard_selection=lambda urls: urls[:1])
    with pytest.raises(ValueError, match="10 of 90 records.*equal_steps=False"):
        list(data)


def test_compose_on_several_ranks_needs_a_fixed_length(urls):
    def halve(samples):
        return islice(samples, 0, None, 2)

    with pytest.raises(ValueError, match="with_epoch.*equal_steps=False"):
        list(loaders(urls, 2, lambda d: d.compose(halve).batched(4))[0])
    fixed = epoch(loaders(urls, 2, lambda d: d.compose(halve).batched(4).with_epoch(70)))
    assert [len(rank) for rank in fixed] == [70, 70]
    free = loaders(urls, 2, lambda d: d.compose(halve), equal_steps=False)
    assert len(flat([steps(loader) for loader in free])) == 506
    with pytest.raises(TypeError, match="with_length"):
        len(free[0])


def test_unknown_counts_on_several_ranks(urls):
    [loader, _] = loaders(piped(urls), 2, lambda d: d.batched(4))
    with pytest.raises(ValueError, match="wds-tfrec index.*counts=.*with_epoch.*equal_steps=False"):
        next(iter(loader))
    with pytest.raises(TypeError, match="wds-tfrec index"):
        len(loader)
    for cure in ({"counts": [1, 997, 13]}, {"counts": "scan"}):
        assert sorted(flat(epoch(loaders(piped(urls), 2, lambda d: d.batched(4), **cure)))) == list(
            range(N)
        )
    free = loaders(piped(urls), 2, lambda d: d.batched(4), equal_steps=False)
    assert sorted(flat([steps(loader) for loader in free])) == list(range(N))
    for loader in loaders(piped(urls), 2, lambda d: d.repeat().batched(4)):
        assert len(steps(islice(loader, 300))) == 300


def test_with_epoch_and_pad_evaluate_exactly_without_counts(urls):
    result = epoch(loaders(piped(urls), 2, lambda d: d.batched(100, pad=True).with_epoch(12)))
    assert sorted(flat(result)) == list(range(N))
    with pytest.raises(ValueError, match="never drops"):
        epoch(loaders(piped(urls), 2, lambda d: d.batched(100, pad=True).with_epoch(9)))


def test_uneven_shards_split_by_shards_are_loud(urls):
    with pytest.raises(ValueError, match="never drops"):
        epoch(loaders(urls, 2, lambda d: d.batched(10, pad=True), split_by="shards"))
    group = loaders(urls, 2, lambda d: d.batched(10), split_by="shards")
    with pytest.warns(UserWarning) as caught:
        result = epoch(group)
    assert {str(w.message)[:10] for w in caught} == {"The shards", "Over 1% of"}
    assert total(group, "dropped") == N - len(set(flat(result))) == total(group, "repeats")


def test_a_lone_rank_that_filters_repeats_nothing(urls):
    [loader] = loaders(
        urls, 1, lambda d: d.select(lambda s: s["id"] % 2).batched(10), 2, features=ID
    )
    assert sorted(flat(steps(loader))) == list(range(1, N, 2))
    with pytest.raises(TypeError, match="after select"):
        len(loader)


@both_paths
@pytest.mark.parametrize("ranks, workers", [(1, 0), (4, 0), (2, 3)])
def test_repeat_gives_each_record_that_often(urls, features, ranks, workers):
    for chain in (lambda d: d.shuffle(30).repeat(3).batched(16), lambda d: d.batched(16).repeat(3)):
        result = epoch(loaders(urls, ranks, chain, workers, features=features))
        assert len({len(rank) for rank in result}) == 1
        assert Counter(flat(result)) == dict.fromkeys(range(N), 3)


def test_each_pass_of_a_repeat_is_whole_and_new(urls):
    order = flat(steps(islice(wt.TFRecordDataset(urls).repeat().shuffle(100), 2 * N)))
    assert sorted(order[:N]) == sorted(order[N:]) == list(range(N))
    assert order[:N] != order[N:]


@pytest.mark.parametrize(
    "chain",
    [
        lambda d: d.select(lambda s: False).repeat(),
        lambda d: d.select(lambda s: False).with_epoch(5),
        lambda d: d.slice(0).repeat(),
        lambda d: d.slice(0).batched(2).with_epoch(5),
    ],
)
def test_repeating_an_empty_stream_raises(urls, chain):
    with pytest.raises(ValueError, match="empty stream"):
        next(iter(chain(wt.TFRecordDataset(urls))))


@pytest.mark.parametrize(
    "chain",
    [
        lambda d: d.batched(7).unbatched().shuffle(20).batched(16),
        lambda d: d.listed(7).unbatched().batched(16),
        lambda d: d.batched(8).listed(3).map(lambda group: {"id": flat([ids(b) for b in group])}),
        lambda d: d.map(dict, handler=wds.warn_and_continue).shuffle(20).batched(16),
    ],
)
def test_regrouping_keeps_steps_equal_and_records_single(urls, chain):
    result = epoch(loaders(urls, 3, chain, 2))
    assert len({len(rank) for rank in result}) == 1
    assert sorted(flat(result)) == list(range(N))


def test_length_only_sets_len(urls):
    for dataset in (wt.TFRecordDataset(urls, length=5), wt.TFRecordDataset(urls).with_length(5)):
        assert len(dataset) == 5
        assert len(steps(dataset)) == N
    with pytest.raises(TypeError, match="for ever"):
        len(wt.TFRecordDataset(urls).repeat())


def test_a_filter_after_an_endless_repeat_cannot_starve_a_rank(tmp_path):
    def chain(dataset):
        return dataset.repeat().select(lambda s: s["label"][0] == 0).batched(4).with_epoch(3)

    assert [len(rank) for rank in epoch(loaders(write_shards(tmp_path, [20, 20]), 2, chain))] == [
        3,
        3,
    ]


def test_a_short_worker_borrows_only_selected_shards(urls):
    dataset = wt.TFRecordDataset(urls, shard_selection=lambda u: u[3:]).shuffle(5).with_epoch(100)
    assert set(flat(steps(wt.Loader(dataset, num_workers=2)))) == set(range(998, N))


def test_an_epoch_beyond_what_a_filter_keeps_goes_on_and_counts_its_repeats(urls):
    [loader] = loaders(urls, 1, lambda d: d.select(lambda s: s["id"] < 9).batched(5).with_epoch(10))
    seen = Counter(flat(steps(loader)))
    assert set(seen.values()) == {5, 6} and loader.stats()["repeats"] == 50 - 9


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("load", [wt.Loader, partial(DataLoader, batch_size=None)])
@pytest.mark.parametrize(
    "chain, cause",
    [
        (lambda d: d.batched(2000, partial=False), "fill one batch"),
        (lambda d: d.select(lambda s: False).repeat(2), "stages drop them all"),
        (lambda d: d.map(lambda s: None).batched(4), "stages drop them all"),
    ],
)
def test_an_epoch_with_no_batch_is_never_silent(urls, chain, cause, load, workers):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # so that a worker's warning reaches this process
        with pytest.raises(UserWarning, match=cause):
            list(load(chain(wt.TFRecordDataset(urls)), num_workers=workers))


@pytest.mark.parametrize("tail", [{}, {"pad": True}, {"partial": False}])
def test_repeat_leaves_a_worker_idle_where_the_steps_are_few(tmp_path, tail):
    group = loaders(write_shards(tmp_path, [40]), 2, lambda d: d.batched(16, **tail).repeat(2), 4)
    seen = Counter(flat(epoch(group)))
    assert set(seen) == set(range(40)) and seen.total() == (64 if "partial" in tail else 80)


def test_len_follows_the_loaders_epoch_and_batch_size(tmp_path):
    paths = write_shards(tmp_path, [2, 20])
    group = loaders(
        paths, 2, lambda d: d.shuffle(4).batched(2), split_by="shards", equal_steps=False
    )
    assert {(len(group[0]), len(steps(group[0]))) for _ in range(8)} == {(1, 1), (10, 10)}
    assert len(wt.Loader(wt.TFRecordDataset(paths, length=100), batch_size=10)) == 10


@both_paths
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("batches, dropped", [(4, 60), (9, 10), (10, 0), (15, 0)])
def test_reading_ahead_does_not_hide_what_with_epoch_cuts_from_a_repeat(
    tmp_path, features, threads, batches, dropped
):
    dataset = wt.TFRecordDataset(write_shards(tmp_path, [100]), features=features, counts=[100])
    dataset = dataset.shuffle(1000).repeat().batched(10).with_epoch(batches)
    loader = wt.Loader(dataset, num_threads=threads)
    assert len(set(flat(steps(loader)))) == 100 - dropped
    assert loader.stats()["dropped"] == dropped


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("hook", ["shard_selection", "shard_shuffle"])
def test_workers_lose_nothing_of_an_even_selection(tmp_path, hook, pad):
    paths, seen = write_shards(tmp_path, [100] * 6), []
    for rank in range(2):
        choose = {
            "shard_selection": lambda urls, rank=rank: urls[rank::2],
            "shard_shuffle": reverse,
        }
        data = wt.TFRecordDataset(paths, rank=rank, world_size=2, **{hook: choose[hook]})
        seen += flat(steps(wt.Loader(data.batched(32, pad=pad), num_workers=2)))
    assert sorted(seen) == list(range(600))


def reverse(urls):
    return urls[::-1]


def test_a_filter_that_widens_between_epochs_is_counted_again(tmp_path):
    allowed = set()
    group = loaders(
        write_shards(tmp_path, [100] * 4),
        2,
        lambda d: d.select(lambda s: s["id"] // 100 in allowed).batched(10),
        features=ID,
    )
    for count in 1, 2, 3:
        allowed.add(count - 1)
        assert sorted(flat([steps(loader) for loader in group])) == list(range(100 * count))


def test_stand_ins_vary_on_gzip_and_many_of_them_warn(tmp_path):
    def fussy(sample):
        return sample if 1 // (int(sample["id"]) % 20 != 7) else None

    paths = write_shards(tmp_path, [1000, 1000], "gzip")
    chain = lambda d: d.map(fussy, wds.ignore_and_continue).batched(50)  # noqa: E731
    with pytest.warns(UserWarning, match="Over 1%.*handler has skipped"):
        seen = Counter(flat(epoch(loaders(paths, 2, chain, features=ID))))
    assert len(seen) == 1900 and seen.total() == 2000 and max(seen.values()) <= 4
