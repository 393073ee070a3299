"""Reads a saved state, and decides whether it can be continued exactly."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from ..compile.recipe import Recipe
from ..dataset.schedule import Schedule, schedule_of
from ..plan.passes import STAND_IN
from ..plan.state import Start, State
from ..plan.steps import Layout, in_turn
from .content import same_content
from .form import Plan, plan_from_json
from .refusing import MOST_CONSUMERS, are_counts, must_match, other_data_cure, refuse
from .saving import VERSION, describe_data, describe_seed, describe_selection, obstacle_to_resuming

_FIELDS = {"data", "seed", "chain", "selection", "epoch", "restarts", "rank", "ranks", "batch"}
_FIELDS |= {"received", "closed_up", "keeps_len", "last", "plan", "inherited"}


def load(recipe: Recipe | None, layout: Layout, saved: Mapping[str, Any]) -> State:
    if not isinstance(saved, Mapping) or "version" not in saved:
        refuse("it is not what Loader.state_dict() returns")
    if saved["version"] in range(1, VERSION):
        return _migration().load(recipe, layout, saved)
    _check_form(saved)
    epoch, restarts, received = saved["epoch"], saved["restarts"], tuple(saved["received"])
    has_position = saved["plan"] is not None or any(received)
    same = recipe and same_content(recipe, saved.get("versions"), has_position=has_position)
    if "" not in (same or ()):
        must_match("data", saved["data"], recipe and describe_data(recipe), other_data_cure(epoch))
    must_match("seed", saved["seed"], recipe and describe_seed(recipe), other_data_cure(epoch))
    if obstacle := obstacle_to_resuming(recipe, State(received=received)):
        refuse(obstacle)
    planner = None if saved["inherited"] is None else _migration().planner_of(saved["inherited"])
    if planner and planner.stage == "replay":
        return _migration().load_replayed(recipe, layout, saved)
    fresh = State(epoch, restarts, ahead=epoch + restarts)
    if recipe is None or not has_position:
        return fresh
    plan = plan_from_json(saved["plan"])
    to_compare = {key: data for key, data in plan.start.data.items() if key not in (same or ())}
    plan = plan._replace(start=plan.start._replace(data=to_compare))
    state = State(epoch, restarts, plan.start, 0, received, planner=planner)
    if state.is_within_epoch:
        return _within_epoch(recipe, layout, saved, plan, state)
    # Any chain may follow here. It goes on along each line, and finishes the pass under way.
    state = replace(state, start=plan.start._replace(orders={}), received=())
    schedule = schedule_of(recipe, layout, state)
    if not (plan.continues and schedule.program.continues):
        return fresh
    _check_sources(schedule, state.start)
    return state


def _migration() -> Any:
    return import_module(".migration", __package__)


def _within_epoch(
    recipe: Recipe, layout: Layout, saved: Mapping[str, Any], plan: Plan, state: State
) -> State:
    was = Layout(saved["rank"] or 0, saved["ranks"], 0, len(state.received))
    old, new = (schedule_of(recipe, each, state) for each in (was, layout))
    must_match("chain", saved["chain"], old.program.describe_order())
    if plan.continues != old.program.continues:
        refuse("a mix has other epochs with weights and without. Change them as an epoch ends")
    if state.start.quota >= max(old.program.quota, 1):
        refuse("it has taken more steps than its epoch has")
    _check_sources(old, plan.start)
    mix = dict(zip((source.key for source in old.sources), old.weights, strict=True))
    is_same_mix = list(mix.items()) == list(plan.weights.items())
    before = was.ranks, was.workers, saved["batch"]
    now = layout.ranks, layout.workers, new.program.batch_sizes
    if is_same_mix and before == now:
        return _on_same_layout(new, saved)
    if obstacle := _obstacle_to_resizing(old, new, saved):
        layouts = "{} ranks x {} workers x {} rows, there are now {} x {} x {}"
        change = layouts.format(*before, *now) if is_same_mix else "other weights or sources"
        cure = f"Use the saved {'layout' if is_same_mix else 'mix'}, or a state from an epoch's end"
        refuse(f"it was saved with {change}, and {obstacle}. {cure}")
    state = replace(state, start=_after(old, plan, saved), received=())
    try:
        _ = schedule_of(recipe, layout, state).partition
    except ValueError:
        refuse(
            f"the records left in its epoch can't give {layout.ranks} ranks equal steps. Use "
            f"{was.ranks} ranks, or give them up with set_epoch({state.epoch + 1})"
        )
    return state


def _on_same_layout(schedule: Schedule, saved: Mapping[str, Any]) -> State:
    layout, state = schedule.layout, schedule.state
    is_own = saved["rank"] == layout.rank
    if not (is_own or layout.ranks == 1 or schedule.has_fixed_quotas):
        refuse(
            f"it is rank {saved['rank']}'s and this is rank {layout.rank}. Their steps are not "
            "fixed to be equal, so each rank must save and load its own state"
        )
    if is_own:
        must_match("shard_selection", saved["selection"], describe_selection(schedule.recipe))
    for worker, steps in enumerate(state.received):
        if steps and (most := schedule.steps_of(worker)) is not None and steps > most:
            refuse("it has taken more steps than its epoch has")
    last = tuple(saved["last"]) if is_own else ()
    closed_up = frozenset(saved["closed_up"])
    return replace(state, closed_up=closed_up, last=last, keeps_len=saved["keeps_len"])


def _obstacle_to_resizing(old: Schedule, new: Schedule, saved: Mapping[str, Any]) -> str:
    program, received = old.program, old.state.received
    if not old.recipe.by_records:
        return "the data is split by shards, not by records"
    if program.describe_order() != new.program.describe_order():
        return "select counts itself only on several ranks, unless .counted(path) follows it"
    if not (old.layout.ranks == 1 or old.has_fixed_quotas):
        return "the ranks' steps were not equal"
    if not program.is_seekable:
        return f"the chain ({saved['chain']}) drops, reorders or regroups samples"
    if saved["closed_up"]:
        return "samples were dropped in this epoch"
    if received != in_turn(sum(received), len(received)):
        return f"its workers did not deliver in turn ({received})"
    return ""


def _after(old: Schedule, plan: Plan, saved: Mapping[str, Any]) -> Start:
    """Where the sources stand once the saved layout has stopped."""
    start, steps, program, keys = plan.start, sum(old.state.received), old.program, [*plan.weights]
    try:
        after = old.cursors_after(saved["batch"], plan.items, plan.tail, plan.weights)
    except ValueError:
        refuse("its steps don't fit its layout")
    if after is None:
        refuse("it has taken more steps than its epoch has")
    cursors = [start.cursors[key] for key in keys]
    done = sum(new.delivered - cursor.delivered for new, cursor in zip(after, cursors, strict=True))
    each = saved["batch"] if program.quota and program.counts_rows else 1
    return start._replace(
        cursors={**start.cursors, **dict(zip(keys, after, strict=True))},
        phase=start.phase + done,
        items=start.items + done,
        quota=(start.quota + steps * each) * bool(program.quota),
        orders={},
    )


def _check_sources(schedule: Schedule, start: Start) -> None:
    """Each must be the same data, and its positions must still mean the same items."""
    program = schedule.program
    for source in schedule.sources:
        name = f"the source {source.name!r}" if program.members else "the dataset"
        if start.data.get(source.key, source.data) != source.data:
            refuse(f"{name} has other data or another seed now. A new source needs a new name")
        cursor = start.cursor(source.key)
        orders = {start.orders.get(source.key), cursor.order, *(p.order for p in cursor.pending)}
        is_changed = any(o and o.digest and o.digest != source.digest(o) for o in orders)
        if is_changed or (source.key in start.sizes and start.sizes[source.key] != source.size):
            refuse(
                f"the counts or the offsets of {name} have changed. To go on with a new pass, "
                f"load no state, and call set_epoch({schedule.state.epoch})"
            )
        size = source.size if cursor.position else 0
        passes = STAND_IN // 2 if program.continues or not program.times else program.times
        if cursor.position > size * passes or (
            bool(cursor.order) != bool(cursor.position % (size or 1))
            or any(part.start // size != (part.stop - 1) // size for part in cursor.pending)
        ):
            refuse(f"its position in {name} is one that no run can have reached")


def _check_form(saved: Mapping[str, Any]) -> None:
    if saved["version"] != VERSION:
        refuse(f"its version is {saved['version']!r}, and this release reads 1 to {VERSION}")
    if lacking := _FIELDS - set(saved):
        refuse(f"it lacks {sorted(lacking)}")
    received, last, closed_up = lists = saved["received"], saved["last"], saved["closed_up"]
    batches = saved["batch"] if isinstance(saved["batch"], list) else [saved["batch"]]
    if not (
        all(isinstance(each, (list, tuple)) for each in lists)
        and are_counts(saved["epoch"], saved["restarts"], saved["rank"] or 0, *received, *last)
        and are_counts(saved["ranks"], *batches, len(received), least=1)
        and len(last) in (0, len(received))
        and all(isinstance(label, str) for label in closed_up)
        and isinstance(saved["keeps_len"], bool)
    ):
        refuse("its epoch, ranks or steps are not whole numbers")
    if (saved["rank"] or 0) >= saved["ranks"] or saved["ranks"] * len(received) > MOST_CONSUMERS:
        refuse("its ranks are those of no job")
