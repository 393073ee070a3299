"""Tells from its first bytes what a file is."""

from __future__ import annotations

import re

from ..errors import printable
from .frames import payload_size

SNIFF_SIZE = 512

_LOOKS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<[?!A-Za-z][ -~]{4}": "an HTML or XML page, such as a server's error",
    rb"(?s).{257}ustar": "a tar archive; unpack it, or read it with webdataset",
    rb"PK\x03\x04": "a zip archive; unpack it first",
    rb"PAR1": "a Parquet file",
    rb"\x89PNG|\xff\xd8\xff[\xdb\xe0-\xef]": "an image",
    rb"\x28\xb5\x2f\xfd": "zstd data; only gzip and zlib are read, so decompress it first",
    rb"\xfd7zXZ": "xz data; only gzip and zlib are read, so decompress it first",
    rb"BZh[1-9]1AY": "bzip2 data; only gzip and zlib are read, so decompress it first",
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": "a Riegeli or ArrayRecord file",
}


def find_compression(head: bytes) -> str:
    # The plain header goes first, since a length can look like either of the others.
    if payload_size(head) is not None:
        return "none"
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    header = int.from_bytes(head[:2], "big")  # deflate, no preset dictionary, and a check value
    is_zlib = header & 0x8F20 == 0x0800 and header % 31 == 0
    return "zlib" if is_zlib and head[4:8] != bytes(4) else "none"


def describe_other_file(head: bytes) -> str | None:
    """What a file that starts with no sound length looks like, if like anything."""
    looks = next((name for start, name in _LOOKS.items() if re.match(start, head)), None)
    if looks is None and head.startswith(b"\x1f\x8b\x08"):
        looks = "gzip data inside compressed data; decompress it once"
    if not _is_text(head):
        return looks
    return f'{looks or "text"} (it starts "{printable(head[:80].decode("utf-8-sig", "replace"))}")'


def _is_text(head: bytes) -> bool:
    # A length has zeros from its fifth byte on, so fewer bytes could be a cut one.
    return len(head) > 4 and not re.search(rb"[\x00-\x08\x0e-\x1a]", head)
