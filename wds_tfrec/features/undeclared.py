"""The parser for Examples with no declared features.

Most datasets give each record the same features and lengths. So the compiled core tries to fill
columns that are laid out like a block's first record, and declines at the first that differs.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ..errors import ParseError
from ..format import NATIVE, Records, parse_example
from ..format.columns import FLOATS, INTS, Column
from ..format.core import loops
from ..format.recycling import empty
from .parsers import WHOLE_SAMPLES, Parser

_Layout = tuple[tuple[str, np.dtype | None, int], ...]  # name, dtype and length; None for bytes


class ExampleParser(Parser):
    batchable = NATIVE

    def sample(self, payload: bytes, seed: int) -> dict[str, Any]:
        # Writers store the keys in any order, which must not reach `batch.values()`.
        return dict(sorted(parse_example(payload).items()))

    def columns(self, records: Records, seeds: np.ndarray | None) -> dict[str, Any]:
        samples = []
        for row, payload in enumerate(records):
            try:
                samples.append(self.sample(payload, 0))
            except ParseError as error:
                raise ParseError(str(error), row) from None
            if row == 0 and (columns := _columns_like(samples[0], records)):
                return columns
        return {WHOLE_SAMPLES: samples}


def _columns_like(first: dict[str, Any], records: Records) -> dict[str, Any] | None:
    if not all(isinstance(value, (bytes, np.ndarray)) and len(value) for value in first.values()):
        return None
    layout = tuple(
        (name, None, 0) if isinstance(value, bytes) else (name, value.dtype, len(value))
        for name, value in first.items()
    )
    # A number takes a byte or more, so an outsized first record can't cause a huge allocation.
    if len(records) * sum(size for _, _, size in layout) > records.nbytes:
        return None
    arrays = [None if dtype is None else empty((len(records), n), dtype) for _, dtype, n in layout]
    if (results := _schema(layout).fill(records, tuple(arrays))) is None:
        return None
    columns = {}
    for (name, _, _), array, values in zip(layout, arrays, results, strict=True):
        if array is None and not all(isinstance(value, bytes) for value in values):
            return None
        columns[name] = values if array is None else array
    return columns


@lru_cache(maxsize=8)
def _schema(layout: _Layout) -> loops.Schema:
    def column(name: str, dtype: np.dtype | None, size: int) -> Column:
        if dtype is None:
            return Column(name.encode(), False)
        kind = FLOATS if dtype.kind == "f" else INTS
        return Column(name.encode(), False, kind, dtype.itemsize, size)

    return loops.Schema(tuple(column(*each) for each in layout), True)
