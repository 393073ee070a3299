"""Encoded pictures to arrays of height x width x bands, each by the decoder that suits it."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import ParseError
from . import pillow, png, tiff

if TYPE_CHECKING:
    import PIL.Image

# The colour types that libpng gives in a mode, or with one band too many.
_PNG_TYPES = {
    "RGB": (png.RGB, png.PALETTE, png.RGBA),
    "L": (png.GREY, png.GREY_ALPHA),
    "RGBA": (png.RGBA,),
}


class Layout(NamedTuple):
    """What a picture's header says."""

    format: str
    width: int
    height: int
    type_name: str  # Pillow's mode where that is the whole truth, or else such as "3 x uint16"
    is_deep: bool  # whether its values are anything but unsigned and of up to 8 bits
    is_animated: bool


def read_layout(data: bytes) -> Layout:
    tags = tiff.read_header(data)
    if tags and (tags.is_beyond_pillow or tags.is_premultiplied):
        name, is_deep = f"{tags.bands} x {tags.type_name}", tags.type_name != "uint8"
        return Layout("TIFF", tags.width, tags.height, name, is_deep, tags.has_more_pages)
    with pillow.worded_errors(data):
        image = pillow.open_header(data)
        name, is_deep = image.mode, image.mode[0] in "IF" or _is_rescaled(image, data)
        if (header := png.read_header(data)) and header.bits == 16:
            name, is_deep = f"{header.bands} x uint16", True
        elif name == "P" and "transparency" in image.info:
            name = "P with alpha"
        kind = "JPEG" if image.format == "MPO" else str(image.format)
        return Layout(kind, *image.size, name, is_deep, pillow.is_animated(image))


def read_pixels(data: bytes, mode: str) -> np.ndarray:
    """uint8 in a Pillow mode such as "RGB". The array may be read-only."""
    header = png.read_header(data)
    is_plain = header and header.bits == 8 and not header.is_interlaced
    if header and is_plain and header.colour_type in _PNG_TYPES.get(mode, ()):
        with contextlib.suppress(ParseError):  # Pillow puts up with more, and has the last word.
            return png.decode(data, header)[..., : len(mode)]
    return np.atleast_3d(np.asarray(pillow.open_image(data, mode)))


def read_stored(data: bytes) -> np.ndarray:
    """The values that are stored, in their own dtype, or else an error. It may be read-only."""
    header = png.read_header(data)
    if header and header.bits == 16 and header.bands > 1:
        return png.decode(data, header)
    tags = tiff.read_header(data)
    if tags and (tags.is_beyond_pillow or tags.is_premultiplied):
        return tiff.decode(data, tags)
    image = pillow.open_image(data, None)
    if _is_rescaled(image, data):
        raise ParseError(
            f"Pillow would rescale the values of this {image.format}; "
            'declare it as Feature("bytes"), and decode it yourself'
        )
    values = np.atleast_3d(np.asarray(image))
    if image.mode == "1":
        return (values.view(np.uint8) != 0).view(np.uint8)
    return values.astype(np.uint16, copy=False) if image.mode.startswith("I") else values


def _is_rescaled(image: PIL.Image.Image, data: bytes) -> bool:
    """Pillow fits other depths of PPM and JPEG 2000 to 8 bits, or to 16 for grey."""
    if image.format == "PPM" and image.mode not in ("1", "F"):
        decoder, _, _, arguments = pillow.open_header(data).tile[0]
        white = 65535 if image.mode.startswith("I") else 255
        return decoder != "raw" and isinstance(arguments, tuple) and arguments[-1] != white
    if image.format == "JPEG2000":
        sign_and_bits = data[data.index(b"\xff\x4f\xff\x51") + 42]  # Ssiz of the first component
        return sign_and_bits + 1 != (16 if image.mode.startswith("I") else 8)
    return False
