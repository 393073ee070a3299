"""Tells from its first bytes what a file is."""

from __future__ import annotations

import re

from ..errors import printable
from .frames import payload_size
from .snappy import starts_like_snappy

SNIFF_SIZE = 512

_LOOKS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<[?!A-Za-z][ -~]{4}": "an HTML or XML page, such as a server's error",
    rb"(?s).{257}ustar": "a tar archive; unpack it, or read it with webdataset",
    rb"PK\x03\x04": "a zip archive; unpack it first",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive; unpack it first",
    rb"PAR1": "a Parquet file",
    rb"\x89PNG|\xff\xd8\xff[\xdb\xe0-\xef]": "an image",
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": "a Riegeli or ArrayRecord file",
}
_OTHER_CODECS = {
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18.{8}\x28\xb5": "zstd",  # or pzstd's first frame
    rb"\xfd7zXZ": "xz",
    rb"\x5d\0\0..\xff{8}": "LZMA",
    rb"BZh[1-9]1AY": "bzip2",
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": "LZ4",
    rb"\x89LZO\0": "lzop",
    rb"LZIP\x01": "lzip",
    rb"\x1f\x9d\x90": "Unix compress",
    rb"\xff\x06\0\0sNaPpY": "snappy's own stream format",
    rb"\x82SNAPPY\0": "snappy-java's stream format",
}


def find_compression(head: bytes) -> str:
    # The plain header goes first, since a length can look like either of the others.
    if payload_size(head) is not None:
        return "none"
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    if starts_like_snappy(head):
        return "snappy"
    header = int.from_bytes(head[:2], "big")  # deflate, no preset dictionary, and a check value
    is_zlib = header & 0x8F20 == 0x0800 and header % 31 == 0
    return "zlib" if is_zlib and head[4:8] != bytes(4) else "none"


def describe_other_file(head: bytes) -> str | None:
    """What a file that starts with no sound length looks like, if like anything."""
    looks = next((name for start, name in _LOOKS.items() if re.match(start, head)), None)
    if looks is None and head.startswith(b"\x1f\x8b\x08"):
        looks = "gzip data inside compressed data; decompress it once"
    if looks is None and (codec := _other_codec(head)):
        looks = (
            f"data compressed with {codec}; only gzip, zlib and TensorFlow's snappy framing are "
            "read, so decompress it first"
        )
    if not _is_text(head):
        return looks
    return f'{looks or "text"} (it starts "{printable(head[:80].decode("utf-8-sig", "replace"))}")'


def _other_codec(head: bytes) -> str | None:
    for start, name in _OTHER_CODECS.items():
        if re.match(start, head, re.DOTALL):
            return name
    return "one of Hadoop's block codecs (snappy, LZ4 or LZO)" if _is_hadoop_block(head) else None


def _is_hadoop_block(head: bytes) -> bool:
    """As Spark writes: the inflated size, the stored size, and then the block."""
    inflated, stored = (int.from_bytes(head[at : at + 4], "big") for at in (0, 4))
    is_damaged_length = payload_size(head[:4] + bytes(4) + head[8:]) is not None
    fits = 12 <= inflated < 1 << 24 and inflated // 256 < stored <= 32 + inflated + inflated // 6
    return fits and len(head) > 12 and not is_damaged_length


def _is_text(head: bytes) -> bool:
    # A length has zeros from its fifth byte on, so fewer bytes could be a cut one.
    return len(head) > 4 and not re.search(rb"[\x00-\x08\x0e-\x1a]", head)
