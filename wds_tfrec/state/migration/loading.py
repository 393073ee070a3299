"""Decides whether an old state can be continued exactly, and how."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...compile.compiler import compile_recipe
from ...compile.recipe import Recipe
from ...dataset.mixing import IN_SOURCE
from ...plan.state import Start, State
from ...plan.steps import Layout, ceil_div, in_turn
from ...stages.tally import is_strict
from ..refusing import must_match, other_data_cure, refuse
from ..saving import describe_data, describe_seed, describe_selection, obstacle_to_resuming
from .fields import StoredPlan, read
from .plan import OldPlan
from .planner import Planner, planner_of
from .sources import OldSource

_CHANGED = "the counts, the offsets or the shuffle of {} have changed"


def load(recipe: Recipe | None, layout: Layout, fields: Mapping[str, Any]) -> State:
    """A state of version 1 or 2."""
    return _load(recipe, layout, fields, frozenset())


def load_replayed(recipe: Recipe | None, layout: Layout, saved: Mapping[str, Any]) -> State:
    """A new state from within a replayed epoch, which is the old one with more steps taken."""
    fields = planner_of(saved["inherited"]).fields
    if (saved["epoch"], saved["ranks"]) != (fields["epoch"], fields["ranks"]):
        refuse("it is not from the epoch and the layout that it has inherited")
    progress = {key: saved[key] for key in ("received", "rank", "last", "selection")}
    fields = {**fields, **progress, "last_rank": saved["rank"]}
    state = _load(recipe, layout, fields, frozenset(saved["closed_up"]))
    return replace(state, keeps_len=saved["keeps_len"] and any(state.received))


def _load(
    recipe: Recipe | None, layout: Layout, fields: Mapping[str, Any], closed_up: frozenset[str]
) -> State:
    saved, fields = read(fields), copy.deepcopy(dict(fields))
    cure = other_data_cure(saved.epoch)
    must_match("data", fields["data"], recipe and describe_data(recipe), cure)
    must_match("seed", fields["seed"], recipe and describe_seed(recipe), cure)
    if not saved.is_within_epoch:
        fresh = State(saved.epoch, ahead=saved.epoch)
        if not (recipe and saved.plan):
            return fresh
        return _between_epochs(OldPlan(recipe, saved), saved.plan, fields) or fresh
    if obstacle := obstacle_to_resuming(recipe, State(received=(1,))):
        refuse(obstacle)
    assert recipe is not None
    planner = Planner("replay", fields)
    old = planner.old_plan(recipe)
    _check_chain(old, fields)
    is_same_mix = not saved.plan or old.is_same_mix
    if saved.plan and not (old.has_sound_leg and (is_same_mix or recipe.members)):
        refuse("its plan is not one of this chain")
    state = State(saved.epoch, received=saved.received, planner=planner)
    if saved.earlier:
        start = Start(items=old.delivered, quota=old.quota_of(saved.earlier_steps))
        state = replace(state, start=start)
    _check_steps(old, state, fields["rank"] or 0)

    program = compile_recipe(recipe)
    before = saved.ranks, len(saved.received), old.chain.batch
    now = layout.ranks, layout.workers, program.batch
    obstacle = _obstacle_to_new_plan(old, bool(saved.dropped or closed_up))
    if is_same_mix and before == now:
        # Each rank decides from its own state, which does not tell what a `map` dropped on others.
        may_differ = saved.ranks > 1 and program.runs_user_code
        if obstacle or may_differ or not old.chain.is_endless:
            return _replayed(old, fields, layout, replace(state, closed_up=closed_up))
    elif obstacle:
        layouts = "{} ranks x {} workers x {} rows, there are now {} x {} x {}"
        change = layouts.format(*before, *now) if is_same_mix else "other weights or sources"
        cure = f"Use the saved {'layout' if is_same_mix else 'mix'}, or a state from an epoch's end"
        refuse(f"it was saved with {change}, and {obstacle}. {cure}")
    return _taken_over(old, fields, layout)


def _between_epochs(old: OldPlan, plan: StoredPlan, fields: dict[str, Any]) -> State | None:
    """Any chain may follow here. It goes on along each line that is still the same."""
    goes_on = plan.continues and old.continues and compile_recipe(old.recipe).continues
    changed = _changed_sources(old) if goes_on or old.recipe.members else []
    if not goes_on:
        return None
    for source in changed:
        warnings.warn(
            f"Since this state was saved, {_CHANGED.format(source.title)}. So it starts a new "
            "pass, without the rest of the last.",
            stacklevel=2,
        )
        place = plan.places[source.key]
        start = ceil_div(place.done, place.size or 1) * source.size
        new = [source.data, source.line, source.size, start, start, []]
        fields["plan"]["places"][source.key] = new
    planner = Planner("from the state", fields)
    return State(old.state.epoch, start=Start(phase=plan.leg.phase), planner=planner)


def _check_chain(old: OldPlan, fields: Mapping[str, Any]) -> None:
    saved, (first, *_) = old.state, old.sources
    must_match("chain", saved.order, old.chain.describe(saved.version))
    if fields.get("counts") != old.order_depends_on:
        refuse(_CHANGED.format("the dataset"))
    if saved.earlier and not (old.chain.by_records and old.chain.keeps_order):
        refuse("it has earlier layouts, which this chain can't have had")
    if saved.plan:
        if saved.plan.continues != old.continues:
            refuse("a mix has other epochs with weights and without. Change them as an epoch ends")
        for source in _changed_sources(old):
            refuse(_CHANGED.format(source.title))
    elif old.continues or old.recipe.members:
        refuse("it has no plan, which this chain needs")
    elif not saved.is_from_version_1:
        line = first.line if first.items or first.blocks else None
        if fields["plan"] != line:
            refuse(_CHANGED.format("the dataset"))


def _changed_sources(old: OldPlan) -> list[OldSource]:
    """Those in another order. It refuses other data under a known name."""
    known = [(s, old.places[s.key]) for s in old.sources if s.key in old.places]
    for source, place in known:
        source.check_data(place)
    return [s for s, place in known if (place.line, place.size) != (s.line, s.size)]


def _check_steps(old: OldPlan, state: State, rank: int) -> None:
    saved = old.state
    if old.chain.epoch and state.start.quota >= old.chain.epoch.quota:
        refuse("it has taken more steps than its epoch has")
    try:
        replay = state.planner(old.recipe, Layout(rank, saved.ranks, 0, len(saved.received)), state)
        _ = replay.is_equal_by_counts and replay.partition
    except ValueError:
        refuse("its steps don't fit its layout")
    for worker, steps in enumerate(saved.received):
        if steps and (most := replay.steps_of(worker)) is not None and steps > most:
            refuse("it has taken more steps than its epoch has")


def _obstacle_to_new_plan(old: OldPlan, has_dropped: bool) -> str:
    """Why the items that remain can't be named."""
    saved, program = old.state, compile_recipe(old.recipe)
    if not old.chain.by_records:
        return "the data is split by shards, not by records"
    if not (saved.ranks == 1 or old.has_fixed_quotas):
        return "the ranks' steps were not equal"
    if not (old.chain.keeps_order and program.is_seekable):
        return f"the chain ({saved.order}) drops, reorders or regroups samples"
    if old.continues and not program.continues:
        return "its chain now has epochs of whole passes"
    if any(source.is_limited_in_bytes for source in old.sources):
        return "the shuffle buffer is limited in bytes"
    if old.chain.may_drop and saved.ranks > 1:
        return "a handler may have dropped samples on other ranks"
    if has_dropped:
        return "samples were dropped in this epoch"
    if saved.received != in_turn(sum(saved.received), len(saved.received)):
        return f"its workers did not deliver in turn ({saved.received})"
    return ""


