"""Reads the records of one shard, and finds its way past damage."""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import DataError, InflateError, StaleError
from . import extents, frames
from .core import loops
from .frames import FOOTER_SIZE, HEADER_SIZE, OVERHEAD
from .records import LEAD, Records, new_chunk
from .sniff import SNIFF_SIZE, describe_other_file
from .source import Source

if TYPE_CHECKING:
    from .point_finder import PointFinder

MAX_RECORD_SIZE = 2 << 30

BUFFER_SIZE = 256 << 10  # small enough to stay in the processor's cache while it is checked
_RESERVED = 16 << 20  # for a large record, ahead of the bytes that have arrived
_PAGE = 4 << 10
_MIN_SEEK, _MAX_SEEK = 16 << 10, 1 << 30


class Scan(NamedTuple):
    offsets: np.ndarray
    end: int
    damage: list[DataError]


class RecordReader:
    """The records of `stream`, which starts at the frame of record `number`, byte `offset`.

    Each piece of damage takes one record number, alike in `read`, `skip` and `scan`: a bad payload;
    a bad length with all bytes up to the next sound one; a tail that is cut or can't be inflated.
    """

    def __init__(
        self,
        stream: Any,
        url: str,
        *,
        shard: int = 0,
        number: int = 0,
        offset: int = 0,
        verify: bool = True,
        max_record_size: int = MAX_RECORD_SIZE,
        buffer_size: int = BUFFER_SIZE,
        finder: PointFinder | None = None,  # of restart points, in a `scan` from the beginning
    ) -> None:
        self.number = number
        self.first_damage: DataError | None = None  # also of what was skipped
        self._source = Source(stream, url, is_plain=offset > 0, finder=finder)
        self._finder = finder
        self._url, self._shard, self._verify = url, shard, verify
        self._max_size = min(max_record_size, sys.maxsize)
        self._buffer_size = buffer_size
        self._chunk, self._filled = new_chunk(0), LEAD  # the unread bytes end where it is filled
        self._is_lent = True  # to records, so that what it holds must stay
        self._unread = self._chunk.data[:0]
        self._offset = offset  # of the first unread byte
        self._ended = False
        # Moving past damage can take long, so it waits until the caller chooses to carry on.
        self._recovery: Callable[[], object] | None = None
        self._inflate_error: str | None = None

    @property
    def compression(self) -> str:
        return self._source.compression

    @property
    def offset(self) -> int:
        """Where the next record's frame starts, in the inflated stream."""
        self._recover()
        return self._offset

    def read(self, limit: int | None = None) -> Records:
        """The next records, none only at the end. After a DataError, calling again carries on."""
        limit = sys.maxsize if limit is None else limit
        while True:
            place = self._shard, self.number, self.offset
            if records := self._whole_frames(limit):
                return records
            if len(self._unread) < HEADER_SIZE and self._gather(HEADER_SIZE):
                continue
            size = self._next_size()
            if size is None:
                return Records.of([])
            if not len(self._unread) < size + OVERHEAD <= self._buffer_size:
                return Records.of([self._read_payload(size)], *place)
            if not self._gather(size + OVERHEAD):
                raise self._cut_short(self._offset)

    def skip(self, count: int) -> int:
        """Passes over up to `count` record numbers, checking only lengths. Returns how many."""
        return sum(len(offsets) for offsets in self._walk(count, lambda error: None))

    def scan(self) -> Scan:
        """Passes over the rest of the shard."""
        damage: list[DataError] = []
        parts = [np.empty(0, np.int64)]
        for offsets in self._walk(sys.maxsize, damage.append):
            parts.append(offsets)
            if self._finder:
                self._finder.note(np.append(offsets[1:], self.offset))
        return Scan(np.concatenate(parts), self.offset, damage)

    def close(self) -> None:
        self._source.close()

    def __enter__(self) -> RecordReader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[bytes]:
        while records := self.read():
            yield from records

    def _whole_frames(self, limit: int) -> Records | None:
        size = frames.payload_size(self._unread)
        if size is None or size + OVERHEAD > (unread := len(self._unread)):
            return None
        place, count = (self._shard, self.number, self._offset), min(limit, extents.MOST_RECORDS)
        extent = np.array([[0, *place, 0, count, unread, self._filled - unread, unread, 0, 0]])
        records = extents.framed(extent, self._chunk, self._max_size, self._verify)
        self._consume(int(extent[0, extents.END]) - self._offset)
        self.number += len(records)
        kept = records.compacted()
        self._is_lent |= kept is records
        return kept

    def _walk(self, count: int, report: Callable[[DataError], None]) -> Iterator[np.ndarray]:
        while count > 0:
            start = self.offset
            bounds = loops.walk_frames(self._unread, min(count, sys.maxsize), self._max_size)
            if len(bounds) > 1:
                starts = bounds[:-1]
                self._consume(int(bounds[-1]))
                self.number += len(starts)
            else:
                starts = bounds
                try:
                    if (size := self._next_size()) is None:
                        return
                    if not self._discard(size + OVERHEAD):
                        raise self._cut_short(start)
                    self.number += 1
                except StaleError:
                    raise
                except DataError as error:
                    report(error.with_traceback(None))
            count -= len(starts)
            yield start + starts

    def _next_size(self) -> int | None:
        """The payload size of the next frame, which stays unread; None at a clean end."""
        start = self._offset
        self._gather(HEADER_SIZE)
        if not self._unread and not self._inflate_error:
            return None
        size = frames.payload_size(self._unread)
        if size is None:
            raise self._bad_header()
        if size > self._max_size:
            self._recovery = functools.partial(self._discard, size + OVERHEAD)
            raise self._damage(
                f"the record has {size:,} bytes, over the limit of {self._max_size:,}; "
                "raise max_record_size= if that size is right",
                start,
            )
        return size

    def _bad_header(self) -> DataError:
        start, reason = self._offset, frames.BAD_LENGTH
        if start == 0:
            self._gather(SNIFF_SIZE)
            if looks := describe_other_file(bytes(self._unread[:SNIFF_SIZE])):
                self._end()
                return self._damage(f"this is not a TFRecord file: it looks like {looks}", start)
            reason = (
                "this is not a TFRecord file, or its first length is damaged (bad checksum), or it "
                "is compressed by a codec that leaves no mark, such as Brotli or raw deflate"
            )
        if len(self._unread) < HEADER_SIZE:
            return self._cut_short(start)
        self._recovery = self._find_frame
        return self._damage(reason, start)

    def _read_payload(self, size: int) -> bytes:
        """Reads a frame that is larger than the buffer straight into the bytes that it returns."""
        start = self._offset
        self._consume(HEADER_SIZE)
        # BytesIO takes over these bytes, and hands them back, without a copy.
        pieces = io.BytesIO(bytes(min(size, _RESERVED)))
        done = pieces.write(self._unread[:size])
        self._consume(done)
        while done < size and not self._ended:
            if pieces.seek(0, io.SEEK_END) == done:  # a length alone must not take much memory
                pieces.write(bytes(min(size - done, _RESERVED)))
            with pieces.getbuffer() as whole, whole[done:] as rest:
                received = self._receive(rest)
            done += received
            self._offset += received
        if not self._gather(FOOTER_SIZE):
            raise self._cut_short(start)
        payload = pieces.getvalue()
        is_sound = not self._verify or self._unread[:FOOTER_SIZE] == frames.checksum(payload)
        self._consume(FOOTER_SIZE)
        if not is_sound:
            raise self._damage(frames.BAD_PAYLOAD, start)
        self.number += 1
        return payload

    def _damage(self, reason: str, offset: int) -> DataError:
        self.number += 1
        place = self._url, self.number - 1, offset
        self.first_damage = self.first_damage or DataError(reason, *place)
        return DataError(reason, *place)

    def _cut_short(self, offset: int) -> DataError:
        reason = self._inflate_error or frames.CUT_SHORT
        self._end()
        return self._damage(reason, offset)

    def _end(self) -> None:
        self._consume(len(self._unread))
        self._ended, self._inflate_error = True, None

    def _recover(self) -> None:
        recovery, self._recovery = self._recovery, None
        if recovery:
            recovery()

    def _find_frame(self) -> None:
        while (found := loops.find_frame(self._unread)) < 0:
            self._consume(len(self._unread) - HEADER_SIZE + 1)
            if not self._gather(HEADER_SIZE):
                self._consume(len(self._unread))
                return
        self._consume(found)

    def _discard(self, count: int) -> bool:
        """Passes over `count` bytes. Returns whether there were as many."""
        while count > len(self._unread):
            count -= len(self._unread)
            self._consume(len(self._unread))
            # A seek stops one byte early, since only a read shows whether the file is that long.
            jump = min(count - 1, _MAX_SEEK)
            if jump < _MIN_SEEK or self._ended or not self._source.seek_ahead(jump):
                jump = 0
            if not self._gather(1, _PAGE if jump else None):
                return False
            self._offset += jump
            count -= jump
        self._consume(count)
        return True

    def _consume(self, count: int) -> None:
        self._unread = self._unread[count:]
        self._offset += count

    def _gather(self, count: int, at_most: int | None = None) -> bool:
        """Reads until `count` bytes are unread. Returns False if the data ends first."""
        size = len(self._unread)
        if size >= count:
            return True
        if self._is_lent:
            self._chunk, self._is_lent = new_chunk(self._buffer_size), False
        buffer = self._chunk.data[LEAD:]
        buffer[:size] = self._unread
        while size < count and not self._ended:
            size += self._receive(buffer[size:at_most])
        self._unread, self._filled = buffer[:size], LEAD + size
        return size >= count

    def _receive(self, target: memoryview) -> int:
        """One read, which gives 0 where the data ends."""
        try:
            received = self._source.readinto(target)
        except InflateError as error:
            received, self._inflate_error = 0, str(error)
        except OSError:
            self._end()
            raise
        self._ended = not received
        return received
