"""`Image`: a feature that is decoded, cropped, resized and flipped while it is parsed."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..errors import ParseError
from . import compiled
from .boxes import Box, center_box, random_box, uniform_draws
from .pillow import check_pixels, open_image

_CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4, "mask": 1, "mask16": 1, "maskRGB": 3}
_SCALE = (0.08, 1.0)
_RATIO = (3 / 4, 4 / 3)
_MAX_SIDE = 16384


@dataclass(frozen=True)
class Image:
    """An encoded picture, given as a uint8 array of channels x height x width.

    Args:
        size: The side, or (height, width), of the result. None keeps the stored size.
        crop: None resizes the whole picture; "center" keeps its middle, undistorted; "random"
            draws a box as torchvision's RandomResizedCrop does.
        flip: Mirror left and right for half of the records.
        mode: "RGB", "L" or "RGBA" for pictures. The mask modes keep the stored labels and resize
            by nearest neighbour: "mask" (grey levels or palette indices), "mask16" (the same up
            to 16 bits, as int32) and "maskRGB" (colours).
        scale: For "random", the range of the box's share of the area.
        ratio: For "random", the range of the box's width / height.
        crop_fraction: For "center", the share of each side to keep: 0.875 is 224 of 256.
        return_box: Also give `name + "/box"` (left, top, right, bottom in stored pixels),
            `name + "/size"` (the stored height and width) and `name + "/flipped"`.

    Pictures of one record that have the same stored size and options get the same box and flip.
    """

    size: int | tuple[int, int] | None = None
    _: KW_ONLY
    crop: str | None = None
    flip: bool = False
    mode: str = "RGB"
    scale: tuple[float, float] = _SCALE
    ratio: tuple[float, float] = _RATIO
    crop_fraction: float = 1.0
    return_box: bool = False

    def __post_init__(self) -> None:
        if self.size is not None and not all(
            isinstance(side, Integral) and not isinstance(side, bool) and 0 < int(side) <= _MAX_SIDE
            for side in self._sides()
        ):
            raise ValueError(
                f"size must be a side or (height, width), from 1 to {_MAX_SIDE}, not {self.size!r}"
            )
        if self.crop not in (None, "center", "random"):
            raise ValueError(f'crop must be None, "center" or "random", not {self.crop!r}')
        if self.crop and self.size is None:
            raise ValueError(f"crop={self.crop!r} needs a size, as in Image(224, crop=...)")
        if self.flip not in (False, True):
            raise ValueError(f"flip must be True or False, not {self.flip!r}")
        if self.mode not in _CHANNELS:
            raise ValueError(f"mode must be one of {', '.join(_CHANNELS)}, not {self.mode!r}")
        _check_range("scale", self.scale)
        _check_range("ratio", self.ratio)
        if not (isinstance(self.crop_fraction, Real) and 0.0 < float(self.crop_fraction) <= 1.0):
            raise ValueError(f"crop_fraction must be in (0, 1], not {self.crop_fraction!r}")
        if self.crop != "random" and (*self.scale, *self.ratio) != (*_SCALE, *_RATIO):
            raise ValueError('scale and ratio need crop="random"')
        if self.crop != "center" and self.crop_fraction != 1:
            raise ValueError('crop_fraction needs crop="center"')

    @property
    def random(self) -> bool:
        """Whether the result depends on the seed."""
        return self.crop == "random" or bool(self.flip)

    def sample(self, name: str, data: bytes, seed: int) -> dict[str, Any]:
        """One picture under `name`, and with `return_box` where it was cut from."""
        columns = self.columns(name, [data], np.array([seed], np.uint64))
        return {key: column[0] for key, column in columns.items()}

    def columns(self, name: str, datas: list[bytes], seeds: np.ndarray | None) -> dict[str, Any]:
        """`sample` for a batch: stacked where there is a size, otherwise a list."""
        pictures: Any = [None] * len(datas)
        if self.size is not None:
            pictures = np.empty((len(datas), _CHANNELS[self.mode], *self._sides()), self._dtype())
        decoder = compiled.jpeg if self.size is not None and self.mode in ("RGB", "L") else None
        row_seeds = [0] * len(datas) if seeds is None else seeds.tolist()
        cuts, jobs, job_rows = [], [], []
        try:
            for row, (data, seed) in enumerate(zip(datas, row_seeds, strict=True)):
                if decoder and (stored := decoder.measure(data)):
                    check_pixels(*stored)
                    box, flipped = self._draw(stored, seed)
                    jobs.append((data, pictures[row], box, flipped))
                    job_rows.append(row)
                else:
                    image = open_image(data, self._pillow_mode())
                    stored = image.size
                    box, flipped = self._draw(stored, seed)
                    pictures[row] = self._cut_with_pillow(image, box, flipped)
                cuts.append((*box, stored[1], stored[0], flipped))
            if decoder and (failure := decoder.decode(jobs)):
                row = job_rows[failure[0]]
                raise ParseError(f"the image can't be decoded: {failure[1]}")
        except ParseError as error:
            raise ParseError(f"feature {name!r}: {error}", row) from None
        if not self.return_box:
            return {name: pictures}
        table = np.array(cuts, np.int64).reshape(-1, 7)
        return {
            name: pictures,
            f"{name}/box": table[:, :4].copy(),
            f"{name}/size": table[:, 4:6].copy(),
            f"{name}/flipped": table[:, 6].astype(bool),
        }

    def _sides(self) -> tuple[Any, Any]:
        if isinstance(self.size, tuple | list) and len(self.size) == 2:
            return self.size[0], self.size[1]
        return self.size, self.size

    def _dtype(self) -> type:
        return np.int32 if self.mode == "mask16" else np.uint8

    def _pillow_mode(self) -> str | None:
        return None if self.mode in ("mask", "mask16") else self.mode.removeprefix("mask")

    def _draw(self, stored: tuple[int, int], seed: int) -> tuple[Box, bool]:
        width, height = stored
        draws = uniform_draws(seed)
        # The flip is drawn first and always, so that it and the box don't depend on each other.
        flipped = next(draws) < 0.5 and bool(self.flip)
        if self.crop == "random":
            return random_box(width, height, self.scale, self.ratio, draws), flipped
        if self.crop == "center":
            down, across = self._sides()
            return center_box(width, height, across / down, self.crop_fraction), flipped
        return (0, 0, width, height), flipped

    def _cut_with_pillow(self, image: Any, box: Box, flipped: bool) -> np.ndarray:
        from PIL.Image import Resampling

        if self.mode.startswith("mask"):
            pixels = self._labels(image)[box[1] : box[3], box[0] : box[2]]
            if self.size is not None:
                down, across = map(_nearest, pixels.shape[:2], self._sides())
                pixels = pixels.take(down, 0).take(across, 1)
        else:
            if self.size is not None:
                image = image.crop(box) if self.crop else image
                image = image.resize(self._sides()[::-1], Resampling.BILINEAR)
            pixels = np.atleast_3d(image)
        pixels = pixels[:, ::-1] if flipped else pixels
        return pixels.transpose(2, 0, 1).astype(self._dtype(), order="C")

    def _labels(self, image: Any) -> np.ndarray:
        labels = np.atleast_3d(image)
        if labels.shape[2] != _CHANNELS[self.mode] or labels.dtype.kind == "f":
            raise ParseError(
                f"mode={self.mode!r} needs one channel of integers, but the image is stored as "
                f'{image.mode}; for labels that are colours, use mode="maskRGB"'
            )
        if self.mode == "mask" and labels.itemsize > 1 and (labels >> 8).any():
            raise ParseError('the labels don\'t fit 8 bits; use mode="mask16"')
        return labels


def _nearest(stored: int, wanted: int) -> np.ndarray:
    """The stored pixel under the centre of each wanted one."""
    return (2 * np.arange(wanted) + 1) * stored // (2 * wanted)


def _check_range(option: str, value: Any) -> None:
    try:
        low, high = value
        valid = 0 < low <= high < math.inf
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(f"{option} must be (low, high) with 0 < low <= high, not {value!r}")
