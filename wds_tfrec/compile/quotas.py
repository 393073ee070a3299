"""The last part of compiling, and the only one that depends on the layout."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..plan.steps import Layout, Partition
from ..verbs.base import Count, Step
from ..verbs.fill import Fill
from ..verbs.repeat import Repeat
from ..verbs.with_epoch import WithEpoch
from .program import Program, output_count

_NEVER_DROPS = (
    "The steps are used up but records remain, and pad=True never drops any. Raise "
    "with_epoch's count, or to train on short epochs leave out pad=True. If the data is split by "
    'shards, splitting by records (split_by="auto", with no hook) may be enough.'
)
_UNEVEN = (
    "The shards are uneven, so equal steps leave some records unread, others in each epoch. Split "
    'by records (split_by="auto", with no hook), or pass equal_steps=False.'
)


def with_passes(program: Program, steps: list[Step]) -> list[Step]:
    """`repeat` leaves the steps. Where the plan can't do its work, it goes where that is needed."""
    draft, steps = program.draft, list(steps)
    written = program.place(draft.repeat or draft.epoch)
    if program.goes_by_passes and (program.times != 1 or program.is_fresh_sample):
        # After the stages that must see a pass end, so that batches run on into the next pass.
        place = program.last_place(written, reorders=True) + 1
        is_cut_next = program.last_place(program.place(draft.epoch)) < place
        passes = Repeat(program.times, goes_on=program.is_fresh_sample and is_cut_next)
        steps.insert(place, Step(passes, "passes"))
    return [step for step in steps if step.label != draft.repeat]


def with_quotas(
    program: Program,
    steps: list[Step],
    layout: Layout,
    *,
    quota: int,
    partition: Partition | None,
    keeps_in_step: bool,
) -> list[Step]:
    """Adds `Fill` wherever a number of items is promised.

    `quota` is what is left of `with_epoch`'s. There is a `partition` if counts decide the steps.
    """
    steps, batcher, labels = list(steps), program.batcher, [step.label for step in steps]
    place = labels.index(program.batcher_label) if program.batcher_label else -1
    is_masked, padded_quota = program.is_masked, None
    if program.draft.epoch:
        # A worker's part is whole batches, if they are still to be made.
        whole, rows = program.batch if program.counts_rows else 1, program.draft.rows_per_item
        own = Partition(quota, 1, layout.workers, whole, "free").size(0, layout.worker)
        at = labels.index(program.draft.epoch)
        steps[at] = steps[at]._replace(verb=WithEpoch(own, rows, is_masked=is_masked))
        is_direct = output_count(steps[place + 1 : at], Count(1)).items and rows == program.batch
        if program.is_evaluation and is_masked and place < at and is_direct:
            padded_quota = own
    elif partition and is_masked:
        padded_quota = partition.quota(layout.rank, layout.worker)
    elif partition and batcher:
        rows = partition.size(layout.rank, layout.worker)
        fill = Fill(rows, surplus=_UNEVEN if batcher.partial else "")
        batching: Any = steps[place].verb
        batching = replace(batching, shortened=partition.shortened(layout.rank, layout.worker))
        steps[place : place + 1] = [Step(fill, "fill"), steps[place]._replace(verb=batching)]
    if padded_quota is not None:
        fill = Fill(padded_quota, surplus=_NEVER_DROPS, refuses_surplus=True, is_masked=True)
        steps.insert(place + 1, Step(fill, "fill"))
    if keeps_in_step:
        steps.append(Step(_last_fill(program, steps, layout, partition), "end"))
    return steps


def _last_fill(
    program: Program, steps: list[Step], layout: Layout, partition: Partition | None
) -> Fill:
    """Makes up for whatever the steps after the last quota leave out."""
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
        is_masked=program.is_masked,
        evening=evening,
    )
