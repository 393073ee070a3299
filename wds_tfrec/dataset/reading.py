"""Reads the records of a lane's visits. Trouble is yielded, since this may run on a thread."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from ..errors import DataError
from ..format import RecordReader, Records
from ..format.reader import BUFFER_SIZE
from ..manifest import Extent
from ..plan.order import UNCOUNTED, Visit
from ..storage import local_path
from .recipe import Recipe

Piece = Records | Exception | str | int  # a str is a warning, and an int so many records lost

_MANY_SHARERS = 4


class Reading:
    """The open streams of one consumer."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._catalog = recipe, recipe.catalog
        self._streams: set[Any] = set()
        self._is_closed = False
        self.lanes = 1  # how many are read side by side
        self.inflates = False  # whether a compressed shard has been met

    def lane(self, visits: list[Visit], share: int) -> Iterator[Piece]:
        """`share` is the size of the consumer's whole share."""
        visits = [self._narrowed(visit) for visit in visits]

        def pieces(upcoming: tuple[Any, RecordReader] | None) -> Iterator[Piece]:
            for place, visit in enumerate(visits):
                opened, upcoming = upcoming, self._open_early(visits[place + 1 : place + 2])
                due, is_damaged = len(visit.numbers), False
                forget = partial(self._catalog.storage.forget, self._catalog.urls[visit.shard])
                with closing(self._visit(visit, opened, share)) as found:
                    for piece in found:
                        due -= len(piece) if isinstance(piece, Records) else 0
                        if isinstance(piece, DataError):  # a bad download must not be served again
                            is_damaged = True
                            forget()
                        yield piece
                if is_damaged:  # reading on has completed the copy
                    forget()
                if due and self._catalog.extents:
                    yield due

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
        number, offset = extent.mark_before(_ends(visit)[0])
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
            # Lanes refill together, and a long burst of reading leaves the pool with no work.
            buffer_size=BUFFER_SIZE if self.lanes <= 16 else BUFFER_SIZE // 4,
        )

    def _visit(
        self, visit: Visit, opened: tuple[Any, RecordReader] | None, share: int
    ) -> Generator[Piece, None, None]:
        rest: Visit | None = visit
        try:
            while rest:
                stream, reader = opened or self._open(rest)
                try:
                    if rest is visit:
                        yield from self._notices(reader, visit, share)
                    rest, opened = (yield from self._read(reader, rest)), None
                finally:
                    self._streams.discard(stream)
                    reader.close()
        except OSError as error:
            if not self._is_closed:
                yield error

    def _notices(self, reader: RecordReader, visit: Visit, share: int) -> Iterator[str]:
        if reader.compression == "none":
            return
        self.inflates, records = True, self._extent(visit.shard).records
        sharers = (
            getattr(visit.numbers, "step", 1) if records == UNCOUNTED else records // max(share, 1)
        )
        if sharers >= _MANY_SHARERS:
            yield (
                "Several consumers share one compressed shard, and each must inflate it from the "
                "start. Write more shards, or uncompressed ones, or use fewer workers."
            )

    def _read(self, reader: RecordReader, visit: Visit) -> Generator[Piece, None, Visit | None]:
        """Returns what is left of the visit, if it must start again from a known offset."""
        extent, name = self._extent(visit.shard), self._catalog.names[visit.shard]
        first, stop = _ends(visit)
        reader.skip(first - reader.number)
        while reader.number < stop:
            mark = reader.number // extent.stride + 1
            due_before_mark = mark * extent.stride - reader.number
            try:
                records = reader.read(stop - reader.number)
            except DataError as error:
                if error.record is None or error.record in visit.numbers:
                    yield error
                continue
            if not len(records):
                break
            # Damage that swallowed several records took one number. Counting on from there would
            # run into the records of a consumer that seeks past it.
            if reader.first_damage and mark < len(extent.offsets) and reader.compression == "none":
                offsets = records[:due_before_mark].places()[:, 2]
                if offsets[-1] >= extent.offsets[mark]:
                    yield _among(records[: np.searchsorted(offsets, extent.offsets[mark])], visit)
                    rest = visit.numbers[bisect_left(visit.numbers, mark * extent.stride) :]
                    return Visit(visit.shard, rest) if len(rest) else None
            yield _among(records, visit)
        is_short, damage = reader.number < stop, reader.first_damage
        if extent.records != UNCOUNTED and (
            is_short or (stop == extent.records and reader.skip(UNCOUNTED))
        ):
            reason = f"the shard has {reader.number} records, but its count is {extent.records}"
            if (cause := reader.first_damage) is None:
                yield DataError(
                    f"{reason}. If it has changed, count it again.",
                    name,
                    reader.number,
                    reader.offset,
                )
            elif cause is not damage or cause.record not in visit.numbers:  # not yet reported here
                yield cause
        return None


def _ends(visit: Visit) -> tuple[int, int]:
    """The first record number, and the one after the last."""
    numbers = visit.numbers
    if len(numbers):
        return int(numbers[0]), int(numbers[-1]) + 1
    return (
        (numbers.start, numbers.start)
        if isinstance(numbers, range) and numbers.step == 1
        else (0, 0)
    )


def _among(records: Records, visit: Visit) -> Records:
    numbers = visit.numbers
    if isinstance(numbers, range) and numbers.step == 1:
        return records
    found = records.places()[:, 1]
    wanted = (
        (found - numbers[0]) % numbers.step == 0
        if isinstance(numbers, range)
        else np.isin(found, numbers)
    )
    return records.take(np.flatnonzero(wanted))
