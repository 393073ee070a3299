"""Equal steps, `len` and few repeats: what is said where a schedule can't keep one of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from ..backends.ranks import is_spmd
from ..compile.compiler import joins_of
from ..compile.recipe import Recipe
from ..errors import printable
from ..index.catalog import CURES
from ..verbs.streams import EMPTY
from .schedule import Schedule

_COUNTED = "put .counted(path) after flat_map, pack or frames (in a mix, within each source)"
_UNEQUAL = "end the chain with with_epoch(steps), or pass equal_steps=False"
_MANY_LOST = (
    "Over 1% of this rank's epoch is repeats, in the place of samples that a handler has skipped. "
    "Mend the data, or drop such samples with .select(...)."
)
_LEAST_ENDLESS_ROWS = 10_000  # that stand for an epoch, where neither it nor a pass has a length


def check_steps(schedule: Schedule) -> None:
    """Raises where ranks could end up with unequal steps, or with the same data."""
    recipe, program, ranks = schedule.recipe, schedule.program, schedule.layout.ranks
    if schedule.keeps_in_step and not schedule.has_fixed_quotas:
        raise ValueError(_why_unequal(schedule))
    if (program.quota or program.times != 1) and schedule.needs_counts and not schedule.total:
        raise ValueError(EMPTY)
    if ranks > 1 and len(set(recipe.selected or ())) == len(recipe.catalog.urls):
        raise ValueError(
            f"shard_selection returned every shard, so all {ranks} ranks would get the same data. "
            "Return this rank's part or, if that is meant, pass rank=0, world_size=1."
        )
    if recipe.selected is not None and schedule.is_equal_by_counts:
        own, mean = schedule.sources[0].counts[list(recipe.selected)].sum(), schedule.total / ranks
        if own > 2 * mean or (own < mean / 2 and not program.is_masked):
            raise ValueError(
                f"shard_selection gives this rank {own} of {schedule.total} records, far from an "
                f"even share of {ranks}, so equal steps would repeat or leave out most of them. "
                f"Leave the hook out, {_UNEQUAL}."
            )


def check_shapes(recipe: Recipe, ranks: int) -> None:
    """Raises for batches that SPMD can't shard by rows, or not alike on all hosts."""
    if not (is_spmd() and (joins := joins_of(recipe)).depth):
        return
    if joins.ragged:
        raise ValueError(
            f"Under SPMD each tensor is sharded by rows, and the ragged {list(joins.ragged)} of "
            "these batches have none. Put .pad_to({key: length}) before .batched."
        )
    if joins.padded and ranks > 1:
        raise ValueError(
            'Under SPMD all hosts need the same shapes, which "longest" does not give '
            f"{list(joins.padded)}. Give pad_to a length."
        )


def check_stock_batches(recipe: Recipe, rows: int) -> None:
    """A stock DataLoader makes a batch of so many items, whatever their buckets."""
    if rows > 1 and recipe.grouped:
        raise ValueError(
            "A DataLoader's batch_size would mix the buckets. End the chain in .batched(...) and "
            "pass batch_size=None, or use wds_tfrec.Loader, or wds_tfrec.for_transformers.Trainer."
        )


def _why_unequal(schedule: Schedule) -> str:
    program, hangs = schedule.program, "and a rank that runs out makes the others hang"
    if program.makes_uncounted_items and not schedule.recipe.has_hook:
        return f"The number of items is not known, {hangs}: {_COUNTED}. Or else {_UNEQUAL}."
    if program.count.is_filtered:
        return (
            f"How many items select keeps is not known, {hangs}. It counts itself only on local "
            "shards, ahead of mix and batched, with no hook and no rng. Put .counted(path) after "
            f"it, unless it draws by chance. Or else {_UNEQUAL}."
        )
    if schedule.recipe.can_count or program.quota:
        cause = "compose, or unbatched without its batched, may change the number of items"
        return f"{cause}, {hangs}: {_UNEQUAL}."
    return f"The shards' counts are unknown, so ranks may get unequal steps. {CURES}, {_UNEQUAL}."


