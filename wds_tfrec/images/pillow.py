"""Pillow, with a pixel limit, a fixed list of formats and our errors."""

from __future__ import annotations

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..errors import ParseError, printable
from . import tiff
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
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")


def sniff(data: bytes) -> str | None:
    """The picture format, by signatures that other data is unlikely to start with."""
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def open_image(data: bytes, mode: str | None) -> PIL.Image.Image:
    """A loaded picture in an 8-bit Pillow mode. EXIF rotation is not applied.

    Up to 16 bits are scaled on their way to 8. Other numbers have no such scale, and are refused.
    With no mode it is as Pillow reads it, which may be with fewer bits or bands than it has.
    """
    if mode is None:
        with worded_errors(data):
            image = _load(data)
            if image.format in ("JPEG", "MPO") and _ends_in_filler(image, data):
                raise ParseError("the JPEG data ends before the picture does")
            return image
    header = tiff.read_header(data)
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
    # The further pictures in a camera's JPEG are previews.
    return image.format != "MPO" and getattr(image, "is_animated", False)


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
        if is_animated(image):
            warnings.warn(tiff.FIRST_FRAME_ONLY, stacklevel=1)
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


def _has_no_scale(type_name: str, mode: str) -> ParseError:
    return ParseError(
        f"the image holds {type_name} values, which mode {mode!r} would clip; "
        'declare it as Image(mode="stored")'
    )


def _from_tiff(data: bytes, header: tiff.Header) -> PIL.Image.Image:
    import PIL.Image

    if header.shown_bands < header.bands:
        warnings.warn(
            f"a TIFF has {header.bands} bands, and only the first {header.shown_bands} are used; "
            'declare it as Image(mode="stored") to get them all',
            stacklevel=1,
        )
    pixels = _to_8_bits(tiff.decode(data, header)[..., : header.shown_bands], header.bits)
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
