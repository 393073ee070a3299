"""What release 27148e4 saved still finishes its epoch. Never store these anew."""

import json
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest
from released_cases import CASES, summary
from shards import flat, ids, steps, through_json
from stored_jobs import FORMATS

import wds_tfrec as wt

LINES = map(json.loads, (FORMATS / "orders-1.jsonl").read_text().splitlines())
STORED = {line["case"]: line for line in LINES}
ALL_RANKS = json.loads((FORMATS / "ranks-1.json").read_text())
LATE_SHUFFLES = {"late shuffle", "draws around a shuffle", "two shuffles", "own seeds"}
LATE_SHUFFLES |= {"shuffled batches", "augmented twice"}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def beside_the_shards(monkeypatch):
    monkeypatch.chdir(FORMATS)


def states_of(name):
    """Each stored state, with the steps of its epoch that are stored before it and after it."""
    line = STORED[name]
    for at, changes in {0: {}, **line["later"]}.items():
        state = {**line["state"], **changes}
        own = [
            (n, step) for n, step in enumerate(line["steps"]) if epoch_of(step) == state["epoch"]
        ]
        yield state, [s for n, s in own if n < int(at)], [s for n, s in own if n >= int(at)]


def epoch_of(step):
    return int(step.split(":")[0])


def ids_of(step):
    return [int(number) for number in step.split(":")[-1].split("#")[0].split()]


def is_under_way(state):
    return bool(state["earlier"]) or any(state["received"])


def is_on_its_layout(state, case):
    return (state["ranks"], len(state["received"])) == (case.layout[1], case.layout[2] or 1)


def assert_same(name, batches, expected):
    """With the same draws, but for crops, which a later release has changed."""
    assert [ids(batch) for batch in batches] == [ids_of(step) for step in expected]
    if CASES[name].shards != "pictures":
        assert [summary(batch) for batch in batches] == [step.split(": ")[1] for step in expected]


def test_every_case_is_stored():
    assert list(STORED) == list(CASES)


@pytest.mark.parametrize("name", STORED)
def test_a_stored_state_finishes_its_epoch_through_a_further_state(name):
    case, loader = CASES[name], CASES[name].loader()
    is_endless = "for ever" in case.chain
    for state, before, rest in states_of(name):
        loader.load_state_dict(state)
        if is_under_way(state) and not is_on_its_layout(state, case):
            assert len(list(loader)) == len(rest)  # their items are checked over all ranks, below
        elif is_under_way(state):
            batches = list(islice(loader, len(rest) > 1))
            loader.load_state_dict(through_json(loader.state_dict()))
            batches += islice(loader, len(rest) - len(batches) if is_endless else None)
            if is_endless and case.layout[1] == 1:  # so the new plan takes over at once
                times = Counter(flat([*map(ids_of, before), *map(ids, batches)]))
                assert len(times) == 60
                assert max(times.values()) - min(times.values()) <= 1
            else:
                assert_same(name, batches, rest)
        if not (is_endless and is_under_way(state)):
            fresh = case.loader()
            fresh.set_epoch(state["epoch"] + is_under_way(state))
            assert loader.state_dict() == fresh.state_dict()


def can_resize(name):
    case, order = CASES[name], STORED[name]["state"]["order"]
    regroups = any(word in order for word in ("select", "compose", "unbatched", "max_bytes"))
    may_drop = case.options == "skipping" or case.chain in ("map skips", "map drops")
    is_even = order.startswith("records") and case.options != "unequal"
    return is_even and not (regroups or may_drop or case.chain in LATE_SHUFFLES)


@pytest.mark.parametrize("name", filter(can_resize, STORED))
def test_another_layout_gives_what_all_ranks_had_left(name):
    case = CASES[name]
    stored = [each for each in states_of(name) if is_under_way(each[0])]
    state, before, rest = stored[0 if case.earlier else len(stored) // 3]
    by_rank = [before + rest]
    if case.layout[1] > 1:
        by_rank = [own.split(",") for own in ALL_RANKS[name][state["epoch"]]]
    had = Counter(flat([ids_of(step) for own in by_rank for step in own[: len(before)]]))
    due = Counter(flat([ids_of(step) for own in by_rank for step in own[len(before) :]]))
    ranks = 2 if case.layout[1] == 1 and due.total() > 8 else 1
    items, taken = Counter(), len(rest) if "for ever" in case.chain else None
    for rank in range(ranks):
        loader = replace(case, layout=(rank, ranks, 0)).loader()
        loader.load_state_dict(state)
        items.update(flat(steps(islice(loader, taken))))
    order = state["order"]
    if "partial=False" in order:  # now another tail is dropped
        assert not items - (all_of(case) - had)
        assert items.total() > due.total() - 8
    elif "with_epoch" in order or taken:  # whose steps are for more or fewer ranks now
        missing = all_of(case) - had
        assert (items & missing).total() == min(items.total(), missing.total())
    elif "batched" not in order:  # ranks repeat a sample, to take equal steps
        assert set(items) - set(had) == set(due) - set(had)
        assert items.total() <= due.total() + 1
    else:
        assert items == due


def all_of(case):
    return Counter(flat(steps(replace(case, chain="in order", layout=(0, 1, 0)).loader())))


def is_one_unshuffled_pass(name):
    order = STORED[name]["state"]["order"]
    is_plain = not any(word in order for word in ("shuffle", "with_epoch", "repeat", "select"))
    case = CASES[name]
    return is_plain and not (case.earlier or case.layout[2] or case.chain == "map drops")


@pytest.mark.parametrize("name", filter(is_one_unshuffled_pass, STORED))
def test_an_unshuffled_pass_keeps_its_released_order(name):
    expected = [ids_of(step) for step in STORED[name]["steps"] if epoch_of(step) == 0]
    assert steps(CASES[name].loader()) == expected


@pytest.mark.parametrize("number", range(3))
def test_states_over_a_manifest(number):
    stored = json.loads((FORMATS / "states-1.json").read_text())[number]

    def rest(rank, ranks, workers):
        place = {"rank": rank, "world_size": ranks, "split_by": stored["split_by"]}
        dataset = wt.TFRecordDataset("manifest-1.json", seed=5, **place)
        loader = wt.Loader(dataset.shuffle(6).batched(3, pad=True), num_workers=workers)
        loader.load_state_dict(stored["state"])
        return steps(loader)

    expected, ranks = ALL_RANKS["states-1.json"][number], stored["ranks"]
    found = [rest(rank, ranks, stored["workers"]) for rank in range(ranks)]
    assert sorted(flat(found)) == sorted(flat(expected))
    assert list(map(len, found)) == list(map(len, expected))
    if stored["split_by"] != "shards":
        assert sorted(flat([rest(rank, 5, 0) for rank in range(5)])) == sorted(flat(expected))
