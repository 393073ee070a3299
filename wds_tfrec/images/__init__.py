"""Encoded pictures to arrays: the `Image` declaration, and the decoders with our limits."""

from .compiled import active_paths
from .declaration import Image, seeds_drawn_by
from .pillow import open_image, sniff
from .pixels import read_layout, read_pixels, read_stored

__all__ = [
    "Image",
    "active_paths",
    "open_image",
    "read_layout",
    "read_pixels",
    "read_stored",
    "seeds_drawn_by",
    "sniff",
]
