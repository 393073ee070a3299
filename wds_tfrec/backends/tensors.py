"""Takes the tensors out of a batch of any structure, and puts them back."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch


class _Slot(int):
    """Stands for a tensor that travels apart."""


def as_tensor(array: np.ndarray) -> torch.Tensor:
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    elif not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    return torch.from_numpy(array)


def map_tensors(batch: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Applies `change` to each tensor. NumPy numbers count as tensors, as in a DataLoader."""

    def leaf(value: Any) -> Any:
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
            value = as_tensor(np.asarray(value))
        return change(value) if isinstance(value, torch.Tensor) else value

    return _map_leaves(batch, leaf)


def split(batch: Any) -> tuple[Any, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []

    def take(tensor: torch.Tensor) -> _Slot:
        tensors.append(tensor)
        return _Slot(len(tensors) - 1)

    return map_tensors(batch, take), tensors


def join(skeleton: Any, tensors: Sequence[torch.Tensor]) -> Any:
    return _map_leaves(skeleton, lambda leaf: tensors[leaf] if type(leaf) is _Slot else leaf)


def top_level_keys(skeleton: Any) -> dict[int, Any]:
    """The key of each tensor that is a direct value of a dict batch."""
    items = skeleton.items() if isinstance(skeleton, MutableMapping) else ()
    return {int(value): key for key, value in items if type(value) is _Slot}


_LEAVES = {torch.Tensor, np.ndarray, _Slot, str, bytes, int, float}


def _map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind in _LEAVES:
        return change(value)
    if kind is dict:
        return {key: _map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_map_leaves(item, change) for item in value]
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        result.update({key: _map_leaves(item, change) for key, item in value.items()})
        return result
    if dataclasses.is_dataclass(kind):
        result = copy.copy(value)
        for field in dataclasses.fields(kind):
            object.__setattr__(result, field.name, _map_leaves(getattr(value, field.name), change))
        return result
    return change(value)
