"""Turns verbs into the steps that run. Each verb states its own rewrites, so none is named here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from ..features import Parser
from ..index.scattering import Scattering
from ..plan.seeds import derive
from ..stages.draws import EarlierDraws
from ..stages.joins import Joins
from ..verbs.base import Count, Draft, Step, Verb
from ..verbs.counted import Counted
from .columns import after_columns, columns_to_batcher, from_records
from .groups import check_groups
from .program import FastPath, Head, Member, Program
from .recipe import Recipe


def compile_recipe(recipe: Recipe, *, counts_filter: bool = False) -> Program:
    """Raises ValueError for a chain that can't run. `counts_filter` counts a `select` if it can."""
    if counts_filter not in recipe.programs:
        joins_of(recipe)  # or it raises
        check_groups(recipe)
        verbs = _with_filter_counted(recipe) if counts_filter else recipe.verbs
        recipe.programs[counts_filter] = _compile(recipe, verbs, ends_in_columns=False)
    return recipe.programs[counts_filter]


def counts_itself(recipe: Recipe) -> bool:
    """Whether the items so far depend on nothing but local files and our own verbs."""
    is_ours = not recipe.parser_is_user_code and all(
        verb.suits_head and not verb.traits.runs_user_code for verb in recipe.verbs
    )
    return is_ours and recipe.catalog.is_on_disk and not recipe.members


def counted_after(recipe: Recipe, verbs: Sequence[Verb], count_file: str | None) -> Counted:
    """A shuffle before a verb that joins neighbours decides which records are neighbours."""
    joins = max((place for place, verb in enumerate(verbs) if verb.least_block_items), default=0)
    shuffles = _shuffles(verbs[:joins])
    if not shuffles or recipe.shardshuffle is False or recipe.split_by == "shards":
        return Counted(count_file)
    shuffle: Any = shuffles[-1]
    seed = derive(recipe.seed, shuffle.seed) >> 12
    return Counted(count_file, Scattering(seed, shuffle.max_bytes, shuffle.block_bytes))


def earlier_draws(recipe: Recipe) -> EarlierDraws:
    draws, levels = EarlierDraws().after_decoding(recipe.parser.picture_seeds), 0
    for _, source in recipe.members:
        draws = draws.mixed_with(earlier_draws(source))
    for verb in recipe.verbs:
        draws, levels = verb.draws_after(draws, levels > 0), max(levels + verb.nesting, 0)
    return draws


def joins_of(recipe: Recipe) -> Joins:
    """At the chain's end."""
    joins = Joins.of_ragged(recipe.parser.ragged_features)
    if recipe.members:
        joins = Joins.of_mix(joins_of(source) for _, source in recipe.members)
    for verb in recipe.verbs:
        joins = verb.joins_after(joins)
    return joins


def draft_of(verbs: Iterable[Verb]) -> Draft:
    draft = Draft()
    for verb in verbs:
        verb.add_to(draft)
    return draft


def _compile(recipe: Recipe, verbs: Sequence[Verb], ends_in_columns: bool) -> Program:
    head, later = _take_head(recipe, verbs)
    draft, members = draft_of(later), list[Member]()
    fast: FastPath | str
    if recipe.members:
        members, fast = _compile_members(recipe, draft)
        steps = after_columns(draft.steps, not isinstance(fast, str), ends_in_columns)
    elif head:
        fast = FastPath(Parser(), 1) if head.gives_columns else "counted items are samples"
        steps = after_columns(draft.steps, head.gives_columns, ends_in_columns)
    else:
        fast, steps = from_records(recipe.parser, draft.steps, ends_in_columns)
    shared_parser = None if isinstance(fast, str) else _shared_parser(members)
    return Program(recipe, head, tuple(members), shared_parser, draft, tuple(steps), fast)


def _with_filter_counted(recipe: Recipe) -> Sequence[Verb]:
    verbs = recipe.verbs
    end = max((place + 1 for place, verb in enumerate(verbs) if verb.counts_itself), default=0)
    is_countable = recipe.catalog.is_on_disk and not recipe.members and end > 0
    for verb in verbs[:end]:
        is_by_chance = verb.is_one_by_one and verb.hides_count and not verb.counts_itself
        is_countable &= verb.suits_head and not is_by_chance
    if not is_countable:
        return verbs
    return (*verbs[:end], counted_after(recipe, verbs[:end], None), *verbs[end:])


