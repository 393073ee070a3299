"""The stream of a mix."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..format import Records
from ..plan.blend import places_by_source
from ..plan.position import Lap
from ..plan.sharing import Sharing
from ..reading.samples import names_of
from ..stages.columns import Columns
from ..stages.feeds import BlockFeed
from ..stages.origins import ITEM, SOURCE, Item
from ..verbs.base import Consumer, Opened, Stream, replayed
from .finishing import whole_batches
from .ordering import Rows
from .program import FastPath, Program

_CHUNK_ROWS = 4096  # over 65,536 rows could overflow `places_by_source`


class Input(NamedTuple):
    name: str | int
    stream: Stream
    sharing: Sharing


class MixedStream:
    """Takes each position from the source that the plan gives it to.

    If a source has lost items, the last of its positions stay empty. Samples get their source's
    name here, and columns in `Finished`. With a shared parser, the "columns" are `Records`.
    """

    def __init__(self, inputs: Sequence[Input], program: Program, consumer: Consumer) -> None:
        self._inputs, self._program, self._consumer = inputs, program, consumer
        self.gives_columns = isinstance(program.fast, FastPath)
        assert inputs[0].sharing.leg
        self._leg = inputs[0].sharing.leg
        self._forms: dict[int, dict[str, str | None]] = {}  # of each source's first item

    def open(self, lap: Lap, skip: int) -> Opened:
        position = self._consumer.position
        if skip and (position.may_have_dropped or position.map_dropped):
            return replayed(self, self._consumer, lap, skip)
        start, stop = self._inputs[0].sharing.span(lap)
        skip, leg = min(skip, stop - start), self._leg

        def open_source(source: int) -> Iterator[Any]:
            taken = leg.items_before(source, start + skip) - leg.items_before(source, start)
            return self._inputs[source].stream.open(lap, taken)[1]

        sources = _Opened(open_source)
        mixed = self._columns if self.gives_columns else self._samples
        items = mixed(sources, leg.phase + start + skip, leg.phase + stop)
        return skip, self._consumer.tally.timed("mix", items)

    def _samples(self, sources: _Opened, start: int, stop: int) -> Iterator[Item]:
        names = self._consumer.names
        streams: dict[int, Iterator[Item]] = {}
        for first in range(start, stop, _CHUNK_ROWS):
            turns = np.empty(min(_CHUNK_ROWS, stop - first), int)
            for source, places in places_by_source(self._leg.weights, first, len(turns)).items():
                turns[places] = source
            for source in turns.tolist():
                name, stream, _ = self._inputs[source]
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

    def _columns(self, sources: _Opened, start: int, stop: int) -> Iterator[Rows]:
        feeds: dict[int, BlockFeed] = {}
        are_encoded = self._program.shared_parser is not None
        batch = rows = min(self._program.batch, _CHUNK_ROWS)
        while start < stop:
            rows, parts, all_places = min(rows, stop - start), [], []
            for source, places in places_by_source(self._leg.weights, start, rows).items():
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
