"""Random chains, held against a model of the guarantees in docs/epochs.md.

WDS_TFREC_MODEL_SEEDS=20000 runs more of them, and `-k "[123]"` one. A failure prints its chain.
"""

import math
import os
import re
from collections import Counter
from contextlib import contextmanager
from itertools import islice

import pytest
from model_jobs import Job, enter_small_shards, rows, shorten_reading
from shards import through_json

SEEDS = range(int(os.environ.get("WDS_TFREC_MODEL_SEEDS", "60")))
ENDLESS_STEPS = 15
COUNTERS = ("repeats", "padded", "dropped", "filtered", "lost")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def short_reading(monkeypatch):
    shorten_reading(monkeypatch)
    enter_small_shards(monkeypatch)


class RefusedError(Exception):
    """The job met a limit that the docs state."""


@pytest.mark.timeout(60)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_chain_keeps_the_guarantees(seed, tmp_path):
    job = Job(seed, tmp_path)
    print(job)
    try:
        check(job)
    except RefusedError as refusal:
        print("refused:", refusal)


def test_most_chains_are_run_and_not_refused(tmp_path):
    """Refusing everything would keep every guarantee."""
    refused = 0
    for seed in range(1, 40):
        job = Job(seed, tmp_path)
        try:
            with documented_refusals(job, job.layout):
                for loader in job.loaders(job.layout):
                    take(job, loader)
        except RefusedError:
            refused += 1
    assert refused <= 10


def check(job):
    with documented_refusals(job, job.layout):
        loaders, epochs = job.loaders(job.layout), []
        for _ in range(1 if job.stream.is_endless else 2):
            lengths = [length(job, loader) for loader in loaders]
            epochs.append([take(job, loader) for loader in loaders])
            check_steps(job, [len(items) for items in epochs[-1]], lengths)
            check_rows(job, [job.layout], epochs[-1], totals(loaders), len(epochs) == 1)
            check_accounts(job, epochs[-1], totals(loaders))
    check_repeatable(job, epochs)
    check_resumes(job, epochs)
    check_looks_and_skips(job, epochs)
    check_pass_left_early(job, epochs)
    check_other_layouts(job)


@contextmanager
def documented_refusals(job, layout):
    """Lets a ValueError pass only where the model gives a reason, and the message fits that."""
    stream, evens_out = job.stream, job.evens_out(layout)
    is_plainly_padded = stream.verbs[-1:] == ["batched"] and not stream.is_replayed
    is_plainly_padded &= "with_epoch" not in stream.verbs
    may_be_empty = not (stream.due and stream.is_whole)
    reasons = {
        "counts": evens_out and not (job.can_count or stream.is_fixed or stream.is_endless),
        "select keeps": evens_out
        and stream.is_filtered
        and not (job.counts_filter(layout) or stream.has_mask or stream.is_endless),
        "within the first shard": "with_epoch" in stream.verbs and not job.can_count,
        "asked to stop": job.counts_filter(layout) and "map_that_stops" in stream.verbs,
        "over 1%": job.has_fixed_steps(layout)
        and "map_to_none" in stream.verbs
        and not stream.has_mask,
        "with_epoch": evens_out and stream.is_opaque and not stream.is_endless,
        "empty batch": evens_out
        and job.can_count
        and bool({"batched", "listed"} & {*stream.verbs}),
        "pad=True|mask": stream.has_pad and not (is_plainly_padded and job.by_records),
        "empty stream|nothing": may_be_empty,
        "max_skips": may_be_empty and stream.goes_round,
    }
    try:
        yield
    except ValueError as error:
        fits = any(applies and re.search(words, str(error)) for words, applies in reasons.items())
        if not fits or getattr(error, "url", None):  # damage is never a refusal
            raise
        raise RefusedError(error) from error


def take(job, loader, steps=None):
    if steps is None and job.stream.is_endless:
        steps = ENDLESS_STEPS
    return list(islice(loader, steps))


def totals(loaders):
    stats = [loader.stats() for loader in loaders]
    return Counter({name: sum(each[name] for each in stats) for name in COUNTERS})


