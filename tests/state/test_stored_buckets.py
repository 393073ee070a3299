"""The stored counts and states of bucketed jobs."""

import json
import shutil

import pytest
from legs import run_legs
from shards import flat, steps
from store_buckets import AFTER, CHAINS, COUNTS, STATES, length_of
from stored_jobs import FORMATS

STORED = json.loads((FORMATS / STATES).read_text())


@pytest.mark.parametrize("name", CHAINS)
def test_a_stored_job_goes_on_through_other_layouts(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FORMATS / COUNTS, tmp_path)
    monkeypatch.setattr("wds_tfrec.dataset.counting.count_shard", None)  # the file must serve
    after = steps(run_legs(CHAINS[name], AFTER, STORED[name]["state"])[0])
    assert after == STORED[name]["after"]
    if name == "one pass":
        kept = [number for number in range(60) if length_of({"id": number}) <= 9]
        assert sorted(flat(STORED[name]["before"] + after)) == kept
