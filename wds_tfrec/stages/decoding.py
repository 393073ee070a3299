"""`decode`: webdataset's decoding, for features whose names have no file extension."""

from __future__ import annotations

import copy
import gzip
import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
import webdataset as wds
from webdataset import autodecode

from ..errors import DataError, ParseError
from ..features import paths
from ..features.encodings import Allowance
from ..images import Image, check_series, open_image, seeds_drawn_by, sniff
from .pictures import decode_pictures, encoded_pictures, has_many_keys, with_pictures
from .seeded_keys import seeds_in_key, with_seeded_key
from .tally import Handler

Decoder = Callable[[str, bytes], Any]

_MAX_INFLATED_BYTES = 256 << 20
_PAST_THE_LIMIT = "to go past that limit, pass pre=[] and inflate it yourself"
_SAMPLES_TO_FIND_A_KEY = 100  # more than one, since a feature may be in some records only
# Left out are those that unpickle (pkl, pickle, pyd, pth), and npz, which inflates without limit.
_EXTENSIONS = {"txt", "text", "transcript", "json", "jsn", "npy", "cls", "cls2"}
# These are common as plain feature names too, so they only count after a dot.
_SUFFIXES = {"index", "inx", "id", "ten", "tb", "mp", "msg", "cbor"}
_IMAGE_EXTENSIONS = {"jpg", "jpeg", "png", "webp", "ppm", "pgm", "pbm", "bmp", "tif", "tiff"}


def decode(
    *specs: str | Decoder | Mapping[str, Image],
    pre: list[Decoder] | None = None,
    post: list[Decoder] | None = None,
    only: str | Iterable[str] | None = None,
    partial: bool = True,
    handler: Handler = wds.reraise_exception,
) -> Any:
    """A stage for `wds.DataPipeline` that decodes as `TFRecordDataset.decode` does."""
    images, others = split_specs(specs, pre, post, only)
    decoder = SampleDecoder(others, pre, post, only, partial)

    def located(sample: dict[str, Any]) -> dict[str, Any]:
        try:
            return _with_images(sample, images) if images else decoder(sample)
        except ParseError as error:
            reason = f"sample {sample.get('__key__')!r}: {error}"
            raise DataError(reason, sample.get("__url__")) from error

    def stage(samples: Iterable[Any]) -> Iterator[Any]:
        if seeds_drawn_by(images.values()):
            samples = map(with_seeded_key, samples)
        return wds.map(located, handler=handler)(decoder.watched(samples, warnings.warn))

    return stage


def split_specs(
    specs: Sequence[str | Decoder | Mapping[str, Image]], *options: Any
) -> tuple[dict[str, Image], list[str | Decoder]]:
    """The dict of `Image` that `decode` was given, or else its other decoders."""
    others = [spec for spec in specs if not isinstance(spec, Mapping)]
    dicts = [dict(spec) for spec in specs if isinstance(spec, Mapping)]
    if not dicts:
        return {}, others
    if len(specs) > 1 or any(options):
        raise ValueError("A dict of Image needs a decode of its own, with no other decoder.")
    (images,) = dicts
    if not (images and all(isinstance(k, str) and isinstance(i, Image) for k, i in images.items())):
        raise TypeError(f'decode takes a dict such as {{"image": wt.Image(224)}}; got {images!r}')
    return images, []


def _with_images(item: dict[str, Any], images: Mapping[str, Image]) -> dict[str, Any]:
    _check_is_dict(item)
    is_batch, seeds = has_many_keys(item), seeds_in_key(item)
    for key, image in images.items():
        datas = encoded_pictures(item, key)
        if is_batch and datas.shape[:1] != seeds.shape:
            raise ParseError(f"the batch has {len(seeds)} keys, and {key!r} has no row for each")
        columns = decode_pictures(image, key, datas, seeds, None)
        item = with_pictures(item, key, columns, is_batch=is_batch)
    return item


