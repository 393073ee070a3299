"""`unbatched` and `unlisted`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from ..plan.passes import Pass
from ..stages.collation import rows_of
from ..stages.draws import EarlierDraws
from ..stages.joins import NO_JOINS, Joins
from ..stages.masks import mask_of
from ..stages.origins import IS_REPEAT, Item, Origin, parts_of, recovered, repeats_in, rows_in
from .base import Count, Draft, Node, Traits, Verb
from .batched import Batched
from .streams import Opened


@dataclass(frozen=True)
class Unbatched(Verb):
    """Gives the rows of batches or the items of lists, without any padding."""

    name = "unbatched"
    nesting = -1
    joins: Joins = NO_JOINS  # of its inputs
    undoes: Batched | None = None  # set by compiling

    @property
    def traits(self) -> Traits:
        return Traits(drops=False, reorders=True, runs_user_code=False)

    def output_count(self, inputs: Count) -> Count:
        return (inputs.contents or Count(None))._replace(is_filtered=inputs.is_filtered)

    @property
    def hides_count(self) -> bool:
        return True

    def add_to(self, draft: Draft) -> None:
        if not draft.batchers:
            draft.append(self)
            return
        label, batcher = draft.batchers[-1]
        is_filled = draft.place(draft.epoch) > draft.place(label)
        draft.rewrite(label, replace(batcher, is_undone=True, is_filled=is_filled))
        draft.append(replace(self, undoes=batcher))
        draft.batchers.pop()

    def draws_after(self, draws: EarlierDraws, takes_batches: bool) -> EarlierDraws:
        return draws if takes_batches else draws.after_hidden_stage()

    def joins_after(self, joins: Joins) -> Joins:
        return replace(joins, depth=max(joins.depth - 1, 0))

    def describe(self) -> str:
        return "unbatched"

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        return 0, node.timed(self._rows(node.inputs.open(pass_, 0)[1], node, pass_))

    def _rows(self, batches: Iterator[Item], node: Node, pass_: Pass) -> Iterator[Item]:
        serials = count()
        for origin, batch in batches:
            values = self._real_rows(batch, origin, pass_)
            parts = parts_of(origin)
            if not isinstance(origin, list) and len(parts) == len(values):
                yield from zip(parts, values, strict=True)
                continue
            for value in values:
                found = recovered(value, next(serials), origin)
                found[IS_REPEAT] |= pass_.is_spare
                yield found, value

    def _real_rows(self, batch: Any, origin: Origin, pass_: Pass) -> list[Any]:
        made = self.undoes
        mask = mask_of(batch) if made and made.pad else None
        if made and made.collation is None and mask is not None and isinstance(batch[0], list):
            batch = batch[0]
        values = batch if self._lists_samples(batch, origin) else list(rows_of(batch, self.joins))
        if not (made and made.pad):
            return values
        if pass_.is_spare and not rows_in(origin):  # a later quota needs rows, even masked ones
            return values
        if mask is not None and len(mask) == len(values) and not repeats_in(origin):
            return [value for value, is_real in zip(values, mask.tolist(), strict=True) if is_real]
        if len(values) == made.size and not isinstance(origin, list):
            return values[: len(parts_of(origin))]
        return values

    def _lists_samples(self, batch: Any, origin: Origin) -> bool:
        """A list holds samples or, as torch's collation makes of tuples, columns."""
        if not isinstance(batch, list):
            return False
        if self.undoes and self.undoes.collation is None:
            return True
        if not all(isinstance(part, Mapping) for part in batch):
            return False
        if not (self.undoes and batch):
            return True
        try:
            rows = sum(1 for _ in rows_of(batch, self.joins))
            return rows not in (rows_in(origin), self.undoes.size)
        except (TypeError, ValueError):
            return True


@dataclass(frozen=True)
class Unlisted(Unbatched):
    """Takes a list for its items, even where they could be the columns of a batch."""

    name = "unlisted"

    def describe(self) -> str:
        return "unlisted"

    def _lists_samples(self, batch: Any, origin: Origin) -> bool:
        if not isinstance(batch, list):
            raise TypeError(f"unlisted needs lists, not {type(batch).__name__}. Use unbatched().")
        return True
