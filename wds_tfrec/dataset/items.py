"""Counted items, as a plan names them."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ..compile.program import Head
from ..compile.recipe import Recipe
from ..engine.blocks import Block, BlockReader
from ..engine.executor import Job
from ..engine.loads import in_turn
from ..engine.shards import Lost, ShardReader
from ..errors import StaleError
from ..format import Records
from ..index.items import FIRST as FIRST_RECORD
from ..index.items import SHARD as ITS_SHARD
from ..index.items import ItemCounts, check_of
from ..plan.blocks import Load
from ..plan.passes import Pass
from ..plan.runs import Runs, Visit, visit_of
from ..stages.columns import Columns
from ..stages.feeds import ItemList, Rows
from ..stages.tally import Tally, is_strict
from ..verbs.streams import Consumer
from .head import CHANGED, Made, groups_of, make_block, record_numbers

_CHECKED_ONE_IN = 16  # of the blocks whose kept records are known without running the filter
_MOST_RESTS = 2


@dataclass
class _Rest:
    """What a visit leaves of its last block, so that a later one need not read that again."""

    first: int  # the number in its shard of the first item that no planned visit takes
    items: Columns | ItemList | Records | None = None  # once they are made: the block's last ones


class ItemReader:
    """Makes the blocks that hold a visit's items, and holds each against its count."""

    def __init__(
        self,
        recipe: Recipe,
        head: Head,
        counts: ItemCounts,
        shards: ShardReader,
        names: list[str],
        seed_for: Callable[..., int],
    ) -> None:
        self._recipe, self._head, self._counts, self._seed_for = recipe, head, counts, seed_for
        self._run_head = partial(make_block, recipe, head, names=names, seed_for=seed_for)
        self.shards, self.blocks = shards, BlockReader(shards, recipe.catalog.subset, counts.seed)
        self._rests: dict[tuple[int, int, Pass], _Rest] = {}

    def jobs(self, runs: Runs, pass_: Pass, makes_items: bool) -> Iterator[Job]:
        """Their pieces are each a `Made`, or the items that damage has cost.

        A job reads. Unless it `makes_items` too, that is left to whoever takes the pieces.
        """
        for visit in self._visits(runs):
            own, blocks = Pass(visit.pass_number, pass_.is_spare), self._block_numbers(visit)
            rest = self._rests.pop((visit.shard, blocks.start, own), None)
            if rest and visit.numbers[0] >= rest.first:
                part, blocks = self._within(visit, blocks[:1]), blocks[1:]
                self._plan_rest(part, own, rest)
                yield Job(partial(self._from_rest, part, own, rest))
            is_scattered = self._counts.seed is not None
            for some in [range(n, n + 1) for n in blocks] if is_scattered else [blocks]:
                if len((part := self._within(visit, some)).numbers):
                    yield self._job(part, own, makes_items)

    def stream(self, visit: Visit, pass_: Pass) -> Iterator[Made | Lost]:
        if not len(visit.numbers):
            return iter(())
        blocks = self._read(visit.shard, self._block_numbers(visit), visit.pass_number)
        return self._made(visit, Pass(visit.pass_number, pass_.is_spare), blocks, None)

    def check(self, shard: int, blocks: list[int]) -> bool:
        """Raises if a block gives another number than was counted. Says if all could be fetched."""
        counted, wanted, were_fetched = self._counts.shards[shard], set(blocks), True
        # A shard that can't seek is inflated once, past the blocks that lie between.
        gaps = np.flatnonzero(np.diff(blocks) > 1) + 1
        for run in np.split(np.array(blocks), gaps if self.can_seek(shard) else 1):
            numbers = range(run[0], run[-1] + 1)
            for number, block in zip(numbers, self._read(shard, numbers, 0), strict=True):
                if number not in wanted:
                    continue
                items = self._run_head(block, Pass()).items
                found, due = len(items), counted.items[number]
                errors = [piece for piece in block if isinstance(piece, Exception)]
                if found > due or (found < due and not errors):
                    raise self._miscounted(shard, number, found)
                has_labels = self._head.groups and found == due
                if has_labels and (groups_of(items) != self._counts.labels(shard, number)).any():
                    raise self._stale(shard, number, "has other lengths than were counted")
                were_fetched &= not any(isinstance(error, OSError) for error in errors)
        return were_fetched

    def can_seek(self, shard: int) -> bool:
        counted = self._counts.shards[shard]
        return bool(counted.offsets or counted.extents or self.shards.compressed(shard))

    def _visits(self, runs: Runs) -> Iterator[Visit]:
        """One for each run, but one for all that lie in the same block."""
        edges = self._counts.edges
        ends = [  # the blocks in which each run starts and ends
            [(pass_, shard, edges[shard].searchsorted(n, "right")) for n in (at, at + count - 1)]
            for shard, at, count, pass_ in runs.tolist()
        ]
        starts = [n for n, (one, other) in enumerate(pairwise(ends), 1) if one[1] != other[0]]
        for start, stop in pairwise([0, *starts, len(runs)]):
            yield visit_of(runs[start:stop])

    def _block_numbers(self, visit: Visit) -> range:
        edges, ends = self._counts.edges[visit.shard], [visit.numbers[0], visit.numbers[-1]]
        first, last = (np.searchsorted(edges, ends, side="right") - 1).tolist()
        return range(first, last + 1)

    def _within(self, visit: Visit, blocks: range) -> Visit:
        """The part of a visit that lies in these blocks."""
        edges, numbers = self._counts.edges[visit.shard], visit.numbers
        start = bisect_left(numbers, int(edges[blocks.start]))
        return visit._replace(
            numbers=numbers[start : bisect_left(numbers, int(edges[blocks.stop]))]
        )

    def _read(self, shard: int, blocks: range, pass_number: int) -> Iterator[Block]:
        counted = self._counts.shards[shard]
        return self.blocks.stream(shard, counted, blocks, pass_number, self.can_seek(shard))

    def _job(self, visit: Visit, pass_: Pass, makes_items: bool) -> Job:
        counted, rest = self._counts.shards[visit.shard], self._plan_rest(visit, pass_, _Rest(0))

        def made(blocks: Iterator[Block]) -> Iterable[Made | Lost]:
            pieces = self._made(visit, pass_, blocks, rest)
            return list(pieces) if makes_items else pieces

        job = self.blocks.job(visit.shard, counted, self._block_numbers(visit), visit.pass_number)
        nbytes = job.nbytes + makes_items * counted.item_bytes * len(visit.numbers)
        return job._replace(nbytes=nbytes).then(made)

    def _plan_rest(self, visit: Visit, pass_: Pass, rest: _Rest) -> _Rest | None:
        """None if the visit ends with its block. Jobs are planned in turn, but not done so."""
        block, rest.first = self._block_numbers(visit)[-1], int(visit.numbers[-1]) + 1
        if rest.first == self._counts.edges[visit.shard][block + 1]:
            return None
        self._rests[visit.shard, block, pass_] = rest
        if len(self._rests) > _MOST_RESTS:  # the oldest went to another consumer
            del self._rests[next(iter(self._rests))]
        return rest

    def _from_rest(self, visit: Visit, pass_: Pass, rest: _Rest) -> Iterator[Made | Lost]:
        """It runs as it is taken, and so after the job that makes the rest."""
        stop = self._counts.edges[visit.shard][self._block_numbers(visit).stop]
        if rest.items is None or visit.numbers[0] < stop - len(rest.items):  # as after damage
            yield from self.stream(visit, pass_)
            return
        places = _as_array(visit.numbers) - (stop - len(rest.items))
        items, rest.items = rest.items.take(places), rest.items[int(places[-1]) + 1 :]
        yield Made(items, self._new_tally())

    def _made(
        self, visit: Visit, pass_: Pass, blocks: Iterator[Block], rest: _Rest | None
    ) -> Iterator[Made | Lost]:
        shard, numbers = visit.shard, self._block_numbers(visit)
        for number, block in zip(numbers, blocks, strict=True):
            start, stop = self._counts.edges[shard][number : number + 2].tolist()
            wanted = _as_array(self._within(visit, range(number, number + 1)).numbers) - start
            if not len(wanted) and start < stop:
                continue
            items, tally = self._make(shard, number, block, pass_)
            errors = [piece for piece in block if isinstance(piece, Exception)]
            if len(items) != stop - start and not errors:
                raise self._miscounted(shard, number, len(items))
            # Which items are left is unknown, and another reader may yet fetch what this could not.
            if len(items) != stop - start or any(isinstance(e, OSError) for e in errors):
                yield from (Made(items[:0], tally), Lost(shard, start + wanted))
                continue
            if rest and number == numbers[-1]:
                rest.items = items.take(np.arange(wanted[-1] + 1, len(items)))
            # A block may be made many times in a pass, so its losses go with its first item.
            if not len(wanted) or wanted[0] or pass_.is_spare:
                tally.losses = Counter()
            elif not start:
                tally.losses += self._counts.left_out[shard]
            yield Made(items if len(wanted) == len(items) else items.take(wanted), tally)

    def _make(self, shard: int, number: int, block: Block, pass_: Pass) -> Made:
        """The block's items or, if the head runs after the buffer, the records that it keeps."""
        if not self._head.runs_after_buffer:
            return self._run_head(block, pass_)
        counted, parts = self._counts.shards[shard], [p for p in block if isinstance(p, Records)]
        records = Records.concat(parts)
        numbers = records.places()[:, 1]
        is_known = False
        if counted.checks and self._counts.is_current and len(parts) == len(block):
            is_known = counted.checks[number] == check_of(records)
        if is_known and self._seed_for(pass_, "check", shard, number) % _CHECKED_ONE_IN:
            are_kept, tally = counted.are_kept(numbers), self._new_tally()
            tally.counts.update(records=len(records), bytes=records.nbytes)
        else:
            items, tally = self._run_head(block, pass_)
            are_kept = np.isin(numbers, record_numbers(items))
            if is_known and (are_kept != counted.are_kept(numbers)).any():
                raise self._stale(shard, number, "keeps other records than were counted")
        return Made(records.take(np.flatnonzero(are_kept)).compacted(), tally)

    def _new_tally(self) -> Tally:
        return Tally(lambda message: None, self._recipe.max_skips)

    def _miscounted(self, shard: int, block: int, found: int) -> StaleError:
        due = self._counts.shards[shard].items[block]
        return self._stale(shard, block, f"gives {found} items, and {due} were counted")

    def _stale(self, shard: int, block: int, fault: str) -> StaleError:
        counted = self._counts.shards[shard]
        record = counted.records[block]
        if counted.extents:
            shard, record = (counted.extents[block][each] for each in (ITS_SHARD, FIRST_RECORD))
        reason = f"the block that starts here {fault}. {CHANGED} {self._counts.cure}"
        return StaleError(reason, self._recipe.catalog.names[shard], record)


