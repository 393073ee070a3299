"""Arrays stored inside bytes values. Each ParseError completes a sentence about the feature."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..errors import ParseError
from ..format.protos import message_classes
from .dtypes import COMPLEX, TEXT, cast, held_as

# Each step allocates all its room first, which would cost a tiny value more than inflating it.
_FIRST_INFLATE_STEP, _LARGEST_INFLATE_STEP = 1 << 10, 1 << 20
_MAX_RANK = 32
_UNFOLDS = "is a tensor that unfolds"

# TensorFlow's DataType numbers, each with the field that lists its values one by one.
_TENSOR_TYPES = {
    1: ("float32", "float32"),
    2: ("float64", "float64"),
    3: ("int32", "int32"),
    4: ("uint8", "int32"),
    5: ("int16", "int32"),
    6: ("int8", "int32"),
    7: ("bytes", "bytes"),
    8: ("complex64", "complex64"),
    9: ("int64", "int64"),
    10: ("bool", "bool"),
    14: ("bfloat16", "half_bits"),
    17: ("uint16", "int32"),
    18: ("complex128", "complex128"),
    19: ("float16", "half_bits"),
    22: ("uint32", "uint32"),
    23: ("uint64", "uint64"),
}


class Allowance:
    """The bytes that one feature of one record may inflate to, over all its values and steps."""

    def __init__(self, limit: int, cure: str = "") -> None:
        self.left, self._limit, self._cure = limit, limit, cure

    def spend(self, size: int, subject: str) -> None:
        if size > self.left:
            raise self.exceeded(subject)
        self.left -= size

    def exceeded(self, subject: str) -> ParseError:
        others = " with the values before it" if self.left < self._limit else ""
        cure = self._cure and f"; {self._cure}"
        return ParseError(f"{subject} to more than {self._limit:,} bytes{others}{cure}")


def from_raw(data: bytearray, dtype: str) -> np.ndarray:
    if dtype == "bool":
        return cast(np.frombuffer(data, np.uint8), dtype)
    if len(data) % held_as(dtype).itemsize:
        raise ParseError(f"has {len(data)} bytes, which is no whole number of {dtype} values")
    return np.frombuffer(data, held_as(dtype))


def inflate(values: list[bytes], limit: int) -> bytearray | None:
    """The joined contents of zlib streams, or None as soon as they pass `limit` bytes."""
    from isal import igzip_lib

    data = bytearray()
    for value in values:
        stream = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_ZLIB)
        step = _FIRST_INFLATE_STEP + 4 * len(value)
        while not stream.eof:
            try:
                piece = stream.decompress(value, min(step, _LARGEST_INFLATE_STEP))
            except igzip_lib.IsalError as error:  # type: ignore[misc]
                raise ParseError(f"is not sound zlib data ({error}); check encoding=") from None
            if not (piece or stream.eof):
                raise ParseError("has zlib data that is cut short")
            data += piece
            value, step = b"", 4 * min(step, _LARGEST_INFLATE_STEP)
            if len(data) > limit:
                return None
        if stream.unused_data:
            raise ParseError("has more bytes after its zlib data")
    return data


def from_tensor(data: bytes, dtype: str, allowance: Allowance) -> np.ndarray:
    """Reads a TensorProto. Text comes as an array of bytes objects."""
    from google.protobuf.message import DecodeError

    try:
        tensor = message_classes()["Tensor"].FromString(data)
        stored, field = _TENSOR_TYPES[tensor.dtype]
    except (DecodeError, KeyError):
        raise ParseError("is not a serialized tensor of numbers or text; check encoding=") from None
    if stored != ("bytes" if dtype in TEXT else dtype):
        raise ParseError(f"is a tensor of {stored}, but is declared as {dtype}")
    shape = tuple(dim.size for dim in tensor.shape.dims)
    if len(shape) > _MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 48:
        raise ParseError(f"is a tensor with the impossible shape {shape[:_MAX_RANK]}")
    size = math.prod(shape)
    if dtype in TEXT and not size:  # with no values, it still becomes nested lists
        allowance.spend(8 * math.prod(filter(None, shape)), _UNFOLDS)
    if dtype not in TEXT and (content := tensor.content):
        values = from_raw(bytearray(content), dtype)
    else:
        values = _listed_values(list(getattr(tensor, field)), stored, field)
        if len(values) < size and not tensor.content:
            values = _repeat_last(values, size, allowance)
    if len(values) != size:
        raise ParseError(f"is a tensor of shape {shape}, but has {len(values)} values")
    return values.reshape(shape)


def _listed_values(values: list, dtype: str, field: str) -> np.ndarray:
    if dtype == "bytes":
        return np.array(values, object)
    if field == "half_bits":
        return cast(np.array(values, np.int64), "uint16").view(held_as(dtype))
    if dtype in COMPLEX:
        return from_raw(bytearray(np.array(values, np.finfo(dtype).dtype).tobytes()), dtype)
    return cast(np.array(values, field), dtype)


def _repeat_last(values: np.ndarray, size: int, allowance: Allowance) -> np.ndarray:
    """TensorFlow may leave out a run of equal values at the end, and all values if they are 0."""
    is_text = values.dtype == object
    last: Any = values[-1] if len(values) else b"" if is_text else 0
    copies = (size - len(values)) * len(last) if is_text else 0  # each becomes a str of its own
    allowance.spend(size * values.itemsize + copies, _UNFOLDS)
    full = np.empty(size, values.dtype)
    full[: len(values)] = values
    full[len(values) :] = last
    return full