def length(job, loader):
    stream = job.stream
    try:
        return len(loader)
    except TypeError:
        has_counts = job.by_records or (job.can_count and "repeat" not in stream.verbs)
        is_known = (has_counts or stream.is_fixed) and not (stream.is_opaque or stream.is_endless)
        is_masked = stream.has_mask and job.evens_out(job.layout)
        is_known &= not stream.is_filtered or job.counts_filter(job.layout) or is_masked
        assert not is_known, "len: it is unknown"
        return None


def check_steps(job, steps, lengths):
    stream, evens_out = job.stream, job.evens_out(job.layout)
    if stream.is_endless:
        assert set(steps) == {ENDLESS_STEPS}, "steps: an endless chain ended"
        assert set(lengths) == {None}, "len: an endless chain has one"
        return
    if stream.is_filtered and not evens_out:
        assert set(lengths) == {None}, "len: a filter has left one"
    if evens_out:
        assert len(set(steps)) == 1, f"steps: the ranks took {steps}"
    is_exact = evens_out or not stream.may_run_short
    for taken, promised in zip(steps, lengths, strict=True):
        is_true = promised is None or taken == promised or (taken < promised and not is_exact)
        assert is_true, f"len: {lengths} for {steps} steps"
    is_planned = stream.is_fixed or evens_out or (job.layout.ranks == 1 and job.by_records)
    if is_exact and is_planned and stream.steps is not None:
        assert set(steps) == {stream.rounding(stream.steps)}, f"steps: {steps}, not {stream.steps}"


def real_ids(passes):
    return Counter(row.id for row in rows(passes) if row.is_real is not False)


def check_rows(job, layouts, passes, stats, is_first_epoch=True):
    """Exactly once, but for what the chain and the plan may repeat or leave out."""
    stream, seen = job.stream, real_ids(passes)
    marks = {row.is_real for row in rows(passes)}
    assert not (stream.has_mask and None in marks), "mask: it was lost"
    assert set(seen) <= set(stream.due), "once: a filtered or damaged record came"
    if stream.goes_round:
        return
    extra, missing = seen - stream.due, stream.due - seen
    evens_out = any(map(job.evens_out, layouts))
    if True in marks:
        assert not extra, f"mask: {dict(extra)} are copies, and marked real"
    if stream.has_mask:
        assert not stats["repeats"], f"mask: every copy is padding, yet {stats}"
    is_planned = job.by_records and stream.forms and "unbatched" not in stream.verbs
    if "with_epoch" not in stream.verbs and (not evens_out or (is_planned and not stream.may_drop)):
        assert not extra, f"once: {dict(extra)} came again for no reason"
    if "with_epoch" in stream.verbs and job.by_records and not is_first_epoch:
        extra -= stream.due  # it may span two passes; test_model_lines.py follows those
    assert extra.total() <= stats["repeats"], f"once: {dict(extra)} came again, with {stats}"
    is_padded = stream.has_mask and not (stream.drops_tail or stream.drops_unknown)
    is_padded &= not {"repeat", "with_epoch"} <= set(stream.verbs)  # which cuts, padded or not
    is_cut = not stream.is_whole or (evens_out and not job.by_records)
    if not is_cut or (is_padded and "with_epoch" not in stream.verbs[: last_batched(stream)]):
        assert not missing, f"once: {dict(missing)} never came"


def last_batched(stream):
    return max(place for place, name in enumerate(stream.verbs) if name == "batched")


