"""The seed of a sample's pictures in a webdataset pipeline, where no origin travels with it."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from .pictures import has_many_keys


class SeededKey(str):
    """A `__key__` that holds the seed, since that is the one value which webdataset's maps keep."""

    seed: int

    def __new__(cls, key: str, seed: int = 0) -> SeededKey:
        self = super().__new__(cls, key)
        self.seed = seed
        return self


def with_seeded_key(item: Any) -> Any:
    """A copy of a sample or a batch, in which each key that had no seed has a fresh one."""
    if not isinstance(item, dict):
        return item
    key: Any = item.get("__key__")
    return {**item, "__key__": list(map(_seeded, key)) if has_many_keys(item) else _seeded(key)}


def seeds_in_key(item: dict[str, Any]) -> np.ndarray:
    """One for a sample, and one for each row of a batch."""
    keys = item["__key__"] if has_many_keys(item) else [item.get("__key__")]
    return np.array([getattr(key, "seed", 0) for key in keys], np.uint64)


def _seeded(key: Any) -> SeededKey:
    if isinstance(key, SeededKey):
        return key
    return SeededKey("" if key is None else str(key), random.getrandbits(64))
