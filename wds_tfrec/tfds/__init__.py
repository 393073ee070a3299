"""Datasets that TensorFlow Datasets prepared, read without it."""

from typing import TYPE_CHECKING, Any

from .parser import tfds_features

if TYPE_CHECKING:
    from .folder import from_tfds

__all__ = ["from_tfds", "tfds_features"]


def __getattr__(name: str) -> Any:
    if name != "from_tfds":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .folder import from_tfds  # it imports torch, which the commands that use `info` avoid

    return from_tfds
