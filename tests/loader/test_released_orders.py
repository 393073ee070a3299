"""What release 27148e4 delivered and saved still means the same. Never store these anew."""

import json
from pathlib import Path

import pytest
from batch_paths import OneByOne
from released_cases import CASES
from shards import ids

import wds_tfrec as wt

FORMATS = Path(__file__).parent.parent / "data" / "formats"
LINES = map(json.loads, (FORMATS / "orders-1.jsonl").read_text().splitlines())
STORED = {line["case"]: line for line in LINES}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def beside_the_shards(monkeypatch):
    monkeypatch.chdir(FORMATS)


def continued(case, loader, state, expected):
    """Checks the steps that follow a state, and returns the states before each."""
    if state:
        loader.load_state_dict(state)
    steps, states = case.run(loader, len(expected) if "for ever" in case.chain else None)
    assert steps == expected, f"from {state}"
    return states


def needs_no_state(name):
    """Only the default order of a shuffled chain may differ in a new run."""
    is_shuffled = "shuffle" in STORED[name]["state"]["order"].replace("shard_shuffle", "")
    return not CASES[name].earlier and (not is_shuffled or "lanes" in CASES[name].options)


def test_every_case_is_stored():
    assert list(STORED) == list(CASES)


@pytest.mark.parametrize("name", [name for name in STORED if needs_no_state(name)])
def test_unshuffled_chains_and_an_explicit_interleave_keep_their_order(name):
    case = CASES[name]
    continued(case, case.loader(), None, STORED[name]["steps"])


@pytest.mark.parametrize("name", STORED)
def test_stored_states_continue_in_the_released_order(name):
    case, first, steps = CASES[name], STORED[name]["state"], STORED[name]["steps"]
    loader = case.loader()
    saved_now = {0: continued(case, loader, first, steps)[0]}
    for step, changes in STORED[name]["later"].items():
        start = int(step)
        states = continued(case, loader, {**first, **changes}, steps[start:])
        saved_now.update(enumerate(states[1:], start + 1))

    # A new loader, which has only the new state to tell it of the old order.
    loader = case.loader(OneByOne())
    second_epoch = sum(step.startswith("0:") for step in steps)
    for start in sorted({0, 2, second_epoch, len(steps) - 1} & set(saved_now), reverse=True):
        continued(case, loader, saved_now[start], steps[start:])


def test_states_over_a_manifest_continue_as_they_always_have():
    stored = json.loads((FORMATS / "states-1.json").read_text())
    assert len(stored) >= 3
    for case in stored:
        options = {"rank": case["rank"], "world_size": case["ranks"], "split_by": case["split_by"]}
        dataset = wt.TFRecordDataset(FORMATS / "manifest-1.json", seed=5, **options)
        loader = wt.Loader(dataset.shuffle(6).batched(3, pad=True), num_workers=case["workers"])
        loader.load_state_dict(case["state"])
        assert [[ids(batch) for batch in loader] for _ in range(2)] == case["rest"]
