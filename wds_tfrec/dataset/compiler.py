"""Turns verbs into the steps that run, in named passes. Only this file asks for a verb's type."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import TypeVar

from ..features import Parser
from ..stages.collation import collate
from ..verbs.base import Verb
from ..verbs.batched import Batched
from ..verbs.compose import Compose
from ..verbs.decode_images import DecodeImages
from ..verbs.each_item import EachItem
from ..verbs.flat_map import FlatMap
from ..verbs.makes_items import MakesItems
from ..verbs.pad_to import PadTo
from ..verbs.rename import Rename
from ..verbs.repeat import Repeat
from ..verbs.rows import Rows
from ..verbs.shuffle import Shuffle
from ..verbs.to_tuple import ToTuple
from ..verbs.unbatched import Unbatched
from ..verbs.with_epoch import WithEpoch
from .program import FastPath, Program, Step
from .recipe import Recipe

V = TypeVar("V")

_PATIENCE = 50_000  # records, besides those that later buffers and batches hold


def compile_recipe(recipe: Recipe, is_released_order: bool = False) -> Program:
    """Raises ValueError for a chain that can't run."""
    window, verbs = _move_shuffle_up(recipe.verbs)
    for kind in (WithEpoch, Repeat):
        if sum(isinstance(verb, kind) for verb in verbs) > 1:
            raise ValueError("A chain can have one with_epoch and one repeat.")
    written = _limit_idle_repeat(_move_repeat_down(_follow_masks(_pair_batches(_labelled(verbs)))))
    fast, steps = _take_fast_path(recipe.parser, _decode_after_batching(written))
    batcher_place, batcher = _first(steps, Batched, is_undone=False)
    epoch_place, epoch = _first(steps, WithEpoch)
    repeat_place, repeat = _first(steps, Repeat)
    between = [step.verb for step in steps[batcher_place + 1 : max(epoch_place, 0)]]
    return Program(
        recipe=recipe,
        window=window,
        steps=tuple(steps),
        described=tuple(step.verb.describe() for step in written),
        shuffles_shards=_shuffles_shards(recipe, window, verbs, is_released_order),
        fast=fast,
        batcher=batcher,
        batcher_place=batcher_place,
        epoch=epoch,
        epoch_place=epoch_place,
        repeat=repeat,
        repeat_place=repeat_place,
        pads_to_epoch=bool(batcher and batcher.pad and batcher_place < epoch_place and not repeat)
        and not any(isinstance(verb, (Batched, Compose)) for verb in between),
        keeps_order=sum(isinstance(verb, Batched) for verb in verbs) <= 1
        and not any(verb.traits.reorders for verb in verbs),
        collates_last=_collates_last(verbs),
        obstacle_to_resuming="wds.shuffle in compose has no seed"
        if any(isinstance(verb, Compose) and verb.is_unseeded_shuffle for verb in verbs)
        else "",
    )


def _move_shuffle_up(verbs: tuple[Verb, ...]) -> tuple[Shuffle | None, list[Verb]]:
    """A shuffle commutes with our own one-to-one verbs, and is cheapest before them."""
    window, others = None, list[Verb]()
    for verb in verbs:
        if not isinstance(verb, Shuffle):
            others.append(verb)
        elif not window and all(map(_commutes_with_shuffle, others)):
            window = replace(verb, initial=None)
        elif verb.max_bytes:
            raise ValueError(
                "max_bytes limits encoded records: put this shuffle first in the chain."
            )
        else:
            others.append(verb)
    return window, others


def _commutes_with_shuffle(verb: Verb) -> bool:
    return isinstance(verb, (Repeat, EachItem, DecodeImages)) and not verb.traits.runs_user_code


def _labelled(verbs: list[Verb]) -> list[Step]:
    names = [verb.name for verb in verbs]
    return [Step(v, f"{v.name} {names[:place].count(v.name)}") for place, v in enumerate(verbs)]


def _pair_batches(steps: list[Step]) -> list[Step]:
    """Tells each `unbatched` which `batched` it undoes."""
    steps, still_open = list(steps), list[tuple[int, Batched]]()
    for place, (verb, *_) in enumerate(steps):
        if isinstance(verb, Batched):
            still_open.append((place, verb))
        elif isinstance(verb, Unbatched) and still_open:
            start, batcher = still_open.pop()
            is_filled = _first(steps[start:place], WithEpoch)[1] is not None
            undone = replace(batcher, is_undone=True, is_filled=is_filled)
            steps[start] = steps[start]._replace(verb=undone)
            steps[place] = steps[place]._replace(verb=replace(verb, undoes=batcher))
    return steps


def _follow_masks(steps: list[Step]) -> list[Step]:
    """Marks the steps that must keep the mask of `pad=True`, and those that it can't see past."""
    marked, has_mask = [], list[bool]()  # for each level of batching
    for place, step in enumerate(steps):
        verb, carries_mask = step.verb, any(has_mask)
        if isinstance(verb, Batched):
            has_mask.append(verb.pad)
        elif isinstance(verb, Unbatched):
            del has_mask[-1:]
        elif isinstance(verb, ToTuple):
            verb = replace(verb, keeps_mask=carries_mask)
        elif isinstance(verb, (Compose, FlatMap)):
            _, padding = _first(steps[place:], Batched, pad=True)
            verb = replace(verb, precedes_padding=padding is not None)
        marked.append(step._replace(verb=verb, carries_mask=carries_mask))
    return marked


