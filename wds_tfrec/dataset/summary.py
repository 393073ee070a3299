"""`repr(dataset)`."""

from __future__ import annotations

from ..compile.program import Program
from ..errors import printable
from ..plan.state import State
from ..plan.steps import Layout
from .schedule import Schedule


def summarise(name: str, program: Program) -> str:
    """It counts nothing, and reads no more than the start of a shard."""
    recipe, catalog = program.recipe, program.recipe.catalog
    shards = f"{len(catalog.names)}, {catalog.names[0]}"
    if len(catalog.names) > 1:
        shards += f" ... {catalog.names[-1]}"
    schedule = Schedule(recipe, Layout(), State())
    reasons = {
        f"{strategy}, since {reason}": None
        for strategy, reason in (s.strategy for s in schedule.sources)
    }
    resume = "seekable"
    if replayed := program.replays or ("" if recipe.can_count else "a pass without counts"):
        resume = f"replayed, since {replayed} can't seek"
    start = ["read", *([program.window.describe()] if program.window else []), "parse"]
    if program.head:
        head, buffer = ["parse", f"counted({program.head.made_by})"], start[1:-1]
        start = ["read", *(buffer + head if program.head.runs_after_buffer else head + buffer)]
    elif program.members:
        start = [*start[1:-1], f"mix({', '.join(repr(name) for name, _ in program.members)})"]
    runs = start + [step.verb.describe() or step.verb.name for step in program.steps]
    written = [verb for verb in recipe.verbs if not verb.groups_items]
    lines = {
        "shards": shards,
        "chain": " > ".join(verb.describe() or verb.name for verb in written) or "no verbs",
        "plan": "; ".join(reasons),
        "epoch": _epoch(program),
        "resume": resume,
        "runs as": " > ".join(runs),
        "fast path": f"no, since {obstacle}"
        if (obstacle := program.obstacle_to_fast_path)
        else "yes",
    }
    return "\n".join([name, *(f"  {key}: {printable(text)}" for key, text in lines.items())])


def _epoch(program: Program) -> str:
    if program.is_fresh_sample:
        return "a fresh sample, since only running the chain tells how many records it uses"
    if program.continues:
        return "the next stretch of the line"
    return {None: "endless", 1: "one pass"}.get(program.times, f"{program.times} passes")
