"""The states of version 2 that were stored first. Never store these anew."""

import json
from collections import Counter

import pytest
from legs import run_legs
from shards import flat, steps
from small_jobs import AFTER, CHAINS
from stored_jobs import FORMATS

STORED = json.loads((FORMATS / "states-2.json").read_text())
BEFORE = json.loads((FORMATS / "before-2.json").read_text())


@pytest.mark.parametrize("name", CHAINS)
def test_a_stored_state_goes_on_through_other_layouts(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = STORED[name]["batches"]
    batches = steps(run_legs(CHAINS[name], AFTER, STORED[name]["state"])[0])
    assert batches[:2] == expected[:2]  # the one step on the saved layout
    assert len(batches) == len(expected)
    times, due = (Counter(BEFORE[name] + flat(each)) for each in (batches, expected))
    if name in ("short epochs", "weights"):
        # Other items begin the next pass, but as many of each source.
        for source in (range(20), range(20, 60)) if name == "weights" else (range(60),):
            assert sorted(times[n] for n in source) == sorted(due[n] for n in source)
    else:
        assert times == due
