"""The one node that brings a consumer to its quota."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from ..plan.passes import Pass
from ..stages.columns import origins_of_rows
from ..stages.origins import NO_ROWS, PASS, rows_in
from .base import Count, Node, Traits, Verb
from .streams import Opened, feed_of, in_a_row


@dataclass(frozen=True)
class Fill(Verb):
    """Gives exactly `quota` items: its inputs, cut short or followed by those of spare passes.

    The rows of a spare pass are marked as repeats, and `batched(pad=True)` masks them.
    """

    name = "fill"
    passes_on = keeps_values = True
    quota: int
    rows_per_item: int = 1
    surplus: str = ""  # the warning for inputs that are left over
    refuses_surplus: bool = False  # it is an error instead
    shortage_is_normal: bool = False  # if so, only losses make repeats worth a warning
    is_masked: bool = False
    evening: str = ""  # if the plan itself leaves the last item to a repeat: the warning

    @property
    def traits(self) -> Traits:
        return Traits(drops=False, reorders=False, runs_user_code=False)

    def output_count(self, inputs: Count) -> Count:
        is_same = inputs.items == self.quota
        return inputs._replace(is_filtered=False) if is_same else Count(self.quota)

    def describe(self) -> str:
        return ""  # it follows from the other verbs

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        if pass_.stand_in is not None:
            return node.inputs.open(pass_, skip)
        skip = min(skip, self.quota)
        skipped, own = node.inputs.open(pass_, skip)
        passes = (Pass(number, is_spare=True) for number in count(pass_.number + 1))
        _, spare = in_a_row(node.inputs, node.consumer, passes, skip - skipped)
        return skip, self._filled(node, own, spare, self.quota - skip)

    def _filled(self, node: Node, own: Any, spare: Any, left: int) -> Iterator[Any]:
        own, tally, repeats = feed_of(node, own), node.consumer.tally, 0
        for piece, items in own.pieces(left):
            left -= items
            yield piece
        if not left:
            # Asking for more also lets the reader reach the shard's end, and check its count.
            self._check_surplus(node, own.take(1))
        for piece, items in feed_of(node, spare).pieces(left):
            left -= items
            if self.evening and not left:
                tally.counts.update(repeats=1, evened=1)
                tally.warn(self.evening)
                piece = NO_ROWS, piece[1]
            else:
                repeats += items if node.gives_columns else rows_in(piece[0])
                self._check_repeats(node, repeats)
            yield piece

    def _check_surplus(self, node: Node, rows: Any) -> None:
        if not len(rows):
            return
        if self.refuses_surplus:
            raise ValueError(self.surplus)
        tally = node.consumer.tally
        tally.counts["cut"] = 1
        if not origins_of_rows(rows)[
            :, PASS
        ].all():  # or else `repeat` has been through all the data
            tally.counts["cut_short"] = 1
            if self.surplus:
                tally.warn(self.surplus)

    def _check_repeats(self, node: Node, repeats: int) -> None:
        tally = node.consumer.tally
        has_lost = tally.counts["filtered"] or tally.counts["skips"]
        if self.is_masked or (self.shortage_is_normal and not has_lost):
            return
        if repeats > self.quota * self.rows_per_item / 100:
            tally.warn(
                "Over 1% of a worker's samples are repeats: it ran short, through "
                "lost records, uneven shards or a hook that leaves some out, and must keep to "
                "its steps. To avoid repeats, use batched(n, pad=True), a smaller with_epoch or "
                "equal_steps=False."
            )
