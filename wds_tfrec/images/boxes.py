"""Which part of a picture is kept. Both decoders take their boxes from here, so they agree."""

from __future__ import annotations

import math
from collections.abc import Iterator

Box = tuple[int, int, int, int]  # left, top, right, bottom, as Pillow has it

_64_BITS = 2**64 - 1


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
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left = int(next(draws) * (width - across + 1))
            top = int(next(draws) * (height - down + 1))
            return left, top, left + across, top + down
    return center_box(width, height, min(max(width / height, ratio[0]), ratio[1]), 1.0)


def center_box(width: int, height: int, aspect: float, fraction: float) -> Box:
    """The largest central box of that aspect (width / height), with its sides times `fraction`."""
    across = max(1, round(fraction * min(width, height * aspect)))
    down = max(1, round(fraction * min(height, width / aspect)))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down
