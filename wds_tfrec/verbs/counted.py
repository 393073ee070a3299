"""`counted`."""

from __future__ import annotations

from ..forking import cached_property
from ..index.items import ItemCounts
from ..index.scattering import Scattering
from ..plan.passes import Pass
from .base import Draft, Node, OneToOne
from .streams import Opened


class Counted(OneToOne):
    """Marks the end of a chain's head, which compiling takes out to run block by block.

    All datasets made from this one share it, so that the head is counted once.
    """

    name = "counted"
    ends_head = is_planned = True

    def __init__(
        self,
        count_file: str | None,
        scattering: Scattering | None = None,
        *,
        is_as_released: bool = False,
    ) -> None:
        self.count_file = count_file  # None if a verb counts by itself
        self.scattering = scattering  # if each block should take records from all over the data
        self.is_as_released = is_as_released  # whether it cuts the blocks that old states rest on
        self.counts: ItemCounts | None = None

    @cached_property
    def as_released(self) -> Counted:
        return Counted(self.count_file, is_as_released=True)

    def describe(self) -> str:
        return "counted"

    def add_to(self, draft: Draft) -> None:
        """It is no step."""

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        return node.inputs.open(pass_, skip)
