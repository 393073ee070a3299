"""The step that compiling puts between columns and a verb that takes samples."""

from __future__ import annotations

from dataclasses import dataclass

from ..plan.passes import Pass
from .base import Node, OneToOne
from .streams import Opened


@dataclass(frozen=True)
class Rows(OneToOne):
    """Gives each row of `Columns` as a sample."""

    name = "rows"
    is_one_by_one = True
    reason: str  # why the columns go no further

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        skipped, blocks = node.inputs.open(pass_, skip)
        return skipped, (row for block in blocks for row in block.samples(node.consumer.names))
