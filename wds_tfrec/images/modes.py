"""What each `mode=` of `Image` makes of a picture's values."""

from __future__ import annotations

import re

import numpy as np

from ..errors import ParseError
from .pillow import has_many_frames
from .pixels import Layout, is_plain, read_layout, read_pixels, read_stored

# For "stored" the picture decides.
CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4, "mask": 1, "mask16": 1, "maskRGB": 3, "stored": 0}
FILTERED = ("RGB", "L", "RGBA")


def read_in_mode(data: bytes, mode: str | None) -> np.ndarray:
    """Height x width x channels. With no mode it is RGB, if that holds the picture."""
    if mode in FILTERED:
        return read_pixels(data, str(mode))
    if not is_plain(data):
        _check_nothing_is_lost(read_layout(data), mode)
    if mode in (None, "maskRGB"):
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


def _check_nothing_is_lost(layout: Layout, mode: str | None) -> None:
    if layout.is_animated and (mode or layout.format == "TIFF"):
        raise has_many_frames()
    if layout.is_animated:
        raise ParseError(f'{has_many_frames()}, or name mode="RGB" to take the first')
    if mode in (None, "maskRGB") and (layout.is_deep or layout.has_further_bands):
        has_scale = not re.search("float|complex| int|uint32|uint64", layout.type_name)
        other = ', or name mode="RGB" if it is only a picture to look at'
        raise ParseError(
            f"three channels of 8 bits can't hold this {layout.format}, which is stored as "
            f'{layout.type_name}; use mode="stored" to keep its values'
            + (other if has_scale and not mode else "")
        )
