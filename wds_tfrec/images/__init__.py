"""Encoded pictures to arrays: the `Image` declaration, and the decoders with our limits."""

from .compiled import active_paths
from .declaration import Image, seeds_drawn_by
from .floats import PackedFloats, as_packed_floats
from .pillow import may_be_picture, open_image, sniff
from .pixels import check_series, read_layout, read_pixels, read_stored

__all__ = [
    "Image",
    "PackedFloats",
    "active_paths",
    "as_packed_floats",
    "check_series",
    "may_be_picture",
    "open_image",
    "read_layout",
    "read_pixels",
    "read_stored",
    "seeds_drawn_by",
    "sniff",
]