def length_of(schedule: Schedule) -> int:
    """The items that this rank gets, or a TypeError."""
    program = schedule.program
    cure = "Use with_epoch(steps) to fix it, or with_length(n) to declare it."
    if program.is_endless:
        raise TypeError(f"A dataset that repeats for ever has no length. {cure}")
    if program.count.items is None and program.makes_uncounted_items:
        raise TypeError(f"The length is not known unless you {_COUNTED}. {cure}")
    if program.count.items is None:
        raise TypeError(f"The length is not known after compose or unbatched. {cure}")
    if program.count.is_filtered and not schedule.has_fixed_quotas:
        raise TypeError(
            f"The length is not known after select, unless .counted(path) follows. {cure}"
        )
    steps = [schedule.steps_of(worker) for worker in range(schedule.layout.workers)]
    if None not in steps:
        return sum(filter(None, steps))
    if schedule.recipe.has_hook:
        raise TypeError(f"The length is not known with shard_selection or shard_shuffle. {cure}")
    raise TypeError(f"The length is not known without the shards' counts. {CURES}. {cure}")


def check_repeats(schedule: Schedule, total: Callable[[str], int], steps: int) -> str:
    """Of a rank's counters after so many steps. It returns what to warn of, if anything."""
    program = schedule.program
    filled, lost = total("map_filled"), min(total("lost"), total("repeats"))
    if not (filled or lost) or program.draft.carries_mask:
        return ""
    rows = program.quota * program.draft.rows_per_item
    if not rows:
        ranks = schedule.layout.ranks
        whole = schedule.total // ranks if schedule.is_counted else _LEAST_ENDLESS_ROWS
        rows = whole * program.times if program.times else max(whole, steps * program.batch)
    if filled > rows / 100:
        raise ValueError(
            "A map has dropped over 1% of this rank's epoch by returning None. The steps are fixed "
            "beforehand, so repeats have had to take those rows. Drop samples with .select(...)."
        )
    return _MANY_LOST * (lost > rows / 100)


def why_no_batch(schedule: Schedule, records_read: int) -> str:
    """For an epoch that has given a rank nothing."""
    program, catalog, ranks = schedule.program, schedule.recipe.catalog, schedule.layout.ranks
    empty = f"its shards, such as {printable(catalog.names[0])}, are empty"
    empty += ", or a slice or a fold leaves nothing" * bool(catalog.subset)
    if schedule.is_counted and not schedule.total:
        if made_nothing := _made_nothing(schedule):
            return f"The dataset has no items: {made_nothing}."
        return f"The dataset has no records: {empty}."
    may_drop = program.may_drop or program.runs_user_code or program.makes_uncounted_items
    causes = {
        f"the dataset has no records, as {empty}": not (schedule.is_counted or records_read),
        "the stages drop them all": may_drop,
        "all samples are too long for bucketed": program.draft.grouped and not program.drops_tail,
        "they don't fill one batch on each rank, under partial=False": program.drops_tail,
        "the other ranks have them all": ranks > 1 and not schedule.keeps_in_step,
    }
    return f"This epoch has no batch: {', or '.join(filter(causes.get, causes))}."


def _made_nothing(schedule: Schedule) -> str:
    """Of a source that has records, and whose counted verbs have made no item of them."""
    for source in schedule.sources:
        if source.items and source.program.head and source.records:
            verbs = " and ".join(step.verb.name for step in source.program.head.steps)
            left_out = sum(source.items.left_out, Counter[str]())
            reasons = ", ".join(f"{name}: {count:,}" for name, count in sorted(left_out.items()))
            return f"{verbs} left nothing of {source.records:,} records" + (
                f" ({reasons})" if reasons else ""
            )
    return ""
