"""The careful reader: it takes a shard as a stream, and words each fault.

Trouble is yielded, since this may run on a thread.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np

from ..errors import CountError, DataError, StaleError, name_file
from ..format import MAX_RECORD_SIZE, RecordReader, Records
from ..format.frames import OVERHEAD
from ..format.reader import BUFFER_SIZE
from ..index import Catalog, ShardIndex, scan_shard
from ..index.compressed import CompressedShard
from ..index.versions import version_of
from ..plan.runs import UNCOUNTED, Visit
from ..storage import local_path
from ..storage.streams import AHEAD_BYTES, Stream
from ..storage.urls import is_remote
from ..storage.versions import Versions


class Lost(NamedTuple):
    """Items that damage has cost. Given counts, it comes just where they would have."""

    shard: int
    numbers: range | np.ndarray


Piece = Records | Exception | Lost
_Opened = tuple[Stream, RecordReader]

_MOST_TABLES = 1 << 12  # of restart points
_BYTES_OF_ALL_LANES = 32 << 20
CLOSE_MARKS = 16 << 10  # in bytes; a read that ends between two such goes on to the second
PASS_SHIFT = 24  # a record's shard is tagged with its pass, from this bit on


class Mark(NamedTuple):
    """Where a visit may start reading, and the offset at which it is expected to end."""

    number: int
    offset: int
    stop: int | None


class ShardReader:
    """The open streams of one consumer. Each shard is held against its count and its offsets."""

    def __init__(
        self,
        catalog: Catalog,
        *,
        verify: bool = True,
        max_record_size: int = MAX_RECORD_SIZE,
        first_shard: int = 0,  # the number that its first shard has in a mix
        versions: Versions | None = None,  # of the shards, as far as they have been seen
    ) -> None:
        self.storage = catalog.storage.held_to({} if versions is None else versions)
        self._compressed: dict[int, CompressedShard] = {}
        self._requests: set[Future[list[bytes]]] = set()
        self._first_shard = first_shard
        self._are_plain: dict[int, bool] = {}
        self.catalog, self.verify, self.max_record_size = catalog, verify, max_record_size
        self._streams: set[Any] = set()
        self._not_stale: set[int] = set()
        self.is_closed = False
        self.lanes = 1  # how many are read side by side
        self.inflates = False  # whether a compressed shard has been met

    def whole(self, shard: int) -> Iterator[Piece]:
        """Every record of a shard. It is opened at once, which may raise."""
        visit = Visit(shard, range(UNCOUNTED))
        return self._accounted(visit, self._visit(visit, self._open(visit)))

    def start(self, visit: Visit, mark: Mark | None = None) -> Iterator[Piece]:
        """A visit by record numbers."""
        return self.begin(visit, mark)[1]

    def begin(
        self,
        visit: Visit,
        mark: Mark | None = None,
        ahead: int = AHEAD_BYTES,
    ) -> tuple[Stream | None, Iterator[Piece]]:
        """A remote visit starts to fetch now, which hides the wait. It also gives its stream."""
        opened = None
        if is_remote(self.catalog.urls[visit.shard]):
            with suppress(OSError, DataError):  # it fails again when its turn comes
                opened = self._open(visit, mark, ahead)
        pieces = self._accounted(visit, self._visit(visit, opened, mark))
        return opened[0] if opened else None, pieces

    def compressed(self, shard: int) -> CompressedShard | None:
        """None unless the shard has restart points. It may be counted while it is read."""
        index, known = self._index(shard), self._compressed.get(shard)
        if not index.points:
            return None
        if not known or known.points is not index.points:
            if len(self._compressed) > _MOST_TABLES:
                self._compressed.clear()
            known = CompressedShard(self.catalog.storage, self.catalog.urls[shard], index)
            self._compressed[shard] = known
        return known

    def count(self, shard: int) -> int:
        return self._index(shard).records

    def fetch(self, shard: int, start: int, stop: int) -> Future[list[bytes]]:
        """Closing the reader cancels it."""
        request = self.storage.fetch(self.catalog.urls[shard], start, stop)
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        if self.is_closed:
            request.cancel()
        return request

    def note_versions(self, shards: Iterable[int]) -> None:
        """Of shards that other consumers read too, and perhaps sooner. It waits for no store."""
        for shard in shards:
            if is_remote(url := self.catalog.urls[shard]):
                self.fetch(shard, 0, 1)
            elif local_path(url):
                with suppress(OSError):  # reading will report it
                    self.storage.local_version(url)

    def failed(self, visit: Visit, error: OSError) -> Iterator[Piece]:
        """For a visit whose bytes could not be fetched."""
        name_file(error, self.catalog.names[visit.shard])
        return self._accounted(visit, (each for each in [error]))

    def tag(self, shard: Any, pass_number: Any) -> Any:
        return self._first_shard + shard + (pass_number << PASS_SHIFT)

    def close(self) -> None:
        self.is_closed = True
        for stream in list(self._streams):
            stream.close()
        for request in list(self._requests):
            request.cancel()

    def _accounted(self, visit: Visit, pieces: Generator[Piece, None, None]) -> Iterator[Piece]:
        """Adds which records were lost, and keeps a damaged shard out of the cache."""
        storage, url = self.storage, self.catalog.urls[visit.shard]
        numbers, done, is_damaged = visit.numbers, 0, False
        is_counted = self.catalog.indexes and len(numbers) <= self._index(visit.shard).records
        with closing(pieces):
            for piece in pieces:
                if isinstance(piece, DataError):
                    is_damaged = True
                    storage.forget(url)
                elif is_counted and isinstance(piece, Records) and len(piece):
                    place = bisect_left(numbers, piece[:1].places()[0, 1], done)
                    yield from [Lost(visit.shard, numbers[done:place])] * (place > done)
                    done = place + len(piece)
                yield piece
                if isinstance(piece, Exception) and not is_counted:
                    # At once, since a state must know of it. What an OSError costs is not known.
                    yield Lost(visit.shard, range(isinstance(piece, DataError)))
        if is_damaged:  # reading on has completed the copy
            storage.forget(url)
        if is_counted and len(lost := numbers[done:]):
            yield Lost(visit.shard, lost)

    def narrowed(self, visits: list[Visit]) -> Iterator[Visit]:
        """From the numbers in a subset to those in the shard."""
        subset = self.catalog.subset
        for visit in visits:
            shard, numbers, _ = visit
            if subset is None:
                yield visit
            elif not subset.counts[shard] and self._index(shard).records:
                continue
            elif isinstance(numbers, range) and not subset.has_gaps:
                first = int(subset.record_numbers(shard, np.array(0))) if numbers.stop else 0
                moved = range(numbers.start + first, numbers.stop + first, numbers.step)
                yield visit._replace(numbers=moved)
            else:
                yield visit._replace(numbers=subset.record_numbers(shard, np.asarray(numbers, int)))

    def _index(self, shard: int) -> ShardIndex:
        return self.catalog.indexes[shard] if self.catalog.indexes else ShardIndex(UNCOUNTED)

    def _open(self, visit: Visit, mark: Mark | None = None, ahead: int = AHEAD_BYTES) -> _Opened:
        if mark is None:
            index, (first, stop) = self._index(visit.shard), ends_of(visit)
            mark = Mark(*index.mark_before(first), index.offset_from(stop) or None)
            # An .idx file does not say whether its offsets are those of an inflated stream.
            if mark.offset and index.compression is None and not self._is_plain(visit):
                mark = Mark(0, 0, None)
        return self._open_at(visit, mark, ahead)

    def _is_plain(self, visit: Visit) -> bool:
        if visit.shard not in self._are_plain:
            stream, reader = self._open_at(visit, Mark(0, 0, OVERHEAD))
            with reader:
                self._are_plain[visit.shard] = reader.compression == "none"
            self._streams.discard(stream)
        return self._are_plain[visit.shard]

    def _open_at(self, visit: Visit, mark: Mark, ahead: int = AHEAD_BYTES) -> _Opened:
        url = self.catalog.urls[visit.shard]
        if compressed := self.compressed(visit.shard):
            stream, content = compressed.open(self.storage, mark.offset, mark.stop, ahead)
            self.inflates = True
        else:
            stream = content = self.storage.open(url, mark.offset, stop=mark.stop, ahead=ahead)
        self._streams.add(stream)
        if self.is_closed:
            stream.close()
        # Lanes refill together, and a long burst of reading leaves the threads with no work.
        size = min(max(_BYTES_OF_ALL_LANES // self.lanes, BUFFER_SIZE // 4), 4 * BUFFER_SIZE)
        return stream, RecordReader(
            content,
            self.catalog.names[visit.shard],
            shard=self.tag(visit.shard, visit.pass_number),
            number=mark.number,
            offset=mark.offset,
            verify=self.verify,
            max_record_size=self.max_record_size,
            buffer_size=min(size, max(mark.stop - mark.offset, 4096)) if mark.stop else size,
        )

    def _visit(
        self, visit: Visit, opened: _Opened | None, mark: Mark | None = None
    ) -> Generator[Piece, None, None]:
        rest: Visit | None = visit
        failure = None
        try:
            while rest:
                stream, reader = opened or self._open(rest, mark if rest is visit else None)
                try:
                    self.inflates |= reader.compression != "none"
                    rest, opened = (yield from self._read(reader, rest)), None
                finally:
                    self._streams.discard(stream)
                    reader.close()
        except OSError as error:
            name_file(error, self.catalog.names[visit.shard])
            failure = error
        if failure and not self.is_closed:
            yield failure

    def _read(self, reader: RecordReader, visit: Visit) -> Generator[Piece, None, Visit | None]:
        """Returns what is left of the visit, if it must start again from a known offset."""
        index, (first, stop) = self._index(visit.shard), ends_of(visit)
        has_marks = len(index.offsets) > 1 and (index.points or reader.compression == "none")
        reader.skip(first - reader.number)
        last = None
        while reader.number < stop:
            start, damage = reader.number, None
            try:
                records = reader.read(stop - start)
            except StaleError:
                raise
            except DataError as error:
                self._refuse_if_stale(visit.shard)
                damage = error
            if damage:
                if damage.record is None or damage.record in visit.numbers:
                    yield damage
                continue
            if not len(records):
                break
            mark = start // index.stride + 1
            if has_marks and mark < len(index.offsets):
                due, offset = mark * index.stride - start, index.offsets[mark]
                passed = records.places()[due :: index.stride, 2][: len(index.offsets) - mark]
                if (passed != index.offsets[mark : mark + len(passed)]).any():
                    self._refuse_if_stale(visit.shard)
                if reader.first_damage or not _ends_at(records, due, offset):
                    self._refuse_if_stale(visit.shard)
                    # Damage that swallowed several records took one number. Counting on from there
                    # would run into the records of a consumer that seeks past it.
                    offsets = records[:due].places()[:, 2]
                    if offsets[-1] >= offset:
                        yield _among(records[: np.searchsorted(offsets, offset)], visit)
                        rest = visit.numbers[bisect_left(visit.numbers, start + due) :]
                        return visit._replace(numbers=rest) if len(rest) else None
            if reader.number == index.records:
                # It waits for the check of the count, so that no saved state lies beyond that.
                records, last = records[:-1], records[-1:]
            yield _among(records, visit)
        yield from self._check_count(reader, visit, stop)
        if has_marks and index.offsets[1] <= 2 * CLOSE_MARKS and reader.number == stop:
            self._check_next_mark(reader, visit.shard)
        if last is not None:
            yield _among(last, visit)
        return None

    def _check_next_mark(self, reader: RecordReader, shard: int) -> None:
        index = self._index(shard)
        reader.skip(-reader.number % index.stride)
        if (offset := index.offset_from(reader.number)) is None:
            is_as_due = reader.number == index.records
        else:
            is_as_due = reader.offset == offset and not reader.number % index.stride
        if not is_as_due:
            self._refuse_if_stale(shard)

    def _check_count(self, reader: RecordReader, visit: Visit, stop: int) -> Iterator[DataError]:
        count, damage = self._index(visit.shard).records, reader.first_damage
        if count == UNCOUNTED:
            return
        stop = min(stop, count)  # a visit may have begun before the shard was counted
        if not stop <= reader.number <= count or (stop == count and reader.skip(UNCOUNTED)):
            self._refuse_if_stale(visit.shard)
            if (cause := reader.first_damage) is None:
                name = self.catalog.names[visit.shard]
                yield CountError.of(reader.number, count, name, reader.number, reader.offset)
            elif cause is not damage or cause.record not in visit.numbers:  # not yet reported here
                yield cause

    def _refuse_if_stale(self, shard: int) -> None:
        """Tells damage from offsets that describe another file. No handler may skip the latter."""
        index, catalog = self._index(shard), self.catalog
        if len(index.offsets) <= 1 or shard in self._not_stale:
            return
        url = catalog.urls[shard]
        catalog.storage.forget(url)  # the fault may be that of a cached copy
        scan = scan_shard(catalog.storage, url, self.max_record_size)
        sound = getattr(scan.damage[0], "record", 0) if scan.damage else len(scan.offsets)
        found = scan.offsets[: sound : index.stride][: len(index.offsets)]
        is_shorter = not scan.damage and scan.end <= index.offsets[-1]
        is_compressed = index.compression == "none" != scan.compression and not scan.damage
        has_moved = (found != index.offsets[: len(found)]).any()
        if index.points and not scan.damage:  # the same records may have been compressed anew
            has_moved |= index.version != version_of(catalog.storage, url)
        if is_shorter or is_compressed or has_moved:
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


def ends_of(visit: Visit) -> tuple[int, int]:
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
    nearest = numbers[np.searchsorted(numbers, found).clip(max=len(numbers) - 1)]
    return records.take(np.flatnonzero(nearest == found))
