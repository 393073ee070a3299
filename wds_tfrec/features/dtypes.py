"""The dtypes of declared features. Until it is handed out, bfloat16 is held as uint16 bits."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from ..errors import ParseError

TEXT = ("bytes", "str")
INTEGERS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
COMPLEX = ("complex64", "complex128")
NAMES = INTEGERS + FLOATS + COMPLEX + TEXT
_LEAST_ROUNDED = 2**53


def dtype_name(dtype: Any) -> str:
    """Takes a name, or a NumPy, torch or Python type."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").rstrip("_")
    if name not in NAMES:
        raise ValueError(f"dtype must be one of {', '.join(NAMES)}; got {dtype!r}")
    return name


def held_as(dtype: str) -> np.dtype:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def integer_range(dtype: str) -> tuple[int, int]:
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def cast(values: np.ndarray, dtype: str) -> np.ndarray:
    """Floats are rounded; a value that would become another one is refused."""
    if values.dtype.name == dtype:
        return values
    if dtype == "bfloat16":
        return _bfloat16_bits(cast(values, "float32"))
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype)
    if dtype in INTEGERS:
        lost = (result != values) | ((result < 0) != (values < 0))
    else:
        lost = np.isinf(result) & ~np.isinf(values)
    if lost.any():
        raise ParseError(f"holds {values[lost].flat[0]}, which does not fit {dtype}")
    return result


def exact_array(values: Any) -> np.ndarray:
    """`np.array`, which would round to float64 where signed and unsigned 64-bit numbers meet."""
    array = np.array(values)
    first = values[0] if isinstance(values, list) and values else values
    is_converted = array.dtype == np.float64 and getattr(first, "dtype", object) != array.dtype
    if is_converted and (are_large := np.abs(array) >= _LEAST_ROUNDED).any():
        for value in np.array(values, object)[are_large]:
            if isinstance(value, numbers.Integral) and int(value) != float(value):
                raise ParseError(
                    f"{value} would be rounded, since no integer type holds it and the values "
                    "beside it. Keep whole numbers below 2**63, or make all of them np.uint64"
                )
    return array


def _bfloat16_bits(values: np.ndarray) -> np.ndarray:
    bits = values.reshape(-1).view(np.uint32)
    nearest_even = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    rounded = np.where(np.isnan(values.reshape(-1)), 0x7FC0, nearest_even)
    return rounded.astype(np.uint16).reshape(values.shape)


def as_tensors(values: Any, *, is_bfloat16: bool = False) -> Any:
    """An array, or each in nested lists, as a tensor that shares its memory."""
    import torch

    if isinstance(values, list):
        return [as_tensors(value, is_bfloat16=is_bfloat16) for value in values]
    if is_bfloat16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)
