"""One declared feature under its key: where it is stored, and how its column is built."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..errors import ParseError
from ..format import columns
from ..format.example import LIST_PREFIX, decode_example
from . import dtypes
from .feature import Feature, convert, default_value, stack
from .padding import Padding

_MAX_NAMES_SHOWN = 50


class Field:
    """`padding` is for the compiled parser to apply, so only where `pads_natively` holds."""

    def __init__(self, key: str, feature: Feature, padding: Padding | None) -> None:
        self.key, self.feature = key, feature
        self.name = key.removeprefix(LIST_PREFIX) if feature.sequence else key
        self.padding = padding
        # The compiled parser fills an array of this dtype and row shape, where it can.
        self.array_dtype = np.dtype("float32")
        self.row_shape: tuple[int, ...] = ()
        self.column = self._plan_column()
        is_as_declared = self.column.kind and self.array_dtype.name == feature.dtype
        self.array_is_final = is_as_declared and not padding

    def value(self, stored: Any, payload: bytes) -> Any:
        """The declared value for a stored one, which is None where the record lacks it."""
        is_absent = stored is None or (isinstance(stored, list) and not stored)
        if is_absent and self.feature.default is not None:
            return default_value(self.feature)
        if stored is None:
            raise ParseError(self._describe_absence(payload))
        try:
            return convert(self.feature, stored)
        except ParseError as error:
            raise ParseError(f"feature {self.key!r} {error}") from None

    def from_values(self, values: list[Any]) -> Any:
        """The column, from one result of `value` for each row."""
        if self.padding:
            return np.array(values, self.array_dtype).reshape(len(values), *self.row_shape)
        return self._hand_out(values if self.feature.sequence else stack(values, self.feature))

    def from_array(self, array: np.ndarray) -> Any:
        """The column, from the array that the compiled parser filled."""
        if not self.feature.encoding:
            array = dtypes.cast(array, self.feature.dtype)
        return self._hand_out(array)

    def _hand_out(self, values: Any) -> Any:
        if self.feature.dtype != "bfloat16":
            return values
        return dtypes.as_tensors(values, is_bfloat16=True)

    def _describe_absence(self, payload: bytes) -> str:
        features, feature_lists = decode_example(payload)
        if self.name in feature_lists:
            return f"feature {self.key!r} is a feature list, so declare it with sequence=True"
        if self.name in features:
            return f"feature {self.key!r} is no feature list, so declare it without sequence=True"
        names = sorted({*features, *feature_lists})
        shown = ", ".join(map(repr, names[:_MAX_NAMES_SHOWN])) or "no features"
        if len(names) > _MAX_NAMES_SHOWN:
            shown += f" and {len(names) - _MAX_NAMES_SHOWN} more"
        return (
            f"feature {self.key!r} is missing: the record has {shown}. "
            "Give it a default= if some records lack it"
        )

    def _plan_column(self) -> columns.Column:
        feature = self.feature
        column = columns.Column(self.name.encode(), feature.sequence)
        shape, kind = feature.shape, array_kind(feature)
        if shape is None or not kind:
            return column
        if self.padding:
            shape = (self.padding.lengths[self.key], *shape[1:])
        if -1 in shape or 0 in shape:
            return column
        self.row_shape = shape
        if kind != columns.FLOATS:
            self.array_dtype = dtypes.held_as(feature.dtype)
        column = column._replace(
            kind=kind, itemsize=self.array_dtype.itemsize, size=math.prod(shape)
        )
        if kind == columns.INTS:
            low, high = dtypes.integer_range(feature.dtype)
            column = column._replace(low=low, high=min(high, column.high))
        default = None if feature.default is None else default_value(feature)
        if self.padding:
            filler = self.padding.filler(self.key, feature.dtype)
            column = column._replace(
                unit=math.prod(shape[1:]),
                truncate=self.padding.overflow == "truncate",
                padding=np.full(shape, filler).tobytes(),
            )
            if default is None or len(default) > shape[0]:
                return column
            default, length = self.padding.pad(self.key, default)
            column = column._replace(fallback_length=int(length))
        if default is None:
            return column
        if kind == columns.FLOATS and feature.dtype == "bfloat16":
            default = default.astype(np.uint32) << 16  # the bits of the same number as a float32
        elif kind == columns.FLOATS:
            default = default.astype(np.float32)
        return column._replace(fallback=default.tobytes())


def array_kind(feature: Feature) -> int:
    """The kind of list from which the compiled parser can fill an array for this feature."""
    if feature.sequence or feature.dtype in dtypes.TEXT:
        return columns.NO_KIND
    if feature.encoding:
        is_plain = feature.encoding == "raw" and feature.dtype != "bool"
        return columns.BYTES if is_plain else columns.NO_KIND
    return columns.FLOATS if feature.dtype in dtypes.FLOATS else columns.INTS


def pads_natively(feature: Feature) -> bool:
    """Whether rows are lists of equal items that the compiled parser stores as they will stay."""
    shape, kind = feature.shape, array_kind(feature)
    if not (kind and shape and shape[0] == -1) or feature.dtype == "bfloat16":
        return False
    return kind != columns.FLOATS or feature.dtype == "float32"
