"""TIFFs that Pillow would cut down or misread: deep, signed, float, inverted or of many bands."""

from __future__ import annotations

import io
from typing import Any, NamedTuple

import numpy as np

from ..errors import ParseError, printable
from .limit import check_pixels, max_pixels, too_large

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WIDTH, _HEIGHT, _BITS, _PHOTOMETRIC, _ORIENTATION, _BANDS = 256, 257, 258, 262, 274, 277
_PLANAR, _TILE_WIDTH, _TILE_HEIGHT, _EXTRA_BANDS, _SAMPLE_FORMAT = 284, 322, 323, 338, 339
_SUBFILE_TYPE, _DEPTH = 254, 32997
_PREVIEW_OR_MASK = 0b101  # bits of the subfile type
_MOST_PREVIEWS = 64
_WHITE_IS_ZERO = 0
_KINDS = {2: "i", 3: "f", 5: "c", 6: "c"}  # by sample format; any other is unsigned
_NAMES = {"u": "uint", "i": "int", "f": "float", "c": "complex"}
_COLOUR_BANDS = {0: 1, 1: 1, 2: 3}  # by photometric interpretation: two of grey, and RGB
_PREMULTIPLIED, _ALPHA = 1, 2


class Header(NamedTuple):
    width: int
    height: int
    bands: int
    kind: str  # as NumPy's
    bits: int
    photometric: int
    first_extra_band: int
    is_planar: bool
    orientation: int
    has_more_pages: bool

    @property
    def type_name(self) -> str:
        return f"{_NAMES[self.kind]}{self.bits}"

    @property
    def is_grey_or_rgb(self) -> bool:
        return self.photometric in _COLOUR_BANDS

    @property
    def is_deep(self) -> bool:
        return self.bits > 8 or self.kind != "u"

    @property
    def is_inverted(self) -> bool:
        return self.photometric == _WHITE_IS_ZERO

    @property
    def has_further_bands(self) -> bool:
        """Alpha counts, since writers call a satellite's fourth band so unless told otherwise."""
        return self.bands > _COLOUR_BANDS.get(self.photometric, self.bands)

    @property
    def is_premultiplied(self) -> bool:
        return self.first_extra_band == _PREMULTIPLIED

    @property
    def shown_bands(self) -> int:
        """How many are colour or alpha. Pillow takes a fourth that says nothing for alpha, too."""
        if not self.is_grey_or_rgb:
            return self.bands
        has_alpha = self.first_extra_band in (_PREMULTIPLIED, _ALPHA)
        return min(self.bands, _COLOUR_BANDS[self.photometric] + has_alpha)

    @property
    def is_beyond_pillow(self) -> bool:
        return self.is_deep or self.shown_bands < self.bands or (self.is_planar and self.bands == 2)

    @property
    def is_changed_by_pillow(self) -> bool:
        """Whether Pillow would give other numbers than the stored ones."""
        is_spread = self.is_grey_or_rgb and self.bits in (2, 4)
        return self.is_beyond_pillow or self.is_premultiplied or self.is_inverted or is_spread


def read_header(data: bytes) -> Header | None:
    """Of the first page. None for what is no TIFF."""
    if data[:4] not in SIGNATURES:
        return None
    try:
        tags = _read_tags(data)
        tile = _first(tags, _TILE_WIDTH, 1), _first(tags, _TILE_HEIGHT, 1)
        depth = _first(tags, _DEPTH, 1)
        header = _to_header(tags, has_more_pages=depth > 1 or _has_page_from(data, tags.next))
    except Exception:  # Pillow's readers raise many types for bad data.
        raise ParseError("the TIFF's header is damaged") from None
    for width, height in (header.width, header.height), tile:
        check_pixels(width, height)
        # Four bands make a pixel, so that bands can't get round the limit.
        if width * height * header.bands * depth > 4 * max_pixels():
            raise too_large(f"{header.bands * depth} bands of {width} x {height} pixels")
    return header


def _read_tags(data: bytes, offset: int | None = None) -> Any:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    tags = ImageFileDirectory_v2(bytes(data[: 16 if b"+" in data[2:4] else 8]))
    stream = io.BytesIO(data)
    stream.seek(offset or tags.next)
    tags.load(stream)
    return tags


def _has_page_from(data: bytes, offset: int) -> bool:
    """Reduced copies, as in a GeoTIFF or a scanner's file, are no pages."""
    for _ in range(_MOST_PREVIEWS):
        if not offset:
            return False
        tags = _read_tags(data, offset)
        if not _first(tags, _SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
            break
        offset = tags.next
    return True


def _first(tags: Any, tag: int, default: int | None = None) -> int:
    return int(np.ravel(tags.get(tag, default))[0])


def _to_header(tags: Any, *, has_more_pages: bool) -> Header:
    bands, photometric = _first(tags, _BANDS, 1), _first(tags, _PHOTOMETRIC, 1)
    return Header(
        width=_first(tags, _WIDTH),
        height=_first(tags, _HEIGHT),
        bands=bands,
        kind=_KINDS.get(_first(tags, _SAMPLE_FORMAT, 1), "u"),
        bits=_first(tags, _BITS, 1),
        photometric=photometric,
        first_extra_band=_first(
            tags, _EXTRA_BANDS, _ALPHA if (photometric, bands) == (2, 4) else 0
        ),
        is_planar=_first(tags, _PLANAR, 1) == 2,
        orientation=_first(tags, _ORIENTATION, 1),
        has_more_pages=has_more_pages,
    )


def decode(data: bytes, header: Header) -> np.ndarray:
    """The first page's stored values, as height x width x bands, turned upright as in Pillow."""
    from imagecodecs import tiff_decode

    try:
        values = tiff_decode(data, 0)
        if header.is_planar:
            values = values.reshape(header.bands, header.height, header.width).transpose(1, 2, 0)
        values = values.reshape(header.height, header.width, header.bands)
    except Exception as error:  # imagecodecs raises many types for bad data.
        reason = printable(str(error))
        if header.bits % 8 and "not supported" in reason:
            reason = f"a TIFF of {header.bits} bits needs imagecodecs 2026.3.6 or later"
        raise ParseError(f"the image can't be decoded: {reason}") from error
    if values.dtype == bool:
        values = values.astype(np.uint8)
    if header.orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    down = -1 if header.orientation in (3, 4, 7, 8) else 1
    across = -1 if header.orientation in (2, 3, 6, 7) else 1
    return values[::down, ::across]
