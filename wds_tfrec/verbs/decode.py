"""`decode`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from ..plan.passes import Pass
from ..stages.decoding import SampleDecoder
from ..stages.origins import Item
from ..stages.tally import is_strict
from .base import Node, Traits
from .each_item import Draws, EachItem


@dataclass(frozen=True)
class Decode(EachItem):
    """Decodes the bytes of a sample by their content or their key."""

    name = "decode"
    decoder: SampleDecoder
    has_user_decoders: bool

    @property
    def traits(self) -> Traits:
        return Traits(
            drops=not is_strict(self.handler), reorders=False, runs_user_code=self.has_user_decoders
        )

    @property
    def decodes_pictures(self) -> bool:  # type: ignore[override]
        return self.decoder.without_images() is not self.decoder

    def for_statistics(self) -> Decode:
        return replace(self, decoder=self.decoder.without_images())

    def outputs(self, node: Node, pass_: Pass, items: Iterator[Item]) -> Iterator[Item]:
        if not pass_.is_spare:  # which may be a single sample
            items = self.decoder.watched(items, node.consumer.tally.warn, itemgetter(1))
        return super().outputs(node, pass_, items)

    def apply(self, value: Any, draws: Draws) -> Any:
        decoded = self.decoder(value)
        return {**decoded, "__key__": value.get("__key__")}
