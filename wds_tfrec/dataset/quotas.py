"""The last pass of compiling, and the only one that depends on the layout."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..plan.steps import Layout, Partition
from ..verbs.base import Count
from ..verbs.fill import Fill
from .program import Program, Step

_NEVER_DROPS = (
    "The steps are used up but records remain, and pad=True never drops any. Raise "
    "with_epoch's count, or to train on short epochs leave out pad=True. If the data is split by "
    'shards, splitting by records (split_by="auto", with no hook) may be enough.'
)
_UNEVEN = (
    "The shards are uneven, so equal steps leave some records unread. Split by "
    'records (split_by="auto", with no hook), or pass equal_steps=False.'
)
_SAME_RECORDS = (
    "with_epoch cuts the data short and the shards are not shuffled, so every epoch "
    "sees the same records. Add .shuffle(n) before it, or pass shardshuffle=True."
)


def output_count(steps: Iterable[Step], count: Count) -> Count:
    for step in steps:
        count = step.verb.output_count(count)
    return count


def fill_quotas(
    program: Program, layout: Layout, partition: Partition | None, keeps_in_step: bool
) -> list[Step]:
    """Adds `Fill` wherever a number of items is promised.

    There is a `partition` if the counts decide the steps of all ranks.
    """
    steps, batcher, place = list(program.steps), program.batcher, program.batcher_place
    is_masked = bool(batcher and batcher.pad)
    padded_quota = None
    if program.epoch:
        # A worker's part is whole batches, if they are still to be made.
        batch = program.batch if program.epoch_place < place else 1
        quota = Partition(program.epoch.quota, 1, layout.workers, batch, "free")
        varies = program.shuffles_shards or program.recipe.shard_shuffle or program.recipe.weights
        epoch = replace(
            program.epoch,
            quota=quota.size(0, layout.worker),
            rows_per_item=program.batch // batch,
            surplus="" if varies else _SAME_RECORDS,
            is_masked=is_masked,
        )
        steps[program.epoch_place] = steps[program.epoch_place]._replace(verb=epoch)
        padded_quota = epoch.quota if program.pads_to_epoch else None
    elif partition and is_masked:
        padded_quota = partition.quota(layout.rank, layout.worker)
    elif partition and batcher:
        rows = partition.size(layout.rank, layout.worker)
        fill = Fill(rows, surplus=_UNEVEN if batcher.partial else "")
        batcher = replace(batcher, shortened=partition.shortened(layout.rank, layout.worker))
        steps[place : place + 1] = [
            Step(fill, steps[place].label, gives_columns=_takes_columns(program, place)),
            steps[place]._replace(verb=batcher),
        ]
    if padded_quota is not None:
        fill = Fill(padded_quota, surplus=_NEVER_DROPS, refuses_surplus=True, is_masked=True)
        steps.insert(place + 1, Step(fill, steps[place].label))
    if keeps_in_step:
        steps.append(Step(_last_fill(program, steps, layout, partition), "end 0"))
    return steps


def _last_fill(
    program: Program, steps: list[Step], layout: Layout, partition: Partition | None
) -> Fill:
    """Makes up for whatever the steps after the last quota drop."""
    batcher, evening = program.batcher, ""
    quota = output_count(steps, Count(0)).items or 0
    if partition and not batcher:
        quota = partition.quota(layout.rank, layout.worker)
        if partition.size(layout.rank, layout.worker) < quota:
            evening = (
                f"{partition.records} records don't divide among {layout.ranks} ranks, so "
                "this rank repeats one. For exact results, use batched(n, pad=True)."
            )
    return Fill(
        quota,
        rows_per_item=program.batch,
        surplus=_UNEVEN if not batcher or batcher.partial else "",
        is_masked=bool(batcher and batcher.pad),
        evening=evening,
    )


def _takes_columns(program: Program, place: int) -> bool:
    if place:
        return program.steps[place - 1].gives_columns
    return not isinstance(program.fast, str)
