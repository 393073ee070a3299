"""States of version 2 keep their meaning: each goes on with the batches that are stored beside it.

Run this file with Python to store a new case. Those that are there are never written again.
"""

import json
from pathlib import Path

import pytest
from legs import run_legs
from shards import ID, steps

import wds_tfrec as wt

STORED = Path(__file__).parents[1] / "data" / "formats" / "states-2.json"


def records(kind="plain", **place):
    return wt.TFRecordDataset(f"{STORED.parent}/{kind}/part-*", features=ID, **place)


def thrice(sample):
    return [{"id": 3 * sample["id"] + part} for part in range(3)]


def mixed(weights, **place):
    sources = {"first": records(**place).slice(20), "rest": records("gzip", **place).slice(20, 99)}
    return wt.mix(sources, weights).shuffle(30).batched(3)


CHAINS = {
    "blocks": lambda **place: records(**place).shuffle(20).batched(3, pad=True),
    "lanes": lambda **place: records("gzip", **place).shuffle(20).batched(3, pad=True),
    "bytes": lambda **place: records(**place).shuffle(50, max_bytes=400).batched(3, pad=True),
    "short epochs": lambda **place: records(**place).shuffle(20).batched(3).with_epoch(6),
    "repeat": lambda **place: records(**place).shuffle(20).repeat(2).batched(3, pad=True),
    "fold": lambda **place: records(**place).fold(1, of=4)[0].shuffle(9).batched(2, pad=True),
    "items": lambda **place: (
        records(**place).flat_map(thrice).counted("counts").shuffle(20).batched(7, pad=True)
    ),
    "mix": lambda **place: mixed(None, **place),
    "weights": lambda **place: mixed([3, 1], **place).with_epoch(6),
}
BEFORE, AFTER = [(3, 2), (2, 2)], [(2, 1), (1, None), (2, None)]


@pytest.mark.parametrize("name", CHAINS)
def test_a_stored_state_goes_on_with_the_stored_batches(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = json.loads(STORED.read_text())[name]
    assert stored["state"]["version"] == 2
    assert steps(run_legs(CHAINS[name], AFTER, stored["state"])[0]) == stored["batches"]


if __name__ == "__main__":
    cases = json.loads(STORED.read_text()) if STORED.exists() else {}
    for name in [name for name in CHAINS if name not in cases]:
        _, state = run_legs(CHAINS[name], BEFORE)
        cases[name] = {"state": state, "batches": steps(run_legs(CHAINS[name], AFTER, state)[0])}
    Path("counts").unlink(missing_ok=True)
    lines = [f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items()]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
