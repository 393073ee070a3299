"""`frames`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..features import Parser
from ..plan.position import Lap
from ..stages.tally import Handler, is_strict
from .base import Node, Traits
from .makes_items import MakesItems


@dataclass(frozen=True)
class Frames(MakesItems):
    name = "frames"
    handler: Handler
    offsets: Mapping[str, Any]
    keep: str | None
    gives_columns = False
    least_block_items = 1

    def column_parser(self, parser: Parser) -> Parser | None:
        return None

    def outputs(self, node: Node, lap: Lap, inputs: Iterator[Any]) -> Iterator[Any]:
        raise NotImplementedError

    @property
    def traits(self) -> Traits:
        return Traits(drops=not is_strict(self.handler), reorders=True, runs_user_code=False)

    def describe(self) -> str:
        return "frames"
