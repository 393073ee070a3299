"""One TFDS tensor: the features that store it, and how their values become TFDS's."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import ParseError
from ..features import Feature, dtypes
from ..features.encodings import Allowance
from ..features.feature import convert
from ..forking import cached_property
from ..format import MAX_RECORD_SIZE
from ..images import as_packed_floats, check_series
from .pictures import decode_picture

# What TFDS puts for an absent optional tensor, unless that is the lowest integer. The lowest
# float64 passes through a float32 there.
_ABSENT = {
    "bytes": b"",
    "float16": np.finfo("float16").min,
    "float32": np.finfo("float32").min,
    "float64": -np.inf,
}


@dataclass(frozen=True)
class Leaf:
    path: tuple[str, ...]
    lengths: tuple[int, ...]  # of the sequences around it, outermost first
    dtype: str = "bytes"
    shape: tuple[int, ...] = ()  # of one item
    encoding: str | None = None  # "raw", "zlib" or "image"
    optional: bool = False
    classes: int | None = None  # for a label; 0 if the number is not given
    unknown_class: str | None = None
    packs_floats: bool = False  # whether its bytes are a float32 image that is left encoded

    @cached_property
    def key(self) -> str:
        return "/".join(self.path)

    @cached_property
    def is_itemwise(self) -> bool:
        """Whether each item is a bytes value that has to be decoded by itself."""
        unknowns = self.shape.count(-1)
        has_own_size = unknowns > 1 or (unknowns == 1 and bool(self.lengths))
        return self.encoding == "image" or (bool(self.encoding) and has_own_size)

    @cached_property
    def is_column(self) -> bool:
        """Whether `finish` of the declared feature is all that it takes."""
        return len(self.lengths) < 2 and not self.is_itemwise

    @cached_property
    def _stores_shape(self) -> bool:
        return self.encoding in ("raw", "zlib") and self.shape.count(-1) > 1

    @cached_property
    def _value_key(self) -> str:
        return f"{self.key}/value" if self._stores_shape else self.key

    def left_encoded(self) -> Leaf:
        """The same, but an image is given as its bytes."""
        if self.encoding != "image":
            return self
        return Leaf(self.path, self.lengths, packs_floats=self.dtype == "float32")

    def declare(self, lenient: bool) -> dict[str, Feature]:
        """With `lenient`, a record may lack text and whatever can be empty."""
        if self.unknown_class:
            raise ValueError(f"its class {self.unknown_class!r} is not one of TFDS's own")
        dtype, shape, encoding = dtypes.dtype_name(self.dtype), self.shape, self.encoding
        if self.is_itemwise or dtype == "str":
            dtype, shape, encoding = "bytes", (), None
        elif dtype == "uint64" and not encoding:
            dtype = "int64"  # with the same bits
        parts = {self._value_key: (dtype, shape, encoding)}
        if self._stores_shape:
            parts[f"{self.key}/shape"] = ("int64", (len(self.shape),), None)
        outer = self.lengths
        features = {}
        if len(outer) > 1:
            outer = (-1,)
            parts = {f"{key}/ragged_flat_values": part for key, part in parts.items()}
            features = {key: Feature("int64", -1, default=[]) for key in self._length_keys}
        for key, (dtype, shape, encoding) in parts.items():
            default: Any = None
            if -1 in outer + shape:
                default = [] if lenient else None
            elif self.optional:
                default = (
                    _ABSENT[dtype] if dtype in _ABSENT else dtypes.integer_range(self.dtype)[0]
                )
            elif lenient and self.dtype == "str":
                default = b""
            features[key] = Feature(
                dtype, outer + shape, default=default, encoding=encoding, max_bytes=MAX_RECORD_SIZE
            )
        return features

    @cached_property
    def _length_keys(self) -> list[str]:
        levels = range(len(self.lengths) - 1)
        return [f"{self._value_key}/ragged_row_lengths_{level}" for level in levels]

    def finish(self, values: Any) -> Any:
        """Gives the true dtype to a value, or to arrays or lists of them."""
        if self.dtype == "str":
            return _as_text(values)
        if self.packs_floats:
            return as_packed_floats(values)
        if self.dtype == "bfloat16" and self.is_itemwise:
            return dtypes.as_tensors(values, is_bfloat16=True)
        if self.dtype != "uint64":
            return values
        if isinstance(values, list):
            return [self.finish(value) for value in values]
        return values.view("uint64")

    def read(self, columns: dict[str, Any], row: int) -> Any:
        """The value for one record. Sequences but the innermost are lists."""
        if self.is_column:
            column = columns[self.key]
            is_stacked = bool(self.lengths) and not isinstance(column, list)
            # A row of a stacked column would keep the other records' rows alive.
            return self.finish(column[[row]][0] if is_stacked else column[row])
        suffix = "/ragged_flat_values" if self._length_keys else ""
        values = columns[self._value_key + suffix][row]
        try:
            if self.is_itemwise:
                shapes = columns[f"{self.key}/shape{suffix}"][row] if self._stores_shape else None
                if not self.lengths:
                    return self.finish(self._decode([values], [shapes])[0])
                values = self._decode(values, [None] * len(values) if shapes is None else shapes)
            levels = [columns[key][row].tolist() for key in self._length_keys]
            rows = _split(values, levels.pop() if levels else [len(values)])
            if self.is_itemwise:
                rows = [self._stack(items) for items in rows]
            for lengths in reversed(levels):
                rows = _split(rows, lengths)
        except ValueError as error:
            raise ParseError(f"feature {self.key!r}: {error}") from None
        return self.finish(rows if suffix else rows[0])

    def _decode(self, datas: list[bytes], stored_shapes: Any) -> list[np.ndarray]:
        if self.encoding == "image":
            check_series(datas)
            return [decode_picture(data, self.dtype, self.shape) for data in datas]
        allowance, items = Allowance(MAX_RECORD_SIZE), []
        for data, stored in zip(datas, stored_shapes, strict=True):
            shape = self.shape if stored is None else stored.tolist()
            items.append(
                convert(Feature(self.dtype, shape, encoding=self.encoding), data, allowance)
            )
        return items

    def _stack(self, items: list[np.ndarray]) -> Any:
        if not items:
            shape = (0, *(max(size, 0) for size in self.shape))
            return np.empty(shape, dtypes.held_as(self.dtype))
        return np.stack(items) if len({item.shape for item in items}) == 1 else items


def _as_text(values: Any) -> Any:
    """Bytes, or lists of them, as str. TFDS lets any bytes into Text."""
    if isinstance(values, bytes):
        return values.decode(errors="surrogateescape")
    if values and isinstance(values[0], bytes) and values.count(values[0]) == len(values):
        return [_as_text(values[0])] * len(values)  # such as the instruction in each step
    return [_as_text(value) for value in values]


def _split(values: Any, lengths: list[int]) -> list[Any]:
    if sum(lengths) != len(values) or min(lengths, default=0) < 0:
        raise ParseError(f"its row lengths don't divide up its {len(values)} values")
    bounds = itertools.accumulate(lengths, initial=0)
    return [values[start:stop] for start, stop in itertools.pairwise(bounds)]
