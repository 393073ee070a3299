"""Takes the tensors out of a batch of any structure, and puts them back."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch


class _Slot(int):
    """Stands for a part that travels apart."""


def as_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(_ordinary(array))


def _ordinary(array: np.ndarray) -> np.ndarray:
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        return array.copy()
    return array


def as_arrays(batch: Any, change: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Any:
    """Gives a NumPy array, after `change`, wherever `map_tensors` would give a tensor."""

    def leaf(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            try:
                value = value.numpy(force=True)
            except (TypeError, RuntimeError) as error:
                raise TypeError(
                    f'Loader(arrays="numpy") met a tensor of {value.dtype} that NumPy can\'t hold: '
                    f"{error}. Convert it in a map, as with .float(), or leave arrays= out."
                ) from None
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
            return change(_ordinary(np.asarray(value)))
        return value

    return _map_leaves(batch, leaf, lambda value: False)


def with_class_of(original: torch.Tensor, result: Any) -> Any:
    """Most functions give a plain tensor for a subclass, such as torchvision's BoundingBoxes."""
    if type(original) in (torch.Tensor, torch.nn.Parameter) or type(result) is not torch.Tensor:
        return result
    result = result.as_subclass(type(original))
    vars(result).update(vars(original))
    return result


def has_own_to(value: Any) -> bool:
    """Such an object knows which of its tensors belong on a device, as a PackedSequence does."""
    return callable(getattr(type(value), "to", None))


def sent_to(value: Any, device: torch.device) -> Any:
    moved = value.to(device)
    return value if moved is None else moved  # some move in place


def map_tensors(
    batch: Any, change: Callable[[Any], Any], is_whole: Callable[[Any], bool] = lambda value: False
) -> Any:
    """Applies `change` to each tensor, and to each object that `is_whole`, which is not opened.

    NumPy numbers count as tensors, as in a DataLoader.
    """

    def leaf(value: Any) -> Any:
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
            value = as_tensor(np.asarray(value))
        if isinstance(value, torch.Tensor):
            return with_class_of(value, change(value))
        return change(value) if is_whole(value) else value

    return _map_leaves(batch, leaf, is_whole)


def split(batch: Any, is_whole: Callable[[Any], bool]) -> tuple[Any, list[Any]]:
    """The batch's skeleton, and its parts: the tensors, and the objects that are not opened."""
    parts: list[Any] = []

    def take(part: Any) -> _Slot:
        parts.append(part)
        return _Slot(len(parts) - 1)

    return map_tensors(batch, take, is_whole), parts


def join(skeleton: Any, parts: Sequence[Any]) -> Any:
    return map_tensors(skeleton, parts.__getitem__, lambda value: type(value) is _Slot)


def top_level_keys(skeleton: Any) -> dict[int, Any]:
    """The key of each part that is a direct value of a dict batch."""
    items = skeleton.items() if isinstance(skeleton, MutableMapping) else ()
    return {int(value): key for key, value in items if type(value) is _Slot}


_LEAVES = {torch.Tensor, np.ndarray, _Slot, str, bytes, int, float}


def _map_leaves(value: Any, change: Callable[[Any], Any], is_whole: Callable[[Any], bool]) -> Any:
    kind = type(value)
    if kind in _LEAVES:
        return change(value)
    if kind is dict:
        return {key: _map_leaves(item, change, is_whole) for key, item in value.items()}
    if kind is list and set(map(type, value)) <= {bytes, str}:
        return value.copy()
    if is_whole(value):
        return change(value)
    if isinstance(value, (list, tuple)):
        items = [_map_leaves(item, change, is_whole) for item in value]
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        result.update({key: _map_leaves(item, change, is_whole) for key, item in value.items()})
        return result
    if dataclasses.is_dataclass(kind):
        result = copy.copy(value)
        for field in dataclasses.fields(kind):
            item = _map_leaves(getattr(value, field.name), change, is_whole)
            object.__setattr__(result, field.name, item)
        return result
    return change(value)
