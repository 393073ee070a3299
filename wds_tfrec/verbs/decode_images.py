"""`decode_images`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..images import Image
from ..plan.position import Lap
from ..stages.tally import Handler, is_strict
from .base import Count, Node, Opened, Traits, Verb


@dataclass(frozen=True)
class DecodeImages(Verb):
    name = "decode_images"
    handler: Handler
    images: Mapping[str, Image]

    def output_count(self, inputs: Count) -> Count:
        return inputs

    def open(self, node: Node, lap: Lap, skip: int) -> Opened:
        raise NotImplementedError

    @property
    def traits(self) -> Traits:
        return Traits(drops=not is_strict(self.handler), reorders=False, runs_user_code=False)

    def describe(self) -> str:
        return ""
