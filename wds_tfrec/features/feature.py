"""The declaration of a feature, and how a stored value becomes the declared one."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..errors import ParseError
from . import dtypes, encodings
from .encodings import Allowance
from .words import vocabulary_of, word_ids

MAX_BYTES = 256 << 20
OFFSETS_SUFFIX = "/offsets"
_MOST_BUCKETS = 2**63 - 1


class Feature:
    """A feature to parse, with its type.

    Args:
        dtype: A NumPy name, "bfloat16", "bytes" or "str".
        shape: () for a single value. One dimension may be -1, for any length. A serialized tensor
            carries its shape, so there several may be, and None takes any shape.
        default: The value where a record lacks the feature, or has no values for a fixed shape.
            Without one, that is an error.
        ragged: In a batch, the key holds all rows' values end to end, and "<key>/offsets" their
            n + 1 borders. The shape starts with -1, and is (-1,) if left out.
        hash_buckets: Strings become int64, as by TensorFlow's `to_hash_bucket_fast`.
        vocabulary: Strings become their places among these words. An unknown one is an error, or
            with `hash_buckets` gets the number of words plus its bucket.
        encoding: For an array stored in bytes: "raw" (little-endian), "zlib" (the same,
            compressed) or "tensor" (from `tf.io.serialize_tensor`).
        sequence: Read a feature list of a SequenceExample. `shape` is then that of one step.
        max_bytes: The most that the feature may inflate to in one record, all steps together.
            One value of a fixed shape is always allowed.
    """

    def __init__(
        self,
        dtype: Any,
        shape: Sequence[int] | int | None = (),
        *,
        default: Any = None,
        ragged: bool = False,
        hash_buckets: int | None = None,
        vocabulary: Iterable[str | bytes] | None = None,
        encoding: str | None = None,
        sequence: bool = False,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self.dtype = dtypes.dtype_name(dtype)
        self.shape = _checked_shape(shape, encoding)
        self.default, self.encoding = default, encoding
        self.sequence, self.max_bytes = sequence, operator.index(max_bytes)
        self.ragged = bool(ragged)
        if ragged:
            self.shape = _ragged_shape(self.shape, sequence)
        if self.dtype not in dtypes.TEXT and not (hash_buckets is None and vocabulary is None):
            raise ValueError(
                f'hash_buckets and vocabulary are for "bytes" and "str", not {self.dtype}'
            )
        self.hash_buckets = _checked_buckets(hash_buckets)
        self.vocabulary = None if vocabulary is None else vocabulary_of(vocabulary)
        if len(self.vocabulary or ()) + (self.hash_buckets or 0) > _MOST_BUCKETS:
            raise ValueError("the vocabulary and hash_buckets together have more ids than int64")
        if encoding not in (None, "raw", "zlib", "tensor"):
            raise ValueError(f'encoding must be "raw", "zlib", "tensor" or None; got {encoding!r}')
        if self.dtype in dtypes.TEXT and encoding in ("raw", "zlib"):
            raise ValueError(f'encoding="{encoding}" needs the dtype of the numbers, such as uint8')
        if self.dtype in dtypes.COMPLEX and not encoding:
            raise ValueError(f"an Example holds {self.dtype} only inside bytes, so give encoding=")
        if default is not None:
            if sequence and np.size(default):
                raise ValueError("the only default for sequence=True is [], for no steps")
            try:
                default_value(self)
            except (ValueError, TypeError) as error:
                raise ValueError(f"the default of {self!r} {error}") from None

    def __repr__(self) -> str:
        parts = [repr(self.dtype)] + ([] if self.shape == () else [repr(self.shape)])
        for name, usual in _UNSET.items():
            value = getattr(self, name)
            if value is not None and (usual is None or value != usual):
                parts.append(f"{name}={value!r}")
        return f"Feature({', '.join(parts)})"


_UNSET = {
    "default": None,
    "ragged": False,
    "hash_buckets": None,
    "vocabulary": None,
    "encoding": None,
    "sequence": False,
    "max_bytes": MAX_BYTES,
}


def gives_ids(feature: Feature) -> bool:
    return bool(feature.hash_buckets or feature.vocabulary)


def given_dtype(feature: Feature) -> str:
    """The dtype of the values in a sample."""
    return "int64" if gives_ids(feature) else feature.dtype


def _checked_buckets(buckets: Any) -> int | None:
    if buckets is None:
        return None
    is_whole = hasattr(buckets, "__index__") and not isinstance(buckets, bool)
    if not (is_whole and 0 < buckets <= _MOST_BUCKETS):
        raise ValueError(
            f"hash_buckets must be a whole number from 1 to 2**63 - 1; got {buckets!r}"
        )
    return operator.index(buckets)


def _ragged_shape(shape: tuple[int, ...] | None, sequence: bool) -> tuple[int, ...]:
    if shape == () and not sequence:
        return (-1,)
    if shape is None or -1 in shape[not sequence :] or not (sequence or shape[0] == -1):
        raise ValueError(
            "ragged=True joins values along their first axis, so only that may vary: use a shape "
            f"such as (-1,) or (-1, 4), or with sequence=True a fixed one; got {shape}"
        )
    return shape


def _checked_shape(shape: Any, encoding: str | None) -> tuple[int, ...] | None:
    if shape is None and encoding == "tensor":
        return None
    try:
        dims = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"shape takes integers, with -1 for any length; got {shape!r}") from None
    if min(dims, default=0) < -1:
        raise ValueError(f"shape takes lengths, or -1 for any length; got {dims}")
    if encoding != "tensor" and -1 in dims and (dims.count(-1) > 1 or 0 in dims):
        raise ValueError(
            f"the number of values can't settle the shape {dims}: use one -1, and no 0"
        )
    return dims


def fixed_shape(feature: Feature) -> tuple[int, ...] | None:
    return None if feature.shape is None or -1 in feature.shape else feature.shape


def default_value(feature: Feature) -> Any:
    """A new copy each time, since samples may be changed in place."""
    if feature.sequence:
        return convert(feature, [])
    if feature.dtype in dtypes.TEXT:
        values = np.array(feature.default, object)
        if not all(isinstance(value, (bytes, str)) for value in values.flat):
            raise TypeError("must be bytes or str")
        values = _map_text(lambda text: text.encode() if isinstance(text, str) else text, values)
    else:
        values = dtypes.exact_array(feature.default)
        if values.dtype.kind not in ("biufc" if feature.dtype in dtypes.COMPLEX else "biuf"):
            raise TypeError("must be numbers")
        if feature.dtype in dtypes.FLOATS and not feature.encoding:
            values = dtypes.cast(values, "float32")  # as if it had been stored
        values = dtypes.cast(values, feature.dtype)
    if (shape := fixed_shape(feature)) is not None and values.ndim == 0:
        values = np.full(shape, values)
    if not _matches(values.shape, feature.shape):
        values = _reshape(values.reshape(-1), feature)
    return _finish(values, feature)


def convert(feature: Feature, stored: Any, allowance: Allowance | None = None) -> Any:
    """The declared value, with numbers as an array of the dtype that `dtypes.held_as` names.

    `stored` is as `decode_example` gives it. A ParseError completes a sentence about the feature.
    """
    if feature.encoding and not allowance:
        limit = max(feature.max_bytes, _fixed_bytes(feature) or 0)
        allowance = Allowance(limit, "raise max_bytes= if that is right")
    if not feature.sequence:
        return _convert_one(feature, stored, allowance)
    steps = []
    for number, step in enumerate(stored):
        try:
            steps.append(_convert_one(feature, step, allowance))
        except ParseError as error:
            raise ParseError(f"at step {number} {error}") from None
    return stack(steps, feature)


def stack(values: list[Any], feature: Feature) -> Any:
    """One array where all values must have the same shape; otherwise the list."""
    shape = fixed_shape(feature)
    if shape is None or given_dtype(feature) in dtypes.TEXT:
        return values
    return np.array(values, dtypes.held_as(given_dtype(feature))).reshape(len(values), *shape)


def _convert_one(feature: Feature, stored: Any, allowance: Allowance | None) -> Any:
    dtype, encoding = feature.dtype, feature.encoding
    if isinstance(stored, np.ndarray):
        if encoding or dtype not in (
            dtypes.FLOATS if stored.dtype.kind == "f" else dtypes.INTEGERS
        ):
            raise ParseError(f"is stored as {stored.dtype}, but is declared as {feature!r}")
        return _reshape(dtypes.cast(stored, dtype), feature)
    if isinstance(stored, bytes):
        if given_dtype(feature) in dtypes.TEXT and feature.shape == () and not encoding:
            return stored if dtype == "bytes" else _decode(stored)
        stored = [stored]
    if encoding:
        assert allowance
        return _from_encoded(feature, stored, allowance)
    if dtype in dtypes.TEXT:
        return _finish(_reshape(np.array(stored, object), feature), feature)
    if stored:
        raise ParseError(
            f'is stored as bytes, but is declared as {feature!r}; declare "bytes" or "str", '
            "or give encoding= if the bytes hold an array"
        )
    return _reshape(np.empty(0, dtypes.held_as(dtype)), feature)


def _from_encoded(feature: Feature, stored: list[bytes], allowance: Allowance) -> Any:
    if feature.encoding == "tensor":
        return _finish(_from_tensor(feature, stored, allowance), feature)
    is_raw = feature.encoding == "raw"
    data = bytearray().join(stored) if is_raw else _inflate(feature, stored, allowance)
    return _reshape(encodings.from_raw(data, feature.dtype), feature)


def _fixed_bytes(feature: Feature) -> int | None:
    """The size of one value or step, if its shape says."""
    shape = fixed_shape(feature)
    if shape is None:
        return None
    is_text = feature.dtype in dtypes.TEXT
    return math.prod(shape) * dtypes.held_as("object" if is_text else feature.dtype).itemsize


def _inflate(feature: Feature, stored: list[bytes], allowance: Allowance) -> bytearray:
    fixed = _fixed_bytes(feature)
    limit = allowance.left if fixed is None else min(fixed, allowance.left)
    data = encodings.inflate(stored, limit)
    if data is None and limit == fixed:
        raise ParseError(f"inflates to more than the {limit:,} bytes of {feature!r}")
    if data is None:
        raise allowance.exceeded("inflates")
    allowance.spend(len(data), "inflates")
    return data


def _from_tensor(feature: Feature, stored: list[bytes], allowance: Allowance) -> np.ndarray:
    if len(stored) != 1:
        raise ParseError(f"has {len(stored)} bytes values, but a serialized tensor is exactly one")
    values = encodings.from_tensor(stored[0], feature.dtype, allowance)
    if not _matches(values.shape, feature.shape):
        raise ParseError(
            f"is a tensor of shape {values.shape}, but is declared with shape {feature.shape}; "
            "use -1 for a length that varies, or shape=None for any shape"
        )
    return values


def _matches(shape: tuple[int, ...], declared: tuple[int, ...] | None) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        wanted in (-1, length) for length, wanted in zip(shape, declared, strict=True)
    )


def _reshape(values: np.ndarray, feature: Feature) -> np.ndarray:
    assert feature.shape is not None
    try:
        return values.reshape(feature.shape)
    except ValueError:
        count = abs(math.prod(feature.shape))
        needs = f"a multiple of {count}"
        if not (len(values) or feature.sequence or feature.default is not None):
            needs = f"{count}; give it a default= if some records have none"
        elif -1 not in feature.shape:
            needs = f"{count}; declare the shape (-1,) if the length varies"
        raise ParseError(
            f"has {len(values)} values, but its shape {feature.shape} needs {needs}"
        ) from None


def _finish(values: np.ndarray, feature: Feature) -> Any:
    if gives_ids(feature):
        ids = word_ids(tuple(values.flat), feature.vocabulary, feature.hash_buckets)
        return ids.reshape(values.shape)
    if feature.dtype == "str":
        values = _map_text(_decode, values)
    return values.tolist() if feature.dtype in dtypes.TEXT else values


def _map_text(function: Callable[[Any], Any], values: np.ndarray) -> np.ndarray:
    return np.array([function(value) for value in values.flat], object).reshape(values.shape)


def _decode(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        raise ParseError(f'is not UTF-8 at byte {error.start}; declare it as "bytes"') from None
