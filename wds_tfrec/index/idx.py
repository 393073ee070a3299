"""The `.idx` files of DALI and `tfrecord`."""

from __future__ import annotations

import io
from array import array

import numpy as np

from ..storage import Storage
from ..storage.urls import shown

MAX_IDX_BYTES = 1 << 30
_LONGEST_LINE = 200


def read_idx(storage: Storage, url: str) -> tuple[np.ndarray, int]:
    """The offsets of all records and the end of the last, from lines of "offset length".

    It reads a line at a time, since a wrong pattern gives it the shards themselves.
    """
    offsets, end, number, size = array("q"), 0, 0, 0
    stream = io.BufferedReader(storage.open_uncached(url), 1 << 16)
    with io.TextIOWrapper(stream, "utf-8-sig", "replace") as text:
        while line := text.readline(_LONGEST_LINE):
            number, size = number + 1, size + len(line)
            if size > MAX_IDX_BYTES:
                raise ValueError(
                    f"{shown(url)} is larger than the limit of {MAX_IDX_BYTES:,} bytes."
                )
            is_whole = len(line) < _LONGEST_LINE
            if not (fields := line.split()) and is_whole:
                continue
            is_pair = len(fields) == 2 and all(f.isdecimal() and len(f) < 17 for f in fields)
            if not (is_whole and is_pair) or int(fields[0]) != end or int(fields[1]) < 16:
                raise ValueError(
                    f"{shown(url)}, line {number}: expected the offset {end} and a record's "
                    f"length, found {line.rstrip()[:60]!r}. index= takes .idx files or a manifest."
                )
            offsets.append(end)
            end += int(fields[1])
    return np.frombuffer(offsets, np.int64), end
