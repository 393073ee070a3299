"""An epoch, or what an earlier layout has left of one, for all consumers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from ..forking import cached_property
from .blend import Blend, shares_of
from .cursor import Cursor
from .dealing import Deal
from .order import Order
from .seeds import derive
from .steps import Partition

ENDLESS = 1 << 56  # the items of an epoch that has no end


@dataclass(frozen=True)
class Epoch:
    """Each consumer's quota of each source. The sequences have an entry for each source."""

    partition: Partition
    phase: int  # the items that the mix has given before
    weights: Sequence[int]
    sizes: Sequence[int]  # of a pass
    cursors: Sequence[Cursor]
    orders: Sequence[Order]

    @cached_property
    def blend(self) -> Blend:
        items = self.partition.records - self.partition.dropped
        totals = shares_of(self.weights, self.phase, items)
        return Blend(totals, self.partition, derive(self.phase, *(o.seed for o in self.orders)))

    @cached_property
    def deals(self) -> list[Deal]:
        partition = self.partition
        quotas = self._taken([partition.records] * partition.workers)
        # A source of a mix has rows of every batch, so its consumers take turns row by row.
        batch = partition.batch if len(self.weights) == 1 else 1
        each = zip(self.cursors, self.sizes, self.orders, quotas, strict=True)
        return [Deal(cursor, size, order, quota, batch) for cursor, size, order, quota in each]

    def after(self, received: Sequence[int]) -> list[Cursor]:
        """The cursors once each worker of each rank has delivered so many batches."""
        taken = zip(self.deals, self._taken(received), strict=True)
        return [deal.after(items.ravel()) for deal, items in taken]

    def _taken(self, batches: Sequence[int]) -> np.ndarray:
        """By source, rank and worker."""
        partition = self.partition
        counts = [
            self.blend.counts(rank, worker, partition.taken(rank, worker, batches[worker]))
            for rank, worker in product(range(partition.ranks), range(partition.workers))
        ]
        return np.array(counts, np.int64).T.reshape(-1, partition.ranks, partition.workers)
