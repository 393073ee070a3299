"""The mask of a padded batch, and how it is kept through the stages after it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

MASK = "__mask__"


def with_mask(batch: Any, real: int, size: int, *, listed: bool) -> Any:
    mask = torch.from_numpy(np.arange(size) < real)
    if isinstance(batch, dict):
        earlier: Any = batch.get(MASK)  # of rows that were padding in an earlier batch
        is_by_row = getattr(earlier, "shape", None) == mask.shape
        return {**batch, MASK: mask & earlier if is_by_row else mask}
    if isinstance(batch, (tuple, list)) and not listed:
        return (*batch, mask)
    return batch, mask


def mask_of(batch: Any) -> Any:
    """The mask where `with_mask` puts it, or None."""
    if isinstance(batch, dict):
        return dict.get(batch, MASK)
    last = tuple.__getitem__(batch, -1) if isinstance(batch, tuple) and batch else None
    return last if getattr(last, "dtype", None) in (torch.bool, np.bool_) else None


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
        self.was_read = False

    def given(self, batch: Any) -> Any:
        """The batch to hand to the stage."""
        self._mask = mask_of(batch) if type(batch) in (dict, tuple) else None
        if self._mask is None:
            return batch
        watched = _WatchedDict(batch) if isinstance(batch, dict) else _WatchedTuple(batch)
        watched.watch = self
        return watched

    def checked(self, result: Any, *, has_same_rows: bool) -> Any:
        """The stage's output, with the mask put back if it was left out and still fits."""
        if isinstance(result, (_WatchedDict, _WatchedTuple)):
            result = dict(result) if isinstance(result, dict) else tuple(tuple.__iter__(result))
        if self._mask is None or self.was_read or self._holds_mask(result):
            return result
        if has_same_rows and isinstance(result, dict):
            return {**result, MASK: self._mask}
        raise ValueError(
            f"{self._stage} after batched(pad=True) drops the mask without reading it, so padding "
            f"would pass for real rows. Keep the mask ({MASK!r} of a dict, the last item of a "
            "tuple) in its result, or put the stage before batched."
        )

    def _holds_mask(self, result: Any) -> bool:
        if isinstance(result, dict) and MASK in result:
            return True
        parts = result.values() if isinstance(result, dict) else result
        return mask_of(result) is not None or (
            isinstance(result, (dict, tuple, list))
            and any(part is self._mask or mask_of(part) is not None for part in parts)
        )
