"""Places at which a gzip or zlib shard can be entered, and inflating from them.

A deflate code depends on two things before it: the Huffman tables of its block, and the 32 KB of
output that it may copy from. A restart point has both in a *primer*, which is itself deflate data:

    primer                                          the shard, from the point's `start`
    | those 32 KB | padding | the block's header |  | the code that gives a record's first byte ...

So any inflater takes the two as one stream, and what it gives after `skip` bytes is the record.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from ..errors import InflateError

WINDOW = 32 << 10  # how far back a code may copy from
MOST_SKIPPED = WINDOW + 258  # the first code may be a copy that begins before the record
_OUTPUT_STEP, _LARGE_STEP = 256 << 10, 512 << 10
TRAILERS = {"gzip": 8, "zlib": 4}  # the formats that have points, and the bytes that end a member


class Point(NamedTuple):
    offset: int  # of a record, in the inflated stream
    start: int  # the first stored byte that follows the primer
    skip: int
    primer: bytes

    def moved_to(self, offset: int) -> Point:
        """One that is further on, by skipping more."""
        return self._replace(offset=offset, skip=self.skip + offset - self.offset)


BEGINNING = Point(0, 0, 0, b"")


def inflate(
    steps: Iterable[Any], compression: str, point: Point = BEGINNING, step: int = _OUTPUT_STEP
) -> Iterator[memoryview]:
    """The data from a point on, in pieces of at most `step`, from the stored bytes after it.

    The sum of the member that holds the point can't be checked. Those of the records can.
    """
    from isal import igzip_lib

    flag = igzip_lib.DECOMP_GZIP if compression == "gzip" else igzip_lib.DECOMP_ZLIB
    member = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_DEFLATE if point.primer else flag)
    skip, trailer = point.skip, TRAILERS[compression] if point.primer else 0
    for data in chain([point.primer], steps):
        while data or not (member.eof or member.needs_input):
            if member.eof and trailer:
                data, trailer = data[trailer:], max(trailer - len(data), 0)
                continue
            if member.eof:
                member = igzip_lib.IgzipDecompressor(flag=flag)
            try:
                piece = member.decompress(data, step)
            except igzip_lib.IsalError as error:  # type: ignore[misc]
                raise InflateError(
                    f"the {compression} data is damaged ({error}), and can't be read from here on"
                ) from None
            data = member.unused_data if member.eof else b""
            if len(piece) > skip:
                yield memoryview(piece)[skip:]
            skip = max(skip - len(piece), 0)
    if trailer or not member.eof:
        raise InflateError(
            f"the file is cut short: its {compression} data has no end; copy or write it again"
        )


def inflate_range(stored: bytes, compression: str, point: Point, size: int) -> list[memoryview]:
    """So many bytes from a point on, or fewer if the data has a proper end before."""
    view, pieces = memoryview(stored), []
    steps = (view[at : at + _LARGE_STEP] for at in range(0, len(view), _LARGE_STEP))
    for piece in inflate(steps, compression, point, min(point.skip + size, 2 * _LARGE_STEP)):
        pieces.append(piece[:size])
        if (size := size - len(piece)) <= 0:
            break
    return pieces
