"""Reads the records of counted blocks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from ..forking import cached_property
from ..format import Records, extents
from ..index import items
from ..index.items import ShardItems
from ..plan.runs import UNCOUNTED, Visit
from ..plan.seeds import record_seeds
from ..plan.subsets import Subset
from .executor import Executor, Job
from .fetching import END_OF_SHARD, LIMIT, STOP, Fetcher, Wanted
from .shards import Lost, Mark, Piece, ShardReader

Block = list[Records | Exception]  # with the damage that was met in it


class BlockReader:
    """`seed` orders the records of scattered blocks."""

    def __init__(self, shards: ShardReader, subset: Subset | None, seed: int | None) -> None:
        self.shards, self._subset, self._seed = shards, subset, seed

    @cached_property
    def fetcher(self) -> Fetcher:
        return Fetcher(self.shards)

    def job(self, shard: int, counted: ShardItems, blocks: range, pass_number: int) -> Job:
        """Its result gives each block. It needs offsets, and takes one scattered block at most."""
        if counted.extents:
            [block] = blocks
            table = np.reshape(counted.extents[block], (-1, items.WIDTH))
            return self._scattered(table, pass_number).then(lambda records: iter([records]))
        visit, mark = self._neighbours(shard, counted, blocks, pass_number)
        count = counted.records[blocks.stop] - mark.number
        length, ends_shard = counted.borders[blocks.stop] - mark.offset, len(visit.numbers) > count
        table = np.array([[shard, mark.number, count, mark.offset, length, ends_shard]])
        job = self._fetched(table, pass_number)
        return job.then(lambda pieces: self._in_blocks(shard, counted, blocks, pieces))

    def stream(
        self, shard: int, counted: ShardItems, blocks: range, pass_number: int, can_seek: bool
    ) -> Iterator[Block]:
        """Each block, read when it is due."""
        if counted.extents:
            tables = (np.reshape(counted.extents[block], (-1, items.WIDTH)) for block in blocks)
            return (self.read_scattered(table, pass_number) for table in tables)
        visit, mark = self._neighbours(shard, counted, blocks, pass_number)
        pieces = self.shards.start(visit, mark if can_seek else Mark(0, 0, None))
        return self._in_blocks(shard, counted, blocks, pieces)

    def read_scattered(self, table: np.ndarray, pass_number: int = 0) -> Block:
        [block] = Executor().ahead(iter([self._scattered(table, pass_number)]), 0)
        return block

    def _scattered(self, table: np.ndarray, pass_number: int) -> Job:
        def shuffled(pieces: list[Piece]) -> Block:
            records = Records.concat([piece for piece in pieces if isinstance(piece, Records)])
            tags, numbers = records.places()[:, :2].T
            shards = tags - self.shards.tag(0, pass_number)
            # By a draw for each, so that a lost record leaves the others in their order.
            order = np.argsort(record_seeds(self._seed or 0, shards, numbers))
            if self._subset:
                order = order[self._subset.holds(shards, numbers)[order]]
            return [*(p for p in pieces if isinstance(p, Exception)), records.take(order)]

        in_stored_order = np.lexsort((table[:, items.FIRST], table[:, items.SHARD]))
        return self._fetched(table[in_stored_order], pass_number).then(shuffled)

    def _fetched(self, table: np.ndarray, pass_number: int) -> Job:
        """From the extents of an index to those of the engine."""

        def visit(row: int) -> tuple[Visit, Mark]:
            shard, first, count, offset, length, ends_shard = table[row].tolist()
            numbers = range(first, UNCOUNTED if ends_shard else first + count)
            return Visit(shard, numbers, pass_number), Mark(first, offset, offset + length)

        shards, firsts, counts, offsets, lengths, end_shards = table.T
        wanted = np.zeros((len(table), LIMIT + 1), np.int64)
        wanted[:, extents.FILE] = shards
        wanted[:, extents.TAG] = self.shards.tag(shards, pass_number)
        wanted[:, extents.NUMBER], wanted[:, extents.COUNT] = firsts, counts
        wanted[:, extents.OFFSET] = offsets
        wanted[:, extents.LENGTH] = lengths + end_shards  # one more shows whether it ends there
        wanted[:, STOP] = np.where(end_shards, END_OF_SHARD, offsets + lengths)
        return self.fetcher.job(Wanted(wanted, visit), int(lengths.sum()))

    def _neighbours(
        self, shard: int, counted: ShardItems, blocks: range, pass_number: int
    ) -> tuple[Visit, Mark]:
        # Reading on to the end shows records that were added since.
        is_last = blocks.stop == len(counted.items) and not self._subset
        first, stop = counted.records[blocks.start], counted.records[blocks.stop]
        mark = Mark(0, 0, None)
        if borders := counted.borders:
            mark = Mark(first, borders[blocks.start], borders[blocks.stop])
        return Visit(shard, range(first, UNCOUNTED if is_last else stop), pass_number), mark

    def _in_blocks(
        self, shard: int, counted: ShardItems, blocks: range, pieces: Iterable[Piece]
    ) -> Iterator[Block]:
        """Cuts the pieces where the blocks after the first start."""
        block: Block = []
        starts = counted.records[blocks.start + 1 : blocks.stop][::-1]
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
        causes: Block = [piece for piece in block if isinstance(piece, Exception)]
        yield from (causes[-1:] for _ in starts)
