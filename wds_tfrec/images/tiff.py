"""TIFFs that Pillow would cut down or misread: deep, signed, float, or of further bands."""

from __future__ import annotations

import io
import warnings
from typing import Any, NamedTuple

import numpy as np

from ..errors import ParseError, printable
from .limit import check_pixels, max_pixels, too_large

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
FIRST_FRAME_ONLY = (
    "an image has several frames or pages, and only the first is decoded; "
    'declare it as Feature("bytes") to read them all yourself'
)

_WIDTH, _HEIGHT, _BITS, _PHOTOMETRIC, _ORIENTATION, _BANDS = 256, 257, 258, 262, 274, 277
_PLANAR, _TILE_WIDTH, _TILE_HEIGHT, _EXTRA_BANDS, _SAMPLE_FORMAT = 284, 322, 323, 338, 339
_DEPTH = 32997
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
        is_deep = self.bits >= 16 or self.kind != "u"
        return is_deep or self.shown_bands < self.bands or (self.is_planar and self.bands == 2)


def read_header(data: bytes) -> Header | None:
    """Of the first page. None for what is no TIFF."""
    if data[:4] not in SIGNATURES:
        return None
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    try:
        tags = ImageFileDirectory_v2(bytes(data[: 16 if b"+" in data[2:4] else 8]))
        stream = io.BytesIO(data)
        stream.seek(tags.next)
        tags.load(stream)
        header = _to_header(tags)
        tile = _first(tags, _TILE_WIDTH, 1), _first(tags, _TILE_HEIGHT, 1)
        depth = _first(tags, _DEPTH, 1)
    except Exception:  # Pillow's readers raise many types for bad data.
        raise ParseError("the TIFF's header is damaged") from None
    for width, height in (header.width, header.height), tile:
        check_pixels(width, height)
        # Four bands make a pixel, so that bands can't get round the limit.
        if width * height * header.bands * depth > 4 * max_pixels():
            raise too_large(f"{header.bands * depth} bands of {width} x {height} pixels")
    return header


def _first(tags: Any, tag: int, default: int | None = None) -> int:
    return int(np.ravel(tags.get(tag, default))[0])


def _to_header(tags: Any) -> Header:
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
        has_more_pages=bool(tags.next),
    )


def decode(data: bytes, header: Header) -> np.ndarray:
    """The stored values by libtiff, as height x width x bands, turned upright as Pillow would."""
    from imagecodecs import tiff_decode

    if header.has_more_pages:
        warnings.warn(FIRST_FRAME_ONLY, stacklevel=1)
    try:
        values = tiff_decode(data, 0)
        if header.is_planar:
            values = values.reshape(header.bands, header.height, header.width).transpose(1, 2, 0)
        values = values.reshape(header.height, header.width, header.bands)
    except Exception as error:  # imagecodecs raises many types for bad data.
        raise ParseError(f"the image can't be decoded: {printable(str(error))}") from error
    if header.orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    down = -1 if header.orientation in (3, 4, 7, 8) else 1
    across = -1 if header.orientation in (2, 3, 6, 7) else 1
    return values[::down, ::across]