def _move_repeat_down(steps: list[Step]) -> list[Step]:
    """The stream is the same, but each round gets its own seeds, and is seen if it is empty."""
    place, repeat = _first(steps, Repeat)
    if repeat is None:
        return steps
    end = place + 1
    while end < len(steps) and isinstance(steps[end].verb, EachItem):
        end += 1
    moved = steps[place + 1 : end]
    repeat = replace(repeat, moved_ahead=frozenset(step.label for step in moved))
    return [*steps[:place], *moved, steps[place]._replace(verb=repeat), *steps[end:]]


def _limit_idle_repeat(steps: list[Step]) -> list[Step]:
    """A later verb may pass nothing, and an endless `repeat` would then spin for ever."""
    place, repeat = _first(steps, Repeat, times=None)
    later = [step.verb for step in steps[place + 1 :]]
    if repeat is None or not any(verb.traits.runs_user_code or verb.traits.drops for verb in later):
        return steps
    rows = prod(verb.size for verb in later if isinstance(verb, Batched))
    held = rows * (1 + sum(verb.size for verb in later if isinstance(verb, Shuffle)))
    repeat = replace(repeat, patience=_PATIENCE + 100 * rows + held)
    return [*steps[:place], steps[place]._replace(verb=repeat), *steps[place + 1 :]]


def _take_fast_path(parser: Parser, steps: list[Step]) -> tuple[FastPath | str, list[Step]]:
    """Goes from encoded records to batches as columns, with no work for each sample."""
    first = steps[0].verb if steps else None
    fast: FastPath | str
    if isinstance(first, MakesItems) and (ragged := first.column_parser(parser)):
        fast = FastPath(ragged, 1)
    elif not parser.batchable:
        fast = "this parser makes one sample at a time"
    else:
        fast, steps = _columns_to_batcher(parser, steps)
    for place in reversed(range(len(steps))):
        if isinstance(verb := steps[place].verb, MakesItems) and verb.gives_columns:
            reached, rest = _columns_to_batcher(Parser(), steps[place + 1 :])
            rows = [Step(Rows(), "rows")] if isinstance(reached, str) else []
            steps = [*steps[:place], steps[place]._replace(gives_columns=True), *rows, *rest]
    return fast, steps


def _columns_to_batcher(parser: Parser, steps: list[Step]) -> tuple[FastPath | str, list[Step]]:
    """The steps, made to take columns up to `batched`; or why they can't, and them as they were."""
    kept, renamings = list[Step](), list[EachItem]()
    for place, step in enumerate(steps):
        verb = step.verb
        if isinstance(verb, Batched) and verb.collation is collate:
            batcher = step._replace(verb=replace(verb, renamings=tuple(renamings)))
            return FastPath(parser, verb.size), [*kept, batcher, *steps[place + 1 :]]
        if isinstance(verb, (WithEpoch, Repeat)):
            kept.append(step._replace(gives_columns=True))
        elif isinstance(verb, EachItem) and _only_moves_values(verb):
            renamings.append(verb)
        elif isinstance(verb, PadTo) and not renamings and (padded := parser.padded(verb.padding)):
            parser = padded
        else:
            return f"{verb.name} takes one sample at a time", steps
    return "there is no batched", steps


def _decode_after_batching(steps: list[Step]) -> list[Step]:
    """Pictures are then decoded straight into the batch, which is the same."""
    steps = list(steps)
    for place in reversed(range(len(steps) - 1)):
        decoding, batching = steps[place : place + 2]
        if not isinstance(decoding.verb, DecodeImages) or decoding.verb.traits.drops:
            continue
        if isinstance(batching.verb, Batched) and batching.verb.collation is collate:
            steps[place : place + 2] = batching, decoding
    return steps


def _only_moves_values(verb: EachItem) -> bool:
    is_exact = isinstance(verb, Rename) or (isinstance(verb, ToTuple) and verb.missing_is_error)
    return is_exact and not verb.traits.drops


def _shuffles_shards(
    recipe: Recipe, window: Shuffle | None, verbs: list[Verb], is_released_order: bool
) -> bool:
    if recipe.shardshuffle is not None:
        return recipe.shardshuffle
    for verb in verbs:
        if isinstance(verb, WithEpoch) and not is_released_order:
            break  # a later shuffle must not change which items are kept
        if isinstance(verb, Shuffle):
            return True
    return window is not None


def _collates_last(verbs: list[Verb]) -> bool:
    for verb in reversed(verbs):
        if isinstance(verb, Batched) and verb.collation is collate:
            return True
        if verb.traits.runs_user_code:
            return False
    return False


def _first(steps: list[Step], kind: type[V], **fields: object) -> tuple[int, V | None]:
    for place, (verb, *_) in enumerate(steps):
        if isinstance(verb, kind) and all(getattr(verb, k) == v for k, v in fields.items()):
            return place, verb
    return -1, None
