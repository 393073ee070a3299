"""The reader that torch_xla had as `torch_xla.utils.tf_record_reader`."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .engine.shards import ShardReader
from .errors import DataError, ParseError
from .format import Records
from .format.example import decode_example
from .index import Catalog
from .storage import Storage

__all__ = ["TfRecordReader"]


class TfRecordReader:
    """Reads one shard, record by record.

    Args:
        path: A path or URL.
        compression, buffer_size: Taken so that old calls work. The content shows the compression.
        transforms: For a feature's name, a function of its value, or "STR" to get text.
        storage_options: For the client of a remote `path`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        compression: str = "",
        buffer_size: int = 16 << 20,
        transforms: Mapping[str, Callable[[Any], Any] | str | None] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        catalog = Catalog(Storage(storage_options=storage_options), [os.fspath(path)])
        self._name = catalog.names[0]
        self._transforms = {} if transforms is None else transforms
        reader = ShardReader(catalog)
        self._pieces = reader.whole(0)
        weakref.finalize(self, reader.close)
        self._waiting: deque[tuple[bytes, list[int]]] = deque()
        self._lock = threading.Lock()

    def read_record(self) -> bytes | None:
        """The next record's bytes, or None at the end."""
        record = self._next()
        return None if record is None else record[0]

    def read_example(self) -> dict[str, Any] | None:
        """The next Example as 1-D tensors, with int8 for bytes, or None at the end."""
        if (record := self._next()) is None:
            return None
        payload, (_, number, offset, _) = record
        try:
            features, _ = decode_example(payload)
        except ParseError:
            reason = "the record is not an Example; read_record() gives its bytes"
            raise DataError(reason, self._name, number, offset) from None
        example = {name: _tensors(value) for name, value in features.items()}
        for name, value in example.items():
            transform = self._transforms.get(name)
            if callable(transform):
                example[name] = transform(value)
            elif transform == "STR":
                try:
                    example[name] = _text(value)
                except UnicodeDecodeError:
                    reason = f'feature {name!r} is not UTF-8, so it can\'t take the transform "STR"'
                    raise DataError(reason, self._name, number, offset) from None
            elif transform is not None:
                raise RuntimeError(f'Invalid transform: {transform!r}; use a function or "STR".')
        return example

    def _next(self) -> tuple[bytes, list[int]] | None:
        with self._lock:
            while not self._waiting and (piece := next(self._pieces, None)) is not None:
                if isinstance(piece, Exception):
                    raise piece
                if isinstance(piece, Records):
                    self._waiting.extend(zip(piece, piece.places().tolist(), strict=True))
            return self._waiting.popleft() if self._waiting else None


def _tensors(value: Any) -> Any:
    if isinstance(value, list):
        return [_tensors(item) for item in value]
    if isinstance(value, bytes):
        value = np.frombuffer(value, np.int8).copy()
    return torch.from_numpy(value)


def _text(value: Any) -> Any:
    if isinstance(value, list):
        return [_text(item) for item in value]
    return value.numpy().tobytes().decode()
