"""The mask of a padded batch, and how it is kept through the stages after it."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

MASK = "__mask__"


def with_mask(batch: Any, real: int, size: int, *, listed: bool, as_tensor: bool = True) -> Any:
    flags = np.arange(size) < real
    mask: Any = torch.from_numpy(flags) if as_tensor else flags
    if isinstance(batch, Mapping):
        earlier: Any = batch.get(MASK)  # of rows that were padding in an earlier batch
        is_by_row = getattr(earlier, "shape", None) == mask.shape
        return _with(batch, torch.from_numpy(flags) & earlier if is_by_row else mask)
    if isinstance(batch, (tuple, list)) and not listed:
        return (*batch, mask)
    return batch, mask


def _with(batch: Mapping[Any, Any], mask: Any) -> Mapping[Any, Any]:
    """A copy with the mask. A UserDict such as BatchEncoding keeps its class."""
    if not isinstance(batch, UserDict):
        return {**batch, MASK: mask}
    masked = copy.copy(batch)
    masked[MASK] = mask
    return masked


def mask_of(batch: Any) -> Any:
    """The mask where `with_mask` puts it, or None."""
    if isinstance(batch, dict):
        return dict.get(batch, MASK)
    if isinstance(batch, Mapping):
        return batch.get(MASK)
    last = tuple.__getitem__(batch, -1) if isinstance(batch, tuple) and batch else None
    return last if _is_bool(last) else None


class _WatchedDict(dict[Any, Any]):
    watch: MaskWatch

    def __getitem__(self, key: Any) -> Any:
        self.watch.was_read |= key == MASK
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        self.watch.was_read |= key == MASK
        return super().pop(key, *default)


class _WatchedTuple(tuple[Any, ...]):
    watch: MaskWatch

    def __getitem__(self, place: Any) -> Any:
        self.watch.was_read |= bool(np.any(np.arange(len(self))[place] == len(self) - 1))
        return super().__getitem__(place)

    def __iter__(self) -> Any:
        self.watch.was_read = True
        return super().__iter__()


class MaskWatch:
    """Sees that a stage keeps the mask or uses it. One that has read it may do as it likes."""

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._mask: Any = None
        self._is_of_one_batch = True
        self.was_read = False

    def given(self, batch: Any) -> Any:
        """The batch, or list of batches, to hand to the stage."""
        if type(batch) is list:
            batches = list(map(self.given, batch))
            self._is_of_one_batch = False
            return batches
        self._mask = mask_of(batch) if type(batch) is tuple or isinstance(batch, Mapping) else None
        if self._mask is None:
            return batch
        watched = _WatchedDict(batch) if isinstance(batch, Mapping) else _WatchedTuple(batch)
        watched.watch = self
        return watched

    def checked(self, result: Any, *, has_same_rows: bool) -> Any:
        """The stage's output, with the mask put back if it was left out and still fits."""
        if self._mask is None:
            return result
        result = _unwatched(result)
        if self.was_read or self._holds_mask(result, has_same_rows):
            return result
        if has_same_rows and self._is_of_one_batch and isinstance(result, Mapping):
            columns = {key: part for key, part in result.items() if key != "__key__"}
            sizes = {len(part) for part in _leaves(columns) if _has_rows(part)}
            if len(self._mask) in sizes:
                return _with(result, self._mask)
        raise ValueError(
            f"{self._stage} after batched(pad=True) drops the mask without reading it, so padding "
            f"would pass for real rows. Keep the mask ({MASK!r} of a dict, the last item of a "
            "tuple) in its result, or put the stage before batched."
        )

    def _holds_mask(self, result: Any, has_same_rows: bool) -> bool:
        if isinstance(result, Mapping) and MASK in result:
            return True
        masks = [part for part in _leaves(result) if _is_bool(part)]
        if not (has_same_rows and self._is_of_one_batch):  # it may be another batch's, or regrouped
            return bool(masks)
        masks = [mask for mask in masks if mask.shape == self._mask.shape]
        return any(mask.tolist() == self._mask.tolist() for mask in masks)


def _is_bool(value: Any) -> bool:
    return getattr(value, "dtype", None) in (torch.bool, np.bool_)


def _has_rows(value: Any) -> bool:
    if hasattr(value, "shape"):
        return len(value.shape) > 0
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def _leaves(value: Any) -> Iterator[Any]:
    """A list may be a column, so it comes as well as what it holds."""
    if not isinstance(value, (Mapping, tuple)):
        yield value
    if isinstance(value, (Mapping, tuple, list)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part)


def _unwatched(value: Any) -> Any:
    """So that what watches the mask never reaches the training loop."""
    if type(value) in (dict, _WatchedDict):
        return {key: _unwatched(part) for key, part in value.items()}
    if type(value) in (tuple, _WatchedTuple):
        return tuple(map(_unwatched, tuple.__iter__(value)))
    return list(map(_unwatched, value)) if type(value) is list else value
