"""Refuses the arguments of a DataLoader that a Loader can't honour, with the reason."""

from __future__ import annotations

import inspect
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
