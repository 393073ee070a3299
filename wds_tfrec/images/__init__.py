"""Encoded pictures to arrays: the `Image` declaration, and Pillow with our limits."""

from .compiled import active_paths
from .declaration import Image
from .pillow import open_image, sniff

__all__ = ["Image", "active_paths", "open_image", "sniff"]
