"""`map`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..stages.draws import EarlierDraws
from ..stages.restored_keys import with_key
from .each_item import DROP, Draws, EachItem


@dataclass(frozen=True)
class Map(EachItem):
    """Gives what the function returns, with the sample's key. None drops the sample."""

    name = "map"
    function: Callable[..., Any]
    takes_rng: bool

    def draws_after(self, draws: EarlierDraws, takes_batches: bool) -> EarlierDraws:
        return draws.after_hidden_stage() if takes_batches else draws  # it may move their rows

    def apply(self, value: Any, draws: Draws) -> Any:
        result = self.function(value, draws()) if self.takes_rng else self.function(value)
        if result is None:
            return DROP
        if isinstance(value, dict) and isinstance(result, dict):
            return with_key(result, value.get("__key__"))
        return result
