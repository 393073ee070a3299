"""A lone consumer reads without counts, and its state must still know what it has lost."""

from itertools import islice
from pathlib import Path

import pytest
import webdataset as wds
from shards import ID, flat, steps, through_json, write_shards

import wds_tfrec as wt


@pytest.mark.parametrize("stop", [1, 2, 3, 30])
def test_a_resume_within_a_damaged_shard_repeats_nothing(tmp_path, stop):
    [path] = write_shards(tmp_path, [40])
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 40 * 3 // 2] ^= 1  # in record 1
    Path(path).write_bytes(content)
    first, second = (
        wt.Loader(wt.TFRecordDataset(path, features=ID, handler=wds.ignore_and_continue))
        for _ in range(2)
    )
    taken = steps(islice(first, stop))
    second.load_state_dict(through_json(first.state_dict()))
    assert flat(taken + steps(second)) == [0, *range(2, 40)]
