"""Decides whether a chain can go from encoded records to batches with no work per sample."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from ..features import Parser
from ..stages.collation import collate
from ..stages.verbs import Batch, EachItem, Epoch, Repeat
from .recipe import Recipe


@dataclass(frozen=True)
class FastPath:
    parser: Parser  # with any `pad_to` built in
    batcher_place: int
    batch: int
    renamings: list[EachItem]

    def finish(self, batch: Any) -> Any:
        for stage in self.renamings:
            [batch] = stage.apply(_Alone(batch))
        return batch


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


class _Alone:
    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __iter__(self) -> Iterator[Any]:
        yield self._batch

    def handle(self, error: Exception) -> NoReturn:
        raise error
