"""The start of every chain, which parses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from ..compile.program import FastPath
from ..compile.recipe import Recipe
from ..errors import DataError, ParseError
from ..format import Records
from ..plan.passes import Pass
from ..reading.samples import parse_failure, sample_of
from ..stages.columns import Columns
from ..stages.feeds import BlockFeed
from ..stages.origins import Item, Origin, digest, origins_of, picture_seeds
from ..stages.threads import MOST_BYTES_AHEAD
from ..verbs.streams import Consumer, Opened, replayed
from .records import goes_on_after

_TASK_BYTES, _LEAST_TASK = 2 << 20, 32 << 10
_MAX_TASK_BATCHES, _MAX_TASK_RECORDS = 16, 4096


class Parsing:
    """The stream of a consumer's samples or, on the fast path, of their columns."""

    def __init__(
        self,
        recipe: Recipe,
        fast: FastPath | str,
        open_records: Callable[[Pass, int], tuple[int, BlockFeed]],
        consumer: Consumer,
        *,
        label: str = "parse",
        keeps_rows: bool = False,
        first_rows: int = 0,  # to parse at once, if not a batch
        share: float = 1,  # of a mix
        bytes_ahead: int = MOST_BYTES_AHEAD,
    ) -> None:
        self._recipe, self._fast, self._consumer = recipe, fast, consumer
        self._open_records, self._first_rows = open_records, first_rows
        self._task_bytes, self._bytes_ahead = max(_TASK_BYTES * share, _LEAST_TASK), bytes_ahead
        self.gives_columns = isinstance(fast, FastPath)
        self._label, self._keeps_rows = label, keeps_rows
        self._rows = 0  # given out as columns, over all passes
        self._parsed_row_bytes = math.inf  # padding and defaults may make it far more than stored

    def open(self, pass_: Pass, skip: int) -> Opened:
        if skip and self._label in self._consumer.replayed:
            return replayed(self, self._consumer, pass_, skip)
        skipped, feed = self._open_records(pass_, skip)
        parsed: Iterator[Any] = (
            self._columns(feed, pass_, self._fast)
            if isinstance(self._fast, FastPath)
            else self._samples(feed, pass_)
        )
        return skipped, self._consumer.tally.timed("parse", parsed)

    def _samples(self, feed: BlockFeed, pass_: Pass) -> Iterator[Item]:
        parser, names, pool = self._recipe.parser, self._consumer.names, self._consumer.pool
        draws = self._consumer.seed_for(pass_, "record")

        def parse(records: Records) -> Iterator[Item]:
            origins = origins_of(records.places(), pass_, draws)
            seeds = picture_seeds(origins).tolist() if parser.random else [0] * len(origins)
            for origin, payload, seed in zip(origins.tolist(), records, seeds, strict=True):
                yield origin, sample_of(parser, payload, seed, origin, names)

        groups: Iterator[Iterable[Item]] = map(parse, feed.rest())
        if parser.heavy and pool:
            few = (r[at : at + 4] for r in feed.rest() for at in range(0, len(r), 4))
            groups = pool.map(lambda records: list(parse(records)), few, self._bytes_ahead)
        for origin, sample in chain.from_iterable(groups):
            if not isinstance(sample, DataError):
                yield origin, sample
            elif self._goes_on_after(origin, sample):
                yield from self._in_place_of(origin, pass_)
            else:
                return

    def _columns(self, feed: BlockFeed, pass_: Pass, fast: FastPath) -> Iterator[Columns]:
        """Parses in blocks of whole batches, which need no copy unless a record is lost."""
        parser, batch = fast
        draws = self._consumer.seed_for(pass_, "record")

        def inputs() -> Iterator[Records]:
            wanted = self._first_rows or batch - self._rows % batch
            most = _MAX_TASK_BATCHES if batch > 1 else _MAX_TASK_RECORDS
            while len(records := feed.take_what_comes(wanted)):
                yield records
                # Small batches are parsed several at once, and `batched` slices them apart.
                cost = max(records.nbytes / len(records), self._parsed_row_bytes / 2, 1)
                together = 1 if parser.heavy else int(self._task_bytes / (batch * cost))
                wanted = batch * min(max(together, 1), most)

        def parse(records: Records) -> list[Columns | Item]:
            origins = origins_of(records.places(), pass_, draws)
            seeds = picture_seeds(origins) if parser.random else None
            try:
                return [Columns(parser.columns(records, seeds), origins)]
            except ParseError as error:
                place, names = origins[error.row].tolist(), self._consumer.names
                failure, row = parse_failure(error, place, names), error.row
            # In halves, so that many bad records don't nest too deep.
            before, rest = records[:row], records[row + 1 :]
            halves = filter(len, (rest[: len(rest) // 2], rest[len(rest) // 2 :]))
            return [*(parse(before) if row else ()), (place, failure), *chain(*map(parse, halves))]

        pool = self._consumer.pool
        for blocks in pool.map(parse, inputs(), self._bytes_ahead):
            for block in blocks:
                if isinstance(block, Columns):
                    self._rows += len(block)
                    self._parsed_row_bytes = block.nbytes / len(block)
                    yield block
                elif self._goes_on_after(*block):
                    yield from self._in_place_of(block[0], pass_)
                else:
                    return

    def _in_place_of(self, lost: Origin, pass_: Pass) -> list[Any]:
        if not self._keeps_rows or pass_.stand_in is not None:
            self._consumer.tally.close_up(self._label)
            return []
        row = self._consumer.stand_in(self, digest(lost))
        return [row] if self.gives_columns else row

    def _goes_on_after(self, origin: Origin, error: DataError) -> bool:
        self._consumer.tally.remove("lost", origin)
        return goes_on_after(error, self._consumer, self._recipe.handler)
