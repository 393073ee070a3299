"""Turns verbs into the steps that run, in named passes. Only this file asks for a verb's type."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import TypeVar

from ..features import Parser
from ..stages.collation import collate
from ..stages.draws import EarlierDraws
from ..verbs.base import Verb
from ..verbs.batched import Batched
from ..verbs.compose import Compose
from ..verbs.counted import Counted
from ..verbs.decode_images import DecodeImages
from ..verbs.each_item import EachItem
from ..verbs.flat_map import FlatMap
from ..verbs.makes_items import MakesItems
from ..verbs.map import Map
from ..verbs.pack import Pack
from ..verbs.pad_to import PadTo
from ..verbs.rename import Rename
from ..verbs.renamed_columns import RenamedColumns
from ..verbs.repeat import Repeat
from ..verbs.rows import Rows
from ..verbs.select import Select
from ..verbs.shuffle import Shuffle
from ..verbs.to_tuple import ToTuple
from ..verbs.unbatched import Unbatched
from ..verbs.with_epoch import WithEpoch
from .program import FastPath, Head, Member, Program, Step
from .recipe import Recipe

V = TypeVar("V")

_PATIENCE = 50_000  # records, besides those that later buffers and batches hold
_HEAVY_ROWS = 16  # pictures that are decoded in one task, where no batch says how many
_KEEP_KEYS = Shuffle, Repeat, WithEpoch, DecodeImages


def compile_recipe(recipe: Recipe, is_released_order: bool = False) -> Program:
    """Raises ValueError for a chain that can't run."""
    if is_released_order not in recipe.programs:
        recipe.programs[is_released_order] = _compile(recipe, is_released_order, False)
    return recipe.programs[is_released_order]


def counts_itself(recipe: Recipe) -> bool:
    """Whether the items so far depend on nothing but local files and our own verbs."""
    is_plain = recipe.catalog.is_local and not (recipe.members or recipe.parser_is_user_code)
    return is_plain and all(_suits_head(v) and not v.traits.runs_user_code for v in recipe.verbs)


def earlier_draws(recipe: Recipe) -> EarlierDraws:
    draws = EarlierDraws().after_decoding(recipe.parser.picture_seeds)
    for _, source in recipe.members:
        draws = draws.mixed_with(earlier_draws(source))
    levels = 0  # of batching; the user's code may move the rows of a batch unseen
    for verb in recipe.verbs:
        levels += isinstance(verb, Batched) - isinstance(verb, Unbatched)
        moves_rows = isinstance(verb, (Map, FlatMap, Batched)) and verb.traits.runs_user_code
        if isinstance(verb, DecodeImages):
            draws = draws.after_decoding(verb.picture_seeds)
        elif isinstance(verb, Compose) or levels < 0 or (levels and moves_rows):
            draws, levels = draws.after_hidden_stage(), max(levels, 0)
        elif isinstance(verb, MakesItems):
            draws = draws.after_new_items()
    return draws


def _compile(recipe: Recipe, is_released_order: bool, ends_in_columns: bool) -> Program:
    head, later = _take_head(recipe)
    window, verbs = _move_shuffle_up(later)
    for kind in (WithEpoch, Repeat):
        if sum(isinstance(verb, kind) for verb in verbs) > 1:
            raise ValueError("A chain can have one with_epoch and one repeat.")
    written = _limit_idle_repeat(_move_repeat_down(_follow_masks(_pair_batches(_labelled(verbs)))))
    members, steps = list[Member](), _decode_after_batching(written)
    fast: FastPath | str
    if recipe.members:
        members, fast = _compile_members(recipe, steps)
        steps = _from_items(steps, not isinstance(fast, str), ends_in_columns)
    elif head:
        fast = FastPath(Parser(), 1) if head.gives_columns else "counted items are samples"
        steps = _from_items(steps, head.gives_columns, ends_in_columns)
    else:
        fast, steps = _take_fast_path(recipe.parser, steps, ends_in_columns)
    shuffles_shards = _shuffles_shards(recipe, window, verbs, is_released_order)
    batcher_place, batcher = _first(steps, Batched, is_undone=False)
    epoch_place, epoch = _first(steps, WithEpoch)
    repeat_place, repeat = _first(steps, Repeat)
    between = [step.verb for step in steps[batcher_place + 1 : max(epoch_place, 0)]]
    return Program(
        recipe=recipe,
        head=head,
        members=tuple(members),
        shared_parser=None if isinstance(fast, str) else _shared_parser(members),
        window=window,
        buffer=window or (_first(steps, Shuffle)[1] if shuffles_shards else None),
        steps=tuple(steps),
        described=tuple(step.verb.describe() for step in written),
        shuffles_shards=shuffles_shards,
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
        obstacle_to_fast_path=_obstacle_to_fast_path(head.fast if head else fast, fast, steps),
        can_continue=_can_continue(recipe, verbs),
        makes_uncounted_items=any(isinstance(verb, MakesItems) for verb in verbs),
        batches_all_keys=_reaches_batcher(written, _KEEP_KEYS),
        batches_as_stored=_reaches_batcher(written, (*_KEEP_KEYS, Rename, ToTuple)),
        row_tokens=_row_tokens(recipe),
    )


