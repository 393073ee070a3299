import pytest
from shards import ID, UNEVEN, flat, plain, steps, write_shards
from torch.utils.data import DataLoader, DistributedSampler

import wds_tfrec as wt


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("indexed"), UNEVEN)


def test_indices_follow_the_stream(urls):
    dataset = wt.IndexedDataset(urls)
    assert [plain(dataset[i]) for i in range(len(dataset))] == list(
        map(plain, wt.TFRecordDataset(urls))
    )
    assert dataset[-1]["__key__"] == "3:12"
    assert sum(bounds.nbytes for bounds in dataset._bounds) == 8 * (1011 + len(urls))
    for index in (1011, -1012):
        with pytest.raises(IndexError):
            dataset[index]


@pytest.mark.parametrize("method, ranks", [("fork", 3), ("spawn", 1)])
def test_with_a_distributed_sampler(urls, method, ranks):
    dataset = wt.IndexedDataset(urls, features=ID, transform=lambda s: {"id": s["id"] + 1})
    dataset[0]  # the parent has read before its workers start
    seen = []
    for rank in range(ranks):
        sampler = DistributedSampler(dataset, ranks, rank)
        seen += steps(
            DataLoader(dataset, 50, sampler=sampler, num_workers=2, multiprocessing_context=method)
        )
    assert sorted(flat(seen)) == list(range(1, 1012))


def test_crops_change_with_the_epoch(data):
    image = wt.Image(8, crop="random", return_box=True)
    dataset = wt.IndexedDataset(data / "images.tfrecord", features={"image/encoded": image})
    first, again = plain(dataset[0]), plain(dataset[0])
    dataset.set_epoch(1)
    assert first == again != plain(dataset[0])


def test_compressed_and_damaged_shards_are_loud(data):
    with pytest.raises(wt.DataError, match="gzip-plain-name.*Decompress"):
        wt.IndexedDataset(data / "gzip-plain-name.tfrecord")
    with pytest.raises(wt.DataError, match="record 1"):
        wt.IndexedDataset(data / "bad" / "cut-in-payload.tfrecord")
    with pytest.raises(wt.DataError, match="record 1, byte offset 77"):
        wt.IndexedDataset(data / "bad" / "flipped-payload.tfrecord")[1]
