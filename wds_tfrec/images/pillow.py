"""Pillow, with a pixel limit, a fixed list of formats and our errors."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..errors import ParseError, printable
from . import tiff
from .floats import PackedFloats
from .limit import check_pixels, too_large

if TYPE_CHECKING:
    import PIL.Image
    import PIL.ImageFile

# Not all that Pillow knows: its EPS reader, for one, hands the data to another program.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "JPEG2000")
_SIGNATURES = re.compile(
    rb"(?P<jpeg>\xff\xd8\xff[\xc0-\xff])|(?P<png>\x89PNG\r\n\x1a\n)"
    rb"|(?P<webp>RIFF....WEBPVP8)|(?P<gif>GIF8[79]a)",
    re.DOTALL,
)
_WEAK_SIGNATURES = re.compile(
    rb"BM....\0\0\0\0|II[*+]\0|MM\0[*+]|P[4-6f]\s+(#|\d+\s)|\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    re.DOTALL,
)
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")


def sniff(data: bytes) -> str | None:
    """The picture format, by signatures that other data is unlikely to start with."""
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def may_be_picture(data: bytes) -> bool:
    return bool(sniff(data) or _WEAK_SIGNATURES.match(data))


def open_image(data: bytes, mode: str | None) -> PIL.Image.Image:
    """A loaded picture in an 8-bit Pillow mode. EXIF rotation is not applied.

    Up to 16 bits are scaled on their way to 8. Other numbers have no such scale, and are refused.
    An animation gives its first frame. With no mode it is as Pillow reads it, which may be with
    fewer bits, bands or pages than it has.
    """
    if mode is None:
        with worded_errors(data):
            image = _load(data)
            if image.format in ("JPEG", "MPO") and _ends_in_filler(image, data):
                raise ParseError("the JPEG data ends before the picture does")
            return image
    if isinstance(data, PackedFloats):
        raise _has_no_scale("float32", mode)
    header = tiff.read_header(data)
    if header and header.has_more_pages:
        raise has_many_frames()
    if header and (header.kind != "u" or header.bits > 16):
        raise _has_no_scale(header.type_name, mode)
    if header and header.is_beyond_pillow and header.is_grey_or_rgb:
        image = _from_tiff(data, header)
    else:
        image = open_image(data, None)
    with worded_errors(data):
        return _convert(image, mode, header.bits if header else 16)


def open_header(data: bytes) -> PIL.ImageFile.ImageFile:
    """Decodes no pixels. Call it inside `worded_errors`."""
    import PIL.Image

    image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    check_pixels(*image.size)
    return image


def is_animated(image: PIL.Image.Image) -> bool:
    # The further pictures in a camera's JPEG are previews, and a TIFF's may be.
    return image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False)


@contextlib.contextmanager
def worded_errors(data: bytes) -> Iterator[None]:
    import PIL.Image

    try:
        yield
    except ParseError:
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise too_large("too many pixels") from None
    except PIL.UnidentifiedImageError:
        raise ParseError(
            f"not an image, or its header is damaged: {len(data)} bytes starting {data[:16]!r} "
            f"(the formats are {', '.join(_FORMATS)})"
        ) from None
    except Exception as error:  # Pillow's readers raise many types for bad data.
        reason = printable(str(error) or type(error).__name__)
        raise ParseError(f"the image can't be decoded: {reason}") from error


def _load(data: bytes) -> PIL.Image.Image:
    with open_header(data) as image:
        image.decodermaxblock = len(data)  # In one piece: quicker, and arithmetic JPEGs need it.
        image.load()
    return image


def _ends_in_filler(image: PIL.Image.Image, data: bytes) -> bool:
    """Pillow silently paints the rest mid-grey when a marker ends a JPEG's scan too early.

    A picture may really end in that grey, but then a longer scan would not change it.
    """
    corner = image.getpixel((image.width - 1, image.height - 1))
    if not {127, 128}.issuperset(corner if isinstance(corner, tuple) else [corner]):
        return False
    end = _END_OF_SCAN.search(data, data.rfind(b"\xff\xda") + 2)
    if end is None:
        return False
    longer = data[: end.start()] + b"\x55" * 256 + data[end.start() :]
    return _load(longer).tobytes() != image.tobytes()


def has_many_frames() -> ParseError:
    return ParseError(
        "the image has several frames or pages, and all but the first would be lost; "
        'declare it as Feature("bytes"), and read them with Pillow or tifffile'
    )


def _has_no_scale(type_name: str, mode: str) -> ParseError:
    return ParseError(
        f"the image holds {type_name} values, which mode {mode!r} would clip; "
        'declare it as Image(mode="stored")'
    )


def _from_tiff(data: bytes, header: tiff.Header) -> PIL.Image.Image:
    import PIL.Image

    if header.shown_bands < min(header.bands, 3):
        raise ParseError(
            f"the TIFF has {header.bands} bands, and does not say which are colours; "
            'declare it as Image(mode="stored")'
        )
    pixels = _to_8_bits(tiff.decode(data, header)[..., : header.shown_bands], header.bits)
    if header.is_inverted:
        pixels[..., 0] = 255 - pixels[..., 0]
    return PIL.Image.fromarray(pixels[..., 0] if header.shown_bands == 1 else pixels)


def _to_8_bits(levels: np.ndarray, bits: int) -> np.ndarray:
    white = 2**bits - 1
    return ((levels.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)


def _convert(image: PIL.Image.Image, mode: str, bits: int) -> PIL.Image.Image:
    import PIL.Image

    if image.mode == "F":
        raise _has_no_scale("float32", mode)
    # Pillow would clip at 255. Older releases open a 16-bit PNG as "I".
    if image.mode.startswith("I"):
        image = PIL.Image.fromarray(_to_8_bits(np.asarray(image), bits))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # Pillow warns about any other way out of such a palette.
    return image if mode == image.mode else image.convert(mode)