def _take_head(recipe: Recipe) -> tuple[Head | None, tuple[Verb, ...]]:
    """The verbs up to the last `counted`, less `shuffle` and `repeat`, which apply to its items."""
    marks = [
        (place, verb)
        for place, verb in enumerate(recipe.verbs)
        if isinstance(verb, Counted) and (verb.count_file or not recipe.has_hook)
    ]
    if not marks:
        return None, tuple(verb for verb in recipe.verbs if not isinstance(verb, Counted))
    end, mark = marks[-1]
    before, after = recipe.verbs[:end], recipe.verbs[end + 1 :]
    if recipe.members:
        raise ValueError("A mix can't be counted. Make and count the items within each source.")
    if unfit := [verb.name for verb in before if not _suits_head(verb)]:
        raise ValueError(
            f"counted runs the verbs before it on one block of records at a time, which {unfit[0]} "
            "can't be. Put it after counted; for a stage of your own, use flat_map."
        )
    # Only one shuffle can be done by the plan, and one that was written for the items is better.
    has_own = _move_shuffle_up(after)[0] is not None
    shuffles = [] if has_own else [verb for verb in before if isinstance(verb, Shuffle)][-1:]
    verbs = [verb for verb in before if not isinstance(verb, (Shuffle, Repeat, Counted))]
    fast, steps = _take_fast_path(recipe.parser, _labelled(verbs), ends_in_columns=True)
    makers = [verb for verb in verbs if isinstance(verb, MakesItems)]
    head = Head(
        steps=tuple(steps),
        fast=fast,
        mark=mark,
        made_by=" ".join(verb.describe() or verb.name for verb in verbs),
        gives_columns=steps[-1].gives_columns if steps else not isinstance(fast, str),
        least_items=max((verb.least_block_items for verb in makers), default=0),
        runs_user_code=recipe.parser_is_user_code or any(v.traits.runs_user_code for v in verbs),
        drops=any(verb.traits.drops for verb in verbs),
        follows_shuffle=bool(shuffles) and not any(isinstance(verb, Pack) for verb in verbs),
    )
    repeats = [verb for verb in before if isinstance(verb, Repeat)]
    return head, (*shuffles, *repeats, *(v for v in after if not isinstance(v, Counted)))


def _suits_head(verb: Verb) -> bool:
    return isinstance(verb, (EachItem, MakesItems, DecodeImages, Shuffle, Repeat, Counted))


def _compile_members(recipe: Recipe, steps: list[Step]) -> tuple[list[Member], FastPath | str]:
    """The mix gives columns if all its sources do, and its own steps take them."""
    if recipe.has_hook:
        raise ValueError(
            "A mix is split by items, so it takes no shard_selection or shard_shuffle."
        )
    fast = _columns_to_batcher(Parser(), steps, False)[0]
    members = []
    for name, source in recipe.members:
        # A shuffle commutes with all that a source may hold, so the plan does it.
        end = max(
            (at + 1 for at, v in enumerate(source.verbs) if isinstance(v, Counted)), default=0
        )
        shuffles = [verb for verb in source.verbs[end:] if isinstance(verb, Shuffle)]
        others = [verb for verb in source.verbs[end:] if not isinstance(verb, Shuffle)]
        source = replace(source, verbs=(*source.verbs[:end], *shuffles[-1:], *others))
        program = _compile(source, False, ends_in_columns=not isinstance(fast, str))
        for step in program.steps:
            _check_in_source(name, step.verb)
        members.append(Member(name, program))
    for name, program in members:
        last = (
            program.steps[-1].gives_columns if program.steps else not isinstance(program.fast, str)
        )
        if not (last or isinstance(fast, str)):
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
    if isinstance(verb, (MakesItems, Select)):
        raise ValueError(
            f"The source {name!r} has no counts after {verb.name}. Add .counted(path) to it."
        )
    if not isinstance(verb, (EachItem, DecodeImages, Rows, RenamedColumns)):
        raise ValueError(
            f"The source {name!r} has {verb.name}, which belongs after the mix. A mix takes single "
            "items, and goes round each source by itself."
        )


def _can_continue(recipe: Recipe, verbs: list[Verb]) -> bool:
    repeats = [place for place, verb in enumerate(verbs) if isinstance(verb, Repeat)]
    end = next((place for place, verb in enumerate(verbs) if isinstance(verb, WithEpoch)), None)
    if end is None:
        return recipe.weights is not None and not repeats
    if any(isinstance(verb, (Select, Compose, MakesItems, Unbatched)) for verb in verbs[:end]):
        return False
    # Unless the chain goes round, `pad=True` masks whatever lies beyond one pass.
    goes_round = bool(repeats) or recipe.weights is not None
    masks = any(isinstance(verb, Batched) and verb.pad for verb in verbs) and not goes_round
    is_plain = sum(isinstance(verb, Batched) for verb in verbs) <= 1
    return is_plain and not masks and all(place < end for place in repeats)


