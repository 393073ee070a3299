"""Extents are ranges of a shard's bytes that start at a known record. They are a table of int64."""

from __future__ import annotations

import os
import struct

import numpy as np

from . import records
from .core import loops
from .frames import OVERHEAD
from .records import Chunk, Records

# What is asked for: from record NUMBER, at OFFSET, pass over SKIP records and take COUNT, within
# LENGTH bytes. FILE is the shard's place in its dataset, and the records are marked with TAG.
FILE, TAG, NUMBER, OFFSET, SKIP, COUNT, LENGTH = range(7)
# What came: GOT bytes, from START in a chunk. FOUND of the records were whole and sound, up to END.
START, GOT, FOUND, END = range(7, WIDTH := 11)
Extents = np.ndarray

File = tuple[bytes, bytes]
MOST_RECORDS = 1 << 60


def local_file(path: str, size: int, modified_ns: int) -> File:
    """As `framed` takes it. Nothing is found in the file once it has another size or time."""
    return os.fsencode(path), struct.pack("=qq", size, modified_ns)


def framed(
    extents: Extents,
    chunk: Chunk,
    max_size: int,
    verify: bool,
    files: tuple[File, ...] | None = None,
) -> Records:
    """The records that are found, in order. Given `files`, it first reads these into the chunk."""
    most = min(sum(extents[:, COUNT].tolist()), len(chunk) // OVERHEAD)
    table = np.empty((most, records.WIDTH), np.int64)
    sources = () if files is None else (files,)
    found = loops.frame_extents(extents, chunk, table, min(max_size, 1 << 62), verify, *sources)
    return Records(table[:found] if 2 * found >= most else table[:found].copy(), [chunk])
