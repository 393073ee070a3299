"""How many records each rank, worker and step gets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

# What becomes of records that don't fill a last step on every rank: they are dropped, the step
# is filled up (with masked rows or repeats), it is short, or the ranks are free to differ.
Tail = Literal["drop", "fill", "short", "free"]


@dataclass(frozen=True)
class Layout:
    """One consumer, which is a worker of a rank, among all of them."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1

    @property
    def consumers(self) -> int:
        return self.ranks * self.workers


def ceil_div(number: Any, divisor: Any) -> Any:
    """Of whole numbers, or of arrays of them."""
    return -(-number // divisor)


def dealt(items: int, hand: int, hands: int) -> int:
    """How many of `items`, dealt out in turn, go to one hand."""
    return len(range(hand, items, hands))


def in_turn(steps: int, workers: int) -> tuple[int, ...]:
    """How many of a rank's first steps each worker delivers."""
    return tuple(dealt(steps, worker, workers) for worker in range(workers))


@dataclass(frozen=True)
class Partition:
    """So many records, dealt to the ranks in turn. Step s of a rank is worker s mod `workers`'s."""

    records: int
    ranks: int
    workers: int
    batch: int
    tail: Tail

    def __post_init__(self) -> None:
        if self.tail == "short" and self.records // self.ranks < self.steps(0):
            raise ValueError(
                f"{self.records} records in batches of {self.batch} can't give each of "
                f"{self.ranks} ranks the same number of steps without an empty batch. "
                "Use batched(..., pad=True)."
            )

    @property
    def dropped(self) -> int:
        return self.records % (self.ranks * self.batch) if self.tail == "drop" else 0

    def rank_size(self, rank: int) -> int:
        return dealt(self.records - self.dropped, rank, self.ranks)

    def steps(self, rank: int) -> int:
        return ceil_div(self.rank_size(rank if self.tail == "free" else 0), self.batch)

    def quota(self, rank: int, worker: int) -> int:
        return dealt(self.steps(rank), worker, self.workers)

    def taken(self, rank: int, worker: int, batches: int) -> int:
        """The records in a worker's first `batches` batches."""
        steps, lack, moved = self.steps(rank), self._lack(rank), self._moved(rank)
        own = range(worker, steps, self.workers)[:batches]
        return (
            len(own) * self.batch - (steps - 2 in own) * moved - (steps - 1 in own) * (lack - moved)
        )

    def shortened(self, rank: int, worker: int) -> tuple[tuple[int, int], ...]:
        """Which of a worker's batches are not full, and how many records each lacks."""
        last_two = range(self.quota(rank, worker))[-2:]
        sizes = {n: self.taken(rank, worker, n + 1) - self.taken(rank, worker, n) for n in last_two}
        return tuple((n, self.batch - size) for n, size in sizes.items() if size < self.batch)

    def size(self, rank: int, worker: int) -> int:
        return self.taken(rank, worker, self.records)

    def rows(self, rank: int, worker: int, start: int, stop: int) -> np.ndarray:
        """Which of its rank's records a worker's are, from its `start` to its `stop`."""
        batches, within = np.divmod(np.arange(start, stop), self.batch)
        steps = batches * self.workers + worker
        return steps * self.batch + within - (steps == self.steps(rank) - 1) * self._moved(rank)

    def _lack(self, rank: int) -> int:
        return self.steps(rank) * self.batch - self.rank_size(rank)

    def _moved(self, rank: int) -> int:
        """A last step that would be empty takes half of the one before it."""
        return self.batch // 2 if self.tail == "short" and self._lack(rank) == self.batch else 0
