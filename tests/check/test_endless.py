"""The check ends on a loader that does not."""

import itertools

import pytest
import webdataset as wds
from shards import ID, write_shards
from torch.utils.data import DataLoader, IterableDataset

import wds_tfrec as wt


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("endless"), [25, 15])


def records(urls, **options):
    return wt.TFRecordDataset(urls, features=ID, **options)


@pytest.mark.parametrize(
    ("loader", "steps"),
    [
        (lambda d: d.repeat(), 40),
        (lambda d: d.repeat().with_length(7), None),
        (lambda d: wt.Loader(d.shuffle(9).repeat().map(dict).batched(8)), 5),
        (lambda d: wt.Loader(d.batched(8).repeat(), num_workers=2), 5),
        (lambda d: wt.Loader(d.repeat(), batch_size=4), 10),
        (lambda d: DataLoader(d.repeat(), batch_size=4), 10),
        (lambda d: wt.mix([d.slice(30), d.slice(30, 40)]).repeat().batched(4), 10),
    ],
)
def test_an_endless_chain_is_checked_for_one_pass(urls, loader, steps):
    report = wt.check_uniqueness(loader(records(urls)))
    assert (report.ok, report.unique, report.later_passes) == (True, 40, 0)
    assert report.steps_per_rank == [steps or 40] and report.missing is None


def test_the_items_of_a_counted_chain_make_its_pass(urls, tmp_path):
    items = records(urls).flat_map(lambda sample: [sample] * 3).counted(tmp_path / "counts")
    assert wt.check_uniqueness(items.repeat().batched(6)).unique == 120


def test_duplicates_within_that_pass_are_found(urls):
    assert wt.check_uniqueness(records([*urls, urls[1]]).repeat().batched(5)).duplicates == 15


def test_a_pass_of_unknown_length_needs_num_iters(urls):
    for dataset in records(f"pipe:cat {urls[0]}"), records(urls).select(lambda _: True):
        with pytest.raises(ValueError, match="repeats for ever.*num_iters"):
            wt.check_uniqueness(dataset.repeat())
        assert wt.check_uniqueness(dataset.repeat(), num_iters=20).unique == 20


@pytest.mark.parametrize(
    ("loader", "id_fn"),
    [
        (lambda d: itertools.cycle(d.batched(8)), None),
        (lambda d: wds.DataPipeline(d).repeat(), None),
        (lambda d: d.compose(itertools.cycle), None),
        (lambda d: DataLoader(d.repeat(), batch_size=8), lambda batch: batch["id"]),
    ],
)
def test_any_other_loader_is_stopped_once_it_goes_round_and_round(urls, loader, id_fn):
    report = wt.check_uniqueness(loader(records(urls)), id_fn=id_fn)
    assert (report.ok, report.unique, report.stopped_early) == (False, 40, True)
    assert "Stopped early" in str(report)


class Unsplit(IterableDataset):
    def __iter__(self):
        return iter(range(600))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_that_all_read_the_same_data_are_counted_to_the_end():
    report = wt.check_uniqueness(DataLoader(Unsplit(), 50, num_workers=3), id_fn=lambda ids: ids)
    assert (report.duplicates, report.stopped_early) == (1200, False)
