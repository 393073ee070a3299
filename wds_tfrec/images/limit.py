"""The limit on a picture's pixels, which is Pillow's for every decoder."""

from __future__ import annotations

import math

from ..errors import ParseError

PICTURES_IN_A_SERIES = 8  # a list may have the pixels of so many of the largest: 2 GiB in RGB


def max_pixels() -> float:
    import PIL.Image

    return PIL.Image.MAX_IMAGE_PIXELS or math.inf


def check_pixels(width: int, height: int) -> None:
    if width * height > max_pixels():
        raise too_large(f"{width} x {height} pixels")


def too_many_pixels_in_all(pictures: int, pixels: int) -> ParseError:
    return ParseError(
        f"its {pictures:,} pictures have {pixels:,} pixels in all, and the limit is "
        f"{PICTURES_IN_A_SERIES * max_pixels():,}; decode them later, a few at a time or to a "
        "size, or if you trust them, raise PIL.Image.MAX_IMAGE_PIXELS"
    )


def too_large(size: str) -> ParseError:
    return ParseError(
        f"the image has {size}, and the limit is {max_pixels():,}; "
        "if you trust it, raise PIL.Image.MAX_IMAGE_PIXELS"
    )
