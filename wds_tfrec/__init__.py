"""Train PyTorch models straight from TFRecord shards, on TPUs, GPUs and CPUs."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use: importing torch takes seconds, and most commands don't need it.
_HOMES = {
    "DataError": "errors",
    "Feature": "features",
    "Image": "images",
    "IndexedDataset": "indexed",
    "Loader": "loader",
    "ShardWriter": "writers",
    "TFRecordDataset": "dataset",
    "TFRecordWriter": "writers",
    "check_uniqueness": "check",
    "decode": "stages.decoding",
    "from_tfds": "tfds",
    "gather": "backends",
    "mix": "dataset",
    "split_by_core": "for_webdataset",
    "statistics": "stats",
    "tfds_features": "tfds",
    "tfrecord_to_samples": "for_webdataset",
}

__all__ = [
    "DataError",
    "Feature",
    "Image",
    "IndexedDataset",
    "Loader",
    "ShardWriter",
    "TFRecordDataset",
    "TFRecordWriter",
    "check_uniqueness",
    "compat",
    "decode",
    "from_tfds",
    "gather",
    "mix",
    "split_by_core",
    "statistics",
    "tfds_features",
    "tfrecord_to_samples",
]

if TYPE_CHECKING:
    from . import compat
    from .backends import gather
    from .check import check_uniqueness
    from .dataset import TFRecordDataset, mix
    from .errors import DataError
    from .features import Feature
    from .for_webdataset import split_by_core, tfrecord_to_samples
    from .images import Image
    from .indexed import IndexedDataset
    from .loader import Loader
    from .stages.decoding import decode
    from .stats import statistics
    from .tfds import from_tfds, tfds_features
    from .writers import ShardWriter, TFRecordWriter


def __getattr__(name: str) -> Any:
    if name == "compat":
        return importlib.import_module(".compat", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
