"""TFRecord framing, compression and the Example wire format."""

from .core import NATIVE, active_paths
from .example import parse_example
from .frames import read_frame
from .reader import MAX_RECORD_SIZE, RecordReader
from .records import Records

__all__ = [
    "MAX_RECORD_SIZE",
    "NATIVE",
    "RecordReader",
    "Records",
    "active_paths",
    "parse_example",
    "read_frame",
]
