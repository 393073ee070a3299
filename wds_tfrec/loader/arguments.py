"""Refuses the arguments of a DataLoader that a Loader can't honour, with the reason."""

from __future__ import annotations

import inspect
import math
from numbers import Real
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

_REFUSED = {
    "sampler": "a stream has no indices. Samplers work with IndexedDataset and a stock DataLoader",
    "batch_sampler": "a stream has no indices. Use IndexedDataset and a stock DataLoader",
    "shuffle": "use dataset.shuffle(n)",
    "generator": "use the dataset's seed=",
    "in_order": "batches must come in order to be repeatable",
}


def check_arguments(dataset: Any, options: dict[str, Any], unused: dict[str, Any]) -> None:
    if not isinstance(dataset, IterableDataset) and not hasattr(dataset, "__iter__"):
        raise TypeError(
            f"Loader takes an iterable dataset, not {type(dataset).__name__}. A dataset with "
            "indices goes into a stock DataLoader."
        )
    for name, reason in _REFUSED.items():
        if name in options:
            value = options.pop(name)
            if value is not None and value is not {"shuffle": False, "in_order": True}.get(name):
                raise ValueError(f"Loader does not take {name}=: {reason}.")
    if unknown := options.keys() - inspect.signature(DataLoader.__init__).parameters.keys():
        raise TypeError(f"Loader got unknown options: {sorted(unknown)}")
    if unused:
        raise ValueError(f"{sorted(unused)} need an XLA device: pass device='xla'.")


def check_arrays(arrays: Any, device: Any, pin_memory: bool) -> None:
    if not isinstance(arrays, str) or arrays not in ("torch", "numpy"):
        raise ValueError(f'arrays must be "torch" or "numpy", not {arrays!r}')
    if arrays == "numpy" and (device is not None or pin_memory):
        raise ValueError(
            'arrays="numpy" leaves batches on the host, so it takes no device and no pin_memory. '
            "Move them yourself, as with jax.device_put, or leave arrays= out."
        )


def checked_bytes(nbytes: Any) -> float | None:
    if nbytes is None:
        return None
    if isinstance(nbytes, bool) or not isinstance(nbytes, Real) or not 0 < float(nbytes) < math.inf:
        raise ValueError(f"prefetch_bytes must be a number above 0, such as 256e6, not {nbytes!r}")
    return float(nbytes)
