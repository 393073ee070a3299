"""Where a job stands on a source's endless line of passes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from .order import Order


class Slice(NamedTuple):
    """Items `lo` to `hi`, once shuffled, of the window from `start` to `stop` on the line."""

    start: int
    stop: int
    lo: int
    hi: int
    order: Order

    @property
    def size(self) -> int:
        return self.hi - self.lo


class Cursor(NamedTuple):
    """All before `position` has been delivered, but for `pending`, which comes next."""

    position: int = 0
    pending: tuple[Slice, ...] = ()
    order: Order | None = None  # of the pass that `position` is within

    @property
    def delivered(self) -> int:
        return self.position - sum(part.size for part in self.pending)

    def moved(self, items: int, size: int, order: Order) -> Cursor:
        """Once so many more are delivered. A pass has `size` items, and new ones have `order`."""
        position = max(self.position, self.delivered + items)
        pending = tuple(split(self.pending, items)[1])
        if not position % (size or 1):
            return Cursor(position, pending)
        is_same_pass = position // size == self.position // size
        return Cursor(position, pending, self.order if is_same_pass and self.order else order)

    def with_pending(self, slices: Iterable[Slice], size: int) -> Cursor:
        """These were dealt, and not delivered after all."""
        pending: list[Slice] = []
        for part in sorted([*slices, *self.pending]):
            if pending and (pending[-1].start, pending[-1].hi) == (part.start, part.lo):
                part = part._replace(lo=pending.pop().lo)
            pending.append(part)
        position, order = self.position, self.order
        # Windows that no one has touched go back to the line.
        while pending and pending[-1].start + pending[-1].size == pending[-1].stop == position:
            position, *_, order = pending.pop()
        return Cursor(position, tuple(pending), order if position % (size or 1) else None)


def split(slices: Iterable[Slice], items: int) -> tuple[list[Slice], list[Slice]]:
    """The first so many items, and the others."""
    first, rest = [], []
    for part in slices:
        cut = part.lo + min(max(items, 0), part.size)
        first += [part._replace(hi=cut)] * (cut > part.lo)
        rest += [part._replace(lo=cut)] * (cut < part.hi)
        items -= part.size
    return first, rest
