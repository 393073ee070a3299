"""From documents of many lengths to rows of one."""

from .options import LEAST_ROWS, POSITIONS, SEGMENTS, Packing
from .rows import lengths_of, packed
from .samples import DocumentReader

__all__ = [
    "LEAST_ROWS",
    "POSITIONS",
    "SEGMENTS",
    "DocumentReader",
    "Packing",
    "lengths_of",
    "packed",
]
