"""What each `mode=` of `Image` makes of a picture's values."""

from __future__ import annotations

import numpy as np

from ..errors import ParseError
from .pixels import read_layout, read_pixels, read_stored

# For "stored" the picture decides.
CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4, "mask": 1, "mask16": 1, "maskRGB": 3, "stored": 0}
FILTERED = ("RGB", "L", "RGBA")


def read_in_mode(data: bytes, mode: str) -> np.ndarray:
    """Height x width x channels."""
    if mode in FILTERED:
        return read_pixels(data, mode)
    if mode == "maskRGB":
        layout = read_layout(data)
        if layout.is_deep:
            raise ParseError(
                f'mode="maskRGB" needs 8-bit colours, but the image is stored as '
                f'{layout.type_name}; use mode="stored"'
            )
        return read_pixels(data, "RGB")
    values = read_stored(data)
    if mode == "stored":
        return values
    if values.shape[2] != 1 or values.dtype.kind not in "iub":
        raise ParseError(
            f"mode={mode!r} needs one channel of integers, but the image is stored as "
            f'{read_layout(data).type_name}; use mode="stored", or mode="maskRGB" for labels that '
            "are colours"
        )
    labels = values.astype(np.uint8 if mode == "mask" else np.int32, copy=False)
    if not (np.can_cast(values.dtype, labels.dtype) or np.array_equal(labels, values)):
        wider = "mask16" if mode == "mask" else "stored"
        raise ParseError(f'the labels don\'t fit {labels.dtype}; use mode="{wider}"')
    return labels
