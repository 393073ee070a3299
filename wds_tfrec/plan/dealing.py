"""Deals the next items of a line to the consumers, so that all move along it together.

    line      | pending |  rest of pass 4   |            pass 5             | pass 6 ...
    stretch   |    0    |         1         |               2               |   3   | the epoch ends
    round     |    0    |    0    |    1    |    0    |    1    |     2     |   0   |
    consumer  | a  b  c | a  b  c | a  b  c | a  b  c | a  b  c |  a  b  c  | a b c |

Each letter is a window. Without an index a stretch is one round, so each consumer reads one range.
All of it is arithmetic, so an epoch of any length can be entered anywhere at once.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from .cursor import Cursor, Slice, split
from .order import Order
from .steps import ceil_div


class _Stretch(NamedTuple):
    """What an epoch takes of one pass."""

    before: np.ndarray  # what each consumer was dealt of earlier stretches
    sizes: np.ndarray  # and is dealt of this one
    rounds: int
    slices: Callable[[int, int], list[Slice]]  # from a round and a consumer

    def dealt(self, rounds: int) -> np.ndarray:
        return self.before + _part(self.sizes, rounds, self.rounds)


class Deal:
    """`quotas` has a row for each rank and a column for each worker. Consumers count along rows."""

    def __init__(
        self, cursor: Cursor, size: int, order: Order, quotas: np.ndarray, batch: int
    ) -> None:
        self._cursor, self._size, self._order = cursor, size or 1, order
        self._quotas, self._batch, self._total = quotas, batch, int(quotas.sum())
        by_pass = groupby(cursor.pending, lambda part: part.start // self._size)
        self._pending = [list(slices) for _, slices in by_pass]
        self._borders = [0, *accumulate(sum(s.size for s in each) for each in self._pending)]
        on_line = max(self._total - self._borders[-1], 0)
        passes = ceil_div(on_line + cursor.position % self._size, self._size) if on_line else 0
        self._count = len(self._pending) + passes

    def slices(self, consumer: int, skip: int = 0) -> Iterator[Slice]:
        """A consumer's items after its first `skip`."""
        for stretch, number in self._rounds_from(lambda dealt: dealt[consumer] > skip):
            passed = skip - int(stretch.dealt(number)[consumer])
            yield from split(stretch.slices(number, consumer), passed)[1]

    def after(self, taken: np.ndarray) -> Cursor:
        """The cursor once each consumer has delivered so many of its items."""
        left: list[Slice] = []
        for stretch, number in self._rounds_from(lambda dealt: (dealt > taken).any()):
            passed = taken - stretch.dealt(number)
            if not (passed > 0).any():
                break
            for consumer in np.flatnonzero(stretch.dealt(number + 1) > taken).tolist():
                left += split(stretch.slices(number, consumer), int(passed[consumer]))[1]
        items = int(taken.sum()) + sum(part.size for part in left)
        return self._cursor.moved(items, self._size, self._order).with_pending(left, self._size)

    def _rounds_from(
        self, is_past: Callable[[np.ndarray], object]
    ) -> Iterator[tuple[_Stretch, int]]:
        """From the first round after which what has been dealt `is_past` some point."""
        first = _first(self._count, lambda n: is_past(self._dealt(self._border(n + 1))))
        for stretch in map(self._stretch, range(first, self._count)):
            begin = _first(stretch.rounds, lambda n: is_past(stretch.dealt(n + 1)))  # noqa: B023
            yield from ((stretch, number) for number in range(begin, stretch.rounds))

    def _border(self, stretch: int) -> int:
        """The epoch's items before a stretch."""
        if (passes := stretch - len(self._pending)) <= 0:
            return min(self._borders[stretch], self._total)
        on_line = passes * self._size - self._cursor.position % self._size
        return min(self._borders[-1] + on_line, self._total)

    def _stretch(self, number: int) -> _Stretch:
        before = self._dealt(self._border(number))
        sizes = self._dealt(self._border(number + 1)) - before
        if number < len(self._pending):
            shares = _share_out(split(self._pending[number], int(sizes.sum()))[0], sizes.tolist())
            return _Stretch(before, sizes, 1, lambda _, consumer: shares[consumer])
        start, order = self._cursor.delivered + self._border(number), self._order
        if start % self._size and self._cursor.order:
            order = order.in_pass_of(self._cursor.order)
        # Smaller windows than a batch would only make for more pending slices.
        most = max(order.window, self._batch) if order.strategy == "indexed" else self._size
        rounds = ceil_div(int(sizes.max()), most)

        def window(round_number: int, consumer: int) -> list[Slice]:
            earlier, dealt = (_part(sizes, n, rounds) for n in (round_number, round_number + 1))
            first = start + int(dealt[:consumer].sum() + earlier[consumer:].sum())
            size = int(dealt[consumer] - earlier[consumer])
            return [Slice(first, first + size, 0, size, order)]

        return _Stretch(before, sizes, rounds, window)

    def _dealt(self, items: int) -> np.ndarray:
        """How many of the epoch's first items each consumer gets.

        They go to the rows of the global batches, step after step, past any consumer that is full.
        """
        (ranks, workers), batch = self._quotas.shape, self._batch

        def filled(rows: int) -> np.ndarray:
            of_rank = (rows + ranks - 1 - np.arange(ranks)) // ranks
            steps, rest = np.divmod(of_rank[:, None], batch * workers)
            in_turn = steps * batch + np.clip(rest - np.arange(workers) * batch, 0, batch)
            return np.minimum(in_turn, self._quotas).ravel()

        if items == self._total:
            return self._quotas.ravel()
        most = (int(self._quotas.max()) + batch) * ranks * workers
        return filled(items + _first(most, lambda more: filled(items + more).sum() >= items))


def _part(sizes: np.ndarray, part: int, parts: int) -> np.ndarray:
    """`sizes * part // parts`, without overflow."""
    each, extra = np.divmod(sizes, parts)
    return each * part + extra * part // parts


def _first(count: int, holds: Callable[[int], object]) -> int:
    """The least number below `count` from which something holds, or `count`. It is mostly small."""
    low = high = 0
    while high < count and not holds(high):
        low, high = high + 1, min(2 * high + 1, count)
    return bisect_left(range(count), True, low, high, key=lambda number: bool(holds(number)))


def _share_out(slices: Sequence[Slice], sizes: list[int]) -> list[list[Slice]]:
    """Each consumer starts at the head of a slice, so that stopping it leaves no more of them."""
    waiting, shares = deque(slices), [list[Slice]() for _ in sizes]

    def give(consumer: int) -> list[Slice]:
        given, rest = split([waiting.popleft()], sizes[consumer])
        shares[consumer] += given
        sizes[consumer] -= given[0].size
        return rest

    for consumer in np.flatnonzero(sizes).tolist():
        waiting.extend(give(consumer))
    for consumer in range(len(sizes)):
        while sizes[consumer]:
            waiting.extendleft(give(consumer))
    return shares