def _check_is_dict(sample: Any) -> None:
    if not isinstance(sample, dict):
        raise TypeError(f"decode needs dict samples, not {type(sample).__name__}: put it earlier")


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
        self._inflates = pre is None
        self._decoders = [
            *(pre or []),
            *(_ImageDecoder(spec) if isinstance(spec, str) else spec for spec in specs),
            *([_by_extension] if post is None else post),
        ]
        keys = only.split() if isinstance(only, str) else only
        self._only = None if keys is None else list(dict.fromkeys(keys))

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        _check_is_dict(sample)
        decoded = dict(sample.items())
        if self._only is None:
            chosen: list[paths.Path] = [(key,) for key in sample]
        else:
            found = [path for key in self._only if (path := paths.find(sample, key))]
            # A dict is decoded whole, and nothing may be decoded twice.
            chosen = [p for p in found if not any(p[:n] in found for n in range(1, len(p)))]
        for path in chosen:
            if not path[0].startswith("__"):
                holder, name = paths.own_holder(decoded, path), path[-1]
                holder[name] = self._feature(name, holder[name])
        return decoded

    def without_images(self) -> SampleDecoder:
        """A decoder that leaves pictures as bytes: this one, if it does so already."""
        other = copy.copy(self)
        other._decoders = [each for each in self._decoders if not isinstance(each, _ImageDecoder)]
        return self if other._decoders == self._decoders else other

    def watched(
        self,
        items: Iterable[Any],
        warn: Callable[[str], None],
        sample_of: Callable[[Any], Any] = lambda item: item,
    ) -> Iterator[Any]:
        """Passes the items on, and warns of the keys of `only` that none of the first ones has."""
        items, unfound, names = iter(items), self._only or [], None
        try:
            for item in islice(items, _SAMPLES_TO_FIND_A_KEY):
                if isinstance(sample := sample_of(item), dict):
                    unfound = [key for key in unfound if not paths.find(sample, key)]
                    names = list(sample)
                yield item
        finally:  # also if the stream is left early, as after a look at one sample
            if unfound and names is not None:
                warn(
                    f"decode(only=...) names {unfound}, which none of the first samples has. "
                    f'Their keys are {names}; a nested value is named like "outer/inner".'
                )
        yield from items

    def _feature(self, key: str, value: Any) -> Any:
        """The limits hold for all values in its lists and dicts together."""
        if isinstance(value, list | dict) and _ImageDecoder in map(type, self._decoders):
            try:
                check_series(list(_bytes_in(value)))
            except ParseError as error:
                raise _undecodable(key, error) from None
        return self._value(key, value, Allowance(_MAX_INFLATED_BYTES, _PAST_THE_LIMIT))

    def _value(self, key: str, value: Any, allowance: Allowance) -> Any:
        if isinstance(value, list):
            return [self._value(key, item, allowance) for item in value]
        if isinstance(value, dict):
            return {name: self._value(name, item, allowance) for name, item in value.items()}
        if not isinstance(value, bytes):
            return value
        name = f".{key}"
        try:
            if self._inflates and name.endswith(".gz"):
                name, value = name.removesuffix(".gz"), _gunzip(value, allowance)
            for decoder in self._decoders:
                result = decoder(name, value)
                if isinstance(result, autodecode.Continue):
                    name, value = result.key, result.data
                elif result is not None:
                    return result
        except Exception as error:
            raise _undecodable(key, error) from error
        return value


def _undecodable(key: str, error: Exception) -> ParseError:
    return ParseError(f"can't decode feature {key!r} ({error}); decode(only=...) can leave it out")


def _bytes_in(value: Any) -> Iterator[bytes]:
    if isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _bytes_in(inner)
    elif isinstance(value, bytes):
        yield value


def _gunzip(data: bytes, allowance: Allowance) -> bytes:
    inflated = gzip.GzipFile(fileobj=io.BytesIO(data)).read(allowance.left + 1)
    allowance.spend(len(inflated), "it inflates")
    return inflated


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
