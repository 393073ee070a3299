"""`batched` and `listed`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import DataError
from ..plan.passes import Pass
from ..plan.steps import ceil_div
from ..stages.collation import (
    CollationError,
    batch_of_columns,
    batch_of_samples,
    collate,
    padded_to_longest,
)
from ..stages.columns import Columns, origins_of_rows
from ..stages.draws import EarlierDraws
from ..stages.feeds import BlockFeed, Feed
from ..stages.joins import NO_JOINS, Joins
from ..stages.masks import with_mask
from ..stages.mixed_batches import MixedBatches
from ..stages.origins import IS_REPEAT, Item, located, repeats_in, rows_in
from ..stages.restored_keys import as_returned
from .base import ColumnPath, Count, Draft, Node, Step, Traits, Verb
from .each_item import EachItem
from .streams import Opened, feed_of

MASKED_BATCHES_A_PASS = 256  # a pass must end, in case a later stage drops them all


@dataclass(frozen=True)
class Batched(Verb):
    """Groups items in their order. With `pad`, its mask is true only for rows that are due."""

    name = "batched"
    nesting = 1
    size: int
    collation: Callable[[list[Any]], Any] | None
    partial: bool
    pad: bool
    joins: Joins  # of its inputs
    # Set by compiling:
    is_undone: bool = False  # by a later `unbatched`
    is_filled: bool = False  # by a `with_epoch` ahead of that, whose masked batches give no rows
    shortened: tuple[tuple[int, int], ...] = ()  # (batch, rows that it lacks), for equal steps
    renamings: tuple[EachItem, ...] = ()  # on the fast path, they apply to whole batches

    @property
    def traits(self) -> Traits:
        is_ours = self.collation in (None, collate)
        return Traits(drops=False, reorders=False, runs_user_code=not is_ours)

    def output_count(self, inputs: Count) -> Count:
        if inputs.items is None:
            return Count(None)
        batches = self._batches_of(inputs.items + self._lack_before(inputs.items))
        kept = _first(inputs, batches * self.size)
        return Count(batches, kept, None if self.shortened else self.size, inputs.is_filtered)

    def for_statistics(self) -> Batched:
        """Later functions may read the mask of `pad=True`, so it stays, and is all true."""
        collation = functools.partial(_with_true_mask, self) if self.pad else self.collation
        return replace(self, collation=collation, partial=True, pad=False)

    def describe(self) -> str:
        tail = ", pad=True" if self.pad else "" if self.partial else ", partial=False"
        return f"batched({self.batch_sizes}{tail})"

    @property
    def batch_sizes(self) -> int | list[int]:
        return self.size

    @property
    def collates(self) -> bool:
        return self.collation is collate

    def add_to(self, draft: Draft) -> None:
        later = list[Verb]()
        while self.collates and draft.steps and draft.steps[-1].verb.may_follow_batching:
            later.insert(0, draft.steps.pop().verb)
        if self.pad:
            draft.steps[:] = [s._replace(verb=s.verb.before_padding()) for s in draft.steps]
        draft.batchers.append((draft.append(self), self))
        draft.has_padding |= self.pad
        for verb in later:
            verb.add_to(draft)

    def take_columns(self, path: ColumnPath, step: Step) -> bool:
        if self.collates:
            path.steps.append(step._replace(verb=replace(self, renamings=tuple(path.renamings))))
            path.batch = self.size
        return self.collates

    def draws_after(self, draws: EarlierDraws, takes_batches: bool) -> EarlierDraws:
        return draws.after_hidden_stage() if self.traits.runs_user_code else draws

    def joins_after(self, joins: Joins) -> Joins:
        if self.traits.runs_user_code:
            return NO_JOINS
        return replace(joins, depth=joins.depth + 1) if self.collates or joins.depth else joins

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        if self.pad and pass_.is_spare and (self.is_filled or not self.is_undone):
            skip = min(skip, MASKED_BATCHES_A_PASS)
            return skip, self._masked(node, pass_, MASKED_BATCHES_A_PASS - skip)
        lack = self._lack_before(skip)
        skipped, items = node.inputs.open(pass_, skip * self.size - lack)
        return self._batches_of(skipped + lack), node.timed(self._batches(node, items, skip))

    def _batches_of(self, items: int) -> int:
        return ceil_div(items, self.size) if self.partial else items // self.size

    def _lack_before(self, batch: int) -> int:
        return sum(lack for number, lack in self.shortened if number < batch)

    def _batches(self, node: Node, items: Iterator[Any], first: int) -> Iterator[Item]:
        feed, lacks = feed_of(node.inputs, items), dict(self.shortened)
        number = first
        while True:
            if whole := self._whole_batches(node, feed, number):
                yield from self._in_one_go(node, feed.take(whole * self.size))
                number += whole
                continue
            if not len(rows := feed.take(self.size - lacks.get(number, 0))):
                return
            number += 1
            if not self.partial and len(rows) < self.size:
                node.consumer.tally.remove("dropped", origins_of_rows(rows))
            else:
                yield self.batch_of(node, rows)

    def batch_of(self, node: Node, rows: Any) -> Item:
        return self._batch(node, *(_due_first(rows) if self.pad else (rows, len(rows))))

    def _whole_batches(self, node: Node, feed: Feed, number: int) -> int:
        """How many of the next batches are plain slices of the columns at hand."""
        if not isinstance(feed, BlockFeed) or not (whole := feed.ready() // self.size):
            return 0
        rows, mixed = feed.peek(whole * self.size), node.consumer.mixed_batches.get(node.label)
        if rows.is_uneven or (node.consumer.sources and (not mixed or mixed.has_unseen_sources)):
            return 0
        if self.pad and rows.origins[:, IS_REPEAT].any():
            return 0
        return min([whole, *(n - number for n, _ in self.shortened if n >= number)])

    def _in_one_go(self, node: Node, rows: Columns) -> Iterator[Item]:
        consumer, size = node.consumer, self.size
        mixed = consumer.mixed_batches.get(node.label)
        batches = rows.batches(size, consumer.names, consumer.makes_tensors)
        is_final = rows.is_stacked and not self.joins.by_place
        for start in range(0, len(rows), size):
            origins = rows.origins[start : start + size]
            try:
                batch = next(batches)
                batch = self._renamed(node, origins, batch) if self.renamings else batch
                batch = batch if is_final else batch_of_columns(batch, self.joins)
                if mixed:
                    given, batch = batch, mixed.conformed(batch)
                    if rows.is_of_one_form and not self.renamings and [*given] == [*batch]:
                        mixed = None  # the others are like it
            except CollationError as error:
                raise _uneven(node, rows[start : start + size], error) from None
            yield origins, self._with_mask(node, batch, size) if self.pad else batch

    def _masked(self, node: Node, pass_: Pass, batches: int) -> Iterator[Item]:
        """Batches that are all padding: copies of one row from anywhere in the data."""
        if pass_.stand_in is None:
            for _ in range(batches):
                yield self._batch(node, node.consumer.stand_in(node.inputs, None), 0)
            return
        feed = feed_of(node.inputs, node.inputs.open(pass_, 0)[1])
        while len(row := feed.take(1)):  # until a later stage keeps one
            yield self._batch(node, row, 0)

    def _batch(self, node: Node, rows: Any, real: int) -> Item:
        # An `unbatched` gives the repeats too, still masked, since a quota has asked for them.
        given = len(rows) if self.is_undone and not self.is_filled else real
        if self.pad and len(rows) < self.size:
            rows = rows + rows[-1:] * (self.size - len(rows))
        origins = origins_of_rows(rows[:given] if given < len(rows) else rows)
        try:
            batch = self._of_mix(node, rows) if node.consumer.sources else self._joined(node, rows)
            if not self.collates:
                batch = (self.collation or list)(batch)
        except CollationError as error:
            raise _uneven(node, rows, error) from None
        if not self.pad:
            return origins, batch
        node.consumer.tally.counts["padded"] += 0 if self.is_undone else self.size - real
        return origins, self._with_mask(node, batch, real)

    def _with_mask(self, node: Node, batch: Any, real: int) -> Any:
        is_listed, as_tensor = self.collation is None, node.consumer.makes_tensors
        return with_mask(batch, real, self.size, listed=is_listed, as_tensor=as_tensor)

    def _joined(self, node: Node, rows: Any) -> Any:
        """Our own batch, or else the list that the user's collator gets."""
        if isinstance(rows, Columns):
            return self._from_columns(node, rows)
        return self._from_samples([value for _, value in rows])

    def _from_samples(self, samples: list[Any]) -> Any:
        samples = padded_to_longest(samples, self.joins)
        if self.collates:
            return batch_of_samples(samples, self.joins)
        return list(map(as_returned, samples)) if self.collation else samples

    def _of_mix(self, node: Node, rows: Any) -> Any:
        consumer = node.consumer
        assert consumer.sources
        if node.label not in consumer.mixed_batches:
            consumer.mixed_batches[node.label] = MixedBatches(consumer.sources, self.collates)

        def batch_at(places: np.ndarray) -> Any:
            some = rows.take(places) if isinstance(rows, Columns) else [rows[n] for n in places]
            return self._joined(node, some)

        def batch_of_source(source: int) -> Any:
            with consumer.elsewhere("form") as pass_:
                items = node.inputs.open(pass_._replace(source=source), 0)[1]
                row = feed_of(node.inputs, items).take(1)
                return self._joined(node, row) if len(row) else None

        batches = consumer.mixed_batches[node.label]
        are_samples = isinstance(rows, Columns) or isinstance(rows[0][0], list)
        if batches.has_unseen_sources and are_samples:
            batches.learn(origins_of_rows(rows), batch_at, batch_of_source)
        return batches.conformed(self._joined(node, rows))

    def _from_columns(self, node: Node, rows: Columns) -> Any:
        names = node.consumer.names
        if rows.is_uneven:  # the renamings may yet leave out what differs
            return self._from_samples([row for _, row in self._renaming(node, rows.samples(names))])
        batch = self._renamed(node, rows.origins, rows.batch(names, node.consumer.makes_tensors))
        return batch_of_columns(batch, self.joins)

    def _renamed(self, node: Node, origins: np.ndarray, batch: Any) -> Any:
        # A key that the batch lacks is one that its first record lacks, so errors name that.
        return next(self._renaming(node, iter([(origins[0].tolist(), batch)])))[1]

    def _renaming(self, node: Node, items: Iterator[Item]) -> Iterator[Item]:
        for verb in self.renamings:
            items = verb.outputs(Node(verb, verb.name, node.inputs, node.consumer), Pass(), items)
        return items


