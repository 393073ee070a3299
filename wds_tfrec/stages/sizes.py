"""How much memory a value takes, for the limits on what is held."""

from __future__ import annotations

from typing import Any

_WEIGHED = 4  # of a long list, since weighing all rows would be work for each sample


def nbytes_of(value: Any) -> int:
    """Of its arrays, tensors, Pillow images, bytes and text."""
    if isinstance(value, (dict, tuple)):
        parts = value.values() if isinstance(value, dict) else value
        return sum([getattr(part, "nbytes", None) or nbytes_of(part) for part in parts])
    if isinstance(value, (bytes, str)):
        return len(value)
    if isinstance(value, list) and value:
        if type(value[0]) is bytes and set(map(type, value)) == {bytes}:
            return sum(map(len, value))
        some = value[:: max(len(value) // _WEIGHED, 1)]
        return sum(map(nbytes_of, some)) * len(value) // len(some)
    if hasattr(value, "getbands"):
        return int(value.width * value.height) * (1 if value.mode in ("1", "L", "P") else 4)
    return getattr(value, "nbytes", 0)
