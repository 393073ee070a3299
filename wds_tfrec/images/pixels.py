"""Encoded pictures to arrays of height x width x bands, each by the decoder that suits it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import ParseError
from . import pillow, png, tiff
from .floats import PackedFloats
from .limit import PICTURES_IN_A_SERIES, max_pixels, too_many_pixels_in_all

if TYPE_CHECKING:
    import PIL.Image

RESCALED = "levels"  # ends the type's name of a picture whose stored values can't be had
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
    is_animated: bool  # or a stack of pages
    has_further_bands: bool = False  # besides its colours, and the alpha of anything but a TIFF


def read_layout(data: bytes) -> Layout:
    if tags := tiff.read_header(data):
        name = f"{tags.bands} x {tags.type_name}" if tags.is_changed_by_pillow else _mode_of(data)
        sides, more = (tags.width, tags.height), (tags.has_more_pages, tags.has_further_bands)
        return Layout("TIFF", *sides, name, tags.is_deep, *more)
    with pillow.worded_errors(data):
        image = pillow.open_header(data)
        name, is_deep = image.mode, image.mode[0] in "IF"
        if isinstance(data, PackedFloats) or name == "F":
            name, is_deep = "1 x float32", True
        elif (header := png.read_header(data)) and header.bits == 16:
            name, is_deep = f"{header.bands} x uint16", True
        elif bits := _rescaled_bits(image, data):
            name, is_deep = f"{bits}-bit {RESCALED}", bits > 8
        elif name == "P" and "transparency" in image.info:
            name = "P with alpha"
        kind = "JPEG" if image.format == "MPO" else str(image.format)
        return Layout(kind, *image.size, name, is_deep, pillow.is_animated(image))


def is_plain(data: bytes) -> bool:
    """Whether it is a JPEG or a still PNG of up to 8 bits. That is far quicker than its layout."""
    if header := png.read_header(data):
        return header.bits <= 8 and not (png.is_animated(data) or isinstance(data, PackedFloats))
    return pillow.sniff(data) == "jpeg"


def check_series(datas: Sequence[bytes]) -> None:
    """Holds the pictures of one feature to a limit together, from their headers."""
    if len(datas) <= PICTURES_IN_A_SERIES:
        return  # the limit on each is enough
    pixels = 0
    for data in filter(pillow.may_be_picture, datas):
        with contextlib.suppress(ParseError):  # decoding will word it
            header = png.read_header(data) or read_layout(data)
            pixels += header.width * header.height
    if pixels > PICTURES_IN_A_SERIES * max_pixels():
        raise too_many_pixels_in_all(len(datas), pixels)


def read_pixels(data: bytes, mode: str) -> np.ndarray:
    """uint8 in a Pillow mode such as "RGB". The array may be read-only."""
    header = None if isinstance(data, PackedFloats) else png.read_header(data)
    suits_libpng = header and header.bits == 8 and not header.is_interlaced
    if header and suits_libpng and header.colour_type in _PNG_TYPES.get(mode, ()):
        with contextlib.suppress(ParseError):  # Pillow puts up with more, and has the last word.
            return png.decode(data, header)[..., : len(mode)]
    return np.atleast_3d(np.asarray(pillow.open_image(data, mode)))


def read_stored(data: bytes) -> np.ndarray:
    """The first frame's stored values, in their own dtype, or an error. It may be read-only."""
    header = png.read_header(data)
    if header and header.bits == 16 and header.bands > 1:
        return png.decode(data, header)
    tags = tiff.read_header(data)
    if tags and tags.is_changed_by_pillow:
        return tiff.decode(data, tags)
    image = pillow.open_image(data, None)
    if _rescaled_bits(image, data):
        raise ParseError(
            f"Pillow would rescale the values of this {image.format}; "
            'declare it as Feature("bytes"), and decode it yourself'
        )
    values = np.atleast_3d(np.asarray(image))
    if isinstance(data, PackedFloats) and image.mode == "RGBA":
        return values.view("<f4")
    if image.mode == "1":
        return (values.view(np.uint8) != 0).view(np.uint8)
    if header and header.colour_type == png.GREY and header.bits < 8:
        return values // (255 // (2**header.bits - 1))  # Pillow has spread them over 0 to 255
    return values.astype(np.uint16, copy=False) if image.mode.startswith("I") else values


def _mode_of(data: bytes) -> str:
    with pillow.worded_errors(data):
        return pillow.open_header(data).mode


def _rescaled_bits(image: PIL.Image.Image, data: bytes) -> int | None:
    """The depth of a PPM or JPEG 2000 that Pillow fits to 8 bits, or to 16 for grey."""
    given = 16 if image.mode.startswith("I") else 8
    if image.format == "PPM" and image.mode not in ("1", "F"):
        decoder, _, _, arguments = pillow.open_header(data).tile[0]
        if decoder != "raw" and isinstance(arguments, tuple) and arguments[-1] != 2**given - 1:
            return int(arguments[-1]).bit_length()
    if image.format == "JPEG2000":
        sign_and_bits = data[data.index(b"\xff\x4f\xff\x51") + 42]  # Ssiz of the first component
        if sign_and_bits + 1 != given:
            return (sign_and_bits & 0x7F) + 1
    return None
