"""One frame: an 8-byte length and its checksum, then the payload and its checksum."""

from __future__ import annotations

import struct

from ..errors import DataError
from .checksum import mask
from .core import loops

HEADER_SIZE = 12
FOOTER_SIZE = 4
OVERHEAD = HEADER_SIZE + FOOTER_SIZE

BAD_LENGTH = "the record's length fails its checksum, so the file is damaged here"
BAD_PAYLOAD = "the record's data fails its checksum, so the file is damaged here"
CUT_SHORT = "the file is cut short inside this record; copy or write it again"


def checksum(data: bytes | memoryview) -> bytes:
    return struct.pack("<I", mask(loops.crc32c(data)))


def make_header(size: int) -> bytes:
    length = struct.pack("<Q", size)
    return length + checksum(length)


def payload_size(frame: bytes | memoryview) -> int | None:
    """The length that `frame` starts with, or None if that is partial or fails its checksum."""
    if frame[8:HEADER_SIZE] != checksum(frame[:8]):
        return None
    return int.from_bytes(frame[:8], "little")


def read_frame(frame: bytes, url: str, number: int, offset: int, *, verify: bool = True) -> bytes:
    """Checks one whole frame, and returns its payload."""
    size = payload_size(frame)
    payload = frame[HEADER_SIZE:-FOOTER_SIZE]
    if size is None:
        reason = CUT_SHORT if len(frame) < HEADER_SIZE else BAD_LENGTH
    elif len(frame) < size + OVERHEAD:
        reason = "the record is longer than the bytes found: the file is cut short, or has changed"
    elif len(frame) > size + OVERHEAD:
        reason = (
            "the record is shorter than its index says: the index is stale, or the file damaged"
        )
    elif verify and frame[-FOOTER_SIZE:] != checksum(payload):
        reason = BAD_PAYLOAD
    else:
        return payload
    raise DataError(reason, url, number, offset)
