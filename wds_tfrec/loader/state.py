"""Writes a position as a saved state, and decides whether one can be continued exactly."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from ..dataset.compiler import compile_recipe
from ..dataset.program import Program
from ..dataset.recipe import Recipe
from ..dataset.schedule import Schedule
from ..plan.position import EarlierLayout, Lap, Position
from ..plan.seeds import derive
from ..plan.steps import Layout, dealt

VERSION = 2
_FIELDS = {"data", "seed", "order", "selection", "epoch", "rank", "ranks", "received", "earlier"}
_FIELDS |= {"dropped", "map_dropped", "last"}
MAX_EARLIER_LAYOUTS = 200  # each one is planned again on a resume, recursively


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
        "seed": recipe and recipe.seed,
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
    }


def load(recipe: Recipe | None, layout: Layout, state: Mapping[str, Any]) -> Position:
    _check_form(state)
    _must_match("data", state["data"], recipe and _describe_data(recipe))
    _must_match("seed", state["seed"], recipe and recipe.seed)
    start = Position(state["epoch"], bool(state.get("released_order", True)))
    received = tuple(state["received"])
    earlier = tuple(EarlierLayout(*part) for part in state["earlier"])
    if not (earlier or any(received)):
        return start
    if obstacle := obstacle_to_resuming(recipe, replace(start, received=(1,))):
        _refuse(obstacle)
    assert recipe is not None
    saved = Layout(state["rank"] or 0, state["ranks"], 0, len(received))
    old = Schedule(recipe, saved, start)
    program = old.program
    _must_match("chain", state["order"], program.describe_order(state["version"]))

    is_fixed = saved.ranks == 1 or old.has_fixed_quotas
    if (saved.ranks, saved.workers) == (layout.ranks, layout.workers):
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
            earlier=earlier,
            received=received,
            dropped=state["dropped"],
            map_dropped=state["map_dropped"],
            is_own=is_own or not program.may_drop,
            last=tuple(state["last"])
            if state.get("last_rank", state["rank"]) == layout.rank
            else (),
        )

    if obstacle := _obstacle_to_another_layout(program, state, is_fixed):
        _refuse(
            f"it was saved with {saved.ranks} ranks x {saved.workers} workers, there are now "
            f"{layout.ranks} x {layout.workers}, and {obstacle}. Use the saved layout, or a state "
            "from the end of an epoch"
        )
    steps = sum(received)
    if received != tuple(dealt(steps, w, saved.workers) for w in range(saved.workers)):
        _refuse(f"its workers did not deliver in turn ({received}), so it needs the saved layout")
    position = replace(start, earlier=(*earlier, EarlierLayout(saved.ranks, saved.workers, steps)))
    new = Schedule(recipe, layout, position)
    left = new.sharing.line(Lap()).records
    try:
        new.partition_of(left, layout.ranks, layout.workers)
    except ValueError:
        _refuse(
            f"the {left} records left in its epoch can't give {layout.ranks} ranks equal steps. "
            f"Use {saved.ranks} ranks, or give them up with set_epoch({start.epoch + 1})"
        )
    return position


def _obstacle_to_another_layout(program: Program, state: Mapping[str, Any], is_fixed: bool) -> str:
    if not program.recipe.by_records:
        return "the data is split by shards, not by records"
    if not is_fixed:
        return "the ranks' steps were not equal"
    if not program.keeps_order or program.epoch or program.repeat:
        return f"the chain ({state['order']}) reorders, repeats or regroups samples"
    if program.window and program.window.max_bytes:
        return "the shuffle buffer is limited in bytes"
    if state["dropped"]:
        return "samples were dropped in this epoch"
    if program.may_drop and state["ranks"] > 1:
        return "select or a handler may have dropped samples on other ranks"
    if len(state["earlier"]) >= MAX_EARLIER_LAYOUTS:
        return f"the layout has already changed {MAX_EARLIER_LAYOUTS} times in this epoch"
    return ""


def _describe_data(recipe: Recipe) -> str:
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
    fields = _FIELDS if state["version"] == 1 else _FIELDS | {"released_order", "last_rank"}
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
