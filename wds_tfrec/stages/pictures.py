"""Nested lists of encoded pictures to tensors, on threads. A ParseError's row counts pictures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..backends.tensors import as_tensor
from ..errors import ParseError
from ..features.paths import own_holder, required, value_at
from ..images import Image, check_series
from .threads import Pool

_PICTURES_A_TASK = 4  # a few milliseconds of work, whose pixels are still cached when copied


def has_many_keys(item: Mapping[str, Any]) -> bool:
    """Where there is no origin, only this tells a batch from a sample."""
    key = item.get("__key__")
    return isinstance(key, Sequence) and not isinstance(key, str | bytes)


def encoded_pictures(item: Mapping[str, Any], key: str) -> np.ndarray:
    """An object array of bytes, shaped like the lists."""
    value = value_at(item, required(item, key))
    found = {type(value)}
    # Batching turns a tuple inside out, so one would mean something else on each side of it.
    if isinstance(value, bytes | list):
        try:
            datas = np.array(value, object)
            found = {kind for kind in set(map(type, datas.flat)) if not issubclass(kind, bytes)}
        except ValueError:
            found = {np.ndarray}
        if not found:
            return datas
    if list in found and isinstance(value, list):
        raise ParseError(f"the lists of pictures under {key!r} differ in length")
    raise ParseError(
        f"decode needs bytes or lists of bytes, and {key!r} has {min(t.__name__ for t in found)}. "
        "If it is decoded already, pass decode_images=False or declare it as Feature('bytes')"
    )


def with_pictures(
    item: Mapping[str, Any], key: str, columns: dict[str, Any], *, is_batch: bool
) -> dict[str, Any]:
    """A copy with the result of `decode_pictures`. A sample's boxes stay NumPy, as its numbers."""
    if taken := sorted((columns.keys() - {key}) & item.keys()):
        raise ValueError(f"decode would overwrite {taken}; rename that first.")
    decoded, path = dict(item), required(item, key)
    for name, column in columns.items():
        if name == key:
            own_holder(decoded, path)[path[-1]] = as_tensor(column)
        else:
            decoded[name] = as_tensor(column) if is_batch else column
    return decoded


def decode_pictures(
    image: Image, key: str, datas: np.ndarray, seeds: np.ndarray, pool: Pool | None
) -> dict[str, Any]:
    """As `Image.columns`, with the shape of `datas` in place of the first axis.

    There is a seed for each sample, and each sample has an equal share of the pictures.
    """
    flat, columns = datas.ravel().tolist(), None
    each = len(flat) // max(len(seeds), 1)
    if image.size is None and each:
        _check_each_series(key, flat, each)
    seeds = seeds.repeat(each)
    if pool and len(flat) > _PICTURES_A_TASK:
        columns = _on_threads(image, key, flat, seeds, pool)
    columns = columns or image.columns(key, flat, seeds)
    arrays = {name: _stacked(name, column) for name, column in columns.items()}
    return {name: a.reshape((*datas.shape, *a.shape[1:]))[()] for name, a in arrays.items()}


def _check_each_series(key: str, datas: list[bytes], length: int) -> None:
    for start in range(0, len(datas), length):
        try:
            check_series(datas[start : start + length])
        except ParseError as error:
            raise ParseError(f"feature {key!r}: {error}", start) from None


def _on_threads(
    image: Image, key: str, datas: list[bytes], seeds: np.ndarray, pool: Pool
) -> dict[str, Any] | None:
    """None if a picture is at fault. One call then words the error, the same for any threads."""
    columns: dict[str, Any] = {}

    def decode(rows: slice) -> bool:
        try:
            parts = image.columns(key, datas[rows], seeds[rows])
        except ParseError:
            return False
        for name, part in parts.items():
            if name not in columns:
                columns.setdefault(name, _room_like(part, len(datas)))  # another may be first
            if _layout(columns[name]) != _layout(part):
                return False
            columns[name][rows] = part
        return True

    starts = range(0, len(datas), _PICTURES_A_TASK)
    tasks = [partial(decode, slice(start, start + _PICTURES_A_TASK)) for start in starts]
    return columns if all(pool.together(tasks)) else None


def _room_like(part: Any, rows: int) -> Any:
    return (
        [None] * rows if isinstance(part, list) else np.empty((rows, *part.shape[1:]), part.dtype)
    )


def _layout(column: Any) -> Any:
    return None if isinstance(column, list) else (column.shape[1:], column.dtype)


def _stacked(key: str, column: Any) -> np.ndarray:
    """Pictures come as a list where the `Image` has no size."""
    if not isinstance(column, list):
        return column
    for row, picture in enumerate(column):
        if (picture.shape, picture.dtype) != (column[0].shape, column[0].dtype):
            raise ParseError(
                f"the pictures under {key!r} differ, from {column[0].dtype} {column[0].shape} to "
                f"{picture.dtype} {picture.shape}; give the Image a size",
                row,
            )
    return np.array(column) if column else np.empty((0, 0, 0, 0), np.uint8)
