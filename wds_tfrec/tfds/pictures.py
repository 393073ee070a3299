"""Images as TFDS gives them: height x width x channels, of uint8, uint16 or float32."""

from __future__ import annotations

import io

import numpy as np

from ..errors import ParseError
from ..images import open_image, sniff
from ..images.pillow import check_pixels

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_PNG_DEPTH, _PNG_COLOR_TYPE = 24, 25
_PNG_CHANNELS = {0: 1, 4: 2, 2: 3, 6: 4}


def decode_picture(data: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    if dtype == "float32":  # each number's four bytes are one RGBA pixel
        return np.array(open_image(data, "RGBA")).view(np.float32)
    kind, channels = sniff(data), shape[-1]
    if kind == "png" and data[_PNG_DEPTH : _PNG_DEPTH + 1] == b"\x10":
        pixels = _with_channels(_deep_png(data), channels)
        return pixels if dtype == "uint16" else (pixels >> 8).astype(np.uint8)
    if kind == "gif" and len(shape) == 4:
        pixels = _frames(data)
    else:
        pixels = np.atleast_3d(np.array(open_image(data, _MODES.get(channels) or _own_mode(data))))
    return (
        pixels if dtype == "uint8" else pixels.astype(np.uint16) * (257 if kind == "png" else 256)
    )


def _own_mode(data: bytes) -> str:
    image = open_image(data, None)
    if image.mode in _MODES.values():
        return image.mode
    return "L" if image.mode == "1" else "RGBA" if "transparency" in image.info else "RGB"


def _deep_png(data: bytes) -> np.ndarray:
    """Pillow keeps only the high bytes of 16-bit colour, so a second pass fetches the low ones."""
    import PIL.Image

    high = np.atleast_3d(np.array(open_image(data, None))).astype(np.uint16)
    channels = _PNG_CHANNELS[data[_PNG_COLOR_TYPE]]
    if channels == 1:
        return high
    image = PIL.Image.open(io.BytesIO(data), formats=["PNG"])
    layout = {2: "RGBA", 3: "RGB;16L", 4: "RGBA;16L"}[channels]
    image.tile = [(*image.tile[0][:3], layout)]  # type: ignore[list-item]
    if channels == 2:  # all four bytes of a pixel fit in one pass
        return np.array(image).view(">u2").astype(np.uint16)
    return high << 8 | np.array(image)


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
    import PIL.Image
    import PIL.ImageSequence

    open_image(data, None)  # words the errors of the header
    frames: list[np.ndarray] = []
    try:
        for frame in PIL.ImageSequence.Iterator(PIL.Image.open(io.BytesIO(data), formats=["GIF"])):
            check_pixels(frame.width, frame.height * (len(frames) + 1))
            frames.append(np.array(frame.convert("RGB")))
    except Exception as error:  # Pillow's readers raise many types for bad data.
        raise ParseError(f"frame {len(frames)} can't be decoded: {error}") from error
    return np.stack(frames)
