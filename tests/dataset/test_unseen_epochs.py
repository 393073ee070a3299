"""A dataset inside another iterator learns its epoch."""

import warnings
from functools import partial
from itertools import islice

import pytest
import webdataset as wds
from shards import ID, flat, steps, write_shards
from torch.utils.data import ChainDataset, DataLoader

import wds_tfrec as wt


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("epochs"), [40, 40])


def shuffled(paths):
    return wt.TFRecordDataset(paths, features=ID).shuffle(50)


def inside_compose(paths):
    inner = shuffled(paths)
    return wt.TFRecordDataset(paths).compose(lambda own: (b for _, b in zip(own, inner)))  # noqa: B905


HOLDERS = {
    "RandomMix": lambda paths: wds.RandomMix([shuffled(paths)]),
    "RoundRobin": lambda paths: wds.RoundRobin([shuffled(paths), shuffled(paths)]),
    "ChainDataset": lambda paths: ChainDataset([shuffled(paths)]),
    "DataPipeline": lambda paths: wds.DataPipeline(shuffled(paths)).with_epoch(30),
    "endless": lambda paths: wds.DataPipeline(shuffled(paths).repeat()).with_epoch(30),
    "compose": inside_compose,
}


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
@pytest.mark.parametrize("holder", HOLDERS)
def test_our_loader_passes_the_epoch_on(paths, holder, workers):
    loader = wt.Loader(HOLDERS[holder](paths), **workers)
    first, second = steps(loader), steps(loader)
    loader.set_epoch(0)
    assert steps(loader) == first != second


@pytest.mark.parametrize("load", [partial(DataLoader, batch_size=None), wt.Loader])
@pytest.mark.parametrize("holder", HOLDERS)
def test_each_new_loader_around_a_holder_has_a_new_order(paths, holder, load):
    dataset = HOLDERS[holder](paths)
    assert steps(load(dataset)) != steps(load(dataset))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("chain", [lambda d: d, lambda d: d.repeat(), lambda d: d.batched(4)])
def test_a_web_loader_whose_passes_never_end_moves_on(paths, chain, workers):
    loader = wds.WebLoader(chain(shuffled(paths)), batch_size=None, num_workers=workers)
    loader = loader.with_epoch(12)
    assert steps(loader) != steps(loader)


def test_a_dataset_that_starts_again_within_an_epoch_gets_a_new_order(paths):
    order = flat(steps(wt.Loader(wds.DataPipeline(shuffled(paths)).repeat(2))))
    assert sorted(order[:80]) == sorted(order[80:]) and order[:80] != order[80:]


def test_an_inner_dataset_gets_a_new_order_in_each_round_of_repeat(paths):
    order = flat(steps(wt.Loader(inside_compose(paths).repeat(2))))
    assert sorted(order[:80]) == sorted(order[80:]) and order[:80] != order[80:]


@pytest.mark.parametrize("holder", ["RandomMix", "DataPipeline"])
def test_a_state_that_cannot_be_resumed_warns_when_it_is_saved(paths, holder):
    loader = wt.Loader(HOLDERS[holder](paths))
    batches = iter(loader)
    next(batches)
    with pytest.warns(UserWarning, match="can't be resumed"):
        state = loader.state_dict()
    with pytest.raises(ValueError, match="Can't resume"):
        wt.Loader(HOLDERS[holder](paths)).load_state_dict(state)
    list(batches)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert loader.state_dict()["epoch"] == 1


@pytest.mark.parametrize(
    "chain",
    [
        lambda d: d.shuffle(10).repeat(),
        lambda d: d.shuffle(10).repeat().batched(4),
        lambda d: d.shuffle(10).batched(4).repeat(),
        lambda d: d.repeat(),
        lambda d: d.shuffle(10).with_epoch(40),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_ranks_with_no_share_get_streams_of_their_own(tmp_path, chain):
    paths = write_shards(tmp_path, [25])
    datasets = [wt.TFRecordDataset(paths, features=ID, rank=r, world_size=32) for r in range(32)]
    streams = [tuple(flat(steps(islice(chain(dataset), 40)))) for dataset in datasets]
    assert len(set(streams[25:])) > 5
    assert set().union(*streams) == set(range(25))
