"""Makes the primer of a restart point, with only those of the 32 KB that are copied from."""

from __future__ import annotations

import struct

import numpy as np
from isal import isal_zlib

from .restart_points import WINDOW
from .zlib_stream import Bits, Place

LOOKAHEAD = 2 * WINDOW  # the stored bytes after a point that are looked at


def _joined(*fields: tuple[int, int]) -> Bits:
    value = length = 0
    for field, width in fields:
        value, length = value | field << length, length + width
    return Bits(value, length)


# Blocks that give nothing, by which a header is moved to any bit (RFC 1951, 3.2.6 and 3.2.7).
_EVEN_PADDING = _joined((0, 1), (1, 2), (0, 7))  # the fixed code, and at once the end
_ODD_PADDING = _joined(
    *((0, 1), (2, 2), (0, 5), (1, 5), (15, 4)),  # a code of its own, of 257 + 2 lengths
    *((0, 6), (1, 3), (0, 42), (1, 3), (0, 3)),  # they are spelled 0 for "1", and 1 for "zeros"
    *((0, 1), (1, 1), (138 - 11, 7), (1, 1), (117 - 11, 7), (0, 3)),  # 1, 255 zeros, 1, 1, 1
    (1, 1),  # the end
)

# Two windows that differ everywhere, and whose bytes at a place tell that place.
_PLACES = np.arange(WINDOW)
_PROBES = [each.astype(np.uint8).tobytes() for each in (_PLACES, _PLACES + (_PLACES >> 8) + 1)]


def lead_in(place: Place, unread: Bits) -> bytes:
    """The start of a block that goes on with these bits of a byte, and then with whole bytes."""
    if place.header is None:
        return struct.pack("<BHH", place.is_last_block, place.left, place.left ^ 0xFFFF)
    bits = _joined(place.header, unread)
    if bits.length % 2:
        bits = _joined(_ODD_PADDING, bits)
    while bits.length % 8:
        bits = _joined(_EVEN_PADDING, bits)
    return bits.value.to_bytes(bits.length // 8, "little")


def needed_of_window(deflate: bytes) -> np.ndarray:
    """Which of the 32 KB before this data it copies from. That is few, if it packs badly."""
    inflaters = [isal_zlib.decompressobj(-15, zdict=probe) for probe in _PROBES]
    try:
        one, other = (np.frombuffer(i.decompress(deflate, WINDOW), np.uint8) for i in inflaters)
    except isal_zlib.error:  # type: ignore[misc]
        return np.ones(WINDOW, bool)
    needed = np.full(WINDOW, len(one) < WINDOW and not inflaters[0].eof)
    copied = np.flatnonzero(one != other)
    needed[one[copied] + ((other[copied] - one[copied] - 1).astype(np.int64) << 8)] = True
    return needed


def primer(window: bytes, needed: np.ndarray, lead: bytes) -> tuple[bytes, int]:
    """And how many bytes it gives."""
    kept = np.frombuffer(window.rjust(WINDOW, b"\0"), np.uint8) * needed
    kept = kept[needed.argmax() if needed.any() else WINDOW :]
    deflater = isal_zlib.compressobj(2, wbits=-15)
    return deflater.compress(kept) + deflater.flush(isal_zlib.Z_SYNC_FLUSH) + lead, len(kept)


def likely_size(needed: np.ndarray, lead: bytes) -> int:
    """Of the primer. Unlike its true size, this is the same on every processor."""
    runs = int(np.count_nonzero(needed[1:] != needed[:-1])) // 2
    return min(int(np.count_nonzero(needed)) + 2 * runs, WINDOW) + len(lead) + 128
