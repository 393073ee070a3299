"""The step that compiling puts between columns and a verb that takes samples."""

from __future__ import annotations

from dataclasses import dataclass

from ..plan.position import Lap
from .base import Count, Node, Opened, Traits, Verb


@dataclass(frozen=True)
class Rows(Verb):
    """Gives each row of `Columns` as a sample."""

    name = "rows"
    reason: str  # why the columns go no further

    @property
    def traits(self) -> Traits:
        return Traits(drops=False, reorders=False, runs_user_code=False)

    def output_count(self, inputs: Count) -> Count:
        return inputs

    def describe(self) -> str:
        return ""

    def open(self, node: Node, lap: Lap, skip: int) -> Opened:
        skipped, blocks = node.inputs.open(lap, skip)
        return skipped, (row for block in blocks for row in block.samples(node.consumer.names))
