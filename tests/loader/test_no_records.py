"""Empty shards make an epoch of no steps, which must not pass for training."""

import pytest
from shards import ID, steps, write_shards

import wds_tfrec as wt

READERS = {
    "samples": lambda urls: wt.TFRecordDataset(urls),
    "batches": lambda urls: wt.Loader(wt.TFRecordDataset(urls, features=ID).shuffle(5).batched(2)),
    "workers": lambda urls: wt.Loader(wt.TFRecordDataset(urls).batched(2), num_workers=2),
    "indexed": wt.IndexedDataset,
}


@pytest.mark.parametrize("name", READERS)
def test_a_dataset_with_no_records_warns(tmp_path, name):
    with pytest.warns(UserWarning, match="has no records"):
        assert steps(READERS[name](write_shards(tmp_path, (0, 0)))) == []


@pytest.mark.filterwarnings("error:::wds_tfrec")
@pytest.mark.parametrize("name", READERS)
def test_one_record_among_empty_shards_is_enough(tmp_path, name):
    assert steps(READERS[name](write_shards(tmp_path, (0, 1, 0)))) == [[0]]
