"""All that one consumer may hold ahead of the training loop, beyond its shuffle buffers.

Each queue has a fixed part of it, so none can starve another. Each also takes one job whatever its
size, so none can deadlock.
"""

from __future__ import annotations

import math
from typing import NamedTuple

DEFAULT_BYTES = 512_000_000  # for a rank: half a second of a fast store, to ride out stragglers
_FIRST_PART = 8


class Budget(NamedTuple):
    fetched: float  # bytes of shards that are requested, or wait to be shuffled
    filled: float  # records that are being parsed, packed or decoded, and what they become
    batches: float  # that are finished

    @classmethod
    def of(cls, nbytes: float) -> Budget:
        return cls(nbytes / 2, nbytes / 4, nbytes / 4)

    def part(self, share: float) -> Budget:
        """For one source of a mix."""
        return Budget(*(nbytes * share for nbytes in self))


UNLIMITED = Budget.of(math.inf)


def growing(most: float, used: float) -> float:
    """How much to request once so much has been used. A short look then fetches little."""
    return min(most / _FIRST_PART + used, most)
