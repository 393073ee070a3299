"""`batched`, where each batch holds one group."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from ..errors import StaleError
from ..plan.passes import Pass
from ..plan.turns import Turn
from ..stages.columns import origins_of_rows
from ..stages.origins import GROUP, IS_REPEAT, NO_ROWS, Item, digest, located
from .base import Count, Node
from .batched import MASKED_BATCHES_A_PASS, Batched
from .streams import Opened, feed_of

_EVENED = (
    "A bucket has too few samples left for a last batch on every rank, so this rank repeats one. "
    "For exact results, use batched(..., pad=True) or partial=False."
)


@dataclass(frozen=True, kw_only=True)
class BatchedGroups(Batched):
    """The plan says which group each batch holds, and how many rows. `size` is the largest."""

    sizes: tuple[int, ...]
    cure: str  # for an item that is in another group than was counted
    # Set by the schedule: a worker's turns after so many, and the number of all.
    turns: Callable[[int], Iterator[Turn]] = field(default=lambda skip: iter(()))
    steps: int | None = None

    @property
    def batch_sizes(self) -> list[int]:
        return list(self.sizes)

    def output_count(self, inputs: Count) -> Count:
        return inputs if self.steps is None else Count(self.steps)

    def for_statistics(self) -> Batched:
        """Without a plan, only single rows are sure to be of one group."""
        return self._of_size(1).for_statistics()

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        if pass_.is_spare:
            skip = min(skip, MASKED_BATCHES_A_PASS)
            return skip, islice(self._spare(node, pass_), MASKED_BATCHES_A_PASS - skip)
        skip = min(skip, self.steps or 0)
        return skip, node.timed(self._planned(node, node.inputs.open(pass_, skip)[1], skip))

    def _of_size(self, size: int) -> Batched:
        plain = Batched(size, self.collation, self.partial, self.pad, self.joins)
        return replace(plain, renamings=self.renamings)

    def _planned(self, node: Node, items: Iterator[Any], skip: int) -> Iterator[Item]:
        feed, batchers = feed_of(node.inputs, items), [*map(self._of_size, self.sizes)]
        for group, count in self.turns(skip):
            rows = feed.take(count) if count else node.consumer.stand_in(node.inputs, None, group)
            assert len(rows) == max(count, 1)  # what is lost keeps its row
            group, rows = self._of_one_group(group, node, rows)
            origins, batch = batchers[group].batch_of(node, rows)
            if not (count or self.pad):
                node.consumer.tally.counts.update(repeats=1, evened=1)
                node.consumer.tally.warn(_EVENED)
            yield origins if count else NO_ROWS, batch
        feed.take(1)  # which lets the reader report what it found at its end

    def _of_one_group(self, group: int, node: Node, rows: Any) -> tuple[int, Any]:
        """What stands in for a lost record may be of any group, and is then replaced.

        If a whole group is lost, all ranks fill its steps from the next one.
        """
        origins = origins_of_rows(rows)
        for place in np.flatnonzero(origins[:, GROUP] != group).tolist():
            origin = origins[place].tolist()
            if origin[IS_REPEAT]:
                row = node.consumer.stand_in(node.inputs, digest(origin), group)
                rows = rows[:place] + row + rows[place + 1 :]
                origin = origins_of_rows(row)[0].tolist()
                if origin[GROUP] != group and origins[:, IS_REPEAT].all():
                    return origin[GROUP], row * (1 if self.partial else self.sizes[origin[GROUP]])
            if origin[GROUP] != group:
                raise StaleError(
                    "this sample's length is not what it was when the buckets were counted. The "
                    f"data or a function has changed, or the length depends on chance. {self.cure}",
                    *located(origin, node.consumer.names),
                )
        return group, rows

    def _spare(self, node: Node, pass_: Pass) -> Iterator[Item]:
        """Full batches of repeats: masked ones up to a quota, or one in the place of a lost one."""
        if pass_.stand_in is None:
            rows = iter(lambda: node.consumer.stand_in(node.inputs, None), None)
        else:
            feed = feed_of(node.inputs, node.inputs.open(pass_, 0)[1])
            rows = iter(lambda: feed.take(1) or None, None)
        for batch in rows:
            size = self.sizes[origins_of_rows(batch)[0, GROUP]]
            for row in islice(rows, 0 if self.pad else size - 1):
                batch = batch + row
            yield self._of_size(size).batch_of(node, (batch * -(-size // len(batch)))[:size])
