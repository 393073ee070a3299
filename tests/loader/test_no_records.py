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


@pytest.mark.parametrize("is_mix", [False, True])
def test_a_counted_verb_that_leaves_nothing_is_named(tmp_path, is_mix):
    with wt.TFRecordWriter(tmp_path / "a") as writer:
        for _ in range(5):
            writer.write({"x": []})
    data = wt.TFRecordDataset(tmp_path / "a", features={"x": wt.Feature("int64", -1)})
    for chain, reason in (
        (data.pack({"x": 8}), r"pack left nothing of 5 records \(empty_documents: 5\)"),
        (data.select(lambda sample: False).counted(tmp_path / "c"), r"select left nothing of 5 r"),
    ):
        with pytest.warns(UserWarning, match=reason):
            assert list(wt.Loader((wt.mix([chain, chain]) if is_mix else chain).batched(2))) == []
