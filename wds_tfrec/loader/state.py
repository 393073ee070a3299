"""Writes a position as a saved state, and decides whether one can be continued exactly."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from ..dataset.compiler import compile_recipe
from ..dataset.recipe import Recipe
from ..dataset.schedule import Schedule
from ..dataset.stock import Stock
from ..plan.legs import Leg, Place, Trail
from ..plan.position import EarlierLayout, Position
from ..plan.seeds import derive
from ..plan.steps import Layout, ceil_div, dealt
from .trails import leg_from_json, leg_to_json, trail_from_json, trail_to_json

VERSION = 2
_FIELDS = {"data", "seed", "order", "selection", "epoch", "rank", "ranks", "received", "earlier"}
_FIELDS |= {"dropped", "map_dropped", "last"}
_NEWER_FIELDS = {"released_order", "last_rank", "counts", "plan"}
MAX_EARLIER_LAYOUTS = 200  # each one is planned again on a resume, recursively
_CHANGED = "the counts, the offsets or the shuffle of {} have changed"
_NEW_PASS = "Since this state was saved, {}. So it starts a new pass, without the rest of the last."


def obstacle_to_resuming(recipe: Recipe | None, position: Position) -> str:
    if not any(position.received):
        return ""
    if recipe is None:
        return "only a TFRecordDataset can be continued within an epoch"
    return compile_recipe(recipe).obstacle_to_resuming


def save(recipe: Recipe | None, layout: Layout, position: Position) -> dict[str, Any]:
    """`recipe` is None for a dataset that is not ours."""
    schedule = recipe and Schedule(recipe, layout, position)
    program = schedule and schedule.program
    replay_may_differ = program and (
        program.may_drop or position.dropped or (program.reorders and program.runs_user_code)
    )
    is_portable = (
        schedule
        and schedule.has_fixed_quotas
        and not (schedule.program.may_drop or position.dropped or schedule.recipe.has_hook)
    )
    return {
        "version": VERSION,
        "data": recipe and _describe_data(recipe),
        "seed": recipe and _describe_seed(recipe),
        "order": program and program.describe_order(VERSION),
        "released_order": position.is_released_order,
        "epoch": position.epoch,
        "rank": None if is_portable else layout.rank,
        "ranks": layout.ranks,
        "received": list(position.received or [0] * layout.workers),
        "earlier": [list(part) for part in position.earlier],
        "dropped": position.may_have_dropped,
        "map_dropped": position.map_dropped,
        "last": list(position.last) if replay_may_differ else [],
        "last_rank": layout.rank if replay_may_differ else None,
        "selection": recipe and _describe_selection(recipe),
        "counts": schedule and schedule.order_depends_on,
        "plan": schedule and _describe_plan(schedule),
    }


def passes_reached(recipe: Recipe, layout: Layout, position: Position) -> list[float | None]:
    """How far all ranks together have got through each source of a mix, if the steps tell."""
    schedule = Schedule(recipe, layout, position)
    if not schedule.program.takes_whole_batches:
        return [None] * len(recipe.members)
    trail, names = schedule.trail, [stock.key for stock in schedule.stocks]
    if schedule.leg and any(position.received):
        trail = trail.after(schedule.leg._replace(received=position.received), names)
    return [trail.places[name].done / (trail.places[name].size or 1) for name in names]


def load(
    recipe: Recipe | None, layout: Layout, state: Mapping[str, Any], warn: Callable[[str], None]
) -> Position:
    _check_form(state)
    _must_match("data", state["data"], recipe and _describe_data(recipe))
    _must_match("seed", state["seed"], recipe and _describe_seed(recipe))
    start = Position(state["epoch"], bool(state.get("released_order", True)))
    received = tuple(state["received"])
    earlier = tuple(EarlierLayout(*part) for part in state["earlier"])
    plan = _read_plan(state["plan"]) if isinstance(state.get("plan"), Mapping) else None
    if not (earlier or any(received)):
        if recipe is None or plan is None:
            return start
        return _at_start_of_epoch(Schedule(recipe, layout, start), plan.trail, warn)
    if obstacle := obstacle_to_resuming(recipe, replace(start, received=(1,))):
        _refuse(obstacle)
    assert recipe is not None
    saved = Layout(state["rank"] or 0, state["ranks"], 0, len(received))
    program = compile_recipe(recipe, start.is_released_order)
    _must_match("chain", state["order"], program.describe_order(state["version"]))
    if plan:
        start = replace(start, earlier=earlier, trail=plan.trail)
    else:
        for ranks, workers, steps in earlier:  # version 1 says no more of them than this
            leg = _plan_of(Schedule(recipe, Layout(0, ranks, 0, workers), start))
            start = _after(leg, start, _in_turn(steps, workers))
    old = Schedule(recipe, saved, start)
    if state.get("counts") != old.order_depends_on:
        _refuse(_CHANGED.format("the dataset"))
    if plan:
        if plan.trail.continues != old.continues:
            _refuse("a mix has other epochs with weights and without. Change them as an epoch ends")
        _check_sources(old, plan.trail, _refuse)
    elif not start.is_released_order:
        under_way = Schedule(recipe, saved, replace(start, received=received))
        if state["plan"] != _describe_plan(under_way):
            _refuse(_CHANGED.format("the dataset"))
    is_same_mix = not (plan and recipe.members) or _plan_of(old)[1:] == plan[1:]

    is_fixed = saved.ranks == 1 or old.has_fixed_quotas
    if is_same_mix and (saved.ranks, saved.workers) == (layout.ranks, layout.workers):
        is_own = state["rank"] == layout.rank
        if not (is_own or is_fixed):
            _refuse(
                f"it is rank {saved.rank}'s and this is rank {layout.rank}. Their steps are not "
                "fixed to be equal, so each rank must save and load its own state"
            )
        if is_own:
            _must_match("shard_selection", state["selection"], _describe_selection(recipe))
        if state["dropped"] and not (state["map_dropped"] or program.may_drop):
            _refuse("a handler had skipped records, and this chain has no such handler")
        return replace(
            start,
            received=received,
            dropped=state["dropped"],
            map_dropped=state["map_dropped"],
            is_own=is_own or not program.may_drop,
            last=tuple(state["last"])
            if state.get("last_rank", state["rank"]) == layout.rank
            else (),
        )

    if obstacle := _obstacle_to_another_layout(old, state, is_fixed):
        change = "other weights or sources"
        if is_same_mix:
            change = (
                f"{saved.ranks} ranks x {saved.workers} workers, there are now {layout.ranks} x "
                f"{layout.workers}"
            )
        _refuse(
            f"it was saved with {change}, and {obstacle}. Use the saved "
            f"{'layout' if is_same_mix else 'mix'}, or a state from the end of an epoch"
        )
    if received != _in_turn(sum(received), saved.workers):
        _refuse(f"its workers did not deliver in turn ({received}), so it needs the saved layout")
    position = _after(plan or _plan_of(old), start, received)
    new = Schedule(recipe, layout, position)
    left = new.stretch
    try:
        _ = new.partition
    except ValueError:
        _refuse(
            f"the {left} records left in its epoch can't give {layout.ranks} ranks equal steps. "
            f"Use {saved.ranks} ranks, or give them up with set_epoch({start.epoch + 1})"
        )
    return position


class _Plan(NamedTuple):
    """The leg that was under way, in full, since the next run may have other weights or sources."""

    trail: Trail
    leg: Leg
    names: list[str]


def _plan_of(schedule: Schedule) -> _Plan:
    if not schedule.is_counted:
        schedule = Schedule(schedule.recipe, schedule.layout, schedule.position, must_count=True)
    assert schedule.leg
    return _Plan(schedule.trail, schedule.leg, [stock.key for stock in schedule.stocks])


def _describe_plan(schedule: Schedule) -> dict[str, Any] | str | None:
    """No more than the other fields leave open, so that saving a state starts no count."""
    position, (first, *_) = schedule.position, schedule.stocks
    if not (schedule.continues or schedule.recipe.members or position.earlier):
        return first.line if any(position.received) and (first.items or first.blocks) else None
    trail, leg, names = _plan_of(schedule)
    return {"leg": leg_to_json(leg), "sources": names, **trail_to_json(trail)}


def _read_plan(plan: Any) -> _Plan:
    try:
        found = _Plan(trail_from_json(plan), leg_from_json(plan["leg"]), list(plan["sources"]))
        if len(found.names) != len(found.leg.weights) or set(found.names) - set(found.trail.places):
            raise ValueError("its sources don't fit its weights")
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        _refuse(f"its plan is damaged ({type(error).__name__}: {error})")
    return found


def _in_turn(steps: int, workers: int) -> tuple[int, ...]:
    return tuple(dealt(steps, worker, workers) for worker in range(workers))


def _after(plan: _Plan, start: Position, received: tuple[int, ...]) -> Position:
    """Where a job stands once this leg has ended early."""
    cut = plan.leg.partition
    earlier = (*start.earlier, EarlierLayout(cut.ranks, cut.workers, sum(received)))
    trail = plan.trail.after(plan.leg._replace(received=received), plan.names)
    return replace(start, earlier=earlier, trail=trail)


def _at_start_of_epoch(fresh: Schedule, trail: Trail, warn: Callable[[str], None]) -> Position:
    """Any chain may follow here. It goes on along each line that is still the same."""
    position = replace(fresh.position, trail=trail if trail.continues else None)
    schedule = Schedule(fresh.recipe, fresh.layout, position)
    if not (trail.continues and schedule.continues):
        if fresh.recipe.members:
            _check_sources(fresh, trail, lambda change: None)
        return fresh.position
    places = dict(trail.places)
    for stock in _check_sources(schedule, trail, lambda change: warn(_NEW_PASS.format(change))):
        old = places[stock.key]
        start = ceil_div(old.done, old.size or 1) * stock.size
        places[stock.key] = Place(stock.data, stock.line, stock.size, done=start, start=start)
    return replace(position, trail=trail._replace(places=places))


def _check_sources(schedule: Schedule, trail: Trail, report: Callable[[str], None]) -> list[Stock]:
    """Refuses other data under a known name. Reports and returns the sources in another order."""
    changed = []
    for stock in schedule.stocks:
        name = f"the source {stock.name!r}" if schedule.recipe.members else "the dataset"
        if (place := trail.places.get(stock.key)) is None:
            continue
        if place.data != stock.data:
            _refuse(f"{name} has other data or another seed now. A new source needs a new name")
        if place.line != stock.line:
            report(_CHANGED.format(name))
            changed.append(stock)
    return changed


def _obstacle_to_another_layout(old: Schedule, state: Mapping[str, Any], is_fixed: bool) -> str:
    program = old.program
    if not program.recipe.by_records:
        return "the data is split by shards, not by records"
    if not is_fixed:
        return "the ranks' steps were not equal"
    if not program.keeps_order or 0 <= program.epoch_place < program.repeat_place:
        return f"the chain ({state['order']}) reorders or regroups samples"
    for stock in old.stocks:
        buffers = stock.buffers(old.is_released)
        if (
            stock.size
            and not stock.blocks
            and any(buffer and buffer.max_bytes for buffer in buffers)
        ):
            return "the shuffle buffer is limited in bytes"
    if state["dropped"]:
        return "samples were dropped in this epoch"
    if program.may_drop and state["ranks"] > 1:
        return "select or a handler may have dropped samples on other ranks"
    if len(state["earlier"]) >= MAX_EARLIER_LAYOUTS:
        return f"the layout has already changed {MAX_EARLIER_LAYOUTS} times in this epoch"
    return ""


def _describe_seed(recipe: Recipe) -> int | None:
    return None if recipe.members else recipe.seed


def _describe_data(recipe: Recipe) -> str:
    if recipe.members:
        return "a mix"  # its plan tells of each source
    return f"{len(recipe.catalog.urls)} shards, fingerprint {recipe.catalog.fingerprint}"


def _describe_selection(recipe: Recipe) -> str | None:
    chosen = recipe.selected
    return None if chosen is None else f"{len(chosen)} shards, digest {derive(chosen):016x}"


def _check_form(state: Any) -> None:
    def are_counts(values: Any, least: int = 0) -> bool:
        return isinstance(values, (list, tuple)) and all(
            type(v) is int and v >= least for v in values
        )

    if not isinstance(state, Mapping) or "version" not in state:
        _refuse("it is not what Loader.state_dict() returns")
    if state["version"] not in (1, VERSION):
        _refuse(f"its version is {state['version']!r}, and this release reads 1 and {VERSION}")
    fields = _FIELDS if state["version"] == 1 else _FIELDS | _NEWER_FIELDS
    if lacking := fields - set(state):
        _refuse(f"it lacks {sorted(lacking)}")
    if not (
        are_counts([state["epoch"], state["rank"] or 0])
        and are_counts([state["ranks"]], 1)
        and are_counts(state["received"])
        and state["received"]
        and are_counts(state["last"])
        and len(state["last"]) in (0, len(state["received"]))
        and isinstance(state["earlier"], (list, tuple))
        and all(are_counts(s) and len(s) == 3 and all(s[:2]) for s in state["earlier"])
    ):
        _refuse("its epoch, ranks or steps are not whole numbers")


def _must_match(what: str, saved: Any, present: Any) -> None:
    if saved != present:
        _refuse(f"its {what} is {saved!r}, and this loader's is {present!r}")


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"Can't resume from this state: {reason}.")
