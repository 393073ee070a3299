"""A sample keeps its key through a function that leaves it out, but not into the user's collator.

Collators such as those of transformers make a tensor of each value, and fail on a key.
"""

from __future__ import annotations

from typing import Any


class RestoredKey(str):
    """A `__key__` that the user's function did not return."""

    __slots__ = ()


def with_key(result: dict[Any, Any], key: Any) -> dict[Any, Any]:
    """Sets the key of what a function has returned."""
    is_restored = type(key) is str and "__key__" not in result
    result["__key__"] = RestoredKey(key) if is_restored else key
    return result


def as_returned(sample: Any) -> Any:
    """Without a key that was put back. That is None where there was none to put back."""
    if isinstance(sample, dict) and isinstance(sample.get("__key__", ""), RestoredKey | None):
        return {key: value for key, value in sample.items() if key != "__key__"}
    return sample
