"""The limit on a picture's pixels, which is Pillow's for every decoder."""

from __future__ import annotations

import math

from ..errors import ParseError


def max_pixels() -> float:
    import PIL.Image

    return PIL.Image.MAX_IMAGE_PIXELS or math.inf


def check_pixels(width: int, height: int) -> None:
    if width * height > max_pixels():
        raise too_large(f"{width} x {height} pixels")


def too_large(size: str) -> ParseError:
    return ParseError(
        f"the image has {size}, and the limit is {max_pixels():,}; "
        "if you trust it, raise PIL.Image.MAX_IMAGE_PIXELS"
    )
