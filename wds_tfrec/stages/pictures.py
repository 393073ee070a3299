"""Nested lists of encoded pictures to tensors, on threads. A ParseError's row counts pictures."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ..backends.tensors import as_tensor
from ..engine.executor import Executor
from ..errors import ParseError
from ..features.paths import own_holder, required, value_at
from ..images import Image, check_series
from .columns import join_column

_PICTURES_A_JOB = 4  # a few milliseconds of work, whose pixels are still cached when copied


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
    image: Image, key: str, datas: np.ndarray, seeds: np.ndarray, executor: Executor | None
) -> dict[str, Any]:
    """As `Image.columns`, with the shape of `datas` in place of the first axis.

    There is a seed for each sample, and each sample has an equal share of the pictures.
    """
    flat = datas.ravel().tolist()
    each = len(flat) // max(len(seeds), 1)
    if image.size is None and each:
        _check_each_series(key, flat, each)
    seeds = seeds.repeat(each)
    columns = in_parts(
        lambda rows: image.columns(key, flat[rows], seeds[rows]), len(flat), executor
    )
    columns = columns or image.columns(key, flat, seeds)
    arrays = {name: _stacked(name, column) for name, column in columns.items()}
    return {name: a.reshape((*datas.shape, *a.shape[1:]))[()] for name, a in arrays.items()}


def _check_each_series(key: str, datas: list[bytes], length: int) -> None:
    for start in range(0, len(datas), length):
        try:
            check_series(datas[start : start + length])
        except ParseError as error:
            raise ParseError(f"feature {key!r}: {error}", start) from None


def in_parts(
    columns_of: Callable[[slice], dict[str, Any]], count: int, executor: Executor | None
) -> dict[str, Any] | None:
    """The columns of so many rows, of which each thread makes a few at a time.

    None if there is nothing to share, or a row is at fault. One call then words the error, the same
    for any threads.
    """
    if not executor or executor.threads == 1 or count <= _PICTURES_A_JOB:
        return None
    rooms: dict[str, Any] = {}

    def make(rows: slice) -> dict[str, Any] | None:
        """Arrays go straight to their place, and the other columns are returned."""
        try:
            parts = columns_of(rows)
        except ParseError:
            return None
        for name, part in parts.items():
            if isinstance(part, np.ndarray | torch.Tensor):
                if not rows.start:
                    rooms[name] = _room_like(part, count)
                room = rooms.get(name)
                if room is None or (room.shape[1:], room.dtype) != (part.shape[1:], part.dtype):
                    return None
                _as_array(room)[rows], parts[name] = _as_array(part), None
        return parts

    step = max(count // (executor.threads * 8), _PICTURES_A_JOB)
    # This thread makes the room. Otherwise malloc would come to keep a batch for each thread.
    made = [make(slice(0, 1))]
    made += executor.together(partial(make, slice(at, at + step)) for at in range(1, count, step))
    rests = [each for each in made if each is not None]
    if len(rests) < len(made) or any(rest.keys() != rests[0].keys() for rest in rests):
        return None
    if any(rest[name] is not None for rest in rests for name in rooms):
        return None
    return {n: rooms[n] if n in rooms else join_column([r[n] for r in rests]) for n in rests[0]}


def _room_like(part: Any, rows: int) -> Any:
    shape = rows, *part.shape[1:]
    return np.empty(shape, part.dtype) if isinstance(part, np.ndarray) else part.new_empty(shape)


def _as_array(column: Any) -> np.ndarray:
    """To copy with NumPy, since torch would start threads of its own."""
    if isinstance(column, np.ndarray):
        return column
    return (column.view(torch.int16) if column.dtype == torch.bfloat16 else column).numpy()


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
