"""`flat_map`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..plan.passes import Pass
from ..stages.draws import EarlierDraws
from ..stages.masks import MaskWatch
from ..stages.origins import Item, Origin, recovered, repeats_in, rows_in
from ..stages.restored_keys import with_key
from ..stages.tally import Handler, is_strict
from .base import Node, Traits
from .each_item import generator_for
from .makes_items import MakesItems, items_of_each


@dataclass(frozen=True)
class FlatMap(MakesItems):
    """Gives all that the function gives. A dict's key is the sample's, a colon and its place."""

    name = "flat_map"
    handler: Handler
    function: Callable[..., Iterable[Any]]
    takes_rng: bool
    precedes_padding: bool = False  # set by compiling

    @property
    def traits(self) -> Traits:
        return Traits(drops=not is_strict(self.handler), reorders=True, runs_user_code=True)

    def describe(self) -> str:
        return "flat_map"

    def before_padding(self) -> FlatMap:
        return replace(self, precedes_padding=True)

    def draws_after(self, draws: EarlierDraws, takes_batches: bool) -> EarlierDraws:
        return draws.after_hidden_stage() if takes_batches else draws.after_new_items()

    def outputs(self, node: Node, pass_: Pass, inputs: Iterator[Any]) -> Iterator[Any]:
        watch = MaskWatch(self.name)

        def samples() -> Iterator[Item]:
            for origin, value in inputs:
                arguments = [watch.given(value) if node.carries_mask else value]
                if self.takes_rng:
                    arguments.append(generator_for(origin, node, pass_))
                yield origin if isinstance(origin, list) else self._as_one_sample(origin), arguments

        for origin, item in items_of_each(self._items, samples(), node, self.handler):
            yield origin, watch.checked(item, has_same_rows=False)

    def _as_one_sample(self, batch: Origin) -> Origin:
        """The items of a batch count as those of its first row."""
        if self.precedes_padding and 0 < repeats_in(batch) < rows_in(batch):
            raise ValueError(
                "flat_map takes a batch with some repeated rows, so pad=True can't mask them. "
                "Put with_epoch after flat_map."
            )
        return batch[0].tolist() if len(batch) else recovered(None, 0, batch)

    def _items(self, arguments: list[Any]) -> Iterator[Any]:
        sample = arguments[0]
        key = sample.get("__key__") if isinstance(sample, dict) else None
        items = self.function(*arguments)
        if items is None or isinstance(items, (Mapping, str, bytes)):
            raise TypeError(
                f"flat_map's function must give a list of items or yield them, and this one "
                f"returned {type(items).__name__}. For one item of each sample, use map."
            )
        for number, item in enumerate(items):
            has_key = isinstance(key, str | int) and isinstance(item, dict)
            yield with_key(dict(item), f"{key}:{number}") if has_key else item
