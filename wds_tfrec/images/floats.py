"""Floats as TFDS stores them: each number's four bytes are one pixel of an RGBA PNG."""

from __future__ import annotations

from typing import Any


class PackedFloats(bytes):
    """Such a picture, still encoded. Only this type tells it from one of colours."""

    __slots__ = ()


def as_packed_floats(value: Any) -> Any:
    """For bytes, or nested lists of them. Anything else stays as it is."""
    if isinstance(value, list):
        return [as_packed_floats(each) for each in value]
    return PackedFloats(value) if isinstance(value, bytes) else value
