"""All that fixes the order of one source."""

from __future__ import annotations

from typing import Literal, NamedTuple

Strategy = Literal["indexed", "sequential", "sharded"]


class Order(NamedTuple):
    """The fields up to `digest` lay the items on the line. The others shuffle its windows."""

    strategy: Strategy
    seed: int
    shuffles: bool = False  # whether each pass permutes the blocks or the shards
    rotates: bool = False  # whether each pass starts at a random item
    block: int = 0  # the items of a block, at least
    block_bytes: int = 0
    digest: str = ""  # of the blocks or the counts that this gave
    window: int = 1  # the most items that a consumer is dealt at once, if they are indexed
    buffer: int = 1  # the items that are shuffled together
    max_bytes: int = 0  # of the buffer, if there is a limit
    lanes: int = 1
    buffer_seed: int = 0

    def in_pass_of(self, begun: Order) -> Order:
        """A pass keeps the line with which it began, whatever buffer finishes it."""
        split = self._fields.index("window")
        return Order._make((*begun[:split], *self[split:]))
