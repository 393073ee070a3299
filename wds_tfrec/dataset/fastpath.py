"""Decides whether a chain can go from encoded records to batches with no work per sample."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..features import Parser
from ..stages.collation import collate
from ..stages.columns import Columns
from ..stages.verbs import Batch, EachItem, Epoch, Repeat
from .cursor import Cursor, Item
from .recipe import Recipe
from .tally import Tally


@dataclass(frozen=True)
class FastPath:
    parser: Parser  # with any `pad_to` built in
    batcher_place: int
    batch: int
    renamings: list[EachItem]

    def collate(self, rows: Columns, urls: list[str], tally: Tally) -> Any:
        def renamed(items: Iterator[Item]) -> list[Any]:
            for stage in self.renamings:
                items = Cursor(stage, items, tally, urls, seeds=(0, 0)).outputs()
            return [value for _, value in items]

        if rows.is_uneven:  # the renamings may yet leave out what differs
            return collate(renamed(rows.samples(urls)))
        batch = rows.batch(urls)
        # A key that the batch lacks is one that its first record lacks, so errors name that.
        return renamed(iter([(rows.places[0].tolist(), batch)]))[0] if self.renamings else batch


def plan_fast_path(recipe: Recipe) -> FastPath | None:
    parser: Parser | None = recipe.parser
    renamings: list[EachItem] = []
    for place, stage in enumerate(recipe.stages):
        if parser is None or not parser.batchable:
            break
        if isinstance(stage, Batch) and stage.collate is collate:
            return FastPath(parser, place, stage.size, renamings)
        if isinstance(stage, EachItem) and stage.only_names and not stage.may_drop:
            renamings.append(stage)
        elif isinstance(stage, EachItem) and stage.padding and not renamings:
            parser = parser.padded(stage.padding)
        elif not isinstance(stage, (Epoch, Repeat)):
            break
    return None
