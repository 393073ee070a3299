"""Who moves the cursor: whole passes, passes that are left early, looks and `skip`."""

import copy
import pickle
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
import webdataset as wds
from shards import ID, flat, steps, through_json, write_shards
from torch.utils.data import DataLoader, IterableDataset

import wds_tfrec as wt

pytestmark = pytest.mark.usefixtures("no_other_warnings")
TOTAL = 400
stock = partial(DataLoader, batch_size=None)
# Each makes, of a chain, a function that gives what the next pass iterates.
LOOPS = {
    "bare": lambda chain: lambda: chain,
    "one Loader": lambda chain: partial(lambda loader: loader, wt.Loader(chain)),
    "new Loaders": lambda chain: lambda: wt.Loader(chain),
    "stock": lambda chain: lambda: stock(chain),
    "stock workers": lambda chain: lambda: stock(chain, num_workers=2),
    "persistent": lambda chain: partial(
        lambda loader: loader, stock(chain, num_workers=2, persistent_workers=True)
    ),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    paths = write_shards(tmp_path_factory.mktemp("moving"), [150, 100, 150])
    return partial(wt.TFRecordDataset, paths, features=ID)


def shuffled(data):
    return data().shuffle(50).batched(10)


def epochs_of(chain, loop, count):
    loader = wt.Loader(chain, num_workers=2 * ("workers" in loop or loop == "persistent"))
    return [steps(loader) for _ in range(count)]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("length", [lambda chain: chain, lambda chain: chain.with_epoch(10)])
def test_each_whole_pass_is_the_next_epoch(data, loop, length):
    next_pass = LOOPS[loop](length(shuffled(data)))
    epochs = [steps(next_pass()) for _ in range(4)]
    assert epochs == epochs_of(length(shuffled(data)), loop, 4)
    assert len(set(map(str, epochs))) == 4 and set(flat(epochs)) == set(range(TOTAL))


def test_spawned_workers_move_the_chain_and_leave_no_file(data, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    chain = data().batched(10).with_epoch(2)
    assert flat(steps(stock(chain, num_workers=1, multiprocessing_context="spawn")))[0] == 0
    assert flat(steps(chain)) == list(range(20, 40))
    assert list(Path(tmp_path).glob("wds_tfrec-*"))
    del chain
    assert not list(Path(tmp_path).glob("wds_tfrec-*"))


def test_loops_of_all_kinds_take_turns_on_one_chain(data):
    chain = data().batched(10).with_epoch(4)
    passes = [LOOPS[loop](chain) for loop in LOOPS if loop != "one Loader"] * 2
    for epoch, next_pass in enumerate(passes):
        torch.manual_seed(0)  # which gives every DataLoader's workers the same seeds
        assert sorted(flat(steps(next_pass()))) == list(range(40 * epoch, 40 * epoch + 40))


@pytest.mark.parametrize("loop", LOOPS)
def test_a_pass_that_is_left_early_is_not_given_again(data, loop):
    next_pass = LOOPS[loop](shuffled(data))
    assert len({str(steps(islice(next_pass(), 12))) for _ in range(3)}) == 3
    assert sorted(flat(steps(next_pass()))) == list(range(TOTAL))
    assert steps(next_pass()) == epochs_of(shuffled(data), loop, 2)[1]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_short_epoch_that_is_left_early_gives_way_to_the_next_stretch(data, loop):
    next_pass = LOOPS[loop](data().batched(5).with_epoch(30))
    steps(islice(next_pass(), 12))
    assert sorted(flat(steps(next_pass()))) == list(range(150, 300))


@pytest.mark.parametrize("loop", LOOPS)
def test_looks_change_nothing(data, loop):
    next_pass, [expected] = LOOPS[loop](shuffled(data)), epochs_of(shuffled(data), loop, 1)
    for count in 1, 3, 2:
        assert steps(islice(next_pass(), count)) == expected[:count]
    assert steps(next_pass()) == expected


def test_a_look_allows_for_the_batches_and_the_prefetching_of_a_stock_loader(data):
    def loader():
        return DataLoader(data().shuffle(50), batch_size=8, num_workers=2, prefetch_factor=5)

    looked_at = loader()
    steps(islice(looked_at, 3))
    assert steps(looked_at) == steps(loader())


def test_only_eight_looks_in_a_row_are_free(data):
    loader = wt.Loader(shuffled(data))
    firsts = [str(steps([next(iter(loader))])) for _ in range(20)]
    assert len(set(firsts[:9])) == 1 and len(set(firsts[8:])) == 12
    assert loader.epoch == 0


def test_a_state_names_where_a_pass_was_left_and_looks_keep_a_loaded_one(data):
    loader, resumed = wt.Loader(shuffled(data)), wt.Loader(shuffled(data))
    steps(islice(loader, 9))
    before = steps(islice(loader, 2))
    resumed.load_state_dict(through_json(loader.state_dict()))
    resumed.set_epoch(resumed.epoch)
    next(iter(resumed))
    assert before + steps(resumed) == steps(loader)


def test_set_epoch_gives_a_pass_again(data):
    loader = wt.Loader(shuffled(data))
    first = steps(islice(loader, 9))
    assert steps(islice(loader, 9)) != first
    loader.set_epoch(0)
    assert steps(islice(loader, 9)) == first


def test_a_loader_keeps_its_own_place_and_a_new_chain_starts_at_0(data):
    chain = shuffled(data)
    one, other = wt.Loader(chain), wt.Loader(chain)
    first, second = steps(one), steps(one)
    assert steps(other) == steps(chain.map(dict)) == first
    for twin in pickle.loads(pickle.dumps(chain)), copy.deepcopy(chain):
        assert steps(twin) == second
    assert steps(chain) == second


def test_the_librarys_own_passes_move_nothing(data):
    chain = shuffled(data)
    wt.statistics(chain, "id")
    assert wt.check_uniqueness(chain).ok and wt.check_uniqueness(wt.Loader(chain)).ok
    assert steps(chain) == steps(shuffled(data))


def test_workers_that_go_round_by_themselves_agree_on_each_pass(data):
    class Thrice(IterableDataset):
        inner = data().shuffle(50).select(lambda sample: sample["id"] % 3)

        def __iter__(self):
            return (sample for _ in range(3) for sample in self.inner)

    seen = sorted(flat(steps(stock(Thrice(), num_workers=2))))
    assert seen == sorted([n for n in range(TOTAL) if n % 3] * 3)


SKIPPED = {
    "whole passes": lambda d: d.shuffle(50).batched(10),
    "short epochs": lambda d: d.shuffle(50).batched(10).with_epoch(7),
    "endless": lambda d: d.shuffle(50).repeat().batched(10),
    "a mix": lambda d: wt.mix([d.slice(99), d.slice(99, TOTAL)], [1, 1]).batched(10),
    "replayed": lambda d: d.select(lambda s: s["id"] % 3).batched(10).with_epoch(9),
    "late shuffle": lambda d: d.map(dict).shuffle(9).batched(10),
}


def next_steps(loader, count):
    taken = []
    while len(taken) < count:
        taken += steps(islice(loader, count - len(taken)))
    return taken


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", SKIPPED)
def test_skip_moves_on_as_if_the_batches_had_come(data, name, workers):
    def loader():
        return wt.Loader(SKIPPED[name](data(rank=1, world_size=2)), num_workers=workers)

    expected, skipping = next_steps(loader(), 70), loader()
    skipping.skip(3)
    assert next_steps(skipping, 4) == expected[3:7]
    skipping.skip(13)
    skipping.skip(41)
    assert next_steps(skipping, 9) == expected[61:]


def test_skip_counts_batches_and_not_records_where_losses_close_up(data):
    odd = data().map(lambda s: s if s["id"] % 2 else 1 / 0, handler=wds.ignore_and_continue)
    loader = wt.Loader(odd.batched(10))
    loader.skip(23)
    assert loader.epoch == 1
    assert flat(steps(loader)) == list(range(61, TOTAL, 2))


def test_a_seekable_chain_does_not_make_the_batches_that_it_skips(data):
    made = []
    loader = wt.Loader(data().map(lambda s: made.append(s) or s).batched(10).with_epoch(7))
    loader.skip(10**9 + 1)
    assert not made and loader.epoch == 10**9 // 7 + 1
    assert flat(steps(islice(loader, 1))) == list(range(10, 20))


def test_skip_does_not_count_a_look(data):
    looked_at, other = wt.Loader(shuffled(data)), wt.Loader(shuffled(data))
    next(iter(looked_at))
    for loader in looked_at, other:
        loader.skip(5)
    assert steps(looked_at) == steps(other)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("taken", [1, 3, 4, 9])
def test_only_what_the_loop_takes_counts_however_far_the_workers_get(data, taken, persistent):
    """These workers finish the whole epoch before the loop has had its second batch."""

    def chain():
        return data().shuffle(50).batched(40)

    loader = stock(chain(), num_workers=2, prefetch_factor=8, persistent_workers=persistent)
    ours = wt.Loader(chain(), num_workers=2)
    for each in loader, ours:
        steps(islice(each, taken))
    assert steps(loader) == steps(ours)


@pytest.mark.parametrize("length", [lambda chain: chain, lambda chain: chain.with_epoch(4)])
def test_workers_that_go_round_for_ever_take_epoch_after_epoch(data, length):
    class ForEver(IterableDataset):
        inner = length(shuffled(data))

        def __iter__(self):
            while True:
                yield from self.inner

    expected = next_steps(wt.Loader(length(shuffled(data)), num_workers=2), 120)
    assert steps(islice(stock(ForEver(), num_workers=2), 120)) == expected


def test_a_copy_of_a_loader_goes_on_from_the_same_place(data):
    loader = wt.Loader(shuffled(data))
    steps(loader)
    twin = copy.deepcopy(loader)
    assert steps(twin) == steps(loader)


def test_len_is_that_of_the_pass_after_one_that_was_left(data):
    """Each pass deals the shards anew, and these differ in size."""
    options = {"rank": 0, "world_size": 3, "split_by": "shards", "equal_steps": False}
    lengths = set()
    for seed in range(8):
        loader = wt.Loader(shuffled(partial(data, seed=seed, **options)))
        before = len(loader)
        steps(islice(loader, 5))
        promised = len(loader)
        assert len(steps(loader)) == promised
        lengths.add(promised - before)
    assert len(lengths) > 1
