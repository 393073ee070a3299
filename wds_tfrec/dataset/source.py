"""The start of every chain, which parses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from ..errors import DataError, ParseError
from ..format import Records
from ..plan.position import Lap
from ..reading.samples import parse_failure, sample_of
from ..stages.columns import Columns
from ..stages.feeds import BlockFeed
from ..stages.origins import Item, origins_of, picture_seeds
from ..stages.tally import is_strict
from ..stages.threads import MOST_BYTES_AHEAD
from ..verbs.base import Consumer, Opened, replayed
from .program import FastPath
from .recipe import Recipe
from .records import goes_on_after

_TASK_BYTES, _LEAST_TASK = 2 << 20, 32 << 10
_MAX_TASK_BATCHES, _MAX_TASK_RECORDS = 16, 4096


class Source:
    """The stream of a consumer's samples or, on the fast path, of their columns."""

    def __init__(
        self,
        recipe: Recipe,
        fast: FastPath | str,
        open_records: Callable[[Lap, int], tuple[int, BlockFeed]],
        consumer: Consumer,
        *,
        first_rows: int = 0,  # to parse at once, if not a batch
        share: float = 1,  # of a mix
        bytes_ahead: int = MOST_BYTES_AHEAD,
    ) -> None:
        self._recipe, self._fast, self._consumer = recipe, fast, consumer
        self._open_records, self._first_rows = open_records, first_rows
        self._task_bytes, self._bytes_ahead = max(_TASK_BYTES * share, _LEAST_TASK), bytes_ahead
        self.gives_columns = isinstance(fast, FastPath)
        self.must_replay = consumer.position.may_have_dropped and not is_strict(recipe.handler)
        self._rows = 0  # given out as columns, over all laps
        self._parsed_row_bytes = math.inf  # padding and defaults may make it far more than stored

    def open(self, lap: Lap, skip: int) -> Opened:
        if skip and self.must_replay:
            return replayed(self, self._consumer, lap, skip)
        skipped, feed = self._open_records(lap, skip)
        parsed: Iterator[Any] = (
            self._columns(feed, lap, self._fast)
            if isinstance(self._fast, FastPath)
            else self._samples(feed, lap)
        )
        return skipped, self._consumer.tally.timed("parse", parsed)

    def _samples(self, feed: BlockFeed, lap: Lap) -> Iterator[Item]:
        parser, names, pool = self._recipe.parser, self._consumer.names, self._consumer.pool

        def parse(records: Records) -> Iterator[Item]:
            origins = self._origins(records, lap)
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
            elif not self._goes_on_after(sample, lap):
                return

    def _columns(self, feed: BlockFeed, lap: Lap, fast: FastPath) -> Iterator[Columns]:
        """Parses in blocks of whole batches, which need no copy unless a record is lost."""
        parser, batch = fast

        def inputs() -> Iterator[Records]:
            wanted = self._first_rows or batch - self._rows % batch
            most = _MAX_TASK_BATCHES if batch > 1 else _MAX_TASK_RECORDS
            while len(records := feed.take_what_comes(wanted)):
                yield records
                # Small batches are parsed several at once, and `batched` slices them apart.
                cost = max(records.nbytes / len(records), self._parsed_row_bytes / 2, 1)
                together = 1 if parser.heavy else int(self._task_bytes / (batch * cost))
                wanted = batch * min(max(together, 1), most)

        def parse(records: Records) -> list[Columns | DataError]:
            origins = self._origins(records, lap)
            seeds = picture_seeds(origins) if parser.random else None
            try:
                return [Columns(parser.columns(records, seeds), origins)]
            except ParseError as error:
                place, names = origins[error.row].tolist(), self._consumer.names
                failure, row = parse_failure(error, place, names), error.row
            # In halves, so that many bad records don't nest too deep.
            before, rest = records[:row], records[row + 1 :]
            halves = filter(len, (rest[: len(rest) // 2], rest[len(rest) // 2 :]))
            return [*(parse(before) if row else ()), failure, *chain(*map(parse, halves))]

        pool = self._consumer.pool
        for blocks in pool.map(parse, inputs(), self._bytes_ahead):
            for block in blocks:
                if not isinstance(block, DataError):
                    self._rows += len(block)
                    self._parsed_row_bytes = block.nbytes / len(block)
                    yield block
                elif not self._goes_on_after(block, lap):
                    return

    def _origins(self, records: Records, lap: Lap) -> np.ndarray:
        return origins_of(records.places(), lap, self._consumer.seed_for(lap, "record"))

    def _goes_on_after(self, error: DataError, lap: Lap) -> bool:
        self._consumer.tally.counts["lost"] += not lap.is_spare
        return goes_on_after(error, self._consumer, self._recipe.handler)
