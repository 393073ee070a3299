"""A chain, rewritten to give each of its items once and to decode no picture."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..dataset.recipe import Recipe
from ..stages.masks import with_mask
from ..verbs.base import Verb
from ..verbs.batched import Batched
from ..verbs.counted import Counted
from ..verbs.decode import Decode
from ..verbs.decode_images import DecodeImages
from ..verbs.frames import Frames
from ..verbs.pack import Pack
from ..verbs.pad_to import PadTo
from ..verbs.repeat import Repeat
from ..verbs.shuffle import Shuffle
from ..verbs.with_epoch import WithEpoch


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
        if padded := [key for key in keys if _pads(verb, key)]:
            raise ValueError(
                f"{verb.name} pads or repeats the values of {padded}, which would distort their "
                f"statistics. Give statistics the dataset as it is before {verb.name}."
            )
        if isinstance(verb, Batched):
            verbs.append(_unpadded(verb))
        elif isinstance(verb, DecodeImages):
            lacks_pictures = True
        elif isinstance(verb, Decode):
            decoder = verb.decoder.without_images()
            lacks_pictures |= decoder is not verb.decoder
            verbs.append(replace(verb, decoder=decoder))
        elif isinstance(verb, Counted):
            verbs += [verb] * is_in_mix
        elif not isinstance(verb, (Shuffle, Repeat, WithEpoch)):
            verbs.append(verb)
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


def _pads(verb: Verb, key: str) -> bool:
    if isinstance(verb, Frames):
        windows = [name for name, offsets in verb.offsets.items() if np.any(offsets)]
        return any(f"{key}/".startswith(f"{name}/") for name in windows)
    if isinstance(verb, PadTo):
        return key in verb.padding.lengths
    return isinstance(verb, Pack)  # which leaves out the keys that it does not pad


def _unpadded(verb: Batched) -> Verb:
    """Later functions may read the mask of `pad=True`, so it stays, and is all true."""
    collation = partial(_with_true_mask, verb.collation) if verb.pad else verb.collation
    return replace(verb, collation=collation, partial=True, pad=False)


def _with_true_mask(collation: Callable[[list[Any]], Any] | None, rows: list[Any]) -> Any:
    return with_mask((collation or list)(rows), len(rows), len(rows), listed=collation is None)