def _with_true_mask(verb: Batched, rows: list[Any]) -> Any:
    batch = batch_of_samples(rows, verb.joins) if verb.collates else (verb.collation or list)(rows)
    return with_mask(batch, len(rows), len(rows), listed=verb.collation is None)


def _uneven(node: Node, rows: Any, error: CollationError) -> DataError:
    place = located(origins_of_rows(rows)[0].tolist(), node.consumer.names)
    reason = f"the batch that starts here{_of_sources(node, rows)} is uneven. {error}"
    return DataError(reason, *place)


def _of_sources(node: Node, rows: Any) -> str:
    """In a mix, these may be what differs."""
    names = node.consumer.sources.names_in(origins_of_rows(rows)) if node.consumer.sources else []
    return f", of the sources {names}," if len(names) > 1 else ""


def _due_first(rows: Any) -> tuple[Any, int]:
    """The rows with any repeats moved to the end, and how many come before these."""
    if isinstance(rows, Columns):
        is_repeat = rows.origins[:, IS_REPEAT]
        due = len(rows) - int(is_repeat.sum())
        if is_repeat[:due].any():
            rows = rows.take(np.argsort(is_repeat, kind="stable"))
        return rows, due
    if any(0 < repeats_in(origin) < rows_in(origin) for origin, _ in rows):
        raise ValueError(
            "A batch with some repeated rows is batched again with pad=True, whose mask can't say "
            "so. Give pad=True to the first batched."
        )
    firsts = [row for row in rows if not repeats_in(row[0])]
    return firsts + [row for row in rows if repeats_in(row[0])], len(firsts)


def _first(count: Count, items: int) -> Count:
    if count.items is None or items >= count.items:
        return count
    if count.contents is None or count.batch_size is None:
        return Count(items)
    return Count(items, _first(count.contents, items * count.batch_size), count.batch_size)
