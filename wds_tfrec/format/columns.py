"""What the compiled batch parser is told about a column."""

from __future__ import annotations

from typing import Any, NamedTuple

# The field numbers of a Feature's lists. BYTES fills an array with the raw bytes, or with ids.
NO_KIND, BYTES, FLOATS, INTS = range(4)


class Column(NamedTuple):
    name: bytes
    is_list: bool
    kind: int = NO_KIND  # with none there is no array to fill, and the fields below are unused
    itemsize: int = 0
    size: int = 0  # values in a row
    low: int = -(2**63)
    high: int = 2**63 - 1
    unit: int = 0  # values for each 1 of a padded row's length; 0 where rows must be full
    truncate: bool = False
    padding: bytes = b""  # a row with nothing else
    fallback: bytes | None = None  # the row for an absent feature
    fallback_length: int = 0
    # Rows of any number of units lie end to end, with no padding. `fallback` is then a Feature
    # message, which is read in place of the absent one. Without a unit, each row is one word.
    is_ragged: bool = False
    # With either, each bytes value becomes an int64 id.
    buckets: int = 0
    vocabulary: Any = None  # a WordTable
    # `bytes` or `str`, for a ragged column of such objects.
    text: type | None = None
