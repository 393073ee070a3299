"""Enters a compressed shard at its restart points, which it fetches as they are needed."""

from __future__ import annotations

import io
import zlib
from concurrent.futures import Future
from typing import Any, NoReturn

from ..errors import StaleError
from ..format.restart_points import Point, inflate_range
from ..format.source import InflatedStream
from ..storage import RangesUnsupportedError, Storage, local_path, redact
from ..storage.streams import Stream
from ..storage.urls import shown
from .points import PointTable, Stretch
from .shard import ShardIndex

Request = Future[list[bytes]]


class CompressedShard:
    """Offsets count inflated bytes. Any thread may use it.

    A side file that is missing or wrong is a StaleError, so no handler takes it for damage.
    """

    def __init__(self, storage: Storage, url: str, index: ShardIndex) -> None:
        assert index.points and index.compression and index.end
        self.points, self._compression, self._end = index.points, index.compression, index.end
        self._storage, self._url = storage, url
        self._table: PointTable | None = None
        self._table_request: Request | None = None

    def read(self, storage: Storage, start: int, stop: int | None) -> bytes:
        """It raises InflateError at damage."""
        stop = self._end + 1 if stop is None else stop  # which shows what was added since
        stretch = self.stretch(start, stop)
        stored = read_range(storage, self._url, stretch.point.start, stretch.stop)
        return b"".join(self.inflated(stretch, None, stored, start, stop))

    def open(
        self, storage: Storage, offset: int, stop: int | None, ahead: int
    ) -> tuple[Stream, Any]:
        """The stored bytes, and what a `RecordReader` takes to start at `offset`."""
        if not (offset or stop):
            stream = storage.open(self._url, ahead=ahead)
            return stream, stream
        stretch = self.stretch(offset, stop or self._end + 1)
        point = self._point(stretch, None)
        stream = storage.open(self._url, point.start, stop=stretch.stop, ahead=ahead)
        if not offset:
            return stream, stream
        damaged_from = None if self.points.is_whole else self._end
        content = InflatedStream(
            stream, self._compression, point, offset, stretch.stop, damaged_from
        )
        return stream, content

    def request_table(self) -> None:
        """So that those of many shards are waited for at once."""
        if not (self._table or self._table_request):
            self._table_request = self.request(*self.points.table)

    def stretch(self, start: int, stop: int) -> Stretch:
        if self._table is None:
            request, self._table_request = self._table_request, None
            content = self._from_side_file(*self.points.table, request)
            try:
                self._table = PointTable(self.points, self._end, content)
            except ValueError as error:
                self._refuse(str(error))
        return self._table.stretch(start, stop)

    def request(self, start: int, stop: int) -> Request | None:
        """For bytes of the side file, if that is remote."""
        file = self.points.file
        if start == stop or isinstance(file, bytes) or local_path(file):
            return None
        return self._storage.fetch(file, start, stop)

    def inflated(
        self, stretch: Stretch, primer: Request | None, stored: bytes, start: int, stop: int
    ) -> list[memoryview]:
        point = self._point(stretch, primer).moved_to(start)
        return inflate_range(stored, self._compression, point, stop - start)

    def section(self) -> bytes:
        """All that the side file has for this shard."""
        self.stretch(0, 0)  # which checks it
        return self._from_side_file(self.points.at, self.points.at + self.points.size, None)

    def _point(self, stretch: Stretch, request: Request | None) -> Point:
        primer = self._from_side_file(*stretch.primer, request)
        if zlib.crc32(primer) != stretch.check:
            self._refuse("it is damaged")
        return stretch.point._replace(primer=primer)

    def _from_side_file(self, start: int, stop: int, request: Request | None) -> bytes:
        file = self.points.file
        if start == stop:
            return b""
        if isinstance(file, bytes):
            return file[start:stop]
        try:
            if request and not isinstance(request.exception(), RangesUnsupportedError):
                return b"".join(request.result())
            return read_range(self._storage, file, start, stop)
        except FileNotFoundError:
            self._refuse("there is no such file")
        except PermissionError:  # which a store may say of a file that it lacks
            self._refuse("it is missing or may not be read")
        except OSError as error:
            if local_path(file):
                self._refuse(f"it can't be read ({error.strerror})")
            raise  # the store fails, as it might for the shard

    def _refuse(self, reason: str) -> NoReturn:
        assert isinstance(self.points.file, str)
        self._storage.forget(self.points.file)
        raise StaleError(
            f"the shard's restart points should be in {shown(self.points.file)}, but {reason}. "
            "For a manifest, copy that file along with it, or run `wds-tfrec index` again. In the "
            "cache, delete it and start again.",
            redact(self._url),
        ) from None


def read_range(storage: Storage, url: str, start: int, stop: int) -> bytes:
    """It is shorter only where the file ends."""
    parts, left, path = [], stop - start, local_path(url)
    # A stream of ours costs a tenth of what it takes to inflate a block.
    with io.FileIO(path) if path else storage.open(url, start, stop=stop) as stream:
        if path:
            stream.seek(start)
        while left and (part := stream.read(min(left, 8 << 20))):
            parts.append(part)
            left -= len(part)
        if isinstance(stream, io.FileIO):
            storage.check_file(url, stream)
    return b"".join(parts)
