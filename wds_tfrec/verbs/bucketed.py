"""`bucketed`."""

from __future__ import annotations

import numbers
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..errors import ParseError
from ..features import paths
from ..features.ragged import Ragged
from ..plan.groups import MOST_GROUPS
from ..plan.passes import Pass
from ..stages.columns import Columns
from ..stages.joins import Joins
from ..stages.meanings import Meaning, Meanings
from ..stages.origins import GROUP, Item
from .base import ColumnPath, Node, Step, Traits
from .each_item import Draws, EachItem
from .grouped import is_list


@dataclass(frozen=True)
class Bucketed(EachItem):
    """Writes each sample's bucket into its origin, as its group.

    One that is too long to keep gets the group after the last, which no plan takes.
    """

    name = "bucketed"
    length: str | Callable[[Any], Any]
    limits: tuple[float, ...]
    overflow: str
    has_plan: bool = True  # or else it must leave those out itself

    def __post_init__(self) -> None:
        if not (isinstance(self.length, str) or callable(self.length)):
            raise TypeError(f"bucketed's length must be a key or a function, not {self.length!r}")
        if self.overflow not in ("error", "drop"):
            raise ValueError(f'overflow must be "error" or "drop"; got {self.overflow!r}')

    @property
    def traits(self) -> Traits:
        return Traits(drops=False, reorders=False, runs_user_code=callable(self.length))

    @property
    def group_count(self) -> int:
        return len(self.limits)

    def describe(self) -> str:
        length = "function" if callable(self.length) else repr(self.length)
        drops = ', overflow="drop"' * (self.overflow == "drop")
        return f"bucketed({length}, {list(self.limits)}{drops})"

    def meaning_of(self, key: str, before: Meanings) -> Meaning:
        return before(key)

    def joins_after(self, joins: Joins) -> Joins:
        return joins

    def for_statistics(self) -> Bucketed:
        return replace(self, has_plan=False)

    def take_columns(self, path: ColumnPath, step: Step) -> bool:
        if callable(self.length) or path.renamings or not self.has_plan:
            return False
        path.steps.append(step._replace(gives_columns=True))
        path.measured.add(self.length)
        return True

    def outputs(self, node: Node, pass_: Pass, items: Iterator[Any]) -> Iterator[Any]:
        if node.gives_columns:
            return (self._of_columns(node, pass_, block) for block in items)
        return self._of_samples(node, pass_, items)

    def apply(self, value: Any, draws: Draws) -> tuple[int, Any]:
        length = self._length_of(value)
        bucket = bisect_left(self.limits, length)
        if bucket == len(self.limits) and self.overflow == "error":
            raise ParseError(
                f"the sample has length {length}, but bucketed's last limit is {self.limits[-1]}; "
                'raise that limit, or pass overflow="drop"'
            )
        return bucket, value

    def _of_samples(self, node: Node, pass_: Pass, items: Iterator[Item]) -> Iterator[Item]:
        for origin, (bucket, value) in super().outputs(node, pass_, items):
            if self.has_plan or bucket < len(self.limits):
                yield [*origin[:GROUP], bucket, *origin[GROUP + 1 :]], value

    def _of_columns(self, node: Node, pass_: Pass, block: Columns) -> Columns:
        origins, lengths = block.origins.copy(), _lengths(block.values.get(str(self.length)))
        most = self.limits[-1] if self.overflow == "error" else np.inf
        # As a Python number, or NumPy would round the limit to the lengths' float32.
        if lengths is not None and (lengths >= 0).all() and lengths.max(initial=0).item() <= most:
            origins[:, GROUP] = np.searchsorted(self.limits, lengths)
        else:  # only samples have their errors worded
            samples = self._of_samples(node, pass_, block.samples(node.consumer.names))
            origins[:, GROUP] = [origin[GROUP] for origin, _ in samples]
        return Columns(block.values, origins)

    def _length_of(self, sample: Any) -> float:
        if callable(self.length):
            found = self.length(sample)
        elif isinstance(sample, Mapping) and (path := paths.find(sample, self.length)):
            found = paths.value_at(sample, path)
        else:
            has = f"has {list(sample)}" if isinstance(sample, Mapping) else "is no dict"
            raise ParseError(f"bucketed: there is no {self.length!r}; the sample {has}")
        if getattr(found, "ndim", None) == 0:
            found = found.item()
        elif isinstance(found, Sized) and not (callable(self.length) or isinstance(found, Mapping)):
            return len(found)
        if not (isinstance(found, numbers.Real) and float(found) >= 0):
            raise ParseError(f"bucketed needs a length of 0 or more, and got {found!r:.80}")
        return found  # type: ignore[return-value]


def as_limits(given: Any) -> tuple[float, ...]:
    """Plain numbers, since a file of counts and a state hold them as text."""
    limits = list(given) if is_list(given) else []
    limits = [limit.item() if hasattr(limit, "item") else limit for limit in limits]
    are_numbers = all(isinstance(limit, (int, float)) for limit in limits)
    is_rising = are_numbers and all(a < b for a, b in pairwise([-1, *limits]))
    if not (is_rising and 0 < len(limits) <= MOST_GROUPS):
        raise ValueError(
            f"bucketed's limits must be a list of 1 to {MOST_GROUPS} rising lengths, such as "
            f"[32, 128, 512]; got {given!r}"
        )
    return tuple(limits)


def _lengths(column: Any) -> np.ndarray | None:
    """Of the kinds of column that have them at hand."""
    if isinstance(column, Ragged):
        return column.lengths
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iuf":
        return column
    if isinstance(column, list) and set(map(type, column)) <= {np.ndarray, list, bytes, str}:
        return np.fromiter(map(len, column), np.int64, len(column))
    return None
