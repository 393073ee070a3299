"""`list(MpDeviceLoader(...))` asks for `len`, which counts the shards while a thread reads them."""

from shards import ID, flat, steps, write_shards

import wds_tfrec as wt


def test_counts_that_arrive_within_a_pass_do_not_end_it(tmp_path):
    batches = wt.TFRecordDataset(write_shards(tmp_path / "d", (30, 7)), features=ID).batched(8)
    arriving = iter(batches)
    first = next(arriving)
    assert len(batches) == 5
    assert flat(steps([first, *arriving])) == list(range(37))
