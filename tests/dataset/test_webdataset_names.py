"""Each name and argument of the installed webdataset works, or its error gives our way."""

import inspect
import pickle
import random

import numpy as np
import pytest
import webdataset as wds
from shards import ID, assert_resumes_everywhere, flat, plain, steps, write_shards
from torch.utils.data import IterableDataset

import wds_tfrec as wt

OUR_WAY = r"\b[Uu]se |leave "
NAMES = sorted(
    name
    for name in set(dir(wds.WebDataset)) - set(dir(IterableDataset))
    if not name.startswith("_")
)
# For each option of the constructor: a value that is not its default, and whether it works.
OPTIONS = {
    "handler": (wds.warn_and_continue, True),
    "mode": ("resampled", False),
    "resampled": (True, False),
    "repeat": (True, False),
    "shardshuffle": (100, True),
    "cache_size": (10**9, True),
    "cache_dir": (".", True),
    "url_to_name": (str, False),
    "detshuffle": (True, True),
    "nodesplitter": (None, False),
    "workersplitter": (None, False),
    "select_files": (bool, False),
    "rename_files": (str, False),
    "empty_check": (False, True),
    "verbose": (True, True),
    "seed": (3, True),
}


def parameters(function):
    named = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in named if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("names"), [30, 0, 50])


@pytest.fixture
def dataset(paths):
    return wt.TFRecordDataset(paths, features=ID)


@pytest.mark.parametrize("name", NAMES)
def test_a_method_takes_all_its_arguments_or_gives_our_way(name, dataset):
    if not hasattr(dataset, name):
        with pytest.raises(AttributeError, match=f"has no {name}.*({OUR_WAY})"):
            getattr(dataset, name)
        return
    theirs = list(parameters(getattr(wds.WebDataset, name)))[1:]
    ours = inspect.signature(getattr(dataset, name))
    # Most verbs hand further keywords on to a filter, whose first argument is the stream.
    if "kw" in inspect.signature(getattr(wds.WebDataset, name)).parameters:
        handed_on = list(parameters(getattr(wds.filters, name).f))[1:]
        theirs += [argument for argument in handed_on if argument != "bufsize"]  # that is `size`
    ours.bind_partial(**dict.fromkeys(theirs))