def _replayed(old: OldPlan, fields: Mapping[str, Any], layout: Layout, state: State) -> State:
    is_own = fields["rank"] == layout.rank
    if not (is_own or layout.ranks == 1 or old.has_fixed_quotas):
        refuse(
            f"it is rank {fields['rank']}'s and this is rank {layout.rank}. Their steps are not "
            "fixed to be equal, so each rank must save and load its own state"
        )
    if is_own:
        must_match("shard_selection", fields["selection"], describe_selection(old.recipe))
    if old.state.dropped and not (fields["map_dropped"] or old.chain.may_drop):
        refuse("a handler had skipped records, and this chain has no such handler")
    may_have_dropped = old.chain.may_drop and (old.state.dropped or layout.ranks > 1)
    stages = _stages_that_drop(old.recipe, may_have_dropped, bool(fields["map_dropped"]))
    has_own_last = fields.get("last_rank", fields["rank"]) == layout.rank
    last = tuple(fields["last"]) if has_own_last else ()
    return replace(state, closed_up=state.closed_up | stages, last=last)


def _stages_that_drop(recipe: Recipe, by_design: bool, by_map: bool) -> set[str]:
    """The labels of all that may have closed up, which a resume can't seek through."""
    labels = {
        step.label
        for step in compile_recipe(recipe).steps
        if (by_design and step.verb.traits.drops) or (by_map and step.verb.traits.runs_user_code)
    }
    if recipe.members and (by_design or by_map):
        return labels | {IN_SOURCE}
    return labels | ({"read", "parse"} if by_design and not is_strict(recipe.handler) else set())


def _taken_over(old: OldPlan, fields: dict[str, Any], layout: Layout) -> State:
    """The new plan deals out what remains, as it does after any resize."""
    saved, places = old.state, old.places_after(old.state.received)
    done = sum(place.done - old.places[name].done for name, place in places.items())
    quota = old.quota_of(saved.earlier_steps + sum(saved.received))
    start = Start(phase=old.leg.phase + done, items=old.delivered + done, quota=quota)
    state = State(saved.epoch, start=start, planner=Planner("from the state", fields))
    schedule = state.planner(old.recipe, layout, state)
    try:
        _ = schedule.partition
    except ValueError:
        refuse(
            f"the records left in its epoch can't give {layout.ranks} ranks equal steps. Use "
            f"{saved.ranks} ranks, or give them up with set_epoch({saved.epoch + 1})"
        )
    return state
