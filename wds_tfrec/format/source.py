"""A shard's bytes, inflated where they are compressed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..errors import InflateError, name_file
from . import snappy
from .frames import HEADER_SIZE
from .sniff import find_compression

# Inflating takes fixed steps, whatever the sizes of reads. A step that fails yields nothing, so
# this is what makes every reader of a damaged shard stop at the same record.
_INPUT_STEP = 128 << 10
_OUTPUT_STEP = 256 << 10


class Source:
    """Each OSError that it passes on names `url`."""

    def __init__(self, stream: Any, url: str, *, is_plain: bool) -> None:
        self._stream, self._url = stream, url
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
                else:
                    self._pieces = _inflate(steps, self._compression)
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


def _read_steps(readinto: Callable[[memoryview], int], head: memoryview) -> Iterator[memoryview]:
    step = memoryview(bytearray(_INPUT_STEP))
    size = len(head)
    step[:size] = head
    failure = None
    try:
        while count := readinto(step[size:]):
            size += count
            if size == len(step):
                yield step
                size = 0
    except OSError as error:
        failure = error
    yield step[:size]
    if failure:
        raise failure


def _inflate(steps: Iterator[memoryview], compression: str) -> Iterator[bytes]:
    from isal import igzip_lib

    flag = igzip_lib.DECOMP_GZIP if compression == "gzip" else igzip_lib.DECOMP_ZLIB
    member = igzip_lib.IgzipDecompressor(flag=flag)
    data: Any
    for data in steps:
        while data or not (member.eof or member.needs_input):
            if member.eof:
                member = igzip_lib.IgzipDecompressor(flag=flag)
            try:
                piece = member.decompress(data, _OUTPUT_STEP)
            except igzip_lib.IsalError as error:  # type: ignore[misc]
                raise InflateError(
                    f"the {compression} data is damaged ({error}), and can't be read from here on"
                ) from None
            data = member.unused_data if member.eof else b""
            if piece:
                yield piece
    if not member.eof:
        raise InflateError(
            f"the file is cut short: its {compression} data has no end; copy or write it again"
        )
