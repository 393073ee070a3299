"""PNG through libpng, which keeps 16-bit colour, with ISA-L to inflate. Both release the GIL."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..errors import ParseError
from .limit import check_pixels

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_HEADER_SIZE = 33
GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6  # colour types
_BANDS = {GREY: 1, RGB: 3, PALETTE: 1, GREY_ALPHA: 2, RGBA: 4}
_LONGEST_BLOCK = 65535


class Header(NamedTuple):
    width: int
    height: int
    bits: int
    colour_type: int
    is_interlaced: bool

    @property
    def bands(self) -> int:
        return _BANDS[self.colour_type]


def read_header(data: bytes) -> Header | None:
    """None for what is no PNG."""
    if len(data) < _HEADER_SIZE or data[: len(_START)] != _START:
        return None
    header = Header(*struct.unpack_from(">IIBBxx?", data, len(_START)))
    return header if header.colour_type in _BANDS else None


def is_animated(data: bytes) -> bool:
    kinds = (kind for kind, _ in _chunks(data))
    return next((kind for kind in kinds if kind in (b"acTL", b"IDAT")), None) == b"acTL"


def decode(data: bytes, header: Header) -> np.ndarray:
    """Height x width x bands, of uint8 or uint16. A palette gives its colours."""
    from imagecodecs import PngError, png_decode
    from isal import isal_zlib

    check_pixels(header.width, header.height)
    try:
        return np.atleast_3d(png_decode(_uncompressed(data, header)))
    except (PngError, isal_zlib.error, ValueError) as error:  # type: ignore[misc]
        raise ParseError(f"the image can't be decoded: {error}") from None


def _uncompressed(data: bytes, header: Header) -> bytearray:
    """The same picture as a PNG without compression, since libpng's zlib is much slower.

    Chunks that hold no pixels are left out, and with them libpng's complaints about profiles.
    """
    from isal import isal_zlib

    palette, pieces = b"", []
    for kind, chunk in _chunks(data):
        if kind == b"IDAT":
            pieces.append(chunk[8:-4])
        elif kind == b"PLTE" and header.colour_type == PALETTE:
            palette = bytes(chunk)
        elif kind == b"acTL":
            raise ValueError("the PNG is an animation")
    stream, inflater = b"".join(pieces), isal_zlib.decompressobj()
    # Each row starts with a byte that names its filter, and interlacing adds a few for each row.
    limit = (header.height + 8) * (header.width * header.bands * header.bits // 8 + 4)
    rows = memoryview(inflater.decompress(stream, limit))
    if not inflater.eof:
        raise ValueError("the PNG is cut short, or has more data than its size allows")
    parts: list[bytes | memoryview] = [b"IDAT\x78\x01"]
    for start in range(0, len(rows), _LONGEST_BLOCK):
        block = rows[start : start + _LONGEST_BLOCK]
        is_last = start + _LONGEST_BLOCK >= len(rows)
        parts += struct.pack("<?HH", is_last, len(block), len(block) ^ 0xFFFF), block
    end = len(stream) - len(inflater.unused_data)
    parts.append(stream[end - 4 : end])  # The checksum of the rows stays the same.
    size = sum(map(len, parts))
    head = [data[:_HEADER_SIZE], palette, struct.pack(">I", size - len(b"IDAT"))]
    file = bytearray().join([*head, *parts, bytes(4), _END])
    crc_at = len(file) - len(_END) - 4
    struct.pack_into(">I", file, crc_at, isal_zlib.crc32(memoryview(file)[crc_at - size : crc_at]))
    return file


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk's kind, and the whole of it: length, kind, content and CRC."""
    view, start, kind = memoryview(data), _HEADER_SIZE, b""
    while start + 8 <= len(data) and kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, start)
        yield kind, view[start : start + length + 12]
        start += length + 12
