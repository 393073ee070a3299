"""How much memory a value takes, for the limits on what is held."""

from __future__ import annotations

from typing import Any

_WEIGHED = 4  # of a long list, since weighing all rows would be work for each sample


def nbytes_of(value: Any) -> int:
    """Of its arrays, tensors, bytes and text."""
    if isinstance(value, (bytes, str)):
        return len(value)
    if isinstance(value, (dict, tuple)):
        return sum(map(nbytes_of, value.values() if isinstance(value, dict) else value))
    if isinstance(value, list) and value:
        some = value[:: max(len(value) // _WEIGHED, 1)]
        return sum(map(nbytes_of, some)) * len(value) // len(some)
    return getattr(value, "nbytes", 0)
