"""Reads the records of visits to shards. Trouble is yielded, since this may run on a thread."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from ..errors import DataError, StaleError, name_file
from ..format import MAX_RECORD_SIZE, RecordReader, Records
from ..format.frames import OVERHEAD
from ..format.reader import BUFFER_SIZE
from ..manifest import Catalog, Extent, scan_shard
from ..plan.order import UNCOUNTED, Visit
from ..storage import local_path

Piece = Records | Exception | str | int  # a str is a warning, and an int so many records lost
_Opened = tuple[Any, RecordReader]

_MANY_SHARERS = 4


class ShardReader:
    """The open streams of one consumer. Each shard is held against its count and its offsets."""

    def __init__(
        self, catalog: Catalog, *, verify: bool = True, max_record_size: int = MAX_RECORD_SIZE
    ) -> None:
        self._catalog, self._verify, self._max_record_size = catalog, verify, max_record_size
        self._streams: set[Any] = set()
        self._not_stale: set[int] = set()
        self._is_closed = False
        self.lanes = 1  # how many are read side by side
        self.inflates = False  # whether a compressed shard has been met

    def whole(self, shard: int) -> Iterator[Piece]:
        """Every record of a shard. It is opened at once, which may raise."""
        visit = Visit(shard, range(UNCOUNTED))
        return self._accounted(visit, self._visit(visit, self._open(visit), UNCOUNTED))

    def lane(self, visits: list[Visit], share: int) -> Iterator[Piece]:
        """`share` is the size of the consumer's whole share."""
        visits = [self._narrowed(visit) for visit in visits]

        def pieces(upcoming: _Opened | None) -> Iterator[Piece]:
            for place, visit in enumerate(visits):
                opened, upcoming = upcoming, self._open_early(visits[place + 1 : place + 2])
                yield from self._accounted(visit, self._visit(visit, opened, share))

        return pieces(self._open_early(visits[:1]))

    def close(self) -> None:
        self._is_closed = True
        for stream in list(self._streams):
            stream.close()

    def _accounted(self, visit: Visit, pieces: Generator[Piece, None, None]) -> Iterator[Piece]:
        """Adds how many records were lost, and keeps a damaged shard out of the cache."""
        storage, url = self._catalog.storage, self._catalog.urls[visit.shard]
        due, damaged = len(visit.numbers), 0
        with closing(pieces):
            for piece in pieces:
                due -= len(piece) if isinstance(piece, Records) else 0
                if isinstance(piece, DataError):
                    damaged += 1
                    storage.forget(url)
                yield piece
        if damaged:  # reading on has completed the copy
            storage.forget(url)
        is_counted = self._catalog.extents and due <= self._extent(visit.shard).records
        if lost := due if is_counted else damaged:
            yield lost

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

    def _open_early(self, visits: list[Visit]) -> _Opened | None:
        """A remote stream starts to fetch when it is opened, which hides the wait for it."""
        if not visits:
            return None
        if local_path(url := self._catalog.urls[visits[0].shard]) or url.startswith("pipe:"):
            return None
        try:
            return self._open(visits[0])
        except (OSError, DataError):
            return None  # it fails again when its turn comes

    def _open(self, visit: Visit) -> _Opened:
        extent = self._extent(visit.shard)
        number, offset = extent.mark_before(_ends(visit)[0])
        if offset and extent.compression is None:  # an .idx file does not say
            stream, reader = self._open_at(visit.shard, 0, 0)
            with reader:
                if reader.compression != "none":
                    number = offset = 0
            self._streams.discard(stream)
        return self._open_at(visit.shard, number, offset)

    def _open_at(self, shard: int, number: int, offset: int) -> _Opened:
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
            verify=self._verify,
            max_record_size=self._max_record_size,
            # Lanes refill together, and a long burst of reading leaves the pool with no work.
            buffer_size=BUFFER_SIZE if self.lanes <= 16 else BUFFER_SIZE // 4,
        )

    def _visit(
        self, visit: Visit, opened: _Opened | None, share: int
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
            name_file(error, self._catalog.names[visit.shard])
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
        extent, (first, stop) = self._extent(visit.shard), _ends(visit)
        has_marks = len(extent.offsets) > 1 and reader.compression == "none"
        reader.skip(first - reader.number)
        last = None
        while reader.number < stop:
            start = reader.number
            try:
                records = reader.read(stop - start)
            except DataError as error:
                self._refuse_if_stale(visit.shard)
                if error.record is None or error.record in visit.numbers:
                    yield error
                continue
            if not len(records):
                break
            mark = start // extent.stride + 1
            if has_marks and mark < len(extent.offsets):
                due, offset = mark * extent.stride - start, extent.offsets[mark]
                if reader.first_damage or not _ends_at(records, due, offset):
                    self._refuse_if_stale(visit.shard)
                    # Damage that swallowed several records took one number. Counting on from there
                    # would run into the records of a consumer that seeks past it.
                    offsets = records[:due].places()[:, 2]
                    if offsets[-1] >= offset:
                        yield _among(records[: np.searchsorted(offsets, offset)], visit)
                        rest = visit.numbers[bisect_left(visit.numbers, start + due) :]
                        return Visit(visit.shard, rest) if len(rest) else None
            if reader.number == extent.records:
                # It waits for the check of the count, so that no saved state lies beyond that.
                records, last = records[:-1], records[-1:]
            yield _among(records, visit)
        yield from self._check_count(reader, visit, stop)
        if last is not None:
            yield _among(last, visit)
        return None

    def _check_count(self, reader: RecordReader, visit: Visit, stop: int) -> Iterator[DataError]:
        count, damage = self._extent(visit.shard).records, reader.first_damage
        if count == UNCOUNTED:
            return
        if reader.number < stop or (stop == count and reader.skip(UNCOUNTED)):
            self._refuse_if_stale(visit.shard)
            if (cause := reader.first_damage) is None:
                yield DataError(
                    f"the shard has {reader.number} records, but its count is {count}. If it has "
                    "changed, the count or manifest is stale: count it again.",
                    self._catalog.names[visit.shard],
                    reader.number,
                    reader.offset,
                )
            elif cause is not damage or cause.record not in visit.numbers:  # not yet reported here
                yield cause

    def _refuse_if_stale(self, shard: int) -> None:
        """Tells damage from offsets that describe another file. No handler may skip the latter."""
        extent, catalog = self._extent(shard), self._catalog
        if len(extent.offsets) <= 1 or shard in self._not_stale:
            return
        scan = scan_shard(catalog.storage, catalog.urls[shard], self._max_record_size)
        sound = getattr(scan.damage[0], "record", 0) if scan.damage else len(scan.offsets)
        found = scan.offsets[: sound : extent.stride][: len(extent.offsets)]
        is_shorter = not scan.damage and scan.end <= extent.offsets[-1]
        is_compressed = extent.compression == "none" != scan.compression and not scan.damage
        if is_shorter or is_compressed or (found != extent.offsets[: len(found)]).any():
            raise StaleError(
                "the manifest or index is stale: the shard has been rewritten since, and its "
                "records lie elsewhere now. Run `wds-tfrec index` again.",
                catalog.names[shard],
            )
        self._not_stale.add(shard)


def _ends_at(records: Records, count: int, offset: int) -> bool:
    """Whether the first `count` records end at `offset`, as far as these show."""
    _, _, start, size = records[:count][-1:].places()[0].tolist()
    end = start + size + OVERHEAD
    return end == offset if len(records) >= count else end < offset


def _ends(visit: Visit) -> tuple[int, int]:
    """The first record number, and the one after the last."""
    numbers = visit.numbers
    if len(numbers):
        return int(numbers[0]), int(numbers[-1]) + 1
    if isinstance(numbers, range) and numbers.step == 1:
        return numbers.start, numbers.start
    return 0, 0


def _among(records: Records, visit: Visit) -> Records:
    numbers = visit.numbers
    if isinstance(numbers, range) and numbers.step == 1:
        return records
    found = records.places()[:, 1]
    if isinstance(numbers, range):
        return records.take(np.flatnonzero((found - numbers[0]) % numbers.step == 0))
    return records.take(np.flatnonzero(np.isin(found, numbers)))
