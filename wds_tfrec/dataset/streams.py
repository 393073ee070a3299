"""Builds the streams of one consumer from its schedule."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from ..backends.shared_versions import SharedVersions
from ..compile.program import FastPath, with_nodes
from ..format import Records
from ..index import Catalog
from ..plan.passes import Pass
from ..stages.feeds import BlockFeed
from ..stages.tally import may_stop
from ..storage.versions import Versions
from ..verbs.streams import Consumer, Opened, Stream
from .finishing import Finished
from .head import after_buffer
from .items import ItemReader, ItemSupply
from .mixing import IN_SOURCE, Input, MixedStream
from .ordering import OrderedStream, Supply
from .parsing import Parsing
from .records import RecordSupply, reader_of
from .schedule import Schedule


def build(schedule: Schedule, consumer: Consumer) -> tuple[Stream, list[OrderedStream]]:
    """The stream that a consumer delivers, and the one at the start of each source."""
    program, inputs, ordered = schedule.program, [], []
    for number, source in enumerate(schedule.sources):
        prefix = f"{IN_SOURCE}{source.key}/" if program.members else ""
        stream, rows = _of_source(schedule, number, consumer, prefix)
        ordered.append(rows)
        steps = [
            step._replace(label=prefix + step.label, keeps_rows=schedule.keeps_rows(-1))
            for step in source.program.steps
        ]
        if may_stop(source.recipe.handler) or (prefix and source.program.replays):
            consumer.replayed |= {f"{prefix}parse"}
        if program.shared_parser:
            inputs.append(Input(source.name, _Unparsed(rows, gives_columns=True)))
        elif program.members:
            inputs.append(Input(source.name, with_nodes(stream, steps, consumer)))
    if inputs:
        stream = MixedStream(inputs, schedule, consumer)
    if program.shared_parser:
        fast, records = FastPath(program.shared_parser, program.batch), partial(_fed, stream)
        stream = Parsing(schedule.sources[0].recipe, fast, records, consumer)
    if stream.gives_columns and (inputs or program.head):
        stream = Finished(stream, schedule, consumer)
    return with_nodes(stream, schedule.steps(schedule.layout.worker), consumer), ordered


def _fed(records: Stream, pass_: Pass, skip: int) -> tuple[int, BlockFeed]:
    skipped, blocks = records.open(pass_, skip)
    return skipped, BlockFeed(blocks, Records.concat)


def _of_source(
    schedule: Schedule, number: int, consumer: Consumer, prefix: str
) -> tuple[Stream, OrderedStream]:
    source = schedule.sources[number]
    share = schedule.weights[number] / (sum(schedule.weights) or 1)
    recipe, head, most_bytes = source.recipe, source.program.head, consumer.budget.fetched * share
    catalog, versions = source.catalog_to_read, _versions(schedule, recipe.catalog)
    shards = reader_of(recipe, catalog, first_shard=source.first_shard, versions=versions)
    if schedule.layout.consumers > 1 and recipe.by_records and recipe.catalog.is_on_disk:
        shards.note_versions(range(len(recipe.catalog.urls)))
    supply: Supply = RecordSupply(recipe, shards, consumer, most_bytes)
    if head and source.items:
        seed_for = partial(schedule.seed_of_block, source)
        reader = ItemReader(recipe, head, source.items, shards, consumer.names, seed_for)
        supply = ItemSupply(recipe, head, reader, consumer, most_bytes)
    rows = OrderedStream(supply, shards, schedule, number, consumer, f"{prefix}read")
    if head and not head.runs_after_buffer:
        return _Unparsed(rows, head.gives_columns), rows
    parsing = Parsing(
        recipe,
        head.fast if head else source.program.fast,
        rows.open,
        consumer,
        label=f"{prefix}parse",
        keeps_rows=schedule.keeps_rows(-1),
        share=share,
    )
    return after_buffer(parsing, head, consumer, prefix) if head else parsing, rows


def _versions(schedule: Schedule, catalog: Catalog) -> Versions:
    """Those that the pass is held to. Short epochs go on with one pass."""
    name, state = catalog.storage.identity, schedule.state
    if schedule.program.continues:
        return SharedVersions(name, catalog.versions)
    is_shared = schedule.layout.workers > 1
    return SharedVersions((name, state.epoch, state.restarts)) if is_shared else {}


class _Unparsed:
    """The rows of a supply as they are: counted items, or records that are parsed after a mix."""

    def __init__(self, rows: OrderedStream, gives_columns: bool) -> None:
        self._rows, self.gives_columns = rows, gives_columns

    def open(self, pass_: Pass, skip: int) -> Opened:
        skipped, feed = self._rows.open(pass_, skip)
        items: Iterator[Any] = feed.rest()
        return skipped, items if self.gives_columns else (i for block in items for i in block)