def check_accounts(job, passes, stats):
    stream, layout, real = job.stream, job.layout, real_ids(passes).total()
    keeps_all_batches = stream.is_whole and not stream.goes_round
    if stream.has_mask and stream.verbs.count("batched") == 1 and keeps_all_batches:
        assert stats["padded"] == len(rows(passes)) - real, f"padded: {stats}"
    is_shared = layout.ranks > 1 or layout.workers > 1
    is_counted = "counts" in job.options or (job.by_records and is_shared)
    reads_all = not (job.damage or {"with_epoch", "map_that_stops"} & set(stream.verbs))
    if not (stream.has_accounts and (is_counted or reads_all)):
        return
    if not stream.has_mask:  # after `unbatched`, a row that is still masked is a repeat
        real = len(rows(passes))
    found = real - stats["repeats"] + stats["dropped"] + stats["filtered"] + stats["lost"]
    # What was lost while a filter was counted is in no plan, so it is no loss of this epoch.
    counted = stream.lost_when_counted if job.counts_filter(layout) else 0
    unknown = stream.records - found
    assert 0 <= unknown <= counted, f"accounts: {real} real rows of {stream.records}, with {stats}"
    if stream.is_whole and not stats["dropped"]:
        removed = {"filtered": stream.filtered + counted - unknown, "lost": stream.lost - counted}
        assert removed == {name: stats[name] for name in removed}, f"accounts: {stats}, {removed}"


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(inner) for key, inner in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, (str, bytes, int, float)):
        return value
    return [comparable(inner) for inner in value]


def check_repeatable(job, epochs):
    loaders = job.loaders(job.layout, threads=job.random.choice([1, 3]))
    for loader in loaders:
        loader.set_epoch(len(epochs) - 1)
    again = [take(job, loader) for loader in loaders]
    assert comparable(again) == comparable(epochs[-1]), "repeatable: other batches came"
    if has_many_orders(job, epochs) and len(epochs) > 1:
        assert rows(epochs[0]) != rows(epochs[1]), "repeatable: two epochs have one order"


def has_many_orders(job, epochs):
    is_long = len(real_ids(epochs[0])) >= 20 and job.layout.ranks * max(job.layout.workers, 1) < 4
    return job.stream.is_shuffled and is_long


def by_rank(epochs):
    return [[item for items in passes for item in items] for passes in zip(*epochs, strict=True)]


def check_resumes(job, epochs):
    """Stops twice, anywhere in the two epochs, and goes on in new loaders."""
    expected = by_rank(epochs)
    shares_state = job.evens_out(job.layout) and job.random.random() < 0.7
    stops = sorted(job.random.randint(0, len(expected[0])) for _ in range(2))
    seen, states = [[] for _ in expected], []
    for stop in (*stops, math.inf):
        loaders = job.loaders(job.layout)
        for rank, (loader, items) in enumerate(zip(loaders, seen, strict=True)):
            if states:
                loader.load_state_dict(states[0 if shares_state else rank])
            end = min(stop, ENDLESS_STEPS) if job.stream.is_endless else stop
            for _ in range(loader.epoch, len(epochs)):
                items += take(job, loader, None if end == math.inf else end - len(items))
                if len(items) == end:
                    break
        states = [through_json(loader.state_dict()) for loader in loaders]
    whose = "rank 0's state" if shares_state else "their own states"
    assert comparable(seen) == comparable(expected), f"resume: at {stops}, from {whose}"


def check_looks_and_skips(job, epochs):
    """One rank skips some steps, and then takes looks, which leave no trace."""
    rank = job.random.randrange(job.layout.ranks)
    loader, expected = job.loaders(job.layout)[rank], by_rank(epochs)[rank]
    if not all(passes[rank] for passes in epochs):
        return
    skipped = job.random.choice([0, job.random.randrange(len(expected))])
    if "map_to_none" in job.stream.verbs and not job.has_fixed_steps(job.layout):
        skipped *= bool(job.stream.is_replayed)  # only making the batches would show such drops
    loader.skip(skipped)
    epoch = int(skipped >= len(epochs[0][rank]))
    assert loader.epoch == epoch, f"skip: {skipped} steps led to epoch {loader.epoch}"
    rest = by_rank(epochs[: epoch + 1])[rank][skipped:]
    for _ in range(job.random.choice([0, 1, 2] if job.has_workers else [0, 1, 8])):
        look = take(job, loader, min(job.random.randint(1, 3), len(rest) - 1))
        assert comparable(look) == comparable(rest[: len(look)]), f"look: after {skipped} steps"
    taken = take(job, loader, len(rest) if job.stream.is_endless else None)
    assert comparable(taken) == comparable(rest), f"skip: {skipped} steps, and some looks"


