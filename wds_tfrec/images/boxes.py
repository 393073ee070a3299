"""Which part of a picture is kept. native/cut.c is its twin, and must give the same numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

Box = tuple[int, int, int, int]  # left, top, right, bottom, as Pillow has it

CROPS = (None, "center", "random", "letterbox")
WHOLE, CENTER, RANDOM, LETTERBOX = range(4)

# A cut is a row of integers: the box in the stored picture, the stored height and width, whether
# it is mirrored, and the window of the result that the box fills.
BOX, SIZE, FLIPPED, WINDOW, CUT_LENGTH = slice(0, 4), slice(4, 6), 6, slice(7, 11), 11

# Whether a box fits is decided before it is rounded, so that a mask of half the size takes the same
# attempt as its picture. Below this side, that would stray from torchvision's distribution.
_SMALL_SIDE = 64
_64_BITS = 2**64 - 1


class Framing(NamedTuple):
    """The options of an `Image` that choose a cut."""

    crop: int  # a place in CROPS
    flip: bool
    height: int  # of the result; 0 keeps the stored size
    width: int
    least_scale: float
    most_scale: float
    least_ratio: float
    most_ratio: float
    fraction: float


def choose_cut(framing: Framing, width: int, height: int, seed: int) -> tuple[int, ...]:
    draws = uniform_draws(seed)
    # The flip is drawn first and always, so that it and the box don't depend on each other.
    flipped = next(draws) < 0.5 and framing.flip
    box = 0, 0, width, height
    window = 0, 0, framing.width or width, framing.height or height
    if framing.crop == RANDOM:
        scale = framing.least_scale, framing.most_scale
        box = random_box(width, height, scale, (framing.least_ratio, framing.most_ratio), draws)
    elif framing.crop == CENTER:
        box = center_box(width, height, framing.width / framing.height, framing.fraction)
    elif framing.crop == LETTERBOX:
        across = min(max(1, width * framing.height // height), framing.width)
        down = min(max(1, height * framing.width // width), framing.height)
        window = _centred(across, down, framing.width, framing.height)
    return (*box, height, width, flipped, *window)


def uniform_draws(seed: int) -> Iterator[float]:
    """SplitMix64 in [0, 1). Seeding a library's generator would hold the GIL for much longer."""
    while True:
        seed = (seed + 0x9E3779B97F4A7C15) & _64_BITS
        mixed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9 & _64_BITS
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB & _64_BITS
        yield (mixed >> 11) * 2.0**-53


def random_box(
    width: int,
    height: int,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    draws: Iterator[float],
) -> Box:
    """A box distributed as those of torchvision's RandomResizedCrop."""
    for _ in range(10):
        area = width * height * (scale[0] + (scale[1] - scale[0]) * next(draws))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** next(draws)
        wide, high = math.sqrt(area * aspect), math.sqrt(area / aspect)
        across, down = round(wide), round(high)
        fits = min(width, height) < _SMALL_SIDE or (wide <= width and high <= height)
        if fits and 0 < across <= width and 0 < down <= height:
            left = int(next(draws) * (width - across + 1))
            top = int(next(draws) * (height - down + 1))
            return left, top, left + across, top + down
    return center_box(width, height, min(max(width / height, ratio[0]), ratio[1]), 1.0)


def center_box(width: int, height: int, aspect: float, fraction: float) -> Box:
    """The largest central box of that aspect (width / height), with its sides times `fraction`."""
    across = max(1, round(fraction * min(width, height * aspect)))
    down = max(1, round(fraction * min(height, width / aspect)))
    return _centred(across, down, width, height)


def _centred(across: int, down: int, width: int, height: int) -> Box:
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down
