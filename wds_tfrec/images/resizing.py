"""Cutting, resizing and mirroring in Python: for labels, and as the twin of native/resize.c."""

from __future__ import annotations

import numpy as np

from . import boxes

FILTERS = ("bilinear", "lanczos3")


def cut_out(pixels: np.ndarray, cut: tuple[int, ...], filter_name: str | None) -> np.ndarray:
    """The content of the cut's window, channels first. With no filter, by nearest neighbour."""
    left, top, right, bottom = cut[boxes.BOX]
    pixels = pixels[top:bottom, left:right]
    left, top, right, bottom = cut[boxes.WINDOW]
    height, width = bottom - top, right - left
    if pixels.shape[:2] != (height, width):
        if filter_name:
            pixels = _filtered(pixels, height, width, filter_name)
        else:
            down, across = map(_nearest, pixels.shape[:2], (height, width))
            pixels = pixels.take(down, 0).take(across, 1)
    return (pixels[:, ::-1] if cut[boxes.FLIPPED] else pixels).transpose(2, 0, 1)


def _filtered(pixels: np.ndarray, height: int, width: int, filter_name: str) -> np.ndarray:
    from PIL.Image import Resampling, fromarray

    resampling = Resampling.LANCZOS if filter_name == "lanczos3" else Resampling.BILINEAR
    image = fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return np.atleast_3d(np.asarray(image.resize((width, height), resampling)))


def _nearest(stored: int, wanted: int) -> np.ndarray:
    """The stored pixel under the centre of each wanted one."""
    return (2 * np.arange(wanted) + 1) * stored // (2 * wanted)
