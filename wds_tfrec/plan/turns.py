"""Deals the steps of grouped items: at each step, all ranks take a batch of the same group.

    pass     | a a b a c a b a a b a a c a b a a a b a ...     the items, by their groups
    due      |       A       B   A         A       B   ...     a step, where its last item lies
    round    |         0         |          1          |       the next steps, in a random order

Each consumer reads one window in a round, for all groups. It keeps what its steps need of that, and
the few items beyond go to consumers that lack some. So most blocks are read by one consumer, once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..forking import cached_property
from .blocks import Load
from .cursor import Cursor, Slice
from .epoch import ENDLESS
from .groups import GroupLines, Groups
from .lines import RunLine
from .order import Order
from .runs import COUNT, FIRST, places_within, table
from .seeds import derive, permutation
from .steps import Tail, ceil_div, dealt

_LEAST_STEPS = 4  # of a worker in a round, so that groups take turns at random with any buffer


class Turn(NamedTuple):
    """One step of one rank. It has no rows if its group has fewer left than there are ranks."""

    group: int
    rows: int


@dataclass(frozen=True)
class Terms:
    """All that fixes the steps of a pass."""

    groups: Groups
    lines: Callable[[Order, int], GroupLines]  # from an order and a pass's number
    order: Order
    ranks: int
    workers: int
    batches: Sequence[int]  # the size for each group
    tail: Tail


class GroupedEpoch:
    """The next `steps` after a cursor or, if that is None, all up to the end of so many passes."""

    def __init__(self, terms: Terms, cursor: Cursor, steps: int | None, passes: int = 1) -> None:
        self._terms, self._cursor, self._size = terms, cursor, len(terms.groups.labels)
        self._next_pass = cursor.position // (self._size or 1)
        self._rest = _Pass(terms, self._next_pass - 1, cursor.pending)
        self._whole = self._whole_pass(0)
        self._passes = max(passes - self._next_pass, 0)  # that begin and end within it
        self.steps = self._rest.steps + self._passes * self._whole.steps
        self.has_empty_passes = not self._whole.steps
        if steps is not None:
            self.steps = 0 if self.has_empty_passes else steps
            self._passes = max(self.steps - self._rest.steps, 0) // (self._whole.steps or 1)

    @property
    def left_out(self) -> int:
        """The items that no step takes, of the passes that end. Of endless ones, the first."""
        passes = self._passes if self.steps < ENDLESS else not self._cursor.pending
        ends_rest = self.steps >= self._rest.steps
        return self._rest.left_out * ends_rest + self._whole.left_out * passes

    def turns(self, rank: int, worker: int, skip: int) -> Iterator[Turn]:
        """A consumer's steps after its first `skip`."""
        step = skip * self._terms.workers + worker
        for each in self._rounds(step):
            groups, rows = each.turns(rank, worker)
            passed = each.steps_before(step, worker)
            yield from map(Turn, groups[passed:].tolist(), rows[passed:].tolist())

    def loads(self, rank: int, worker: int, skip: int) -> Iterator[Load]:
        """The rows of those steps."""
        step = skip * self._terms.workers + worker
        for each in self._rounds(step):
            passed = each.turns(rank, worker)[1][: each.steps_before(step, worker)].sum()
            if len(items := each.items(rank, worker)[passed:]):
                yield self._terms.groups.load_of(items, each.pass_.number)

    def after(self, steps: int) -> Cursor:
        """The cursor once all ranks have delivered so many."""
        if steps < self.steps:
            return next(self._rounds(steps)).after(steps)
        if not self.steps:
            return self._cursor
        first, pass_ = next(self._passes_from(self.steps - 1))
        return pass_.after(self.steps - first)

    def _whole_pass(self, number: int) -> _Pass:
        starts = [number * self._size + start for start in self._terms.groups.starts]
        pairs = zip(starts, self._terms.groups.sizes, strict=False)
        order = self._terms.order
        slices = [Slice(start, start + size, 0, size, order) for start, size in pairs if size]
        return _Pass(self._terms, number, slices)

    def _passes_from(self, step: int) -> Iterator[tuple[int, _Pass]]:
        """From the one that holds a step, each with the number of its first step."""
        rest, each = self._rest.steps, self._whole.steps
        if step < rest:
            yield 0, self._rest
        passed = max(step - rest, 0) // (each or 1)
        for number, first in enumerate(range(rest + passed * each, self.steps, each or 1), passed):
            yield first, self._whole_pass(self._next_pass + number)

    def _rounds(self, step: int) -> Iterator[_Round]:
        """From the one that holds a step."""
        for first, pass_ in self._passes_from(step) if step < self.steps else ():
            steps = min(pass_.steps, self.steps - first)
            rounds = ceil_div(steps, pass_.steps_of_a_round)
            for number in range(rounds):
                start, stop = (steps * n // rounds for n in (number, number + 1))
                if first + stop > step:
                    yield _Round(self._terms, pass_, start, stop, first + start)


class _Queue:
    """What is left of one group in a pass. An *index* counts along that."""

    def __init__(self, slices: list[Slice], start: int, terms: Terms, batch: int | None) -> None:
        self._slices, self.start, self._order = slices, start, terms.order
        sizes = [part.size for part in slices]
        self._indices, self.size = np.cumsum([0, *sizes], dtype=np.int64), sum(sizes)
        self._numbers = np.array([part.start + part.lo - start for part in slices], np.int64)
        self.rows = _rows_of_steps(self.size, terms.ranks, batch, terms.tail)  # over all ranks
        self.borders = np.concatenate([[0], self.rows.cumsum()])  # the indices between its steps

    def numbers(self, indices: np.ndarray) -> np.ndarray:
        """Among all of the group's items in the pass. Within a window, only about."""
        at = self._indices.searchsorted(indices, "right") - 1
        return self._numbers[at] + indices - self._indices[at]

    def indices(self, numbers: np.ndarray) -> np.ndarray:
        at = (self._numbers.searchsorted(numbers, "right") - 1).clip(0)
        beyond = (numbers - self._numbers[at]).clip(0)
        return np.minimum(self._indices[at] + beyond, self._indices[at + 1])

    def slices(self, start: int, stop: int) -> Iterator[Slice]:
        """A window that no one has touched is cut anew, so that each part is read by itself."""
        first, last = self._indices.searchsorted([start + 1, stop]).tolist()
        for at in range(first - 1, last) if start < stop else ():
            part, index = self._slices[at], int(self._indices[at])
            lo, hi = part.lo + max(start - index, 0), min(part.lo + stop - index, part.hi)
            if _is_whole(part):
                order = self._order.in_pass_of(part.order)
                yield Slice(part.start + lo, part.start + hi, 0, hi - lo, order)
            else:
                yield part._replace(lo=lo, hi=hi)


def _rows_of_steps(items: int, ranks: int, batch: int | None, tail: Tail) -> np.ndarray:
    if batch is None:
        return np.empty(0, np.int64)
    full, rest = divmod(items, ranks * batch)
    rows = np.full(full, ranks * batch, np.int64)
    if not rest or tail == "drop":
        return rows
    if tail == "short" and rest < ranks and full and batch > 1:  # or some rank would have no row
        moved = (ranks * batch - rest) // 2
        rows[-1], rest = rows[-1] - moved, rest + moved
    return np.append(rows, rest)


class _Pass:
    """The steps that some slices of one pass make, in the order in which they are due."""

    def __init__(self, terms: Terms, number: int, slices: Sequence[Slice]) -> None:
        self._terms, self.number, self._slices = terms, number, slices
        size = len(terms.groups.labels)
        self._end, starts = (number + 1) * size, number * size + np.array(terms.groups.starts)
        by_group = groupby(slices, lambda part: int(starts.searchsorted(part.start, "right")) - 1)
        own = {group: list(parts) for group, parts in by_group}
        self.queues = [
            _Queue(own.get(group, []), int(starts[group]), terms, batch)
            for group, batch in enumerate([*terms.batches, None])
        ]
        self.steps = sum(len(queue.rows) for queue in self.queues)
        self._rows = sum(int(queue.borders[-1]) for queue in self.queues)
        self.left_out = sum(queue.size for queue in self.queues) - self._rows

    @property
    def steps_of_a_round(self) -> int:
        terms = self._terms
        each = terms.order.window * terms.ranks * self.steps // self._rows
        return terms.workers * max(each, _LEAST_STEPS)

    @cached_property
    def lines(self) -> GroupLines:
        return self._terms.lines(self._slices[0].order, self.number)

    @cached_property
    def due(self) -> tuple[np.ndarray, np.ndarray]:
        """The group of each step, and the place of its last item."""
        queues = self.queues[:-1]
        last = (queue.numbers(queue.borders[1:] - 1) for queue in queues)
        places = np.concatenate([self.lines.places(*each) for each in enumerate(last)])
        groups = np.arange(len(queues)).repeat([len(queue.rows) for queue in queues])
        in_turn = np.argsort(places, kind="stable")
        return groups[in_turn], places[in_turn]

    def taken(self, steps: int) -> list[int]:
        """How many of its first steps each group has."""
        return [int(own.searchsorted(steps)) for own in self._steps_by_group]

    @cached_property
    def _steps_by_group(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.due[0] == group) for group in range(len(self.queues))]

    def after(self, steps: int, undelivered: Sequence[Slice] = ()) -> Cursor:
        if steps == self.steps and not undelivered:
            return Cursor(self._end)
        left = list(undelivered)
        for queue, taken in zip(self.queues, self.taken(steps), strict=True):
            left += queue.slices(int(queue.borders[taken]), queue.size)
        borders = {queue.start for queue in self.queues}
        return Cursor(self._end, _joined(sorted(left), borders))


