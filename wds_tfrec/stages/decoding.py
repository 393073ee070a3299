"""`decode`: webdataset's decoding, for features whose names have no file extension."""

from __future__ import annotations

import gzip
import io
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import webdataset as wds
from webdataset import autodecode

from ..errors import DataError, ParseError
from ..images import open_image, sniff
from .tally import Handler

Decoder = Callable[[str, bytes], Any]

_MAX_INFLATED_BYTES = 256 << 20
# Left out are those that unpickle (pkl, pickle, pyd, pth), and npz, which inflates without limit.
_EXTENSIONS = {"txt", "text", "transcript", "json", "jsn", "npy", "cls", "cls2"}
# These are common as plain feature names too, so they only count after a dot.
_SUFFIXES = {"index", "inx", "id", "ten", "tb", "mp", "msg", "cbor"}
_IMAGE_EXTENSIONS = {"jpg", "jpeg", "png", "webp", "ppm", "pgm", "pbm", "bmp", "tif", "tiff"}


def decode(
    *specs: str | Decoder,
    pre: list[Decoder] | None = None,
    post: list[Decoder] | None = None,
    only: str | Iterable[str] | None = None,
    partial: bool = True,
    handler: Handler = wds.reraise_exception,
) -> Any:
    """A stage for `wds.DataPipeline` that decodes as `TFRecordDataset.decode` does."""
    decoder = SampleDecoder(specs, pre, post, only, partial)

    def located(sample: dict[str, Any]) -> dict[str, Any]:
        try:
            return decoder(sample)
        except ParseError as error:
            reason = f"sample {sample.get('__key__')!r}: {error}"
            raise DataError(reason, sample.get("__url__")) from error

    return wds.map(located, handler=handler)


class SampleDecoder:
    def __init__(
        self,
        specs: Iterable[str | Decoder],
        pre: list[Decoder] | None,
        post: list[Decoder] | None,
        only: str | Iterable[str] | None,
        partial: bool,
    ) -> None:
        if not partial:
            raise ValueError("decode always lets values other than bytes pass: leave partial= out.")
        self._decoders = [
            *([_gunzip] if pre is None else pre),
            *(_ImageDecoder(spec) if isinstance(spec, str) else spec for spec in specs),
            *([_by_extension] if post is None else post),
        ]
        self._only = None if only is None else set(only.split() if isinstance(only, str) else only)

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(sample, dict):
            raise TypeError(
                f"decode needs dict samples, not {type(sample).__name__}: put it earlier"
            )
        return {
            key: value
            if key.startswith("__") or (self._only is not None and key not in self._only)
            else self._value(key, value)
            for key, value in sample.items()
        }

    def _value(self, key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._value(key, item) for item in value]
        if isinstance(value, dict):
            return {name: self._value(name, item) for name, item in value.items()}
        if not isinstance(value, bytes):
            return value
        name = f".{key}"
        try:
            for decoder in self._decoders:
                result = decoder(name, value)
                if isinstance(result, autodecode.Continue):
                    name, value = result.key, result.data
                elif result is not None:
                    return result
        except Exception as error:
            raise ParseError(
                f"can't decode feature {key!r} ({error}); decode(only=...) can leave it out"
            ) from error
        return value


def _gunzip(key: str, data: bytes) -> Any:
    if not key.endswith(".gz"):
        return None
    inflated = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MAX_INFLATED_BYTES + 1)
    if len(inflated) > _MAX_INFLATED_BYTES:
        raise ValueError(f"it inflates to more than the limit of {_MAX_INFLATED_BYTES:,} bytes")
    return autodecode.Continue(key.removesuffix(".gz"), inflated)


def _by_extension(key: str, data: bytes) -> Any:
    stem, _, extension = key.rpartition(".")
    if extension in _EXTENSIONS or (stem and extension in _SUFFIXES):
        return autodecode.decoders[extension](data)
    return None


class _ImageDecoder:
    def __init__(self, spec: str) -> None:
        if spec not in autodecode.imagespecs:
            raise ValueError(
                f"unknown image spec {spec!r}: use one of {list(autodecode.imagespecs)}"
            )
        self._container, self._element, self._mode = autodecode.imagespecs[spec]

    def __call__(self, key: str, data: bytes) -> Any:
        named = key.rpartition(".")[2].lower() in _IMAGE_EXTENSIONS
        if not (named or sniff(data)):
            return None
        image = open_image(data, self._mode.upper())
        if self._container == "pil":
            return image
        pixels = np.array(image)
        if self._element == "float":
            pixels = pixels.astype(np.float32) / 255
        if self._container == "numpy":
            return pixels
        return torch.from_numpy(pixels.transpose(2, 0, 1).copy() if pixels.ndim == 3 else pixels)
