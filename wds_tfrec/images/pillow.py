"""Pillow, with a pixel limit, a fixed list of formats and our errors."""

from __future__ import annotations

import io
import re
import sys
from typing import TYPE_CHECKING

import numpy as np

from ..errors import ParseError, printable

if TYPE_CHECKING:
    import PIL.Image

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


def check_pixels(width: int, height: int) -> None:
    import PIL.Image

    if width * height > (PIL.Image.MAX_IMAGE_PIXELS or sys.maxsize):
        raise _too_large(f"{width} x {height} pixels")


def _too_large(size: str) -> ParseError:
    import PIL.Image

    return ParseError(
        f"the image has {size}, and the limit is {PIL.Image.MAX_IMAGE_PIXELS:,}; "
        "if you trust it, raise PIL.Image.MAX_IMAGE_PIXELS"
    )


def open_image(data: bytes, mode: str | None) -> PIL.Image.Image:
    """A loaded picture in a Pillow mode, or with its stored values if `mode` is None.

    EXIF rotation is not applied. 16-bit values are scaled on their way to 8 bits.
    """
    import PIL.Image

    try:
        image = _load(data)
        if image.format in ("JPEG", "MPO") and _ends_in_filler(image, data):
            raise ParseError("the JPEG data ends before the picture does")
        return image if mode is None or mode == image.mode else _convert(image, mode)
    except ParseError:
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise _too_large("too many pixels") from None
    except PIL.UnidentifiedImageError:
        raise ParseError(
            f"not an image, or its header is damaged: {len(data)} bytes starting {data[:16]!r} "
            f"(the formats are {', '.join(_FORMATS)})"
        ) from None
    except Exception as error:  # Pillow's readers raise many types for bad data.
        reason = printable(str(error) or type(error).__name__)
        raise ParseError(f"the image can't be decoded: {reason}") from error


def _load(data: bytes) -> PIL.Image.Image:
    import PIL.Image

    with io.BytesIO(data) as stream:
        image = PIL.Image.open(stream, formats=_FORMATS)
        check_pixels(*image.size)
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


def _convert(image: PIL.Image.Image, mode: str) -> PIL.Image.Image:
    import PIL.Image

    # Pillow would clip at 255. Older releases open a 16-bit PNG as "I".
    if image.mode.startswith("I") and not mode.startswith(("I", "F")):
        levels = np.asarray(image).clip(0, 65535).astype(np.uint32)
        image = PIL.Image.fromarray(((levels + 128) // 257).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # Pillow warns about any other way out of such a palette.
    return image if mode == image.mode else image.convert(mode)
