"""A chain, rewritten to give each of its items once and to decode no picture."""

from __future__ import annotations

from dataclasses import replace

from ..compile.recipe import Recipe


def plain_pass(recipe: Recipe, is_in_mix: bool = False) -> Recipe:
    """All shards in their stored order, whatever the rank. Only a mix needs its items counted."""
    lacks_pictures = _starts_with_pictures(recipe)
    verbs = []
    for verb in recipe.verbs:
        if lacks_pictures and verb.traits.runs_user_code:
            raise ValueError(
                f"statistics decodes no picture, but the function in {verb.name} might need one. "
                "Give it the dataset as it is before decode, with decode_images=False in "
                'from_tfds, or with Feature("bytes") in place of Image.'
            )
        lacks_pictures |= verb.decodes_pictures
        if (plain := verb.for_statistics()) and (is_in_mix or not verb.ends_head):
            verbs.append(plain)
    return replace(
        recipe,
        parser=recipe.parser.without_images(),
        verbs=tuple(verbs),
        shardshuffle=False,
        interleave=1,
        selected=None,
        shard_shuffle=None,
        members=tuple((name, plain_pass(each, True)) for name, each in recipe.members),
        weights=None,
    )


def _starts_with_pictures(recipe: Recipe) -> bool:
    """Whether its first verb would get decoded ones, from the parser or from a source."""
    if not recipe.members:
        return recipe.parser.without_images() is not recipe.parser
    return any(
        _starts_with_pictures(source) or any(verb.decodes_pictures for verb in source.verbs)
        for _, source in recipe.members
    )
