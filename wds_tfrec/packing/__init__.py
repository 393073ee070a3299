"""From documents of many lengths to rows of one."""

from .options import LEAST_ROWS, POSITIONS, SEGMENTS, Packing
from .rows import Chunk, lengths_of, written
from .samples import DocumentReader

__all__ = [
    "LEAST_ROWS",
    "POSITIONS",
    "SEGMENTS",
    "Chunk",
    "DocumentReader",
    "Packing",
    "lengths_of",
    "written",
]
