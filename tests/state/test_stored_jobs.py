"""Jobs that an earlier release stopped finish their epoch and their pass. Never store them anew."""

import copy
import json
from collections import Counter
from functools import cache
from itertools import count, product

import pytest
from servers import HttpServer
from shards import flat
from stored_jobs import (
    CHAINS,
    ENDLESS_STEPS,
    FORMATS,
    JOBS,
    JOBS_OF_VERSION_3,
    SETS,
    Part,
    Reader,
    ids_in,
    mixed,
    run_part,
    unpacked,
    write_data,
)

import wds_tfrec as wt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def read_jobs(version):
    lines = (FORMATS / f"jobs-{version}.jsonl").read_text().splitlines()
    return {line["job"]: line for line in map(json.loads, lines)}


STORED, OF_VERSION_3 = read_jobs(2), read_jobs(3)
UNDER_WAY = [name for name in STORED if JOBS[name].parts[-1].steps]
CONTINUING = [name for name in STORED if STORED[name]["earlier"] and "for ever" not in name]
LOST = {230 + number for number in (3, 100, 101, 250)}  # the damaged records


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("jobs"))
    with HttpServer(folder) as server:
        yield server


@pytest.fixture
def run(server, monkeypatch):
    monkeypatch.chdir(server.folder)
    monkeypatch.setenv("WDS_TFREC_CACHE", str(server.folder / "cache"))
    return lambda chain, part, states: run_part(chain, part, states, server.url)


def states_of(line):
    first, *others = line["states"]
    return [first, *({**first, **changes} for changes in others)]


def delivered(line):
    """Since all items had last come equally often."""
    return sum((unpacked(line[key]) for key in ("earlier", "before") if line[key]), Counter())


@cache
def sources_of(chain):
    """The ids of each source of a chain with short epochs."""
    kinds, each = [], 3 if chain == "counted, short epochs" else 1

    def read(kind="plain", **options):
        kinds.append(kind)
        return Reader(0, 1, "")("small")

    CHAINS[chain](read)
    ids = [range(SETS[k][1] * each, (SETS[k][1] + sum(SETS[k][0])) * each) for k in kinds]
    return [set(own) - (LOST if "damaged" in kinds else set()) for own in ids]


