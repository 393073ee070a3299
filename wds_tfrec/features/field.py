"""One declared feature under its key: where it is stored, and how its column is built."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..errors import ParseError
from ..format import NATIVE, columns
from ..format.example import LIST_PREFIX, decode_example
from ..format.recycling import empty
from . import dtypes
from .feature import Feature, convert, default_value, fixed_shape, given_dtype, gives_ids, stack
from .padding import LENGTH_SUFFIX, Padding
from .ragged import Ragged
from .serialize import encode_feature

_MAX_NAMES_SHOWN = 50


class Field:
    """`padding` and `stays_ragged` are only for features for which `pads_natively` holds."""

    def __init__(
        self, key: str, feature: Feature, padding: Padding | None, stays_ragged: bool
    ) -> None:
        self.key, self.feature = key, feature
        self.name = key.removeprefix(LIST_PREFIX) if feature.sequence else key
        self._dtype, self._gives_lengths = given_dtype(feature), padding is not None
        if padding:
            padding.filler(key, self._dtype)  # or it raises
        # The longest is only known for a batch, so until then such rows stay as they are.
        self._padding = padding if padding and padding.lengths[key] else None
        self._stays_ragged = (stays_ragged or feature.ragged or self._gives_lengths) and (
            _is_list_of_numbers(feature) and self._dtype != "bfloat16"
        )
        # The row shape and the dtype of the array that the compiled parser fills, if it is known.
        self.layout: tuple[tuple[int, ...], np.dtype] | None = None
        self.column = self._plan_column()
        is_as_given = self.layout is not None and self.layout[1].name == self._dtype
        self.array_is_final = is_as_given and not padding

    def value(self, stored: Any, payload: bytes) -> Any:
        """The declared value for a stored one, which is None where the record lacks it.

        A padded value comes with its length.
        """
        value = self._unpadded(stored, payload)
        return self._padding.pad(self.key, value) if self._padding else value

    def from_values(self, values: list[Any]) -> dict[str, Any]:
        """Its columns, from one result of `value` for each row."""
        if self._padding:
            assert self.layout
            rows = np.array([row for row, _ in values], self.layout[1]).reshape(-1, *self.layout[0])
            return self.from_filled(rows, np.array([length for _, length in values], np.int64))
        if self._stays_ragged:
            no_values = self.new_values(0).astype(self._dtype)
            return self._from_ragged(Ragged.of(values or [no_values])[: len(values)])
        column = values if self.feature.sequence else stack(values, self.feature)
        return {self.key: self._hand_out(column)}

    def from_filled(self, array: Any, result: Any) -> dict[str, Any]:
        """Its columns, from what `Schema.fill` was given for it and what that returned."""
        if self._padding:
            return {self.key: array, self.key + LENGTH_SUFFIX: result}
        if self.layout:
            return {self.key: self._hand_out(self._cast(array))}
        if self.column.text:
            shape = fixed_shape(self.feature)
            if shape and not set(map(len, result)) <= set(shape):
                raise ParseError("a list has another length")
            return {self.key: result}
        if self.column.is_ragged:
            values, lengths = result
            if lengths is None:
                return {self.key: values}
            return self._from_ragged(Ragged.end_to_end(self._cast(values), lengths))
        return self.from_values([self.value(stored, b"") for stored in result])

    def new_values(self, length: int) -> np.ndarray:
        """For the compiled parser to put the values of all rows in."""
        assert self.feature.shape is not None
        return empty((length, *self.feature.shape[1:]), _filled_dtype(self.feature))

    def _unpadded(self, stored: Any, payload: bytes) -> Any:
        if self.feature.default is not None and self._is_absent(stored):
            return default_value(self.feature)
        if stored is None:
            raise ParseError(self._describe_absence(payload))
        try:
            return convert(self.feature, stored)
        except ParseError as error:
            raise ParseError(f"feature {self.key!r} {error}") from None

    def _is_absent(self, stored: Any) -> bool:
        if isinstance(stored, np.ndarray):  # where the length may vary, no numbers are a value too
            return not len(stored) and fixed_shape(self.feature) is not None
        return stored is None or (isinstance(stored, list) and not stored)

    def _from_ragged(self, rows: Ragged) -> dict[str, Any]:
        if self._gives_lengths:
            return {self.key: rows, self.key + LENGTH_SUFFIX: rows.lengths}
        if self._stays_ragged:
            return {self.key: rows}
        return {self.key: self._hand_out([rows.values] if len(rows) == 1 else list(rows))}

    def _cast(self, array: np.ndarray) -> np.ndarray:
        is_stored_as_floats = self.column.kind == columns.FLOATS
        return dtypes.cast(array, self._dtype) if is_stored_as_floats else array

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
        shape, kind = feature.shape, _array_kind(feature)
        if shape is None or 0 in shape:
            return column
        if self._dtype in dtypes.TEXT and len(shape) < 2:
            if feature.sequence or feature.encoding:
                return column
            text = str if self._dtype == "str" else bytes
            column = column._replace(kind=columns.BYTES, text=text, unit=len(shape))
            return column._replace(is_ragged=True, fallback=_stored_default(feature))
        if not kind or -1 in shape[1:]:
            return column
        column = column._replace(
            kind=kind,
            itemsize=_filled_dtype(feature).itemsize,
            buckets=feature.hash_buckets or 0,
            vocabulary=feature.vocabulary.table if feature.vocabulary and NATIVE else None,
        )
        if kind == columns.INTS:
            low, high = dtypes.integer_range(feature.dtype)
            column = column._replace(low=low, high=min(high, column.high))
        if feature.vocabulary and not shape:  # words are looked up much sooner together
            return column._replace(is_ragged=True, fallback=_stored_default(feature))
        if -1 in shape:
            column = column._replace(unit=math.prod(shape[1:]))
            if not self._padding:
                return column._replace(is_ragged=True, fallback=_stored_default(feature))
            shape = (self._padding.lengths[self.key] or 0, *shape[1:])
        self.layout = shape, _filled_dtype(feature)
        return self._with_full_rows(column._replace(size=math.prod(shape)), shape)

    def _with_full_rows(self, column: columns.Column, shape: tuple[int, ...]) -> columns.Column:
        """Adds the row of padding, and that of the default."""
        default = None if self.feature.default is None else default_value(self.feature)
        if self._padding:
            column = column._replace(
                truncate=self._padding.overflow == "truncate",
                padding=np.full(shape, self._padding.filler(self.key, self._dtype)).tobytes(),
            )
            if default is None or len(default) > shape[0]:
                return column
            default, length = self._padding.pad(self.key, default)
            column = column._replace(fallback_length=int(length))
        if default is None:
            return column
        if column.kind == columns.FLOATS:
            default = _as_float32(default, self._dtype)
        return column._replace(fallback=default.tobytes())


def _stored_default(feature: Feature) -> bytes | None:
    """The Feature message of a record that holds the default."""
    if feature.default is None:
        return None
    # For ids it is the words that are stored.
    default = np.array(feature.default, object) if gives_ids(feature) else default_value(feature)
    if not (isinstance(default, (bytes, str)) or len(np.atleast_1d(default))):
        return b""
    if feature.encoding:
        return encode_feature(default.tobytes())
    if feature.dtype in dtypes.FLOATS:
        return encode_feature(_as_float32(default, feature.dtype))
    # The largest uint64 become negative, for which the compiled parser declines.
    return encode_feature(default.astype(np.int64) if feature.dtype == "uint64" else default)


def _as_float32(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def _array_kind(feature: Feature) -> int:
    """The kind of list from which the compiled parser can fill an array for this feature."""
    if feature.sequence or given_dtype(feature) in dtypes.TEXT:
        return columns.NO_KIND
    if feature.encoding:
        is_plain = feature.encoding == "raw" and feature.dtype != "bool"
        return columns.BYTES if is_plain else columns.NO_KIND
    if gives_ids(feature):
        return columns.BYTES
    return columns.FLOATS if feature.dtype in dtypes.FLOATS else columns.INTS


def _filled_dtype(feature: Feature) -> np.dtype:
    is_stored_as_floats = _array_kind(feature) == columns.FLOATS
    return dtypes.held_as("float32" if is_stored_as_floats else given_dtype(feature))


def _is_list_of_numbers(feature: Feature) -> bool:
    """Whether rows are lists of equal items, which the compiled parser can put end to end."""
    return bool(_array_kind(feature) and feature.shape and feature.shape[0] == -1)


def pads_natively(feature: Feature) -> bool:
    """Whether it is such a list, whose items the compiled parser stores as they will stay."""
    return _is_list_of_numbers(feature) and _filled_dtype(feature).name == given_dtype(feature)