class _Round:
    """The steps of a pass that are due from `start` to `stop`. The first is the epoch's `first`."""

    def __init__(self, terms: Terms, pass_: _Pass, start: int, stop: int, first: int) -> None:
        self._terms, self.pass_, self._stop, self._first = terms, pass_, stop, first
        self._done, order = pass_.taken(start), terms.order
        # Dealt in turn and only then shuffled, so that each worker has its share of each group.
        self._groups = groups = np.sort(pass_.due[0][start:stop])
        is_shuffled = order.shuffles or order.buffer > 1
        seed = derive(is_shuffled and order.seed, pass_.number, self._done, pass_.steps)
        for hand in range(terms.workers):
            own = groups[hand :: terms.workers]
            own[:] = own[permutation(derive(seed, hand), len(own))]
        self._rows = np.empty(len(groups), np.int64)
        for group in np.unique(groups).tolist():
            steps = np.flatnonzero(groups == group)
            self._rows[steps] = pass_.queues[group].rows[self._done[group] :][: len(steps)]
        self._shares: dict[int, Callable[[int], list[Slice]]] = {}

    def steps_before(self, step: int, worker: int) -> int:
        """How many of a worker's steps in this round come before one of the epoch."""
        return dealt(step - self._first, self._hand(worker), self._terms.workers)

    def turns(self, rank: int | np.ndarray, worker: int) -> tuple[np.ndarray, np.ndarray]:
        """The group and the rows of each of a consumer's steps."""
        ranks, own = self._terms.ranks, slice(self._hand(worker), None, self._terms.workers)
        return self._groups[own], (self._rows[own] + ranks - 1 - rank) // ranks

    def items(self, rank: int, worker: int) -> np.ndarray:
        """A consumer's rows, as places in the labels."""
        groups = np.repeat(*self.turns(rank, worker))
        items = np.empty(len(groups), np.int64)
        for group in np.unique(groups).tolist():
            slices = self._slices(group, rank, worker)
            in_a_row = np.concatenate([self._items_of(group, part) for part in slices])
            items[groups == group] = in_a_row[_interleaved(slices)[1]]
        return items

    def after(self, step: int) -> Cursor:
        """The cursor before a step of the epoch."""
        undelivered = []
        for rank, worker in np.ndindex(self._terms.ranks, self._terms.workers):
            groups, rows = self.turns(rank, worker)
            passed = self.steps_before(step, worker)
            for group in np.unique(groups[passed:][rows[passed:] > 0]).tolist():
                slices = self._slices(group, rank, worker)
                delivered = _interleaved(slices)[0][: rows[:passed][groups[:passed] == group].sum()]
                counts = np.bincount(delivered, minlength=len(slices)).tolist()
                pairs = zip(slices, counts, strict=True)
                undelivered += [part._replace(lo=part.lo + n) for part, n in pairs if n < part.size]
        return self.pass_.after(self._stop, undelivered)

    def _hand(self, worker: int) -> int:
        return (worker - self._first) % self._terms.workers

    def _items_of(self, group: int, part: Slice) -> np.ndarray:
        order, start = part.order, self.pass_.queues[group].start
        items = self.pass_.lines.items(group, part.start - start, part.stop - start)
        if order.buffer > 1:
            seed = derive(order.seed, order.buffer_seed, part.start)
            items = items[permutation(seed, len(items))]
        return items[part.lo : part.hi]

    def _slices(self, group: int, rank: int, worker: int) -> list[Slice]:
        if group not in self._shares:
            self._shares[group] = self._shared_out(group)
        return self._shares[group](rank * self._terms.workers + worker)

    def _shared_out(self, group: int) -> Callable[[int], list[Slice]]:
        """From a consumer to its slices of a group."""
        queue, ranks = self.pass_.queues[group], np.arange(self._terms.ranks)[:, None]
        turns = [self.turns(ranks, worker) for worker in range(self._terms.workers)]
        quotas = np.stack([rows[:, of == group].sum(axis=1) for of, rows in turns], 1).ravel()
        # The windows are alike for all groups, and as large as what their consumers take in all.
        windows = np.stack([rows.sum(axis=1) for _, rows in turns], 1).ravel().cumsum()
        places = self.pass_.due[1][self._stop - 1] + 1 - windows[-1] + windows[:-1]
        start = queue.borders[self._done[group]]
        stop = start + quotas.sum()
        inner = queue.indices(self.pass_.lines.numbers(group, places)).clip(start, stop)
        borders = np.concatenate([[start], inner, [stop]])
        kept = np.minimum(np.diff(borders), quotas)
        beyond = table(0, borders[:-1] + kept, np.diff(borders) - kept)
        spare = RunLine(beyond[beyond[:, COUNT] > 0])
        lacking = np.concatenate([[0], (quotas - kept).cumsum()]).tolist()

        def slices(consumer: int) -> list[Slice]:
            pieces = [[int(borders[consumer]), int(kept[consumer])]]
            pieces += spare(*lacking[consumer : consumer + 2])[:, [FIRST, COUNT]].tolist()
            return [part for first, n in pieces for part in queue.slices(first, first + n)]

        return slices


def _interleaved(slices: list[Slice]) -> tuple[np.ndarray, np.ndarray]:
    """Spreads each evenly. For each row: its slice, and its place in all slices end to end."""
    sizes = np.array([part.size for part in slices])
    places = np.argsort((2 * places_within(sizes) + 1) / sizes.repeat(sizes), kind="stable")
    return np.arange(len(slices)).repeat(sizes)[places], places


def _is_whole(part: Slice) -> bool:
    return part.size == part.stop - part.start


def _joined(slices: list[Slice], borders: set[int]) -> tuple[Slice, ...]:
    """Keeps a state small. No slice may go across one of the borders."""
    joined: list[Slice] = []
    for part in slices:
        if joined and (joined[-1].start, joined[-1].hi) == (part.start, part.lo):
            part = part._replace(lo=joined.pop().lo)
        touches = joined and joined[-1].stop == part.start and part.start not in borders
        if touches and _is_whole(part) and _is_whole(joined[-1]):
            start = joined.pop().start
            part = part._replace(start=start, hi=part.stop - start)
        joined.append(part)
    return tuple(joined)
