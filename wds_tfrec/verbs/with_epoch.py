"""`with_epoch`."""

from __future__ import annotations

from dataclasses import dataclass

from .base import Count
from .fill import Fill


@dataclass(frozen=True)
class WithEpoch(Fill):
    """A quota that the user sets for a rank. Compiling gives each worker its part."""

    name = "with_epoch"
    shortage_is_normal: bool = True

    def output_count(self, inputs: Count) -> Count:
        return Count(self.quota)

    def for_statistics(self) -> None:
        return None

    def describe(self) -> str:
        return f"with_epoch({self.quota})"
