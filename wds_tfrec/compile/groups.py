"""Refuses all that would move grouped rows to other steps than the plan gave them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from ..stages.tally import may_stop
from ..verbs.base import Verb
from ..verbs.with_epoch import WithEpoch
from .recipe import Recipe


def check_groups(recipe: Recipe) -> None:
    recipes = [recipe, *(source for _, source in recipe.members)]
    if not any(verb.group_count for each in recipes for verb in each.verbs):
        return
    if recipe.members:
        raise ValueError(
            "bucketed works neither after mix nor within its sources. Give one TFRecordDataset the "
            "shards of all sources. To give a source more weight, list its shards several times."
        )
    if recipe.has_hook or recipe.split_by == "shards" or not recipe.equal_steps:
        raise ValueError(
            "bucketed gives all ranks equal steps, from all shards. Leave out split_by, "
            "equal_steps, shard_selection and shard_shuffle."
        )
    if may_stop(recipe.handler):
        raise ValueError("bucketed plans all steps ahead. Use a handler that does not stop.")
    for verb in takewhile(lambda verb: not verb.group_count, recipe.verbs):
        if not verb.suits_head:
            raise ValueError(f"bucketed counts single samples. Put bucketed before {verb.name}.")
    if recipe.grouped:
        _check_later(recipe.verbs[recipe.verbs.index(recipe.grouped) + 1 :])


def _check_later(verbs: Sequence[Verb]) -> None:
    is_batched = False
    for verb in verbs:
        if verb.ends_head or verb.group_count:
            raise ValueError(
                f"bucketed has counted the items, so {verb.name} can't follow. Leave it out."
            )
        if verb.shuffles and is_batched:
            raise ValueError(
                "After bucketed, the batches come in a random order that all ranks share. Put "
                "this shuffle before batched."
            )
        if (verb.is_replayed and not verb.shuffles) or (verb.nesting and is_batched):
            raise ValueError(
                f"The steps after bucketed are planned ahead, so {verb.name} can't follow it, "
                "nor can a handler that stops. Put select, flat_map and the like before "
                "bucketed, and change its batches with map."
            )
        if verb.name == WithEpoch.name and not is_batched and any(v.nesting for v in verbs):
            raise ValueError(
                "After bucketed, the batches differ in size, so an epoch is a number of steps. "
                "Put with_epoch(steps) after batched."
            )
        is_batched |= verb.nesting > 0
