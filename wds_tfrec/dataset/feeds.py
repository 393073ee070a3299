"""Streams from which any number of rows can be taken."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

Opened = tuple[int, Iterator[Any]]  # how many items were skipped, and the others


class ItemFeed:
    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def take(self, count: int) -> Any:
        return list(islice(self._items, count))

    def discard(self, count: int) -> int:
        return sum(1 for _ in islice(self._items, count))

    def rest(self) -> Iterator[Any]:
        return self._items


class BlockFeed:
    """Over blocks of `Records` or `Columns`. A block of the size asked for is never copied."""

    def __init__(self, blocks: Iterator[Any], concat: Callable[[list[Any]], Any]) -> None:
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

    def take(self, count: int) -> Any:
        parts = []
        while count and (rows := min(self.ready(), count)):
            is_whole = rows == len(self._block)
            parts.append(self._block if is_whole else self._block[self._used : self._used + rows])
            self._used += rows
            count -= rows
        return parts[0] if len(parts) == 1 else self._concat(parts)

    def discard(self, count: int) -> int:
        done = 0
        while done < count and (rows := min(self.ready(), count - done)):
            self._used += rows
            done += rows
        return done

    def rest(self) -> Iterator[Any]:
        while rows := self.ready():
            yield self.take(rows)


Feed = ItemFeed | BlockFeed
