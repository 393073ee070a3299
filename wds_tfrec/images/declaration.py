"""`Image`: a feature that is decoded, cropped, resized and flipped while it is parsed."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..errors import ParseError
from ..forking import cached_property
from . import boxes, compiled
from .limit import max_pixels
from .modes import CHANNELS, FILTERED, read_in_mode
from .resizing import FILTERS, cut_out

_SCALE = (0.08, 1.0)
_RATIO = (3 / 4, 4 / 3)
_MAX_SIDE = 16384
_SEED_STEP = 0xD1342543DE82EF95  # odd, so that no two seeds give the same draws


@dataclass(frozen=True)
class Image:
    """An encoded picture, given as a tensor of channels x height x width.

    Args:
        size: The side, or (height, width), of the result. None keeps the stored size.
        crop: None resizes the whole picture; "center" keeps its middle, undistorted; "random"
            draws a box as torchvision's RandomResizedCrop does; "letterbox" keeps all of it,
            undistorted, and pads.
        flip: Mirror left and right for half of the records.
        mode: None gives RGB as uint8, and refuses a picture with more bits, bands or frames.
            "RGB", "L" and "RGBA" convert those too. The others keep the stored values and
            resize by nearest neighbour: "mask" (grey levels or palette indices), "mask16" (wider
            integers, as int32), "maskRGB" (colours) and "stored" (any bands, in their own dtype).
        scale: For "random", the range of the box's share of the area.
        ratio: For "random", the range of the box's width / height.
        crop_fraction: For "center", the share of each side to keep: 0.875 is 224 of 256.
        return_box: Also give `name + "/box"` (left, top, right, bottom in stored pixels),
            `name + "/size"` (the stored height and width) and `name + "/flipped"`; for
            "letterbox" also `name + "/window"` (where the picture lies in the result).
        fill: For "letterbox", the value of the padding, from 0 to 255.
        filter: "bilinear" or "lanczos3", both antialiased.
        missing: For a picture that is absent or `b""`: "error", or "zeros", which also gives
            `name + "/present"`.
        seed: The pictures of a sample share their draws, wherever in the chain each is decoded,
            so equal options give them the same box and flip. Another seed gives other draws.
    """

    size: int | tuple[int, int] | None = None
    _: KW_ONLY
    crop: str | None = None
    flip: bool = False
    mode: str | None = None
    scale: tuple[float, float] = _SCALE
    ratio: tuple[float, float] = _RATIO
    crop_fraction: float = 1.0
    return_box: bool = False
    fill: int = 0
    filter: str = "bilinear"
    missing: str = "error"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.size is not None and not all(
            isinstance(side, Integral) and not isinstance(side, bool) and 0 < int(side) <= _MAX_SIDE
            for side in self._sides()
        ):
            raise ValueError(
                f"size must be a side or (height, width), from 1 to {_MAX_SIDE}, not {self.size!r}"
            )
        _check_choice("crop", self.crop, boxes.CROPS)
        _check_choice("mode", self.mode, (None, *CHANNELS))
        _check_choice("filter", self.filter, FILTERS)
        _check_choice("missing", self.missing, ("error", "zeros"))
        if self.crop and self.size is None:
            raise ValueError(f"crop={self.crop!r} needs a size, as in Image(224, crop=...)")
        if self.flip not in (False, True):
            raise ValueError(f"flip must be True or False, not {self.flip!r}")
        if not isinstance(self.seed, Integral):
            raise ValueError(f"seed must be an integer, not {self.seed!r}")
        _check_range("scale", self.scale)
        _check_range("ratio", self.ratio)
        if not (isinstance(self.crop_fraction, Real) and 0.0 < float(self.crop_fraction) <= 1.0):
            raise ValueError(f"crop_fraction must be in (0, 1], not {self.crop_fraction!r}")
        if self.crop != "random" and (*self.scale, *self.ratio) != (*_SCALE, *_RATIO):
            raise ValueError('scale and ratio need crop="random"')
        if self.crop != "center" and self.crop_fraction != 1:
            raise ValueError('crop_fraction needs crop="center"')
        if not (isinstance(self.fill, Integral) and 0 <= int(self.fill) <= 255):
            raise ValueError(f"fill must be an integer from 0 to 255, not {self.fill!r}")
        if self.crop != "letterbox" and self.fill:
            raise ValueError('fill needs crop="letterbox"')
        if self.filter != "bilinear" and (self.size is None or self._mode not in FILTERED):
            raise ValueError(f"filter needs a size, and a mode among {', '.join(FILTERED)}")
        if self.missing == "zeros" and (self.size is None or self.mode == "stored"):
            raise ValueError(
                'missing="zeros" needs a size, and a mode other than "stored", '
                "so that the zeros have a shape and a dtype"
            )

    @property
    def random(self) -> bool:
        """Whether the result depends on the seed."""
        return self.crop == "random" or bool(self.flip)

    def sample(self, name: str, data: bytes, seed: int) -> dict[str, Any]:
        """One picture under `name`, and with `return_box` where it was cut from."""
        columns = self.columns(name, [data], np.array([seed], np.uint64))
        return {key: column[0] for key, column in columns.items()}

    def columns(self, name: str, datas: list[bytes], seeds: np.ndarray | None) -> dict[str, Any]:
        """`sample` for a batch: stacked where there is a size, otherwise a list.

        Several threads may call it at once. Equal seeds give the same box and flip.
        """
        if seeds is None:
            seeds = np.zeros(len(datas), np.uint64)
        seeds = np.asarray(seeds, np.uint64) ^ np.uint64(int(self.seed) * _SEED_STEP % 2**64)
        cuts = np.zeros((len(datas), boxes.CUT_LENGTH), np.int64)
        try:
            if compiled.jpeg and self.size is not None and self._mode in ("RGB", "L"):
                pictures = self._decode_compiled(list(datas), seeds, cuts)
            else:
                pictures = self._decode_in_python(datas, seeds, cuts)
        except ParseError as error:
            raise ParseError(f"feature {name!r}: {error}", error.row) from None
        columns = {name: pictures}
        if self.return_box:
            columns[f"{name}/box"] = cuts[:, boxes.BOX].copy()
            columns[f"{name}/size"] = cuts[:, boxes.SIZE].copy()
            columns[f"{name}/flipped"] = cuts[:, boxes.FLIPPED] != 0
            if self.crop == "letterbox":
                columns[f"{name}/window"] = cuts[:, boxes.WINDOW].copy()
        if self.missing == "zeros":
            columns[f"{name}/present"] = cuts[:, boxes.SIZE].any(axis=1)
        return columns

    @property
    def _mode(self) -> str:
        return self.mode or "RGB"

    def _sides(self) -> tuple[Any, Any]:
        if isinstance(self.size, tuple | list) and len(self.size) == 2:
            return self.size[0], self.size[1]
        return self.size, self.size

    @cached_property
    def _framing(self) -> boxes.Framing:
        height, width = (int(side or 0) for side in self._sides())
        numbers = map(float, (*self.scale, *self.ratio, self.crop_fraction))
        return boxes.Framing(boxes.CROPS.index(self.crop), bool(self.flip), height, width, *numbers)

    def _new_batch(self, count: int, channels: int, dtype: Any) -> np.ndarray:
        pictures = np.empty((count, channels, *self._sides()), dtype)
        if self.crop == "letterbox":
            pictures[:] = np.array(self.fill).astype(dtype)
        return pictures

    def _read(self, data: bytes, row: int) -> np.ndarray | None:
        """None for a picture that may be missing, and is."""
        if len(data) == 0:
            if self.missing == "zeros":
                return None
            raise ParseError('the image is empty; Image(missing="zeros") allows that', row)
        try:
            return read_in_mode(data, self.mode)
        except ParseError as error:
            raise ParseError(str(error), row) from None

    def _decode_compiled(self, datas: list[bytes], seeds: np.ndarray, cuts: np.ndarray) -> Any:
        """One call does all the JPEGs. Each other picture is read here, and sent to be resized."""
        assert compiled.jpeg
        decode, channels = compiled.jpeg.decode, CHANNELS[self._mode]
        pictures = self._new_batch(len(datas), channels, np.uint8)
        options = self._framing, channels, self.filter == "lanczos3", max_pixels()
        for row, reason in decode(datas, seeds, pictures, cuts, *options):
            if reason is None:
                pixels = self._read(datas[row], row)
                if pixels is None:
                    pictures[row] = 0
                elif undone := decode(
                    [pixels], seeds[row : row + 1], pictures[row], cuts[row], *options
                ):
                    reason = undone[0][1]
            if reason is not None:
                raise ParseError(f"the image can't be decoded: {reason}", row)
        return pictures

    def _decode_in_python(self, datas: list[bytes], seeds: np.ndarray, cuts: np.ndarray) -> Any:
        pictures: Any = [None] * len(datas)
        if self.size is not None:
            dtype = np.int32 if self.mode == "mask16" else np.uint8
            pictures = self._new_batch(len(datas), CHANNELS[self._mode], dtype)
        for row, (data, seed) in enumerate(zip(datas, seeds.tolist(), strict=True)):
            pixels = self._read(data, row)
            if pixels is None:
                pictures[row] = 0
                continue
            height, width, _ = pixels.shape
            cuts[row] = cut = boxes.choose_cut(self._framing, width, height, seed)
            part = cut_out(pixels, cut, self.filter if self._mode in FILTERED else None)
            if self.size is None:
                pictures[row] = part.copy(order="C")
                continue
            if self.mode == "stored":
                if row == 0:
                    pictures = self._new_batch(len(datas), len(part), part.dtype)
                _check_alike(part, pictures[0], row)
            left, top, right, bottom = cut[boxes.WINDOW]
            pictures[row, :, top:bottom, left:right] = part
        return pictures


def seeds_drawn_by(images: Iterable[Image]) -> frozenset[int]:
    return frozenset(int(image.seed) for image in images if image.random)


def _check_alike(picture: np.ndarray, first: np.ndarray, row: int) -> None:
    if (len(picture), picture.dtype) != (len(first), first.dtype):
        raise ParseError(
            f"the image is {len(picture)} x {picture.dtype}, and can't share a batch with one of "
            f"{len(first)} x {first.dtype}; leave out the size, or choose another mode",
            row,
        )


def _check_choice(option: str, value: Any, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _check_range(option: str, value: Any) -> None:
    try:
        low, high = value
        valid = 0 < low <= high < math.inf
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(f"{option} must be (low, high) with 0 < low <= high, not {value!r}")
