"""The calls of zlib that tell where it is in a deflate stream. Python's own module hides them."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from typing import NamedTuple

from ..errors import InflateError
from .restart_points import WINDOW

_OK, _STREAM_END, _NO_PROGRESS = 0, 1, -5
_STOP_AROUND_HEADERS = 6  # Z_TREES
_UNUSED_BITS, _IN_LAST_BLOCK, _BEFORE_HEADER, _AFTER_HEADER = 63, 64, 128, 256  # in `data_type`
_WINDOW_BITS = {"gzip": 31, "zlib": 15}


class _Stream(ctypes.Structure):
    _fields_ = (
        ("next_in", ctypes.c_void_p),
        ("avail_in", ctypes.c_uint),
        ("total_in", ctypes.c_ulong),
        ("next_out", ctypes.c_void_p),
        ("avail_out", ctypes.c_uint),
        ("total_out", ctypes.c_ulong),
        *((name, ctypes.c_void_p) for name in ("msg", "state", "zalloc", "zfree", "opaque")),
        ("data_type", ctypes.c_int),
        ("adler", ctypes.c_ulong),
        ("reserved", ctypes.c_ulong),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    """Its calls release the GIL."""
    try:
        library = ctypes.CDLL("libz.dylib" if sys.platform == "darwin" else "libz.so.1")
    except OSError as error:
        raise ImportError(f"Indexing compressed shards needs the system's zlib: {error}") from None
    library.zlibVersion.restype, library.inflateMark.restype = ctypes.c_char_p, ctypes.c_long
    return library


class Bits(NamedTuple):
    """The first bit of a stream is the lowest."""

    value: int
    length: int


class Place(NamedTuple):
    """Of the code that gives the next byte of output."""

    bit: int  # in the stored bytes
    header: Bits | None  # of its block; None if that is stored without compression
    is_last_block: bool
    given: int  # the bytes that the code has given already
    left: int  # those that remain of a block without compression
    window: bytes  # the output so far, or its last 32 KB


class ZlibStream:
    """Inflates up to an offset, and keeps no output. `stored` has the bytes from `first` on."""

    def __init__(self, compression: str) -> None:
        self._zlib, self._stream = _library(), _Stream()
        self._pointer = ctypes.byref(self._stream)
        version, size = self._zlib.zlibVersion(), ctypes.sizeof(_Stream)
        if self._zlib.inflateInit2_(self._pointer, _WINDOW_BITS[compression], version, size):
            raise MemoryError("zlib can't start to inflate.")
        weakref.finalize(self, self._zlib.inflateEnd, self._pointer)
        self._output = ctypes.create_string_buffer(4 * WINDOW)
        self.stored, self.first = bytearray(), 0
        self.offset = self.consumed = 0  # the inflated bytes, and the stored ones
        self._is_between_members = False
        self._block_start, self._header = 0, Bits(0, 0)

    @property
    def unread(self) -> int:
        return self.first + len(self.stored) - self.consumed

    def advance(self, offset: int) -> bool:
        """Says whether it stands at the code for that byte. If not, it needs more stored bytes."""
        stream = self._stream
        while self.unread or not self._is_between_members:
            if self._is_between_members:
                self._zlib.inflateReset(self._pointer)
            result = self._inflate(min(offset - self.offset, len(self._output)))
            self._is_between_members = result == _STREAM_END
            if result not in (_OK, _STREAM_END, _NO_PROGRESS):
                raise InflateError(f"zlib's error {result}")
            if stream.data_type & _BEFORE_HEADER:
                self._block_start = self._bit
            elif stream.data_type & _AFTER_HEADER:
                self._header = self.bits(self._block_start, self._bit)
            elif result == _NO_PROGRESS:
                return stream.avail_in > 0
        return False

    def place(self) -> Place:
        back, count = divmod(self._zlib.inflateMark(self._pointer), 1 << 16)
        size = ctypes.c_uint()
        self._zlib.inflateGetDictionary(self._pointer, self._output, ctypes.byref(size))
        window, is_last = self._output[: size.value], bool(self._stream.data_type & _IN_LAST_BLOCK)
        assert isinstance(window, bytes)
        if back < 0:
            return Place(self._bit, None, is_last, 0, count, window)
        return Place(self._bit - back, self._header, is_last, count, 0, window)

    def bits(self, start: int, stop: int) -> Bits:
        held = self.stored[start // 8 - self.first : (stop + 7) // 8 - self.first]
        value = int.from_bytes(held, "little") >> start % 8
        return Bits(value & (1 << stop - start) - 1, stop - start)

    def let_go(self) -> None:
        """Of the stored bytes that are done with, but for as many as a header may have."""
        done = max(self.consumed - self.first - 1024, 0)
        del self.stored[:done]
        self.first += done

    @property
    def _bit(self) -> int:
        return self.consumed * 8 - (self._stream.data_type & _UNUSED_BITS)

    def _inflate(self, room: int) -> int:
        stream, at = self._stream, self.consumed - self.first
        available = min(self.unread, 1 << 30)
        stream.next_in = ctypes.addressof(ctypes.c_char.from_buffer(self.stored)) + at
        stream.next_out = ctypes.addressof(self._output)
        stream.avail_in, stream.avail_out = available, room
        result: int = self._zlib.inflate(self._pointer, _STOP_AROUND_HEADERS)
        self.consumed += available - stream.avail_in
        self.offset += room - stream.avail_out
        return result
