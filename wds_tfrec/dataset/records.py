"""Encoded records, as a plan names them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from ..compile.recipe import Recipe
from ..engine.fetching import Fetcher
from ..engine.lanes import Allowance, Lane
from ..engine.loads import in_turn
from ..engine.locating import Locator
from ..engine.shards import Lost, Piece, ShardReader
from ..errors import CountError
from ..format import Records
from ..index import Catalog
from ..plan.blocks import Load
from ..plan.passes import Pass
from ..plan.runs import Visit
from ..stages.tally import Handler
from ..verbs.streams import Consumer


def reader_of(recipe: Recipe, catalog: Catalog, **options: Any) -> ShardReader:
    limit = recipe.max_record_size
    return ShardReader(catalog, verify=recipe.verify, max_record_size=limit, **options)


def goes_on_after(error: Exception, consumer: Consumer, handler: Handler) -> bool:
    goes_on = consumer.tally.handle(handler, error)
    if not goes_on:
        consumer.stop("source", error)
    return goes_on


class RecordSupply:
    """The `Supply` of a source whose items are its records."""

    def __init__(
        self, recipe: Recipe, reader: ShardReader, consumer: Consumer, most_bytes: float
    ) -> None:
        self._recipe, self._consumer, self._tally = recipe, consumer, consumer.tally
        self._reader, self._most_bytes = reader, most_bytes
        self.concat: Callable[[list[Records]], Records] = Records.concat
        self.begun, self.stops = set[int](), 0

    def lanes(
        self, lanes: list[list[Visit]], pass_: Pass, stop: Callable[[int], None]
    ) -> list[Iterator[Records | Lost]]:
        def noted(blocks: Iterator[Records | Lost]) -> Iterator[Records | Lost]:
            for records in blocks:
                if isinstance(records, Records):
                    self.begun.update(records.places()[:1, 0].tolist())
                yield records

        self._reader.lanes, streams = len(lanes), []
        allowance = Allowance(self._most_bytes, len(lanes))
        for number, visits in enumerate(lanes):
            lane = Lane(self._reader, visits, allowance)
            pieces = self._consumer.executor.one_ahead(iter(lane), lambda: self._reader.inflates)
            streams.append(noted(self._checked(pieces, pass_, partial(stop, number))))
        return streams

    def loads(
        self, loads: Iterator[Load], pass_: Pass
    ) -> Iterator[tuple[Load, Iterator[Records | Lost]]]:
        stops, reported = list[None](), set[tuple[type, object]]()
        locator = Locator(fetcher := Fetcher(self._reader), self._most_bytes / 4)

        def is_news(piece: Piece) -> bool:
            """A missing or cut shard fails in each of its blocks, and is one fault."""
            if not isinstance(piece, (OSError, CountError)):
                return True
            fault = type(piece), getattr(piece, "url", None) or str(piece)
            was_reported = fault in reported
            reported.add(fault)
            return not was_reported

        executor, most_bytes = self._consumer.executor, fetcher.worth_ahead(self._most_bytes)
        for load, pieces in in_turn(loads, locator.jobs, executor, most_bytes):
            yield load, self._checked(filter(is_news, pieces), pass_, lambda: stops.append(None))
            if stops:
                return

    def check_ends(self, visits: list[Visit]) -> None:
        """Holds shards that no one reads to their end against their counts."""
        ends = [visit._replace(numbers=visit.numbers[len(visit.numbers) :]) for visit in visits]
        for _ in self._checked(Lane(self._reader, ends), Pass(), lambda: None):
            pass

    def _checked(
        self, pieces: Iterable[Piece], pass_: Pass, stop: Callable[[], None]
    ) -> Iterator[Records | Lost]:
        counts = self._tally.counts
        for piece in pieces:
            if isinstance(piece, Lost):
                counts["lost"] += 0 if pass_.is_spare else len(piece.numbers)
                yield piece
            elif not isinstance(piece, Exception):
                counts["records"] += len(piece)
                counts["bytes"] += piece.nbytes
                yield piece
            elif not goes_on_after(piece, self._consumer, self._recipe.handler):
                self.stops += 1
                return stop()
