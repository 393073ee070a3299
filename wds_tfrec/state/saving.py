"""Writes a state as a small dict."""

from __future__ import annotations

from typing import Any

from ..compile.compiler import compile_recipe
from ..compile.recipe import Recipe
from ..dataset.schedule import Schedule, schedule_of
from ..plan.seeds import derive
from ..plan.state import State
from ..plan.steps import Layout
from .content import describe_content
from .form import Plan, plan_to_json

VERSION = 3


def obstacle_to_resuming(recipe: Recipe | None, state: State) -> str:
    if not any(state.received):
        return ""
    if recipe is None:
        return "only a TFRecordDataset can be continued within an epoch"
    return compile_recipe(recipe).obstacle_to_resuming


def save(recipe: Recipe | None, layout: Layout, state: State) -> dict[str, Any]:
    """`recipe` is None for a dataset that is not ours."""
    schedule = recipe and schedule_of(recipe, layout, state)
    program = schedule and schedule.program
    may_differ = program and (state.closed_up or (program.replays and program.runs_user_code))
    is_portable = schedule and schedule.has_fixed_quotas and not schedule.recipe.has_hook
    has_plan = schedule and (state.is_within_epoch or _has_moved(schedule))
    return {
        "version": VERSION,
        "data": recipe and describe_data(recipe),
        "versions": recipe and describe_content(recipe),
        "seed": recipe and describe_seed(recipe),
        "chain": program and program.describe_order(),
        "selection": recipe and describe_selection(recipe),
        "epoch": state.epoch,
        "restarts": state.restarts,
        "rank": None if is_portable and not may_differ else layout.rank,
        "ranks": layout.ranks,
        "batch": program.batch_sizes if program else 1,
        "received": list(state.received or [0] * layout.workers),
        "closed_up": sorted(state.closed_up),
        "keeps_len": state.keeps_len and state.is_within_epoch,
        "last": list(state.last) if may_differ else [],
        "plan": plan_to_json(plan_of(schedule)) if schedule and has_plan else None,
        "inherited": schedule and schedule.inherited,
    }


def plan_of(schedule: Schedule) -> Plan:
    """It starts no count that the epoch itself does not need."""
    keys, start = [source.key for source in schedule.sources], schedule.start
    data = {**start.data, **{source.key: source.data for source in schedule.sources}}
    start = start._replace(data=data, orders=dict(zip(keys, schedule.orders, strict=True)))
    weights = dict(zip(keys, schedule.weights, strict=True))
    if not (schedule.needs_counts and schedule.recipe.by_records):
        return Plan(start, False, weights, None, "free")
    partition, sizes = schedule.partition, {s.key: s.size for s in schedule.sources}
    start = start._replace(sizes={**start.sizes, **sizes})
    return Plan(start, schedule.program.continues, weights, partition.records, partition.tail)


def _has_moved(schedule: Schedule) -> bool:
    return schedule.program.continues and bool(schedule.state.ahead or schedule.state.start.cursors)


def describe_seed(recipe: Recipe) -> int | None:
    return None if recipe.members else recipe.seed


def describe_data(recipe: Recipe) -> str:
    if recipe.members:
        return "a mix"  # its plan tells of each source
    return f"{len(recipe.catalog.urls)} shards, fingerprint {recipe.catalog.fingerprint}"


def describe_selection(recipe: Recipe) -> str | None:
    chosen = recipe.selected
    return None if chosen is None else f"{len(chosen)} shards, digest {derive(chosen):016x}"
