"""A key such as "objects/bbox" also names a value in a nested dict, as TFDS samples have them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

Path = tuple[Any, ...]  # the keys, from the outermost dict inwards


def find(sample: Any, key: Any) -> Path | None:
    """Names may hold slashes themselves, so a whole name comes before its parts."""
    if key in sample:
        return (key,)
    parts = key.split("/") if isinstance(key, str) and isinstance(sample, Mapping) else []
    for cut in range(1, len(parts)):
        outer, rest = "/".join(parts[:cut]), "/".join(parts[cut:])
        if isinstance(inner := sample.get(outer), Mapping) and (path := find(inner, rest)):
            return outer, *path
    return None


def value_at(sample: Any, path: Path) -> Any:
    for key in path:
        sample = sample[key]
    return sample


def own_holder(sample: dict[Any, Any], path: Path) -> dict[Any, Any]:
    """The dict that holds the value, safe to change: nested dicts on the way become copies."""
    for key in path[:-1]:
        sample[key] = dict(sample[key])
        sample = sample[key]
    return sample
