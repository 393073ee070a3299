"""The step that compiling puts between columns and a verb that takes samples."""

from __future__ import annotations

from dataclasses import dataclass

from ..plan.passes import Pass
from .base import Count, Node, Traits, Verb
from .streams import Opened


@dataclass(frozen=True)
class Rows(Verb):
    """Gives each row of `Columns` as a sample."""

    name = "rows"
    is_one_by_one = True
    reason: str  # why the columns go no further

    @property
    def traits(self) -> Traits:
        return Traits(drops=False, reorders=False, runs_user_code=False)

    def output_count(self, inputs: Count) -> Count:
        return inputs

    def describe(self) -> str:
        return ""

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        skipped, blocks = node.inputs.open(pass_, skip)
        return skipped, (row for block in blocks for row in block.samples(node.consumer.names))
