"""A key such as "objects/bbox" also names a value in a nested dict, as TFDS samples have them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import ParseError

Path = tuple[Any, ...]  # the keys, from the outermost dict inwards

_MAX_KEYS_SHOWN = 50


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


def required(sample: Mapping[Any, Any], key: str) -> Path:
    if path := find(sample, key):
        return path
    found = dict(flattened(sample))
    problem = f"there is no {key!r}; the sample has {list(found)[:_MAX_KEYS_SHOWN]}"
    if any(key.startswith(f"{outer}/") and isinstance(found[outer], list) for outer in found):
        problem += '. A path can\'t lead into a list; from_tfds needs steps="columns" for that'
    raise ParseError(problem)


def flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """All that is in nested dicts, each under its whole key."""
    if not isinstance(value, Mapping):
        yield key, value
        return
    for name, inner in value.items():
        yield from flattened(inner, f"{key}/{name}" if key else str(name))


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