@pytest.mark.parametrize("name", list(parameters(wds.WebDataset))[1:])
def test_an_option_works_or_gives_our_way(name, paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value, works = OPTIONS[name]
    options = {name: value} | ({"cache_dir": "."} if name == "cache_size" else {})
    if works:
        assert sorted(flat(steps(wt.TFRecordDataset(paths, **options)))) == list(range(80))
    else:
        with pytest.raises(ValueError, match=f"{name}=.*({OUR_WAY})"):
            wt.TFRecordDataset(paths, **options)


def test_all_its_defaults_work_but_the_seed(paths):
    defaults = parameters(wds.WebDataset) | {"urls": paths}
    with pytest.raises(TypeError, match="whole number as the seed"):
        wt.TFRecordDataset(**defaults)
    assert flat(steps(wt.TFRecordDataset(**defaults | {"seed": 0}))) == list(range(80))


def test_a_misspelt_option_is_refused(paths):
    with pytest.raises(TypeError, match="unexpected keyword argument 'feature'"):
        wt.TFRecordDataset(paths, feature=ID)


@pytest.mark.parametrize("splitter", [wds.split_by_node, wds.single_node_only, wt.split_by_core()])
def test_the_usual_splitters_split_once(paths, splitter):
    options = {"nodesplitter": splitter, "workersplitter": wds.split_by_worker, "world_size": 2}
    shares = [flat(steps(wt.TFRecordDataset(paths, rank=rank, **options))) for rank in (0, 1)]
    assert sorted(shares[0] + shares[1]) == list(range(80))


@pytest.mark.parametrize("splitter", [iter, wt.split_by_core(rank=1, world_size=2)])
def test_a_splitter_that_would_split_otherwise_is_refused(paths, splitter):
    with pytest.raises(ValueError, match="shard_selection"):
        wt.TFRecordDataset(paths, nodesplitter=splitter)


def test_shuffle_refuses_a_generator_and_takes_a_handler(dataset):
    with pytest.raises(ValueError, match="Use seed="):
        dataset.shuffle(10, rng=random.Random(0))
    assert steps(dataset.shuffle(10, handler=wds.warn_and_continue)) == steps(dataset.shuffle(10))


def test_rsample_depends_on_seed_epoch_and_record_alone(dataset, paths):
    def kept(dataset, epoch=0, workers=0):
        loader = wt.Loader(dataset.rsample(0.25), num_workers=workers)
        loader.set_epoch(epoch)
        found = sorted(flat(steps(loader)))
        assert len(found) + loader.stats()["filtered"] == 80
        return found

    assert 5 < len(kept(dataset)) < 35
    assert kept(dataset) == kept(dataset, workers=2) == kept(dataset.shuffle(20))
    assert kept(dataset, epoch=1) != kept(dataset) != kept(wt.TFRecordDataset(paths, seed=1))
    assert steps(pickle.loads(pickle.dumps(dataset.rsample()))) == steps(dataset.rsample(0.5))
    assert (len(steps(dataset.rsample(0))), len(steps(dataset.rsample(1)))) == (0, 80)
    with pytest.raises(ValueError, match="probability"):
        dataset.rsample(25)


def test_chains_of_these_verbs_resume(dataset):
    chain = dataset.shuffle(16).rsample(0.5).rename_keys(id="i?").listed(7).unlisted().batched(8)
    assert_resumes_everywhere(lambda: wt.Loader(chain))


@pytest.mark.parametrize(
    "verb",
    [
        lambda d: d.rename_keys(("number", "i*"), text="name"),
        lambda d: d.rename_keys(number="id", keep_unselected=True),
        lambda d: d.rename_keys(number="id", other="absent", must_match=False),
        lambda d: d.rename_keys(first="[in]*", duplicate_is_error=False),
        lambda d: d.extract_keys("na*", "absent;id"),
        lambda d: d.extract_keys("absent", "*.id", ignore_missing=True),
        lambda d: d.extract_keys("[in]*", duplicate_is_error=False),
        lambda d: d.listed(7).unlisted(),
        lambda d: d.map(lambda sample: [sample["id"], sample["label"]]).unlisted(),
        lambda d: d.map(lambda sample: [(1, 2), (3, 4), (5, 6)]).unlisted(),
    ],
)
def test_a_verb_gives_what_webdataset_gives(paths, verb):
    def shown(items):
        return [plain(i | {"__key__": ""} if isinstance(i, dict) else i) for i in items]

    dataset = wt.TFRecordDataset(paths)
    assert shown(verb(dataset)) == shown(verb(wds.compat.FluidWrapper(list(dataset))))


def test_they_keep_the_length_the_key_and_the_mask(dataset):
    assert len(dataset.rename_keys(x="id").extract_keys("x").listed(7).unlisted().batched(8)) == 10
    assert next(iter(dataset.rename_keys(x="id")))["__key__"] == "0:0"
    *_, last = dataset.batched(32, pad=True).rename_keys(x="id")
    assert last["x"][last["__mask__"]].tolist() == list(range(64, 80))
    with pytest.raises(ValueError, match="drops the mask"):
        list(dataset.batched(32, pad=True).extract_keys("id"))


def test_unlisted_refuses_a_batch_and_leaves_out_padding(dataset):
    with pytest.raises(TypeError, match="Use unbatched"):
        list(dataset.batched(4).unlisted())
    assert flat(steps(dataset.batched(32, None, pad=True).unlisted())) == list(range(80))


def test_it_closes_and_iterates_like_a_pipeline(dataset):
    with dataset as opened:
        assert np.array_equal(flat(steps(opened.iterator())), range(80))
    wds.DataPipeline(dataset).close()
    assert len(steps(dataset)) == 80