def _take_head(recipe: Recipe, verbs: Sequence[Verb]) -> tuple[Head | None, list[Verb]]:
    """The verbs up to the last `counted`, less `shuffle` and `repeat`, which apply to its items."""
    marks = [
        n for n, v in enumerate(verbs) if v.ends_head and (v.count_file or not recipe.has_hook)
    ]
    if not marks:
        return None, list(verbs)
    before, mark, after = verbs[: marks[-1]], verbs[marks[-1]], verbs[marks[-1] + 1 :]
    if recipe.members:
        raise ValueError("A mix can't be counted. Make and count the items within each source.")
    if unfit := [verb.name for verb in before if not verb.suits_head]:
        raise ValueError(
            f"counted runs the verbs before it on one block of records at a time, which {unfit[0]} "
            "can't be. Put it after counted; for a stage of your own, use flat_map."
        )
    # Only one shuffle can be done by the plan, and one that was written for the items is better.
    shuffles = [] if draft_of(after).window else _shuffles(before)[-1:]
    repeats = [verb for verb in before if verb.is_planned and not verb.traits.reorders]
    own = [verb for verb in before if not verb.is_planned]
    fast, steps = from_records(recipe.parser, draft_of(own).steps, ends_in_columns=True)
    gives_columns = _give_columns(steps, fast)
    is_filter = all(verb.is_one_by_one for verb in own) and not gives_columns
    head = Head(
        steps=tuple(steps),
        fast=fast,
        mark=mark,
        made_by=" ".join(verb.describe() or verb.name for verb in own),
        gives_columns=gives_columns,
        least_items=max((verb.least_block_items for verb in own), default=0),
        runs_user_code=recipe.parser_is_user_code or any(v.traits.runs_user_code for v in own),
        drops=any(verb.traits.drops for verb in own),
        follows_shuffle=bool(shuffles) and not any(verb.row_tokens for verb in own),
        groups=max((verb.group_count for verb in own), default=0),
        is_filter=is_filter,
        runs_after_buffer=is_filter and _shuffles_records(verbs),
    )
    return head, [*shuffles, *repeats, *after]


def _give_columns(steps: Sequence[Step], fast: FastPath | str) -> bool:
    return steps[-1].gives_columns if steps else isinstance(fast, FastPath)


def _shuffles_records(verbs: Sequence[Verb]) -> bool:
    """Whether a shuffle comes before any function of the user's that may change a sample."""
    unchanged = takewhile(lambda v: v.counts_itself or not v.traits.runs_user_code, verbs)
    return bool(_shuffles(takewhile(lambda v: v.suits_head, unchanged)))


def _shuffles(verbs: Iterable[Verb]) -> list[Verb]:
    return [verb for verb in verbs if verb.is_planned and verb.traits.reorders]


def _compile_members(recipe: Recipe, draft: Draft) -> tuple[list[Member], FastPath | str]:
    """The mix gives columns if all its sources do, and its own steps take them."""
    if recipe.has_hook:
        raise ValueError(
            "A mix is split by items, so it takes no shard_selection or shard_shuffle."
        )
    fast = columns_to_batcher(Parser(), draft.steps, ends_in_columns=False)[0]
    members = []
    for name, source in recipe.members:
        # A shuffle commutes with all that a source may hold, so the plan does it.
        end = max((place + 1 for place, v in enumerate(source.verbs) if v.ends_head), default=0)
        shuffles = _shuffles(source.verbs[end:])
        others = [verb for verb in source.verbs[end:] if verb not in shuffles]
        verbs = (*source.verbs[:end], *shuffles[-1:], *others)
        program = _compile(replace(source, verbs=verbs), verbs, not isinstance(fast, str))
        for step in program.steps:
            _check_in_source(name, step.verb)
        members.append(Member(name, program))
    for name, program in members:
        if not (_give_columns(program.steps, program.fast) or isinstance(fast, str)):
            fast = f"the source {name!r} makes one sample at a time"
    return members, fast


def _shared_parser(members: list[Member]) -> Parser | None:
    """Mixing parsed columns copies them, which costs about as much as parsing."""
    parsers = []
    for _, source in members:
        if source.head or source.steps or source.may_drop or isinstance(source.fast, str):
            return None
        parsers.append(source.fast.parser)
    return parsers[0] if parsers and all(map(parsers[0].parses_like, parsers)) else None


def _check_in_source(name: str | int, verb: Verb) -> None:
    if not (verb.is_one_by_one or verb.makes_items):
        raise ValueError(
            f"The source {name!r} has {verb.name}, which belongs after the mix. A mix takes single "
            "items, and goes round each source by itself."
        )
    if verb.makes_items or verb.output_count(Count(0)).is_filtered:
        raise ValueError(
            f"The source {name!r} has no counts after {verb.name}. Add .counted(path) to it."
        )
