"""Reads the records of a lane's visits. Trouble is yielded, since this may run on a thread."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import DataError
from ..format import RecordReader, Records
from ..manifest import Extent
from ..plan.order import UNCOUNTED, Visit
from ..storage import local_path
from .recipe import Recipe

Piece = Records | Exception | str  # a str is a warning

_MANY_SHARERS = 4


class Reading:
    """The open streams of one consumer."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._catalog = recipe, recipe.catalog
        self._streams: set[Any] = set()
        self._is_closed = False
        self.inflates = False  # whether a compressed shard has been met

    def lane(self, visits: list[Visit], share: int) -> Iterator[Piece]:
        """`share` is the size of the consumer's whole share."""
        visits = [self._narrowed(visit) for visit in visits]

        def pieces(upcoming: tuple[Any, RecordReader] | None) -> Iterator[Piece]:
            for place, visit in enumerate(visits):
                opened, upcoming = upcoming, None
                try:
                    stream, reader = opened or self._open(visit)
                    try:
                        upcoming = self._open_early(visits[place + 1 : place + 2])
                        yield from self._visit(reader, visit, share)
                    finally:
                        self._streams.discard(stream)
                        reader.close()
                except (OSError, DataError) as error:
                    if self._is_closed:
                        return
                    yield error

        return pieces(self._open_early(visits[:1]))

    def close(self) -> None:
        self._is_closed = True
        for stream in list(self._streams):
            stream.close()

    def _narrowed(self, visit: Visit) -> Visit:
        if not self._catalog.parts or not (first := self._catalog.parts[visit.shard].start):
            return visit
        if isinstance(numbers := visit.numbers, range):
            return Visit(
                visit.shard, range(numbers.start + first, numbers.stop + first, numbers.step)
            )
        return Visit(visit.shard, numbers + first)

    def _extent(self, shard: int) -> Extent:
        return self._catalog.extents[shard] if self._catalog.extents else Extent(UNCOUNTED)

    def _open_early(self, visits: list[Visit]) -> tuple[Any, RecordReader] | None:
        """A remote stream starts to fetch when it is opened, which hides the wait for it."""
        if (
            not visits
            or local_path(url := self._catalog.urls[visits[0].shard])
            or url.startswith("pipe:")
        ):
            return None
        try:
            return self._open(visits[0])
        except (OSError, DataError):
            return None  # it fails again when its turn comes

    def _open(self, visit: Visit) -> tuple[Any, RecordReader]:
        extent = self._extent(visit.shard)
        number, offset = extent.mark_before(int(visit.numbers[0]) if len(visit.numbers) else 0)
        if offset and extent.compression is None:  # an .idx file does not say
            stream, reader = self._open_at(visit.shard, 0, 0)
            with reader:
                if reader.compression != "none":
                    number = offset = 0
            self._streams.discard(stream)
        return self._open_at(visit.shard, number, offset)

    def _open_at(self, shard: int, number: int, offset: int) -> tuple[Any, RecordReader]:
        stream = self._catalog.storage.open(self._catalog.urls[shard], offset)
        self._streams.add(stream)
        if self._is_closed:
            stream.close()
        return stream, RecordReader(
            stream,
            self._catalog.names[shard],
            shard=shard,
            number=number,
            offset=offset,
            verify=self._recipe.verify,
            max_record_size=self._recipe.max_record_size,
        )

    def _visit(self, reader: RecordReader, visit: Visit, share: int) -> Iterator[Piece]:
        numbers, expected = visit.numbers, self._extent(visit.shard).records
        first, stop = (int(numbers[0]), int(numbers[-1]) + 1) if len(numbers) else (0, 0)
        step = numbers.step if isinstance(numbers, range) else None
        sharers = (step or 1) if expected == UNCOUNTED else expected // max(share, 1)
        self.inflates |= reader.compression != "none"
        if sharers >= _MANY_SHARERS and reader.compression != "none":
            yield (
                "Several consumers share one compressed shard, and each must inflate it from the "
                "start. Write more shards, or uncompressed ones, or use fewer workers."
            )
        reader.skip(first - reader.number)
        while reader.number < stop:
            try:
                records = reader.read(stop - reader.number)
            except DataError as error:
                if error.record is None or error.record in numbers:
                    yield error
                continue
            if not len(records):
                break
            if step != 1:
                found = records.places()[:, 1]
                wanted = (found - first) % step == 0 if step else np.isin(found, numbers)
                records = records.take(np.flatnonzero(wanted))
            yield records
        if expected != UNCOUNTED and (
            reader.number < stop or (stop == expected and reader.skip(UNCOUNTED))
        ):
            yield DataError(
                f"the shard has {reader.number} records, but its count is {expected}. If it has "
                "changed, count it again.",
                self._catalog.names[visit.shard],
                reader.number,
                reader.offset,
            )
