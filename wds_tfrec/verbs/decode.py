"""`decode`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..stages.decoding import SampleDecoder
from ..stages.tally import is_strict
from .base import Traits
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

    def describe(self) -> str:
        return ""

    def apply(self, value: Any, draws: Draws) -> Any:
        decoded = self.decoder(value)
        return {**decoded, "__key__": value.get("__key__")}
