"""The stream of a mix."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compile.program import FastPath
from ..format import Records
from ..plan.passes import Pass
from ..reading.samples import names_of
from ..stages.columns import Columns
from ..stages.feeds import BlockFeed, Rows
from ..stages.origins import ITEM, SOURCE, Item
from ..verbs.streams import Consumer, Opened, Stream, replayed
from .finishing import whole_batches
from .schedule import Schedule
from .shares import Share

_CHUNK_ROWS = 4096
IN_SOURCE = "source "  # in front of the label of a stage that is part of one


class Input(NamedTuple):
    name: str | int
    stream: Stream


class MixedStream:
    """Takes each position from the source that the plan gives it to.

    If a source has lost items, the last of its positions stay empty. Samples get their source's
    name here, and columns in `Finished`. With a shared parser, the "columns" are `Records`.
    """

    def __init__(self, inputs: Sequence[Input], schedule: Schedule, consumer: Consumer) -> None:
        self._inputs, self._schedule, self._consumer = inputs, schedule, consumer
        self._program = schedule.program
        self.gives_columns = isinstance(self._program.fast, FastPath)
        self._forms: dict[int, dict[str, str | None]] = {}  # of each source's first item

    def open(self, pass_: Pass, skip: int) -> Opened:
        if skip and any(label.startswith(IN_SOURCE) for label in self._consumer.replayed):
            return replayed(self, self._consumer, pass_, skip)
        share = self._schedule.share(pass_)
        skip = min(skip, share.size or 0)
        taken = share.counts(skip)
        sources = _Opened(lambda source: self._inputs[source].stream.open(pass_, taken[source])[1])
        mixed = self._columns if self.gives_columns else self._samples
        return skip, self._consumer.tally.timed("mix", mixed(sources, share, skip))

    def _samples(self, sources: _Opened, share: Share, start: int) -> Iterator[Item]:
        names, stop = self._consumer.names, share.size or 0
        streams: dict[int, Iterator[Item]] = {}
        for first in range(start, stop, _CHUNK_ROWS):
            for source in share.sources(first, min(first + _CHUNK_ROWS, stop)).tolist():
                name, stream = self._inputs[source]
                if source not in streams:
                    streams[source] = sources[source]
                    if stream.gives_columns:
                        streams[source] = (s for b in sources[source] for s in b.samples(names))
                if (item := next(streams[source], None)) is None:
                    continue
                origin, sample = item
                if isinstance(sample, dict):
                    self._check_form(source, sample)
                    sample = {**sample, SOURCE: name}
                    if "__key__" not in sample or "__url__" not in sample:  # as the others have
                        sample = names_of(origin, names, origin[ITEM]) | sample
                yield origin, sample
        sources.finish()

    def _columns(self, sources: _Opened, share: Share, start: int) -> Iterator[Rows]:
        stop = share.size or 0
        feeds: dict[int, BlockFeed] = {}
        are_encoded = self._program.shared_parser is not None
        batch = rows = min(self._program.batch, _CHUNK_ROWS)
        while start < stop:
            rows, parts, all_places = min(rows, stop - start), [], []
            for source, places in _places_by_source(share.sources(start, start + rows)):
                is_first = source not in feeds
                if is_first:
                    feeds[source] = BlockFeed(sources[source], Columns.concat)
                for part, count in feeds[source].pieces(len(places)):
                    if is_first and not (are_encoded or (row := part[:1]).is_uneven):
                        self._check_form(source, row.values)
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

    def _check_form(self, source: int, values: Mapping[str, Any]) -> None:
        """A batch's keys and dtypes must not depend on which sources it happens to hold."""
        if source in self._forms or not self._program.batches_as_stored:
            return
        keys = [key for key in values if key not in ("__key__", "__url__", SOURCE)]
        self._forms[source] = form = {key: _kind_of(values[key]) for key in keys}
        first, other = next(iter(self._forms.items()))
        names = f"The sources {self._inputs[first].name!r} and {self._inputs[source].name!r}"
        if self._program.batches_all_keys and (lone := sorted(form.keys() ^ other.keys())):
            raise ValueError(
                f"{names} can't be batched together: only one has {lone}. Give them the same "
                "keys, with features=, rename or map."
            )
        for key, dtype in form.items():
            if None not in (dtype, other.get(key)) and dtype != other[key]:
                raise ValueError(
                    f"{names} can't be batched together: {key!r} is {other[key]} in one and "
                    f"{dtype} in the other. Declare one dtype for both."
                )


def _places_by_source(sources: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    present, counts = np.unique(sources, return_counts=True)
    places = np.split(np.argsort(sources, kind="stable"), np.cumsum(counts)[:-1])
    return zip(present.tolist(), places, strict=True)


def _kind_of(value: Any) -> str | None:
    """Of a value or a column, as far as it is known."""
    if isinstance(value, list):
        return _kind_of(value[0]) if value else None
    if isinstance(value, (str, bytes)):
        return "str" if isinstance(value, str) else "bytes"
    return str(value.dtype).removeprefix("torch.") if hasattr(value, "dtype") else None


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