def _reaches_batcher(steps: list[Step], past: tuple[type[Verb], ...]) -> bool:
    """Whether our collation gets the items, with only such verbs before it."""
    place, batcher = _first(steps, Batched, is_undone=False, collation=collate)
    return batcher is not None and all(isinstance(step.verb, past) for step in steps[:place])


def _obstacle_to_fast_path(parsing: FastPath | str, fast: FastPath | str, steps: list[Step]) -> str:
    reasons = [parsing, fast, *(step.verb.reason for step in steps if isinstance(step.verb, Rows))]
    return next((reason for reason in reasons if isinstance(reason, str)), "")


def _row_tokens(recipe: Recipe) -> int:
    for verb in reversed(recipe.verbs):
        if isinstance(verb, (MakesItems, Compose)):
            return verb.row_tokens if isinstance(verb, Pack) else 0
    lengths = {_row_tokens(source) for _, source in recipe.members}
    return lengths.pop() if len(lengths) == 1 else 0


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
                "max_bytes limits encoded records or counted items: put this shuffle first in the "
                "chain, or right after counted."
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


def _take_fast_path(
    parser: Parser, steps: list[Step], ends_in_columns: bool
) -> tuple[FastPath | str, list[Step]]:
    """Goes from encoded records to batches as columns, with no work for each sample."""
    first = steps[0].verb if steps else None
    fast: FastPath | str
    if isinstance(first, MakesItems) and (ragged := first.column_parser(parser)):
        fast = FastPath(ragged, 1)
    elif not parser.batchable:
        fast = "this parser makes one sample at a time"
    else:
        fast, steps = _columns_to_batcher(parser, steps, ends_in_columns)
    return fast, _columns_after_makers(steps, ends_in_columns)


def _from_items(steps: list[Step], are_columns: bool, ends_in_columns: bool) -> list[Step]:
    """The steps after a counted head or a mix."""
    steps = _columns_after_makers(steps, ends_in_columns)
    return _from_columns(steps, ends_in_columns) if are_columns else steps


def _columns_after_makers(steps: list[Step], ends_in_columns: bool) -> list[Step]:
    for place in reversed(range(len(steps))):
        if isinstance(verb := steps[place].verb, MakesItems) and verb.gives_columns:
            rest = _from_columns(steps[place + 1 :], ends_in_columns)
            steps = [*steps[:place], steps[place]._replace(gives_columns=True), *rest]
    return steps


def _from_columns(steps: list[Step], ends_in_columns: bool) -> list[Step]:
    reached, steps = _columns_to_batcher(Parser(), steps, ends_in_columns)
    return [Step(Rows(reached), "rows"), *steps] if isinstance(reached, str) else steps


def _columns_to_batcher(
    parser: Parser, steps: list[Step], ends_in_columns: bool
) -> tuple[FastPath | str, list[Step]]:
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
    # Columns have no key or URL to rename.
    renames = [v for v in renamings if isinstance(v, Rename) and "__" not in repr(v.names)]
    if not ends_in_columns or len(renames) < len(renamings):
        return "there is no batched", steps
    kept += [Step(RenamedColumns(verb), "rename", gives_columns=True) for verb in renames]
    return FastPath(parser, _HEAVY_ROWS if parser.heavy else 1), kept


def _decode_after_batching(steps: list[Step]) -> list[Step]:
    """Pictures are then decoded straight into the batch, which is the same."""
    steps = list(steps)
    for place in reversed(range(len(steps) - 1)):
        decoding, batching = steps[place : place + 2]
        if not isinstance(decoding.verb, DecodeImages) or decoding.verb.traits.drops:
            continue
        if isinstance(batching.verb, Batched) and batching.verb.collation is collate:
            steps[place : place + 2] = batching, decoding
    for place, (before, step) in enumerate(pairwise(steps), 1):
        is_batched = isinstance(before.verb, Batched) and before.verb.collation is collate
        keeps_all = not any(each.verb.traits.drops for each in steps[:place])
        if isinstance(step.verb, DecodeImages) and is_batched and keeps_all:
            steps[place] = step._replace(verb=replace(step.verb, looks_ahead=True))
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
        if not isinstance(verb, (*_KEEP_KEYS, Rename, ToTuple)):
            return False
    return False


def _first(steps: list[Step], kind: type[V], **fields: object) -> tuple[int, V | None]:
    for place, (verb, *_) in enumerate(steps):
        if isinstance(verb, kind) and all(getattr(verb, k) == v for k, v in fields.items()):
            return place, verb
    return -1, None