def check_pass_left_early(job, epochs):
    """The next one is whole, in the same epoch, and can be resumed like any other."""
    shortest = min(map(len, epochs[0]))
    if shortest < 5:
        return
    loaders, stop = job.loaders(job.layout), job.random.randrange(4, shortest)
    with documented_refusals(job, job.layout):
        for loader in loaders:
            take(job, loader, stop)
        assert {loader.epoch for loader in loaders} == {0}, "left: it ended the epoch"
        lengths = [length(job, loader) for loader in loaders]
        passes = [take(job, loader) for loader in loaders]
    check_steps(job, list(map(len, passes)), lengths)
    check_rows(job, [job.layout], passes, totals(loaders), is_first_epoch=False)
    if has_many_orders(job, epochs):
        assert rows(passes) != rows(epochs[0]), "left: the next pass has the same order"
    if len(passes[0]) > 1:
        first, second = (job.loaders(job.layout)[0] for _ in range(2))
        take(job, first, stop)
        taken = take(job, first, 1)
        second.load_state_dict(through_json(first.state_dict()))
        taken += take(job, second, len(passes[0]) - 1)
        assert comparable(taken) == comparable(passes[0]), "left: the next pass resumes otherwise"


def check_other_layouts(job):
    """Changes the layout twice within the first epoch."""
    stream, layouts, passes, stats, state = job.stream, [job.layout], [], Counter(), None
    while True:
        layout = layouts[-1]
        is_last = len(layouts) == 3 or (layout.ranks > 1 and not job.evens_out(layout))
        with documented_refusals(job, layout):
            first, *others = loaders = job.loaders(layout)
            if state and not all(accepts(job, layouts, loader, state) for loader in loaders):
                return
            steps = None if is_last else job.random.randint(1, 4)
            taken = [take(job, first, steps)]
            taken += [take(job, loader, None if first.epoch else steps) for loader in others]
        print(f"then {layout} took {[len(items) for items in taken]} steps")
        if job.evens_out(layout):
            assert len(set(map(len, taken))) == 1, "layouts: the ranks' steps differ"
        passes += taken
        stats += totals(loaders)
        state = through_json(first.state_dict())
        if is_last or first.epoch:
            break
        layouts.append(another_layout(job, layout))
    check_rows(job, layouts, passes, stats)
    is_one_stretch = job.by_records and not ("with_epoch" in stream.verbs or stream.goes_round)
    if stream.drops_tail and not (stream.is_replayed or stream.may_drop) and is_one_stretch:
        missing = (stream.due - real_ids(passes)).total()
        most = sum(layout.ranks * stream.batch - 1 for layout in layouts)
        assert missing <= most, f"layouts: {missing} records are more than a tail"
    if first.epoch:
        check_next_epoch(job, another_layout(job, layout), state)


def another_layout(job, layout):
    while True:
        other = job.random_layout(job.random.choice([0, 2]) if job.has_workers else 0)
        if other != layout:
            return other


def accepts(job, layouts, loader, state):
    try:
        loader.load_state_dict(state)
    except ValueError as error:
        stream, (old, new) = job.stream, layouts[-2:]
        must_fit = job.by_records and job.is_seekable(old) and job.is_seekable(new)
        must_fit &= job.has_fixed_steps(old) or not stream.may_drop  # or else it may have closed up
        is_too_few = "records left" in str(error) and not (stream.has_pad or stream.drops_tail)
        assert is_too_few or not must_fit, f"layouts: {layouts} were refused: {error}"
        return False
    return True


def check_next_epoch(job, layout, state):
    """A state from the end of an epoch fits any layout. test_model_lines.py follows short ones."""
    with documented_refusals(job, layout):
        resumed, fresh = (job.loaders(layout)[-1] for _ in range(2))
        fresh.set_epoch(1)
        expected = take(job, fresh)
        resumed.load_state_dict(state)
        taken = take(job, resumed)
    if "with_epoch" in job.stream.verbs:  # it goes on along its line
        is_exact = job.evens_out(layout) or not (job.stream.may_run_short or job.stream.is_opaque)
        assert len(taken) == len(expected) or not is_exact, (
            "layouts: the next epoch has other steps"
        )
    else:
        assert rows(taken) == rows(expected), "layouts: the next epoch differs from a fresh one"
