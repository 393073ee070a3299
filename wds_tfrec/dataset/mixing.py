"""The stream of a mix."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compile.program import FastPath
from ..engine.samples import names_of
from ..format import Records
from ..plan.passes import Pass
from ..stages.columns import Columns
from ..stages.feeds import BlockFeed, Rows
from ..stages.mixed_batches import Sources
from ..stages.origins import ITEM, SOURCE, Item
from ..verbs.streams import Consumer, Opened, Stream, replayed
from .finishing import whole_batches
from .schedule import Schedule

_CHUNK_ROWS, _FEW_ROWS = 4096, 64
IN_SOURCE = "source "  # in front of the label of a stage that is part of one


class Input(NamedTuple):
    name: str | int
    stream: Stream


class _Turns(NamedTuple):
    size: int
    sources: Callable[[int, int], np.ndarray]  # of the rows from a start to a stop


class MixedStream:
    """Takes each position from the source that the plan gives it to.

    If a source has lost items, the last of its positions stay empty. Samples get their source's
    name here, and columns in `Finished`. With a shared parser, the "columns" are `Records`.
    """

    def __init__(self, inputs: Sequence[Input], schedule: Schedule, consumer: Consumer) -> None:
        self._inputs, self._schedule, self._consumer = inputs, schedule, consumer
        self._program = schedule.program
        self.gives_columns = isinstance(self._program.fast, FastPath)

    def open(self, pass_: Pass, skip: int) -> Opened:
        if skip and any(label.startswith(IN_SOURCE) for label in self._consumer.replayed):
            return replayed(self, self._consumer, pass_, skip)
        share = self._schedule.share(pass_)
        skip = min(skip, share.size or 0)
        taken = share.counts(skip)
        sources = _Opened(lambda source: self._inputs[source].stream.open(pass_, taken[source])[1])
        mixed = self._columns if self.gives_columns else self._samples
        turns = _Turns(share.size or 0, share.sources)
        if (only := pass_.source) is not None:
            turns = _Turns(_FEW_ROWS, lambda start, stop: np.full(stop - start, only))
        return skip, self._consumer.tally.timed("mix", mixed(sources, turns, skip))

    def _samples(self, sources: _Opened, turns: _Turns, start: int) -> Iterator[Item]:
        names, stop = self._consumer.names, turns.size
        streams: dict[int, Iterator[Item]] = {}
        for first in range(start, stop, _CHUNK_ROWS):
            for source in turns.sources(first, min(first + _CHUNK_ROWS, stop)).tolist():
                name, stream = self._inputs[source]
                if source not in streams:
                    streams[source] = sources[source]
                    if stream.gives_columns:
                        streams[source] = (s for b in sources[source] for s in b.samples(names))
                if (item := next(streams[source], None)) is None:
                    continue
                origin, sample = item
                if isinstance(sample, dict):
                    sample = {**sample, SOURCE: name}
                    if "__key__" not in sample or "__url__" not in sample:  # as the others have
                        sample = names_of(origin, names, origin[ITEM]) | sample
                yield origin, sample
        sources.finish()

    def _columns(self, sources: _Opened, turns: _Turns, start: int) -> Iterator[Rows]:
        stop = turns.size
        feeds: dict[int, BlockFeed] = {}
        lead = self._consumer.sources.lead if self._consumer.sources else 0
        are_encoded = self._program.shared_parser is not None
        batch = rows = min(self._program.batch, _CHUNK_ROWS)
        due = np.empty(0, int)  # the sources of the next rows
        while start < stop:
            rows, parts, all_places = min(rows, stop - start), [], []
            if len(due) < rows:
                due = turns.sources(start, min(start + 8 * rows, stop))
            by_source, due = _places_by_source(due[:rows]), due[rows:]
            # Joined columns have the first part's order of keys.
            for source, places in sorted(by_source, key=lambda pair: pair[0] != lead):
                if source not in feeds:
                    feeds[source] = BlockFeed(sources[source], Columns.concat)
                for part, count in feeds[source].pieces(len(places)):
                    parts.append(part)
                    all_places.append(places[:count])
                    places = places[count:]
            start += rows
            if not parts:
                continue
            block: Rows
            if are_encoded:
                block = Records.concat(parts).take(
                    np.argsort(np.concatenate(all_places), kind="stable")
                )
            else:
                block = Columns.interleaved(parts, all_places)
            rows = whole_batches(block, batch, _CHUNK_ROWS)
            yield block
        sources.finish()


def _places_by_source(sources: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    places, start = sources.argsort(kind="stable"), 0
    for source, count in enumerate(np.bincount(sources).tolist()):
        if count:
            yield source, places[start : start + count]
            start += count


def sources_of_mix(schedule: Schedule) -> Sources | None:
    """None where batches can't differ by their sources."""
    if not schedule.program.members or schedule.program.shared_parser:
        return None
    shares = schedule.recipe.weights or [source.size for source in schedule.sources]
    names = [source.name for source in schedule.sources]
    return Sources(names, schedule.sources_of, int(np.argmax(shares)))


class _Opened(dict[int, Iterator[Any]]):
    """Opens a source when its first item is due."""

    def __init__(self, open_source: Any) -> None:
        self._open = open_source

    def __missing__(self, source: int) -> Iterator[Any]:
        self[source] = self._open(source)
        return self[source]

    def finish(self) -> None:
        """Asking for more lets each reader report what it found at its share's end."""
        for items in self.values():
            next(items, None)
