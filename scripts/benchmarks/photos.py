"""The JPEGs of the `images` workload, cut from the photographs that scikit-image ships.

Only its data folder is read, so `pip install --no-deps scikit-image` is enough.
"""

from __future__ import annotations

import importlib.util
import io
import random
from pathlib import Path

import PIL.Image

# The colour photographs inside the wheel; its other samples are grey, drawn or downloaded.
PHOTOGRAPHS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "motorcycle_right.png",
)
MIN_BYTES = 65_000


def make_jpegs(count: int, seed: int = 0) -> list[bytes]:
    """`count` different 4:2:0 JPEGs of about 500 x 375, at quality 90 or what gives 65 KB."""
    rng, photos = random.Random(seed), photographs()
    return [_encode(_cut(rng.choice(photos), rng)) for _ in range(count)]


def photographs() -> list[PIL.Image.Image]:
    spec = importlib.util.find_spec("skimage")
    if spec is None or spec.origin is None:
        raise SystemExit("the photographs come from: pip install --no-deps scikit-image")
    folder = Path(spec.origin).parent / "data"
    return [PIL.Image.open(folder / name).convert("RGB") for name in PHOTOGRAPHS]


def _cut(photograph: PIL.Image.Image, rng: random.Random) -> PIL.Image.Image:
    size = rng.randint(480, 520), rng.randint(360, 390)
    zoom = rng.uniform(0.85, 1) * min(photograph.width / size[0], photograph.height / size[1])
    width, height = zoom * size[0], zoom * size[1]
    left = rng.uniform(0, photograph.width - width)
    top = rng.uniform(0, photograph.height - height)
    box = left, top, left + width, top + height
    return photograph.resize(size, PIL.Image.Resampling.LANCZOS, box)


def _encode(picture: PIL.Image.Image) -> bytes:
    for quality in range(90, 101):
        stream = io.BytesIO()
        picture.save(stream, "JPEG", quality=quality, subsampling="4:2:0")
        if stream.tell() >= MIN_BYTES:
            return stream.getvalue()
    raise ValueError(f"a photograph is too plain to fill {MIN_BYTES} bytes")
