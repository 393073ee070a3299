"""A bucketed epoch on real torch_xla, with CPU devices."""

import json

import pytest
from bucket_data import LIMITS, log_normal, values, write_lengths
from processes import HELPERS, XLA, need_xla, python


@pytest.mark.parametrize("devices", [1, 4])
def test_an_epoch_compiles_one_program_for_each_bucket(tmp_path, devices):
    need_xla()
    lengths = log_normal(1001)
    job = HELPERS / "jobs" / "xla_buckets.py", write_lengths(tmp_path, lengths)
    cores = json.loads(python(*job, **XLA | {"CPU_NUM_DEVICES": str(devices)}).stdout)
    assert [core["widths"] for core in cores] == [cores[0]["widths"]] * devices
    assert set(cores[0]["widths"]) == set(LIMITS)
    assert sum(core["total"] for core in cores) == sum(sum(values(*r)) for r in enumerate(lengths))
    assert cores[0]["compiled"] == len(LIMITS)
