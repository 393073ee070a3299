"""A chain, rewritten to give each of its items once and to decode no picture."""

from __future__ import annotations

from dataclasses import replace

from ..compile.recipe import Recipe


def plain_pass(recipe: Recipe, keys: list[str], is_in_mix: bool = False) -> Recipe:
    """All shards in their stored order, whatever the rank. Only a mix needs its items counted."""
    parser = recipe.parser.without_images()
    lacks_pictures = parser is not recipe.parser
    verbs = []
    for verb in recipe.verbs:
        if lacks_pictures and verb.traits.runs_user_code:
            raise ValueError(
                f"statistics decodes no picture, but the function in {verb.name} might need one. "
                "Give it the dataset as it is before decode, with decode_images=False in "
                'from_tfds, or with Feature("bytes") in place of Image.'
            )
        if padded := [key for key in keys if verb.pads(key)]:
            raise ValueError(
                f"{verb.name} pads or repeats the values of {padded}, which would distort their "
                f"statistics. Give statistics the dataset as it is before {verb.name}."
            )
        lacks_pictures |= verb.decodes_pictures
        if (plain := verb.for_statistics()) and (is_in_mix or not verb.ends_head):
            verbs.append(plain)
    return replace(
        recipe,
        parser=parser,
        verbs=tuple(verbs),
        shardshuffle=False,
        interleave=1,
        selected=None,
        shard_shuffle=None,
        members=tuple((name, plain_pass(each, keys, True)) for name, each in recipe.members),
        weights=None,
    )
