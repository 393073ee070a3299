"""A shard's bytes, inflated where they are compressed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..errors import InflateError, name_file
from . import snappy
from .frames import HEADER_SIZE
from .restart_points import Point, inflate
from .sniff import find_compression

if TYPE_CHECKING:
    from .point_finder import PointFinder

# Inflating takes fixed steps, whatever the sizes of reads. A step that fails yields nothing, so
# this is what makes every reader of a damaged shard stop at the same record.
_INPUT_STEP = 128 << 10


class Source:
    """Each OSError that it passes on names `url`."""

    def __init__(
        self, stream: Any, url: str, *, is_plain: bool, finder: PointFinder | None = None
    ) -> None:
        self._stream, self._url, self._finder = stream, url, finder
        self._compression = "none" if is_plain else None
        self._ready = memoryview(b"")
        self._pieces: Iterator[bytes | memoryview] | None = None

    @property
    def compression(self) -> str:
        if self._compression is None:
            head = memoryview(bytearray(HEADER_SIZE))
            size = 0
            while size < len(head) and (count := self._read_stored(head[size:])):
                size += count
            self._compression = find_compression(bytes(head[:size]))
            if self._compression == "none":
                self._ready = head[:size]
            else:
                steps = _read_steps(self._read_stored, head[:size])
                if self._compression == "snappy":
                    self._pieces = snappy.inflate(steps)
                elif self._finder:
                    self._pieces = self._finder.inflate(steps, self._compression)
                else:
                    self._pieces = inflate(steps, self._compression)
        return self._compression

    def readinto(self, buffer: memoryview) -> int:
        if self.compression == "none" and not self._ready:
            return self._read_stored(buffer)
        if self._pieces and not self._ready:
            self._ready = memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._ready))
        buffer[:count] = self._ready[:count]
        self._ready = self._ready[count:]
        return count

    def seek_ahead(self, count: int) -> bool:
        """Jumps over bytes, perhaps past the end. Returns False where they must be read."""
        if self.compression != "none" or self._ready or not self._stream.seekable():
            return False
        try:
            self._stream.seek(count, 1)
        except OSError as error:
            name_file(error, self._url)
            raise
        return True

    def close(self) -> None:
        self._stream.close()

    def _read_stored(self, buffer: memoryview) -> int:
        try:
            return self._stream.readinto(buffer)
        except OSError as error:
            name_file(error, self._url)
            raise


class InflatedStream:
    """A compressed shard from the inflated `offset` on, for a stream that begins at a point.

    `stop` is a stored offset, beyond which nothing is read until it is needed. `damaged_from` is
    the inflated offset at which a reader from the beginning has to give up.
    """

    def __init__(
        self,
        stream: Any,
        compression: str,
        point: Point,
        offset: int,
        stop: int | None = None,
        damaged_from: int | None = None,
    ) -> None:
        self._stream, self._compression = stream, compression
        steps = _read_steps(stream.readinto, memoryview(b""), point.start, stop)
        self._pieces = inflate(steps, compression, point.moved_to(offset))
        self._ready = memoryview(b"")
        self._left = sys.maxsize if damaged_from is None else damaged_from - offset

    def readinto(self, buffer: memoryview) -> int:
        if self._left <= 0:
            raise InflateError(f"the {self._compression} data is damaged or cut short from here on")
        self._ready = self._ready or next(self._pieces, self._ready)
        count = min(len(buffer), len(self._ready), self._left)
        buffer[:count] = self._ready[:count]
        self._ready, self._left = self._ready[count:], self._left - count
        return count

    def seekable(self) -> bool:
        return False

    def close(self) -> None:
        self._stream.close()


def _read_steps(
    readinto: Callable[[memoryview], int], head: memoryview, start: int = 0, stop: int | None = None
) -> Iterator[memoryview]:
    """From the stored offset `start`. Each ends at a multiple of the step, or at `stop`."""
    step, size = memoryview(bytearray(_INPUT_STEP)), len(head)
    step[:size] = head
    while True:
        full = _INPUT_STEP - start % _INPUT_STEP
        full = min(full, stop - start) if stop and stop > start else full
        failure = None
        try:
            while size < full and (count := readinto(step[size:full])):
                size += count
        except OSError as error:
            failure = error
        yield step[:size]
        if failure:
            raise failure
        if size < full:
            return
        start, size = start + size, 0
