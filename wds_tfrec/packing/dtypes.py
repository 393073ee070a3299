"""How `pack` holds the values that NumPy has no number type for: bfloat16 and text."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..features import dtypes

# Not plain uint16, so that the type travels with the bits, and rows of the two never mix.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


def name_of(values: np.ndarray) -> str:
    """As a `Feature` declares it. Text with no word in it has no telling type."""
    if values.dtype == BFLOAT16:
        return "bfloat16"
    if values.dtype == object:
        return "bytes" if values.size and isinstance(values.flat[0], bytes) else "str"
    return values.dtype.name


def held(value: Any) -> np.ndarray:
    """A copy of a sequence. Raises ValueError or TypeError if its steps are not alike."""
    if hasattr(value, "numpy"):  # a tensor
        if str(value.dtype) == "torch.bfloat16":
            bits = dtypes.cast(value.float().numpy(force=True), "bfloat16")
            return bits.view(BFLOAT16)
        value = value.numpy(force=True)
    if isinstance(value, (list, tuple)) and value and hasattr(value[0], "numpy"):
        return np.stack([held(step) for step in value], casting="no")
    first = value
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    # NumPy's own strings would lose their trailing zeros.
    is_text = isinstance(first, (str, bytes)) or np.asarray(first).dtype.kind in "SU"
    return np.array(value, object) if is_text else dtypes.exact_array(value)


def is_packable(values: np.ndarray) -> bool:
    if values.dtype == object:
        return any(all(isinstance(v, kind) for v in values.flat) for kind in (str, bytes))
    return values.dtype == BFLOAT16 or values.dtype.kind in "biufc"


def handed_out(rows: np.ndarray) -> Any:
    """In the form that a `Feature` gives: bfloat16 as a tensor, and text as lists."""
    if rows.dtype == BFLOAT16:
        return dtypes.as_tensors(rows.view(np.uint16), is_bfloat16=True)
    return rows.tolist() if rows.dtype == object else rows
