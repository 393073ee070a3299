"""`counted`."""

from __future__ import annotations

from ..index.items import ItemCounts
from ..plan.passes import Pass
from .base import Count, Draft, Node, Traits, Verb
from .streams import Opened


class Counted(Verb):
    """Marks the end of a chain's head, which compiling takes out to run block by block.

    All datasets made from this one share it, so that the head is counted once.
    """

    name = "counted"
    ends_head = is_planned = True

    def __init__(self, count_file: str | None) -> None:
        self.count_file = count_file  # None if `pack` or `frames` counts by itself
        self.counts: ItemCounts | None = None

    @property
    def traits(self) -> Traits:
        return Traits(drops=False, reorders=False, runs_user_code=False)

    def output_count(self, inputs: Count) -> Count:
        return inputs

    def describe(self) -> str:
        return "counted"

    def add_to(self, draft: Draft) -> None:
        """It is no step."""

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        return node.inputs.open(pass_, skip)
