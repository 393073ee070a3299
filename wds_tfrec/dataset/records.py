"""Encoded records, as a plan names them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from ..compile.recipe import Recipe
from ..errors import CountError
from ..format import Records
from ..plan.blocks import Load
from ..plan.passes import Pass
from ..plan.runs import UNCOUNTED, Visit
from ..reading.shards import PASS_SHIFT, Lost, Piece, ShardReader
from ..reading.windows import Task, WindowReader
from ..stages.tally import Handler
from ..verbs.streams import Consumer
from .reading_ahead import done_in_order


def goes_on_after(error: Exception, consumer: Consumer, handler: Handler) -> bool:
    goes_on = consumer.tally.handle(handler, error)
    if not goes_on:
        consumer.stopped.add("source")
    return goes_on


class RecordSupply:
    """The `Supply` of a source whose items are its records."""

    def __init__(
        self, recipe: Recipe, consumer: Consumer, first_shard: int, most_bytes_ahead: int
    ) -> None:
        self._recipe, self._consumer, self._tally = recipe, consumer, consumer.tally
        self._reader = ShardReader(
            recipe.catalog,
            verify=recipe.verify,
            max_record_size=recipe.max_record_size,
            first_shard=first_shard,
        )
        self._most_bytes_ahead = most_bytes_ahead
        self.begun, self.stops = set[int](), 0

    def concat(self, parts: list[Records]) -> Records:
        return Records.concat(parts)

    def passes_of(self, records: Records) -> np.ndarray:
        return records.places()[:, 0] >> PASS_SHIFT

    def close(self) -> None:
        self._reader.close()

    def lanes(
        self, lanes: list[list[Visit]], share: int, pass_: Pass, stop: Callable[[int], None]
    ) -> list[Iterator[Records | Lost]]:
        def noted(blocks: Iterator[Records | Lost]) -> Iterator[Records | Lost]:
            for records in blocks:
                if isinstance(records, Records):
                    self.begun.update(records[:1].places()[:, 0].tolist())
                yield records

        self._reader.lanes, streams = len(lanes), []
        for number, visits in enumerate(lanes):
            pieces = self._reader.lane(visits, min(share, UNCOUNTED))
            pieces = self._consumer.pool.ahead(pieces, lambda: self._reader.inflates)
            streams.append(noted(self._checked(pieces, pass_, partial(stop, number))))
        return streams

    def loads(self, loads: Iterator[Load], pass_: Pass) -> Iterator[Records | Lost | Load]:
        recipe, stops, reported = self._recipe, list[None](), set[tuple[type, object]]()
        reader = WindowReader(
            recipe.catalog, self._reader, verify=recipe.verify, max_size=recipe.max_record_size
        )

        def is_news(piece: Piece) -> bool:
            """A missing or cut shard fails in each of its blocks, and is one fault."""
            if not isinstance(piece, (OSError, CountError)):
                return True
            fault = type(piece), getattr(piece, "url", None) or str(piece)
            was_reported = fault in reported
            reported.add(fault)
            return not was_reported

        def tasks(load: Load) -> Iterator[Task]:
            return reader.tasks(load.runs)

        pool, is_remote = self._consumer.pool, not recipe.catalog.is_local
        for load, done in done_in_order(loads, tasks, pool, self._most_bytes_ahead, is_remote):
            if done is not None and not stops:
                yield from self._checked(filter(is_news, done), pass_, lambda: stops.append(None))
            if done is None or stops:
                yield load
            if stops:
                return

    def check_ends(self, visits: list[Visit]) -> None:
        """Holds shards that no one reads to their end against their counts."""
        ends = [visit._replace(numbers=visit.numbers[len(visit.numbers) :]) for visit in visits]
        for _ in self._checked(self._reader.lane(ends, UNCOUNTED), Pass(), lambda: None):
            pass

    def _checked(
        self, pieces: Iterable[Piece], pass_: Pass, stop: Callable[[], None]
    ) -> Iterator[Records | Lost]:
        counts = self._tally.counts
        for piece in pieces:
            if isinstance(piece, str):
                self._tally.warn(piece)
            elif isinstance(piece, Lost):
                counts["lost"] += 0 if pass_.is_spare else len(piece.numbers)
                yield piece
            elif not isinstance(piece, Exception):
                counts["records"] += len(piece)
                counts["bytes"] += piece.nbytes
                yield piece
            elif not goes_on_after(piece, self._consumer, self._recipe.handler):
                self.stops += 1
                return stop()
