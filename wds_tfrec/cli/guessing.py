"""Guesses the dtype of a raw array from a piece of it. Nothing in a record says what it is."""

from __future__ import annotations

import numpy as np

_FEWEST = 16  # values other than zero, to tell a dtype from chance


def guess_dtype(data: bytes, size_divisor: int) -> str:
    """For an array of unknown length, whose size in bytes is a multiple of `size_divisor`."""
    tests = {
        "float16": _holds_halves,
        "float32": lambda data: _holds_floats(data, 4) and _view(data, "u4")[::2].any(),
        "float64": lambda data: _holds_floats(data, 8),
        "int64": lambda data: _holds_small_integers(data, 8),
        "int32": lambda data: _holds_small_integers(data, 4),
        _sixteen_bit_integers(data): _has_smooth_high_bytes,
    }
    for dtype, fits in tests.items():
        if size_divisor % np.dtype(dtype).itemsize == 0 and fits(data):
            return dtype
    return "uint8"


def guess_dtype_of_width(data: bytes, width: int) -> str:
    """For an array whose values are known to take 1, 2, 4 or 8 bytes each."""
    if width == 1:
        return "uint8"
    if width == 2:
        return "float16" if _has_usual_halves(_view(data, "f2")) else _sixteen_bit_integers(data)
    return f"{'float' if _holds_floats(data, width) else 'int'}{8 * width}"


def _view(data: bytes, dtype: str) -> np.ndarray:
    return np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize)


def _holds_floats(data: bytes, width: int) -> bool:
    """Other bytes, read as floats, are all over the range of exponents."""
    sizes = np.abs(_view(data, f"f{width}"))
    with np.errstate(invalid="ignore"):
        sizes = sizes[sizes != 0]
        return bool(len(sizes) and ((sizes > 1e-12) & (sizes < 1e9)).all())


def _holds_halves(data: bytes) -> bool:
    """The upper half of a float32 passes for a float16, so each half is tried by itself."""
    halves = _view(data, "f2")
    return (
        _has_smooth_high_bytes(data)
        and _has_usual_halves(halves[::2])
        and _has_usual_halves(halves[1::2])
    )


def _has_usual_halves(halves: np.ndarray) -> bool:
    """Small integers, read as float16, are tiny; negative ones are NaN."""
    sizes = np.abs(halves[halves != 0])
    if not (len(sizes) and np.isfinite(sizes).all()):
        return False
    least, low, middle, high = np.quantile(sizes.astype(float), [0.03, 0.25, 0.5, 0.75])
    return bool(least > 2**-13 and 2**-7 < middle < 2**12 and high < 64 * low)


def _holds_small_integers(data: bytes, width: int) -> bool:
    values = _view(data, f"i{width}")
    fits = np.isin(values >> (20 if width == 4 else 31), (0, -1))
    return bool(fits.all() and np.count_nonzero(values) >= _FEWEST)


def _has_smooth_high_bytes(data: bytes) -> bool:
    """Between 16-bit neighbours the low bytes differ most. In 8-bit data all differ alike."""
    values = _view(data, "u2")
    if np.count_nonzero(values) < _FEWEST:
        return False
    low, high = (values & 255).astype(int), (values >> 8).astype(int)
    # Differences wrap round, and ignore the top bit, so that a change of sign is no leap.
    low_steps, high_steps = (np.abs((np.diff(part) + 64) % 128 - 64).sum() for part in (low, high))
    return bool(low_steps > 3 * high_steps)


def _sixteen_bit_integers(data: bytes) -> str:
    """Signed values gather round 0. A lone 65535 marks a hole in a depth map."""
    signed = _view(data, "i2").astype(int)
    return "int16" if (signed < -1).any() and np.abs(signed).mean() < 2**13 else "uint16"
