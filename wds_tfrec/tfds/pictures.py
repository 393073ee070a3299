"""Images as TFDS gives them: height x width x channels, of uint8, uint16 or float32."""

from __future__ import annotations

import numpy as np

from ..errors import ParseError
from ..images import PackedFloats, png, read_layout, read_pixels, sniff
from ..images.limit import check_pixels
from ..images.modes import read_in_mode
from ..images.pillow import open_header, worded_errors

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def decode_picture(data: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """A new, writable array."""
    kind, channels = sniff(data), shape[-1]
    if dtype == "float32":
        return _floats(data)
    if _is_deep(data, kind):
        return _from_16_bits(read_in_mode(data, "stored"), dtype, channels)
    if kind == "gif" and len(shape) == 4:
        pixels = _frames(data)
    else:
        pixels = np.array(read_pixels(data, _MODES.get(channels) or _own_mode(data)), order="C")
    return (
        pixels if dtype == "uint8" else pixels.astype(np.uint16) * (257 if kind == "png" else 256)
    )


def _floats(data: bytes) -> np.ndarray:
    values = read_in_mode(PackedFloats(data), "stored")
    if values.dtype != np.float32:
        raise _misdescribed(values, "float32")
    return np.array(values, order="C")


def _is_deep(data: bytes, kind: str | None) -> bool:
    if header := png.read_header(data):
        return header.bits == 16
    return kind is None and read_layout(data).is_deep


def _from_16_bits(values: np.ndarray, dtype: str, channels: int) -> np.ndarray:
    if (values.dtype, dtype) != (np.uint16, "uint16") or values.shape[2] > 4:
        raise _misdescribed(values, dtype)
    return np.array(_with_channels(values, channels), order="C")


def _misdescribed(values: np.ndarray, dtype: str) -> ParseError:
    return ParseError(
        f"the image is stored as {values.shape[2]} x {values.dtype}, but features.json describes "
        f"it as {dtype}; leave it out with only=, or pass decode_images=False and decode it with "
        'Image(mode="stored"), or with Image(mode="RGB") if it is only a picture to look at'
    )


def _own_mode(data: bytes) -> str:
    with worded_errors(data):
        image = open_header(data)
    if image.mode in _MODES.values():
        return image.mode
    return "L" if image.mode == "1" else "RGBA" if "transparency" in image.info else "RGB"


def _with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    stored = pixels.shape[-1]
    if channels in (stored, -1, 0):
        return pixels
    color = pixels[..., : 3 if stored > 2 else 1]
    if channels > 2:
        color = np.broadcast_to(color, (*pixels.shape[:2], 3))
    elif stored > 2:
        color = (color @ [[0.299], [0.587], [0.114]]).round().astype(np.uint16)
    alpha = np.full_like(pixels[..., :1], 65535) if stored % 2 else pixels[..., -1:]
    return np.concatenate([color] if channels % 2 else [color, alpha], axis=-1)


def _frames(data: bytes) -> np.ndarray:
    import PIL.ImageSequence

    frames: list[np.ndarray] = []
    with worded_errors(data):
        for frame in PIL.ImageSequence.Iterator(open_header(data)):
            check_pixels(frame.width, frame.height * (len(frames) + 1))
            frames.append(np.array(frame.convert("RGB")))
    return np.stack(frames)
