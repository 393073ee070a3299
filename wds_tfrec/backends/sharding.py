"""Chooses each tensor's ShardingSpec under SPMD.

torch_xla labels a tensor that has no fitting spec as the same on all hosts. Where each host has
loaded its own rows that is false, and most rows would never be trained on.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch_xla.distributed.spmd as xs
from torch_xla import runtime

from .tensors import has_own_to

_WHOLE_BATCH = "Or let every host load the whole batch, with rank=0, world_size=1 on the dataset."


class InputSharding:
    """`given` is None, a ShardingSpec, or a dict of them by the batch's keys."""

    def __init__(self, given: Any, ranks: int) -> None:
        self._given = given
        self._hosts_differ = runtime.is_spmd() and ranks > 1 and runtime.process_count() > 1
        specs = given.values() if isinstance(given, dict) else [given]
        if self._hosts_differ and any(spec is not None and not spec.minibatch for spec in specs):
            raise ValueError(
                f"Each of {runtime.process_count()} hosts loads its own part of the batch, which a "
                "spec without minibatch=True would take for the whole. Leave input_sharding out: "
                f"the rows are then spread over all devices, which suits any mesh. {_WHOLE_BATCH}"
            )

    def moves_itself(self, value: Any) -> bool:
        """A mapping such as a BatchEncoding is opened to be sharded, which its `.to` can't do."""
        shards = self._hosts_differ or self._given is not None
        return has_own_to(value) and not (shards and isinstance(value, Mapping))

    def spec_for(self, key: Any, part: Any) -> Any:
        """The spec to send this part of a batch with, or None to replicate it."""
        if isinstance(part, torch.Tensor):
            return self._spec_for_tensor(key, part)
        if self._hosts_differ:
            raise ValueError(
                f"The batch's {key!r} is a {type(part).__name__}, whose own .to can't shard it by "
                f"rows, and the hosts' values differ. Give its tensors in a dict. {_WHOLE_BATCH}"
            )
        return None

    def _spec_for_tensor(self, key: Any, tensor: torch.Tensor) -> Any:
        if self._hosts_differ:
            _check_rows(key, tensor)
            return by_rows(tensor.ndim)
        if isinstance(self._given, dict) and key not in self._given:
            raise KeyError(f"input_sharding has no spec for {key!r}.")
        spec = self._given[key] if isinstance(self._given, dict) else self._given
        if spec is None or not spec.minibatch:
            return spec
        if spec.can_apply(tensor) and tensor.ndim:
            _check_rows(key, tensor)
        # This host has the whole batch, so it is true to call the rest replicated.
        return by_rows(tensor.ndim) if _rows_divide(tensor) else None


@functools.cache
def by_rows(dimensions: int) -> Any:
    """All devices on the batch axis, which is the only layout that minibatch=True can load.

    They are in their own order, not that of the user's mesh. torch_xla gives the n-th part to the
    n-th device whatever the spec says, so another order would part the rows from their text.
    """
    return xs.ShardingSpec(xs.get_1d_mesh(), (0,) + (None,) * (dimensions - 1), minibatch=True)


def _rows_divide(tensor: torch.Tensor) -> bool:
    return tensor.ndim > 0 and len(tensor) % runtime.addressable_runtime_device_count() == 0


def _check_rows(key: Any, tensor: torch.Tensor) -> None:
    if not tensor.ndim:
        raise ValueError(
            f"The batch's {key!r} has no batch axis, so it can't be sharded, and the hosts' values "
            f"may differ. Leave it out, or give it a value for each row. {_WHOLE_BATCH}"
        )
    if not _rows_divide(tensor):
        devices = runtime.addressable_runtime_device_count()
        raise ValueError(
            f"A batch of {len(tensor)} rows does not divide among this host's {devices} devices, "
            f"in {key!r}. Make the batch size a multiple of {devices}, with partial=False or "
            "pad=True."
        )
