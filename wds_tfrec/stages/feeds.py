"""Streams from which any number of rows can be taken."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from ..format import Records

_Self = TypeVar("_Self")


class Rows(Protocol):
    """Items that are handled many at a time: `Records`, `Columns` or `ItemList`."""

    def __len__(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def __getitem__(self: _Self, rows: slice, /) -> _Self: ...

    def take(self: _Self, places: np.ndarray, /) -> _Self: ...


R = TypeVar("R", bound=Rows)


class ItemList(list[Any]):
    """Samples with their origins, which can stand where `Records` do."""

    @property
    def nbytes(self) -> int:
        return 1024 * len(self)  # it only sizes the pieces that are passed on

    def __getitem__(self, rows: Any) -> Any:
        found = super().__getitem__(rows)
        return ItemList(found) if isinstance(rows, slice) else found

    def take(self, places: np.ndarray) -> ItemList:
        return ItemList(map(super().__getitem__, places.tolist()))

    @staticmethod
    def concat(parts: list[ItemList]) -> ItemList:
        return ItemList(chain.from_iterable(parts))


class ItemFeed:
    """Over single items. `take` gives a list of them."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def take(self, count: int) -> Any:
        return list(islice(self._items, count))

    def pieces(self, count: int) -> Iterator[tuple[Any, int]]:
        """Up to `count` rows, as the stream had them, and how many each piece holds."""
        return ((item, 1) for item in islice(self._items, count))

    def rest(self) -> Iterator[Any]:
        return self._items


class BlockFeed(Generic[R]):
    """Over blocks of `Records` or `Columns`. A block of the size asked for is never copied."""

    def __init__(self, blocks: Iterator[R], concat: Callable[[list[R]], R]) -> None:
        self._blocks, self._concat = blocks, concat
        self._block: Any = ()
        self._used = 0

    @property
    def block_size(self) -> int:
        return len(self._block)

    def ready(self) -> int:
        """The rows at hand, after fetching a block if there were none. 0 means the end."""
        while self._used == len(self._block):
            self._block, self._used = (), 0
            if (block := next(self._blocks, None)) is None:
                return 0
            self._block = block
        return len(self._block) - self._used

    def peek(self, count: int) -> R:
        """Up to so many of the rows at hand, which stay."""
        return self._block[self._used : self._used + count]

    def take(self, count: int) -> R:
        parts = [part for part, _ in self.pieces(count)]
        return parts[0] if len(parts) == 1 else self._concat(parts)

    def take_what_comes(self, count: int, most_bytes: float = math.inf) -> R:
        """Like `take`, but the rows before an error are given first, and the next call raises.

        It also stops once it has `most_bytes`.
        """
        parts, nbytes = list[Any](), 0
        try:
            while count and nbytes < most_bytes and (rows := min(self.ready(), count)):
                parts.append(self._cut_off(rows))
                if count := count - rows:
                    nbytes += parts[-1].nbytes
                    if isinstance(parts[-1], Records) and parts[-1].held_bytes > most_bytes:
                        parts[-1] = parts[-1].compacted()  # or two windows would be held
        except Exception as error:
            if not parts:
                raise
            self._blocks = _failing(error)
        return parts[0] if len(parts) == 1 else self._concat(parts)

    def pieces(self, count: int) -> Iterator[tuple[R, int]]:
        while count and (rows := min(self.ready(), count)):
            count -= rows
            yield self._cut_off(rows), rows

    def rest(self) -> Iterator[R]:
        while rows := self.ready():
            yield self._cut_off(rows)

    def _cut_off(self, rows: int) -> R:
        block, start = self._block, self._used
        self._used += rows
        if self._used == len(block):  # it may be large, so it is not kept
            self._block, self._used = (), 0
        return block if rows == len(block) else block[start : start + rows]


def _failing(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


Feed = ItemFeed | BlockFeed[Any]


def discard(feed: Feed, count: int) -> int:
    return sum(rows for _, rows in feed.pieces(count))