def early_items(chain, before, now):
    """Those that have come once more while another of their source still has to catch up."""
    early = 0
    for ids in sources_of(chain):
        most = max(*(before[n] for n in ids), -(-sum(now[n] for n in ids) // len(ids)))
        early += sum(now[n] > most for n in ids)
    return early


def test_every_job_is_stored():
    assert list(STORED) == list(JOBS)
    assert list(OF_VERSION_3) == list(JOBS_OF_VERSION_3)


@pytest.mark.parametrize("name", OF_VERSION_3)
def test_a_state_of_version_3_keeps_its_meaning(name, run):
    job, line = JOBS_OF_VERSION_3[name], OF_VERSION_3[name]
    last = job.parts[-1]._replace(steps=ENDLESS_STEPS if "for ever" in job.chain else None)
    rest = run(job.chain, last, states_of(line))
    assert (rest.steps, rest.items) == (line["steps"], unpacked(line["rest"]))


@pytest.mark.parametrize("name", UNDER_WAY)
def test_on_its_own_layout_a_job_finishes_its_epoch_through_a_further_state(name, run):
    job, line = JOBS[name], STORED[name]
    last, is_endless = job.parts[-1], "for ever" in job.chain
    first = run(job.chain, last._replace(steps=min(2, min(line["steps"]) - 1)), states_of(line))
    assert len(json.dumps(first.states[0])) < len(json.dumps(line["states"][0])) + 1500
    steps = ENDLESS_STEPS - 2 if is_endless else None
    rest = run(job.chain, last._replace(steps=steps), first.states)
    assert [a + b for a, b in zip(first.steps, rest.steps, strict=True)] == line["steps"]
    items, expected = first.items + rest.items, unpacked(line["rest"])
    if job.chain in ("for ever", "weights, for ever"):  # so the new plan takes over at once
        assert items.total() == expected.total()
        assert not early_items(job.chain, delivered(line), delivered(line) + items)
    elif job.chain == "map drops, for ever":  # where none was dropped yet, repeats keep the rows
        assert (
            (items - expected).total() == (expected - items).total() <= first.repeats + rest.repeats
        )
    else:
        assert items == expected
    if not (is_endless or line["earlier"]):
        assert rest.states[0]["inherited"] is None


@pytest.mark.parametrize("name", [name for name in UNDER_WAY if JOBS[name].can_resize])
def test_on_other_layouts_a_job_gives_each_remaining_item_once(name, run):
    job, line = JOBS[name], STORED[name]
    last, states, items, steps = job.parts[-1], line["states"], Counter(), 0
    is_endless, has_quota = "for ever" in job.chain, "with_epoch" in states[0]["order"]
    before, expected = delivered(line), unpacked(line["rest"])
    if UNDER_WAY.index(name) % 2 and not last.workers:  # by way of a new state on the old layout
        step = run(job.chain, last._replace(steps=1), states[:1])
        states, before, expected, steps = step.states, before + step.items, expected - step.items, 1
    other = Part(1, 1, 2) if "unequal" in job.chain else Part(last.ranks % 3 + 1, 1)
    for part in other, Part(2, 20 if is_endless else None):
        outcome = run(job.chain, part, states[:1])
        states, items, steps = outcome.states, items + outcome.items, steps + outcome.steps[0]
    assert is_endless or not has_quota or steps == line["steps"][0]
    if is_endless or "weights" in job.chain or (has_quota and "padded" not in job.chain):
        assert not early_items(job.chain, before, before + items)
    elif "dropped tail" in job.chain:  # which is another one now
        assert max((before + items).values()) == (3 if "repeat" in job.chain else 1)
        assert items.total() > expected.total() - 2 * 64
    elif "unbatched" in job.chain:  # ranks repeat a sample, to take equal steps
        assert set(items) - set(before) == set(expected) - set(before)
        assert items.total() - len(set(items) - set(before)) <= 1
    else:
        assert items == expected


@pytest.mark.parametrize("name", [name for name in UNDER_WAY if not JOBS[name].can_resize])
def test_where_the_rest_cannot_be_named_another_layout_is_refused(name, run):
    job, line = JOBS[name], STORED[name]
    state, other = line["states"][0], Part(job.parts[-1].ranks + 1, 0)
    drops_unforeseen = job.chain.startswith(("damage", "map ")) and "stopping" not in job.chain
    if drops_unforeseen and not state["dropped"] and (state["ranks"] == 1 or "drops" in job.chain):
        assert run(job.chain, other, [state]).states[0]["inherited"]["stage"] == "from the state"
        return
    again = run(job.chain, job.parts[-1]._replace(steps=0), states_of(line)).states[0]
    for saved in state, again:
        with pytest.raises(ValueError, match=r"Can't resume from this state: .* the saved layout"):
            run(job.chain, other, [saved])


@pytest.mark.parametrize("name", CONTINUING)
def test_later_epochs_finish_the_passes_under_way(name, run):
    job, line = JOBS[name], STORED[name]
    states, items = states_of(line), delivered(line)
    if job.parts[-1].steps:
        states = run(job.chain, job.parts[-1]._replace(steps=None), states).states
        items += unpacked(line["rest"])
    sources = sources_of(job.chain)[: 2 if job.chain == "other weights" else None]  # one is paused
    owed = [(ids, max(items[n] for n in ids)) for ids in sources]
    for epoch in count():
        outcome = run(job.chain, Part(5 - epoch % 2, None), states[:1])
        stand_ins = outcome.repeats if "damage" in job.chain else 0
        assert early_items(job.chain, items, items + outcome.items) <= stand_ins
        states, items = outcome.states, items + outcome.items
        if all(items[n] >= passes for ids, passes in owed for n in ids):
            break
        assert any(sum(items[n] for n in ids) < passes * len(ids) for ids, passes in owed)


@pytest.mark.parametrize("name", [name for name in STORED if name not in UNDER_WAY])
def test_between_epochs_only_a_line_that_goes_on_is_inherited(name, run):
    job, line = JOBS[name], STORED[name]
    [state] = run(job.chain, Part(1, 0), line["states"][:1]).states
    assert (state["epoch"], state["received"]) == (line["states"][0]["epoch"], [0])
    assert bool(state["inherited"]) == bool(line["earlier"])


# What may change, or go wrong, while an old state still matters.

SHORT = "short epochs: 4 on 3 x 0, 3 on 1 x 2, 2 on 2 x 0"
SHORT_AT_END = f"{SHORT}, the rest on 3 x 0"
BLOCKS = "blocks: the rest on 2 x 0, 7 on 3 x 0"
MIX = "weights, short epochs: 4 on 3 x 0, 3 on 1 x 2, 2 on 2 x 0"
REFUSED = "Can't resume from this state: "


def loader_of(make, state, rank=0, ranks=1, **options):
    loader = wt.Loader(make(Reader(rank, ranks, "")), **options)
    loader.load_state_dict(state)
    return loader


def first_state(name):
    return copy.deepcopy(STORED[name]["states"][0])


def items_of(batches):
    return Counter(flat(list(map(ids_in, batches))))


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("name", [SHORT, SHORT_AT_END, "gzip, short epochs: 9 on 1 x 0"])
def test_one_loader_goes_through_the_old_passes_and_then_forgets_them(name):
    chain, state = JOBS[name].chain, first_state(name)
    loaders = [loader_of(CHAINS[chain], state, n, state["ranks"]) for n in range(state["ranks"])]
    items, [ids] = delivered(STORED[name]), sources_of(chain)
    while items.total() < 4 * len(ids):
        for loader in loaders:
            items += items_of(loader)
    assert max(items.values()) - min(items[n] for n in ids) <= 1
    assert loaders[0].state_dict()["inherited"] is None


@pytest.mark.usefixtures("run")
def test_another_size_of_batch_finishes_the_epoch():
    def make(read):
        return read().shuffle(1100).batched(75, pad=True)

    loaders = [loader_of(make, first_state(BLOCKS), rank, 2) for rank in range(2)]
    items = items_of(next(iter(loader)) for loader in loaders)
    items += items_of(loader_of(CHAINS["blocks"], loaders[0].state_dict()))
    assert items == unpacked(STORED[BLOCKS]["rest"])


@pytest.mark.usefixtures("run")
def test_ranks_agree_on_the_plan_though_only_some_have_dropped_a_sample():
    line = STORED["map drops, for ever: 7 on 3 x 0"]
    assert len({state["dropped"] for state in states_of(line)}) == 2
    for rank, state in enumerate(states_of(line)):
        loader = loader_of(CHAINS["map drops, for ever"], state, rank, 3)
        assert loader.state_dict()["inherited"]["stage"] == "replay"


def test_a_source_that_has_left_the_mix_comes_back_to_its_pass(run):
    name = "other sources: 5 on 2 x 0 weights, short epochs, 4 on 2 x 0"
    tiny, items = sources_of("weights")[2], delivered(STORED[name])
    assert 0 < sum(items[n] for n in tiny) < len(tiny)
    states = STORED[name]["states"]
    for chain in "other sources", "other sources", "weights, short epochs":
        outcome = run(chain, Part(1, None), states[:1])
        states, items = outcome.states, items + outcome.items
    assert max(items[n] for n in tiny) - min(items[n] for n in tiny) <= 1
    assert sum(items[n] for n in tiny) > len(tiny) / 2


def test_other_weights_go_on_along_the_same_lines(run):
    before = delivered(STORED[MIX])
    outcome = run("other weights", Part(2, None), STORED[MIX]["states"][:1])
    assert outcome.steps == STORED[MIX]["steps"]
    assert not early_items("weights", before, before + outcome.items)
    assert not set(outcome.items) & sources_of("weights")[2]


@pytest.mark.usefixtures("run")
def test_skipping_an_old_epoch_is_like_taking_its_steps():
    taking, skipping = (loader_of(CHAINS["short epochs"], first_state(SHORT), 1, 2) for _ in "ab")
    expected = [ids_in(batch) for _ in range(3) for batch in taking]
    skipping.skip(len(expected) - 3)
    assert list(map(ids_in, skipping)) == expected[-3:]


def other_buffer(read):
    return read().shuffle(700).batched(50).with_epoch(14)


@pytest.mark.usefixtures("run")
def test_another_buffer_between_epochs_starts_a_new_pass():
    with pytest.warns(UserWarning, match="starts a new pass"):
        loader = loader_of(other_buffer, first_state(SHORT_AT_END))
    items = items_of(batch for _ in range(7) for batch in loader)
    assert len(items) == items.total() == 4900


@pytest.mark.usefixtures("run")
def test_another_buffer_is_refused_once_an_old_pass_has_been_taken_up():
    state = loader_of(CHAINS["short epochs"], first_state(SHORT_AT_END)).state_dict()
    with pytest.raises(ValueError, match=f"{REFUSED}an earlier release began the pass"):
        loader_of(other_buffer, state)


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize(
    ("name", "make", "reason"),
    [
        (BLOCKS, lambda r: r("small").shuffle(1100).batched(50, pad=True), "its data"),
        (BLOCKS, lambda r: r(seed=1).shuffle(1100).batched(50, pad=True), "its seed"),
        (BLOCKS, lambda r: r().shuffle(1000).batched(50, pad=True), "its chain"),
        (BLOCKS, lambda r: r().shuffle(1100).batched(50), "its chain"),
        ("gzip: 9 on 1 x 0", CHAINS["gzip, scanned"], "the counts"),
        (
            "mix: 9 on 1 x 0",
            lambda r: mixed(r, [1, 1, 1]).shuffle(300).batched(30, pad=True),
            "a mix",
        ),
        (
            "mix in order: 9 on 1 x 0",
            lambda r: wt.mix({"gzip": r("small")}).batched(30, pad=True),
            "the source 'gzip' has other data",
        ),
        (
            "weights, late shuffle: 9 on 1 x 0",
            lambda r: mixed(r, [1, 1, 1]).map(dict).shuffle(40).batched(10).with_epoch(14),
            "it was saved with other weights",
        ),
        ("by shards, unequal: the rest on 2 x 0, 7 on 3 x 0", None, "it is rank 0's"),
    ],
)
def test_what_does_not_fit_the_job_is_refused(name, make, reason):
    state = first_state(name)
    with pytest.raises(ValueError, match=REFUSED + reason):
        loader_of(make or CHAINS[JOBS[name].chain], state, state["ranks"] - 1, state["ranks"])


def paths_in(value, path=()):
    yield path
    if isinstance(value, (dict, list)):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from paths_in(inner, (*path, key))


def changed(state, path, value):
    holder = state = copy.deepcopy(state)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return state


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize(
    "name", [SHORT, MIX, "repeat: version 1, 4 on 3 x 0, 3 on 1 x 2, 2 on 2 x 0"]
)
def test_a_state_with_any_one_wrong_field_is_refused_at_once_or_gives_a_batch(name):
    state, refused = first_state(name), 0
    loader = loader_of(CHAINS[JOBS[name].chain], state, 0, 2, num_threads=1)
    for path, value in product(list(paths_in(state))[1:], [10**9, -1, []]):
        try:
            loader.load_state_dict(changed(state, path, value))
        except ValueError as error:
            assert str(error).startswith(REFUSED), (path, value)
            refused += 1
        else:
            assert ids_in(next(iter(loader))), (path, value)
    assert refused > 100


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (BLOCKS, {"received": [35]}),
        (BLOCKS, {"ranks": 10**9}),
        (BLOCKS, {"rank": 3}),
        (BLOCKS, {"earlier": [[2, 1, 3]]}),
        (SHORT, {"received": [8]}),
        (SHORT, {"plan": None, "earlier": []}),
        ("select: 9 on 1 x 0", {"received": [118]}),
        ("blocks: version 1, 9 on 1 x 0", {"version": 1, "earlier": [[2, 1, 51]]}),
        ("blocks: version 1, 9 on 1 x 0", {"version": 1, "earlier": [[2, 1, 0]] * 201}),
    ],
)
def test_what_no_run_can_have_saved_is_refused(name, changes):
    state = first_state(name) | changes
    if state["version"] == 1:
        state["order"] = state["order"].replace(" parse", "")
    with pytest.raises(ValueError, match=REFUSED):
        loader_of(CHAINS[JOBS[name].chain], state, 0, first_state(name)["ranks"])
