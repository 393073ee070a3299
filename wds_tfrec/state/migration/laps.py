"""The stages that went over the data again. Each lap had a plan and seeds of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice
from typing import Any

from ...plan.passes import Pass
from ...verbs.base import Node
from ...verbs.fill import Fill
from ...verbs.repeat import Repeat
from ...verbs.streams import EMPTY, Opened

REPEAT = "repeat 0"  # its label


class Lap(Pass):
    """Other stages hand it on as the `Pass` that it is."""

    path: tuple[tuple[str, int], ...] = ()  # (stage, round) for each stage that went round again
    borrower: tuple[int, ...] = ()  # the rank and worker that read all data, for lack of a share

    @classmethod
    def of(cls, pass_: Pass) -> Lap:
        return pass_ if isinstance(pass_, Lap) else cls(*pass_)

    def again(self, label: str, round_number: int, number: int, is_spare: bool) -> Lap:
        lap = Lap(number, is_spare)
        lap.path = (*self.path, (label, round_number)) if round_number else self.path
        lap.borrower = self.borrower
        return lap

    def in_round(self, label: str, number: int) -> Lap:
        """Another round of `repeat`. A spare lap had rounds of its own."""
        if number == self.number:
            return self
        return (self if self.is_spare else Lap()).again(label, number, number, self.is_spare)


@dataclass(frozen=True)
class OldRepeat(Repeat):
    moved_past: frozenset[str] = frozenset()  # the stages before it that were written after it

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        if pass_.stand_in is not None:
            return node.inputs.open(pass_, skip)
        open_lap = node.inputs.open if self.times else partial(_open_or_borrow, node)
        return _in_a_row(self._laps(node, Lap.of(pass_)), open_lap, skip)

    def _laps(self, node: Node, lap: Lap) -> Iterator[Lap]:
        node.consumer.stopped -= self.moved_past
        for number in islice(count(), self.times):
            yield lap.again(REPEAT, number, number, lap.is_spare)
            if node.consumer.stopped & self.moved_past:
                return


@dataclass(frozen=True)
class OldFill(Fill):
    """A state may hold the digest of a batch with its repeats, so these must be the old ones."""

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        if pass_.stand_in is not None:
            return node.inputs.open(pass_, skip)
        skip, lap = min(skip, self.quota), Lap.of(pass_)
        skipped, own = node.inputs.open(lap, skip)
        laps = (lap.again(node.label, number, lap.number, True) for number in count(1))
        _, spare = _in_a_row(laps, partial(_open_or_borrow, node), skip - skipped)
        return skip, self._filled(node, own, spare, self.quota - skip)

    def _check_surplus(self, node: Node, rows: Any) -> None:
        """An epoch that was begun may end, though a new one that is cut so short is refused."""
        super()._check_surplus(node, rows)
        node.consumer.tally.counts["cut_short"] = 0


def _in_a_row(laps: Iterable[Lap], open_lap: Callable[[Lap, int], Opened], skip: int) -> Opened:
    laps, skipped = iter(laps), 0
    begun: Iterator[Any] = iter(())
    while skipped < skip and (lap := next(laps, None)) is not None:
        more, begun = open_lap(lap, skip - skipped)
        skipped += more
    return skipped, chain(begun, chain.from_iterable(open_lap(lap, 0)[1] for lap in laps))


def _open_or_borrow(node: Node, lap: Lap, skip: int) -> Opened:
    """The lap or, if this consumer's share gives nothing, one over all the data."""
    borrowed, layout = lap.again("", 0, lap.number, True), node.consumer.layout
    borrowed.borrower = layout.rank, layout.worker
    for attempt in lap, borrowed:
        skipped, items = node.inputs.open(attempt, skip)
        first = [] if skipped else list(islice(items, 1))
        if skipped or first:
            return skipped, chain(first, items)
    raise ValueError(EMPTY)
