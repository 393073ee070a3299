"""`pad_to`, with a length for each group."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ..errors import DataError, ParseError
from ..features import Padding
from ..features.padding import LENGTH_SUFFIX, LONGEST
from ..plan.passes import Pass
from ..stages.columns import Columns
from ..stages.origins import GROUP, located
from ..stages.tally import Handler, is_strict
from .base import ColumnPath, Draft, Node, Step
from .each_item import Draws
from .grouped import Grouped, for_each_group, is_list
from .pad_to import PadTo


@dataclass(frozen=True, kw_only=True)
class PadGroups(PadTo):
    """On the fast path the parser leaves the lists ragged, and each batch is padded in one go."""

    paddings: tuple[Padding, ...]  # `padding` is the first of them
    keys: tuple[str, ...]  # whose lengths differ between the groups
    for_parser: Padding  # with "longest" for those

    @classmethod
    def of(
        cls, handler: Handler, grouped: Grouped | None, lengths: Mapping[str, Any], **options: Any
    ) -> PadGroups:
        keys = tuple(key for key in lengths if is_list(lengths[key]))
        lists = [for_each_group(grouped, lengths[key], "pad_to") for key in keys]
        each = (dict(zip(keys, sizes, strict=True)) for sizes in zip(*lists, strict=True))
        paddings = tuple(Padding({**lengths, **own}, **options) for own in each)
        if not all(padding.lengths[key] for padding in paddings for key in keys):
            raise ValueError(f'pad_to takes "{LONGEST}" for all buckets, and not in a list.')
        for_parser = Padding({**lengths, **dict.fromkeys(keys, LONGEST)}, **options)
        return cls(handler, paddings[0], paddings=paddings, keys=keys, for_parser=for_parser)

    def add_to(self, draft: Draft) -> None:
        if draft.batchers:
            raise ValueError(
                "pad_to with a list of lengths pads samples, so put it before batched."
            )
        draft.append(self)

    def take_columns(self, path: ColumnPath, step: Step) -> bool:
        may_skip = self.padding.overflow == "error" and not is_strict(self.handler)
        if may_skip or not PadTo(self.handler, self.for_parser).take_columns(path, step):
            return False
        path.steps.append(step._replace(gives_columns=True))
        return True

    def outputs(self, node: Node, pass_: Pass, items: Iterator[Any]) -> Iterator[Any]:
        if node.gives_columns:
            return (self._padded(node, rows) for block in items for rows in _by_group(block))
        marked = ((origin, (origin[GROUP], value)) for origin, value in items)
        return super().outputs(node, pass_, marked)

    def apply(self, value: Any, draws: Draws) -> Any:
        group, sample = value
        return self._padding_of(group).apply(sample, self.empties)

    def _padding_of(self, group: int) -> Padding:
        """A sample that has outgrown all groups is for `batched` to report."""
        return self.paddings[min(group, len(self.paddings) - 1)]

    def _padded(self, node: Node, rows: Columns) -> Columns:
        padding, values = self._padding_of(int(rows.origins[0, GROUP])), dict(rows.values)
        try:
            for key in self.keys:
                values[key], values[key + LENGTH_SUFFIX] = padding.pad_rows(key, values[key])
        except ParseError as error:
            place = located(rows.origins[error.row].tolist(), node.consumer.names)
            raise DataError(str(error), *place) from None
        return Columns(values, rows.origins)


def _by_group(block: Columns) -> Iterator[Columns]:
    borders = np.flatnonzero(np.diff(block.origins[:, GROUP], prepend=-1, append=-1))
    return (block[start:stop] for start, stop in pairwise(borders.tolist()))
