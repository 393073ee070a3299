"""Counted items, as a plan names them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise

import numpy as np

from ..compile.program import Head
from ..compile.recipe import Recipe
from ..engine.executor import Job
from ..engine.fetching import END_OF_SHARD, LIMIT, STOP, Fetcher, Wanted
from ..engine.loads import in_turn
from ..engine.shards import Lost, Mark, Piece, ShardReader
from ..errors import StaleError
from ..format import Records, extents
from ..index.items import ItemCounts
from ..plan.blocks import Load
from ..plan.passes import Pass
from ..plan.runs import COUNT, FIRST, PASS, SHARD, UNCOUNTED, Runs, Visit, visit_of
from ..stages import origins
from ..stages.columns import Columns
from ..stages.feeds import ItemList, Rows
from ..stages.tally import Tally, is_strict
from ..verbs.streams import Consumer
from .head import Made, make_block

_Block = list[Records | Exception]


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
        self._recipe, self._counts, self._subset = recipe, counts, recipe.catalog.subset
        self._make = partial(make_block, recipe, head, names=names, seed_for=seed_for)
        self.shards, self.fetcher = shards, Fetcher(shards)
        # The rests of blocks that the next window needs, and where in its block each begins.
        self._cut: dict[tuple[int, int, Pass], tuple[Rows, int]] = {}

    def visits(self, runs: Runs) -> Iterator[Visit]:
        """One for each run, but one for all that lie in the same block."""
        edges = self._counts.edges
        ends = [
            [
                (pass_number, shard, np.searchsorted(edges[shard], n, "right"))
                for n in (first, stop - 1)
            ]
            for shard, first, stop, pass_number in zip(
                *(runs[:, SHARD], runs[:, FIRST], runs[:, FIRST] + runs[:, COUNT], runs[:, PASS]),
                strict=True,
            )
        ]
        starts = [n for n, (one, other) in enumerate(pairwise(ends), 1) if one[1] != other[0]]
        for start, stop in pairwise([0, *starts, len(runs)]):
            yield visit_of(runs[start:stop])

    def job(self, visit: Visit, pass_: Pass, makes_items: bool) -> Job:
        """Its pieces are each a `Made`, or the items that damage has cost.

        The job reads. Unless it `makes_items` too, that is left to whoever takes the pieces.
        """
        shard, numbers = self._counts.shards[visit.shard], self._block_numbers(visit)
        own, mark = self._records_of(visit, numbers.start, numbers.stop)
        stop = shard.offsets[numbers.stop]
        extent = np.zeros((1, LIMIT + 1), np.int64)
        extent[0, : extents.START] = (
            visit.shard,
            self.shards.tag(visit.shard, visit.pass_number),
            *(mark.number, mark.offset, 0, shard.records[numbers.stop] - mark.number),
            stop - mark.offset + 1,  # one more shows whether the shard ends there
        )
        extent[0, STOP] = END_OF_SHARD if len(own.numbers) > extent[0, extents.COUNT] else stop

        def made(pieces: list[Piece]) -> Iterable[Made | Lost]:
            starts = shard.records[numbers.start + 1 : numbers.stop]
            blocks = self._blocks(visit.shard, iter(pieces), starts)
            items = self._made(visit, numbers.start, blocks, pass_)
            return list(items) if makes_items else items

        nbytes = stop - mark.offset + makes_items * shard.item_bytes * len(visit.numbers)
        return self.fetcher.job(Wanted(extent, lambda _: (own, mark)), nbytes).then(made)

    def stream(self, visit: Visit, pass_: Pass) -> Iterator[Made | Lost]:
        return self._made(visit, *self._read(visit), pass_)

    def check(self, shard: int, blocks: list[int]) -> bool:
        """Raises if a block gives another number than was counted. Says if all could be fetched."""
        counted, wanted, were_fetched = self._counts.shards[shard], set(blocks), True
        # A compressed shard is inflated once, past the blocks that lie between.
        gaps = np.flatnonzero(np.diff(blocks) > 1) + 1
        for run in np.split(np.array(blocks), gaps if counted.offsets else 1):
            first, stop = int(run[0]), int(run[-1]) + 1
            read = self._read_blocks(Visit(shard, range(0)), first, stop)
            for number, block in enumerate(read, first):
                if number not in wanted:
                    continue
                found, due = len(self._make(block, Pass()).items), counted.items[number]
                errors = [piece for piece in block if isinstance(piece, Exception)]
                if found > due or (found < due and not errors):
                    raise self._stale(shard, number, found)
                were_fetched &= not any(isinstance(error, OSError) for error in errors)
        return were_fetched

    def _read(self, visit: Visit) -> tuple[int, Iterator[_Block]]:
        """The number of the first block that holds its items, and the blocks."""
        if not len(visit.numbers):
            return 0, iter(())
        numbers = self._block_numbers(visit)
        return numbers.start, self._read_blocks(visit, numbers.start, numbers.stop)

    def _block_numbers(self, visit: Visit) -> range:
        edges, ends = self._counts.edges[visit.shard], [visit.numbers[0], visit.numbers[-1]]
        first, last = (np.searchsorted(edges, ends, side="right") - 1).tolist()
        return range(first, last + 1)

    def _read_blocks(self, visit: Visit, first: int, stop: int) -> Iterator[_Block]:
        pieces = self.shards.start(*self._records_of(visit, first, stop))
        starts = self._counts.shards[visit.shard].records[first + 1 : stop]
        return self._blocks(visit.shard, pieces, starts)

    def _records_of(self, visit: Visit, first: int, stop: int) -> tuple[Visit, Mark]:
        """Of these blocks."""
        shard = self._counts.shards[visit.shard]
        # Reading on to the end shows records that were added since.
        is_last = stop == len(shard.items) and not self._subset
        records = range(shard.records[first], UNCOUNTED if is_last else shard.records[stop])
        mark = Mark(0, 0, None)
        if shard.offsets:
            mark = Mark(records.start, shard.offsets[first], shard.offsets[stop])
        return visit._replace(numbers=records), mark

    def _blocks(self, shard: int, pieces: Iterator[Piece], starts: list[int]) -> Iterator[_Block]:
        """Cuts the pieces where the blocks after the first start."""
        block: _Block = []
        starts = starts[::-1]
        for piece in pieces:
            if isinstance(piece, Exception):
                number = getattr(piece, "record", None) or 0
                while starts and number >= starts[-1]:
                    starts.pop()
                    yield block
                    block = []
                block.append(piece)
            elif not isinstance(piece, Lost):
                numbers = piece.places()[:, 1]
                if self._subset and self._subset.has_gaps:
                    kept = np.flatnonzero(self._subset.holds(shard, numbers))
                    piece, numbers = piece.take(kept), numbers[kept]
                while starts and (cut := int(np.searchsorted(numbers, starts[-1]))) < len(piece):
                    starts.pop()
                    yield [*block, piece[:cut]]
                    block, piece, numbers = [], piece[cut:], numbers[cut:]
                block.append(piece)
        yield block
        # Whatever ended the shard early has also cost these.
        causes: _Block = [piece for piece in block if isinstance(piece, Exception)]
        yield from (causes[-1:] for _ in starts)

    def _made(
        self, visit: Visit, first: int, blocks: Iterator[_Block], pass_: Pass
    ) -> Iterator[Made | Lost]:
        edges, numbers = self._counts.edges[visit.shard], visit.numbers
        pass_ = Pass(visit.pass_number, pass_.is_spare)
        for number, block in enumerate(blocks, first):
            start, stop = edges[number : number + 2].tolist()
            if isinstance(numbers, range) and numbers.step == 1:
                wanted = np.arange(max(numbers.start, start), min(numbers.stop, stop)) - start
            else:
                numbers = np.asarray(numbers)
                wanted = numbers[slice(*np.searchsorted(numbers, [start, stop]))] - start
            if not len(wanted) and start < stop:
                continue
            key = visit.shard, number, pass_
            items, given = self._cut.pop(key, (None, 0))
            if items is not None and len(wanted) and wanted[0] >= given:
                tally = Tally(lambda message: None, 0)
            else:  # those that were given are made anew, since a later stage may have changed them
                (items, tally), given = self._make(block, pass_), 0
            if given + len(items) != stop - start:
                if not any(isinstance(piece, Exception) for piece in block):
                    raise self._stale(visit.shard, number, len(items))
                yield from (
                    Made(items[:0], tally),
                    Lost(visit.shard, start + wanted),
                )  # which are left is unknown
                continue
            if len(wanted) and (rest := int(wanted[-1]) + 1) < stop - start:
                self._cut[key] = items.take(np.arange(rest - given, len(items))), rest
                for old in list(self._cut)[:-2]:
                    with suppress(KeyError):  # another thread may have taken it
                        del self._cut[old]
            # A block may be made many times in a pass, so its losses go with its first item.
            if not len(wanted) or wanted[0] or pass_.is_spare:
                tally.losses = Counter()
            elif not start:
                tally.losses += self._counts.left_out[visit.shard]
            yield Made(items if len(wanted) == len(items) else items.take(wanted - given), tally)

    def _stale(self, shard: int, block: int, found: int) -> StaleError:
        counted = self._counts.shards[shard]
        return StaleError(
            f"the block that starts here gives {found} items, and {counted.items[block]} were "
            "counted. The data or a function has changed, or the number depends on chance. "
            + self._counts.cure,
            self._recipe.catalog.names[shard],
            counted.records[block],
        )


class ItemSupply:
    """The `Supply` of a counted chain. The user's functions stay on the consumer's thread."""

    def __init__(
        self, recipe: Recipe, head: Head, reader: ItemReader, consumer: Consumer, most_bytes: float
    ) -> None:
        self._reader, self._tally, self._most_bytes = reader, consumer.tally, most_bytes
        self._is_ours = is_strict(recipe.handler) and not (head.runs_user_code or head.drops)
        self._executor = consumer.executor
        self._gives_columns = head.gives_columns
        self.begun, self.stops = set[int](), 0

    def concat(self, parts: list[Rows]) -> Rows:
        return Columns.concat(parts) if self._gives_columns else ItemList.concat(parts)

    def passes_of(self, rows: Rows) -> np.ndarray:
        found = rows.origins if self._gives_columns else origins.joined([each for each, _ in rows])
        return found[:, origins.PASS]

    def close(self) -> None:
        self._reader.shards.close()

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
        def jobs(runs: Runs) -> Iterator[Job]:
            return (self._reader.job(v, pass_, self._is_ours) for v in self._reader.visits(runs))

        most_bytes = self._reader.fetcher.worth_ahead(self._most_bytes)
        for load, pieces in in_turn(loads, jobs, self._executor, most_bytes):
            yield load, self._checked(pieces, pass_)

    def _checked(self, pieces: Iterator[Made | Lost], pass_: Pass) -> Iterator[Rows]:
        for piece in pieces:
            if isinstance(piece, Lost):
                self._tally.counts["lost"] += 0 if pass_.is_spare else len(piece.numbers)
                yield piece
            else:
                self._tally.add_block(piece.tally)
                yield piece.items