def _as_array(numbers: range | np.ndarray) -> np.ndarray:
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return numbers


class ItemSupply:
    """The `Supply` of a counted chain. The user's functions stay on the consumer's thread."""

    def __init__(
        self, recipe: Recipe, head: Head, reader: ItemReader, consumer: Consumer, most_bytes: float
    ) -> None:
        self._reader, self._tally, self._most_bytes = reader, consumer.tally, most_bytes
        self._is_ours = is_strict(recipe.handler) and not (head.runs_user_code or head.drops)
        self._executor = consumer.executor
        kind = Records if head.runs_after_buffer else Columns if head.gives_columns else ItemList
        self.concat: Callable[[list[Any]], Rows] = kind.concat
        self.begun, self.stops = set[int](), 0

    def lanes(
        self, lanes: list[list[Visit]], pass_: Pass, stop: Callable[[int], None]
    ) -> list[Iterator[Rows | Lost]]:
        def made(visits: list[Visit]) -> Iterator[Made | Lost]:
            for visit in visits:
                self.begun.add(visit.shard)
                yield from self._reader.stream(visit, pass_)

        self._reader.shards.lanes = len(lanes)
        return [
            self._checked(self._executor.one_ahead(made(v), lambda: self._is_ours), pass_)
            for v in lanes
        ]

    def loads(
        self, loads: Iterator[Load], pass_: Pass
    ) -> Iterator[tuple[Load, Iterator[Rows | Lost]]]:
        jobs = partial(self._reader.jobs, pass_=pass_, makes_items=self._is_ours)
        most_bytes = self._reader.blocks.fetcher.worth_ahead(self._most_bytes)
        for load, pieces in in_turn(loads, partial(map, jobs), self._executor, most_bytes):
            yield load, self._checked(pieces, pass_)

    def _checked(self, pieces: Iterator[Made | Lost], pass_: Pass) -> Iterator[Rows | Lost]:
        for piece in pieces:
            if isinstance(piece, Lost):
                self._tally.counts["lost"] += 0 if pass_.is_spare else len(piece.numbers)
                yield piece
                continue
            self._tally.add_block(piece.tally)
            if not self._is_ours:  # so this thread has spent that time
                self._tally.add_seconds(piece.tally)
            yield piece.items
