"""Datasets that TensorFlow Datasets prepared, read without it."""

from .folder import from_tfds
from .parser import tfds_features

__all__ = ["from_tfds", "tfds_features"]
