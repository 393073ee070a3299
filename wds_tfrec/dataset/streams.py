"""Builds the streams of one consumer from its schedule."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from ..format import Records
from ..plan.position import Lap
from ..plan.seeds import derive
from ..plan.sharing import Sharing
from ..stages.feeds import BlockFeed
from ..stages.tally import is_strict
from ..stages.threads import MOST_BYTES_AHEAD
from ..verbs.base import Consumer, Opened, Stream, replayed
from .finishing import Finished
from .items import ItemReader, ItemSupply
from .mixing import Input, MixedStream
from .ordering import OrderedStream
from .program import FastPath, with_nodes
from .records import RecordSupply
from .schedule import Schedule
from .source import Source
from .stock import Stock


def build(schedule: Schedule, consumer: Consumer) -> tuple[Stream, list[OrderedStream]]:
    """The stream that a consumer delivers, and the one at the start of each source."""
    program, inputs, ordered = schedule.program, [], []
    for stock, sharing in zip(schedule.stocks, schedule.sharings, strict=True):
        stream, rows = _of_source(stock, sharing, consumer)
        ordered.append(rows)
        if program.shared_parser:
            inputs.append(Input(stock.name, _Unparsed(rows, True, False, consumer), sharing))
        elif program.members:
            steps = [s._replace(label=f"{stock.key}/{s.label}") for s in stock.program.steps]
            inputs.append(Input(stock.name, with_nodes(stream, steps, consumer), sharing))
    ahead = min(map(_bytes_ahead, schedule.sharings))
    if inputs:
        stream = MixedStream(inputs, program, consumer)
    if program.shared_parser:
        fast, records = FastPath(program.shared_parser, program.batch), partial(_fed, stream)
        stream = Source(
            program.members[0].program.recipe, fast, records, consumer, bytes_ahead=ahead
        )
    if stream.gives_columns and (inputs or program.head):
        stream = Finished(stream, schedule, consumer, ahead)
    return with_nodes(stream, schedule.steps(schedule.layout.worker), consumer), ordered


def _fed(records: Stream, lap: Lap, skip: int) -> tuple[int, BlockFeed]:
    skipped, blocks = records.open(lap, skip)
    return skipped, BlockFeed(blocks, Records.concat)


def _bytes_ahead(sharing: Sharing) -> int:
    limit = (sharing.shared_buffer or sharing.buffer).max_bytes or sharing.buffer.max_bytes
    return min(limit // 4 if limit else MOST_BYTES_AHEAD, MOST_BYTES_AHEAD)


def _of_source(stock: Stock, sharing: Sharing, consumer: Consumer) -> tuple[Stream, OrderedStream]:
    recipe, head, share = stock.recipe, stock.program.head, sharing.share
    ahead = int(_bytes_ahead(sharing) * share)
    if not (head and stock.items):
        supply = RecordSupply(recipe, consumer, stock.first_shard, ahead)
        rows = OrderedStream(supply, sharing, consumer)
        fast = stock.program.fast
        return Source(recipe, fast, rows.open, consumer, share=share, bytes_ahead=ahead), rows

    def seed_for(lap: Lap, *purpose: object) -> int:
        """A block is the same for all who make it, also in the next epoch of the same pass."""
        return derive(
            stock.seed, None if sharing.continues else sharing.epoch, lap.number, *purpose
        )

    reader = ItemReader(recipe, head, stock.items, consumer.names, seed_for, stock.first_shard)
    rows = OrderedStream(ItemSupply(recipe, head, reader, consumer, ahead), sharing, consumer)
    must_replay = consumer.position.may_have_dropped and not is_strict(recipe.handler)
    return _Unparsed(rows, head.gives_columns, must_replay, consumer), rows


class _Unparsed:
    """The rows of a supply as they are: counted items, or records that are parsed after a mix."""

    def __init__(
        self, rows: OrderedStream, gives_columns: bool, must_replay: bool, consumer: Consumer
    ) -> None:
        self._rows, self._must_replay, self._consumer = rows, must_replay, consumer
        self.gives_columns = gives_columns

    def open(self, lap: Lap, skip: int) -> Opened:
        if skip and self._must_replay:
            return replayed(self, self._consumer, lap, skip)
        skipped, feed = self._rows.open(lap, skip)
        items: Iterator[Any] = feed.rest()
        return skipped, items if self.gives_columns else (i for block in items for i in block)
