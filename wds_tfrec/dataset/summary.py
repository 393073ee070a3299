"""`repr(dataset)`."""

from __future__ import annotations

from ..errors import printable
from .program import Program


def summarise(name: str, program: Program) -> str:
    """Reads and counts nothing."""
    recipe, catalog = program.recipe, program.recipe.catalog
    shards = f"{len(catalog.names)}, {catalog.names[0]}"
    if len(catalog.names) > 1:
        shards += f" ... {catalog.names[-1]}"
    plan = "by records" if recipe.by_records else "by shards"
    plan += ", with counts" if recipe.can_count else ", without counts"
    plan += ", shards shuffled" if program.shuffles_shards else ", in the stored order"
    if program.buffer and recipe.by_records and not recipe.interleave:
        plan += f", in blocks where it can seek, or else {program.lanes} read at once"
    else:
        plan += f", {program.lanes} read at once"
    start = ["read", *([program.window.describe()] if program.window else []), "parse"]
    if program.head:
        start = ["read", "parse", f"counted({program.head.made_by})", *start[1:-1]]
    elif program.members:
        start = [*start[1:-1], f"mix({', '.join(repr(name) for name, _ in program.members)})"]
    runs = start + [step.verb.describe() or step.verb.name for step in program.steps]
    lines = {
        "shards": shards,
        "chain": " > ".join(verb.describe() or verb.name for verb in recipe.verbs) or "no verbs",
        "plan": plan,
        "runs as": " > ".join(runs),
        "fast path": f"no, since {obstacle}"
        if (obstacle := program.obstacle_to_fast_path)
        else "yes",
    }
    return "\n".join([name, *(f"  {key}: {printable(text)}" for key, text in lines.items())])
