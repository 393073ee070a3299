"""The start of every chain, which parses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ..compile.program import FastPath
from ..compile.recipe import Recipe
from ..engine.executor import Job
from ..engine.samples import parse_failure, sample_of
from ..errors import DataError, ParseError
from ..format import Records
from ..plan.passes import Pass
from ..stages.columns import Columns
from ..stages.feeds import BlockFeed
from ..stages.origins import Item, Origin, digest, origins_of, picture_seeds
from ..stages.pictures import in_parts
from ..stages.sizes import nbytes_of
from ..verbs.streams import Consumer, Opened, replayed
from .records import goes_on_after

_JOB_BYTES, _LEAST_JOB_BYTES = 8 << 20, 32 << 10
_MOST_JOB_BATCHES, _MOST_JOB_RECORDS = 32, 4096
_FEW_PICTURES = 4


class Parsing:
    """The stream of a consumer's samples or, on the fast path, of their columns."""

    def __init__(
        self,
        recipe: Recipe,
        fast: FastPath | str,
        open_records: Callable[[Pass, int], tuple[int, BlockFeed[Records]]],
        consumer: Consumer,
        *,
        label: str = "parse",
        keeps_rows: bool = False,
        first_rows: int = 0,  # to parse at once, if not a batch
        share: float = 1,  # of a mix
    ) -> None:
        self._recipe, self._fast, self._consumer = recipe, fast, consumer
        self._open_records, self._first_rows = open_records, first_rows
        self._most_bytes = consumer.budget.filled * share
        self._job_bytes = max(min(_JOB_BYTES * share, self._most_bytes / 4), _LEAST_JOB_BYTES)
        self.gives_columns = isinstance(fast, FastPath)
        self._label, self._keeps_rows = label, keeps_rows
        self._rows = 0  # given out as columns, over all passes
        self._parsed_row_bytes = math.inf  # it is unknown, so the first job goes alone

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

    def _samples(self, feed: BlockFeed[Records], pass_: Pass) -> Iterator[Item]:
        parser, names, executor = self._recipe.parser, self._consumer.names, self._consumer.executor
        draws = self._consumer.seed_for(pass_, "record")

        def parse(records: Records) -> Iterator[Item]:
            origins = origins_of(records, pass_, draws)
            seeds = picture_seeds(origins).tolist() if parser.random else [0] * len(origins)
            for origin, payload, seed in zip(origins.tolist(), records, seeds, strict=True):
                yield origin, sample_of(parser, payload, seed, origin, names)

        def decoded(records: Records) -> list[Item]:
            items = list(parse(records))
            self._parsed_row_bytes = nbytes_of([sample for _, sample in items]) / len(items)
            return items

        groups: Iterator[Iterable[Item]] = map(parse, _in_steps(feed, _MOST_JOB_RECORDS))
        if parser.heavy and executor.threads > 1:
            few = _in_steps(feed, _FEW_PICTURES)
            jobs = (Job(partial(decoded, records), self._cost(records)) for records in few)
            groups = executor.ahead(jobs, self._most_bytes)
        for origin, sample in chain.from_iterable(groups):
            if not isinstance(sample, DataError):
                yield origin, sample
            elif self._goes_on_after(origin, sample):
                yield from self._in_place_of(origin, pass_)
            else:
                return

    def _columns(self, feed: BlockFeed[Records], pass_: Pass, fast: FastPath) -> Iterator[Columns]:
        parser, executor = fast.parser, self._consumer.executor
        draws = self._consumer.seed_for(pass_, "record")

        def columns(records: Records, seeds: np.ndarray | None) -> dict[str, Any]:
            def part(rows: slice) -> dict[str, Any]:
                return parser.columns(records[rows], None if seeds is None else seeds[rows])

            # All threads share a job at the start, and if there is no room for one on each.
            are_few = self._rows < len(records) * executor.threads
            are_few |= self._cost(records) * executor.threads > self._most_bytes
            together = parser.heavy and are_few and in_parts(part, len(records), executor)
            return together or parser.columns(records, seeds)

        def parse(records: Records) -> list[Columns | Item]:
            origins = origins_of(records, pass_, draws)
            seeds = picture_seeds(origins) if parser.random else None
            try:
                return [Columns(columns(records, seeds), origins)]
            except ParseError as error:
                place, names = origins[error.row].tolist(), self._consumer.names
                failure, row = parse_failure(error, place, names), error.row
            # In halves, so that many bad records don't nest too deep.
            before, rest = records[:row], records[row + 1 :]
            halves = filter(len, (rest[: len(rest) // 2], rest[len(rest) // 2 :]))
            return [*(parse(before) if row else ()), (place, failure), *chain(*map(parse, halves))]

        for blocks in executor.ahead(self._jobs(feed, fast, parse), self._most_bytes):
            while blocks:
                if isinstance(blocks[0], Columns):
                    self._rows += len(blocks[0])
                    self._parsed_row_bytes = blocks[0].nbytes / len(blocks[0])
                    yield blocks.pop(0)
                elif self._goes_on_after(*blocks[0]):
                    yield from self._in_place_of(blocks.pop(0)[0], pass_)
                else:
                    return

    def _jobs(
        self, feed: BlockFeed[Records], fast: FastPath, parse: Callable[[Records], Any]
    ) -> Iterator[Job]:
        """Whole batches, which need no copy unless a record is lost or they exceed the budget."""
        batch, given = fast.batch, self._rows
        most, batches = _MOST_JOB_BATCHES if batch > 1 else _MOST_JOB_RECORDS, 1
        due = self._first_rows or batch - given % batch
        while len(records := feed.take_what_comes(due + batch * (batches - 1), self._most_bytes)):
            given, row_bytes = given + len(records), records.nbytes / len(records)
            yield Job(partial(parse, records), self._cost(records))
            del records  # they may hold on to a whole window
            # Small batches are parsed several at once, and `batched` slices them apart.
            cost = batch * max(row_bytes, self._parsed_row_bytes, 1)
            fitting = 1 if fast.parser.heavy else int(self._job_bytes / cost) or 1
            batches = min(fitting, most, 2 * batches)  # a slow stream should not start late
            due = batch - given % batch

    def _cost(self, records: Records) -> float:
        return min(records.nbytes + len(records) * self._parsed_row_bytes, self._most_bytes)

    def _in_place_of(self, lost: Origin, pass_: Pass) -> list[Any]:
        if not self._keeps_rows or pass_.stand_in is not None:
            self._consumer.tally.close_up(self._label)
            return []
        row = self._consumer.stand_in(self, digest(lost))
        return [row] if self.gives_columns else row

    def _goes_on_after(self, origin: Origin, error: DataError) -> bool:
        self._consumer.tally.remove("lost", origin)
        return goes_on_after(error, self._consumer, self._recipe.handler)


def _in_steps(feed: BlockFeed[Records], most: int) -> Iterator[Records]:
    while at_hand := feed.ready():
        yield feed.take(min(at_hand, most))
