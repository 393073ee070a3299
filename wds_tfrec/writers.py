"""Writes TFRecord shards that TensorFlow can read."""

from __future__ import annotations

import contextlib
import os
import uuid
import warnings
import weakref
import zlib
from typing import Any

from .features.serialize import serialize
from .format import frames
from .storage import local_path

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}


class TFRecordWriter:
    """Writes one local shard, which appears under `path` only once it is closed.

    `compression` is None, "gzip" or "zlib". An exception in a `with` block discards the shard.
    """

    def __init__(self, path: str | os.PathLike[str], *, compression: str | None = None) -> None:
        _check_compression(compression)
        self.path = _local_path(path)
        self._target = os.path.realpath(self.path)
        if os.path.exists(self._target) and not os.path.isfile(self._target):
            raise ValueError(f"{self.path!r} is a folder or a device; give the name of a file")
        folder = os.path.dirname(self._target)
        os.makedirs(folder, exist_ok=True)
        # Hidden, and with nothing of the final name, so that no pattern for the shards finds it.
        self._partial = os.path.join(folder, f".{uuid.uuid4().hex}.partial")
        self._compressor = (
            zlib.compressobj(wbits=_WINDOW_BITS[compression]) if compression else None
        )
        self._file = open(self._partial, "xb")  # noqa: SIM115
        unclosed = f"{self.path!r} was not written, since its writer was never closed; use `with`"
        self._reminder = weakref.finalize(self, warnings.warn, unclosed, RuntimeWarning)

    def write(self, record: Any) -> None:
        """Takes a dict of features, the bytes of a record, or a protobuf message."""
        payload = serialize(record)
        if self._file.closed:
            raise ValueError(f"the writer of {self.path!r} is closed")
        try:
            for piece in frames.make_header(len(payload)), payload, frames.checksum(payload):
                self._file.write(self._compressor.compress(piece) if self._compressor else piece)
        except BaseException:
            self._discard()  # half a frame would damage all that follows
            raise

    def close(self) -> None:
        if self._file.closed:
            return
        try:
            if self._compressor:
                self._file.write(self._compressor.flush())
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            os.replace(self._partial, self._target)
        finally:
            self._discard()

    def __enter__(self) -> TFRecordWriter:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type:
            self._discard()
        else:
            self.close()

    def _discard(self) -> None:
        self._reminder.detach()
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._partial)


class ShardWriter:
    """Writes shards named `pattern % 0`, `pattern % 1` and so on, such as "train-%05d.tfrecord".

    A shard has at most `maxcount` records, and at most `maxsize` bytes before compression unless
    one record is larger. `paths` lists the finished shards.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        maxcount: int = 100_000,
        maxsize: float = 3e9,
        compression: str | None = None,
    ) -> None:
        _check_compression(compression)
        self._pattern = _local_path(pattern)
        try:
            is_numbered = self._pattern % 0 != self._pattern % 1
        except (TypeError, ValueError):
            is_numbered = False
        if not is_numbered:
            raise ValueError(
                f"the pattern needs one place for a number, like %05d; got {pattern!r}"
            )
        if maxcount < 1 or maxsize < 1:
            raise ValueError(f"maxcount and maxsize must be at least 1; got {maxcount}, {maxsize}")
        self._maxcount, self._maxsize, self._compression = maxcount, maxsize, compression
        self.paths: list[str] = []
        self._shard: TFRecordWriter | None = None
        self._count = self._size = 0
        self._closed = False

    def write(self, record: Any) -> None:
        """Takes what `TFRecordWriter.write` takes."""
        if self._closed:
            raise ValueError(f"the writer of {self._pattern!r} is closed")
        payload = serialize(record)
        size = len(payload) + frames.OVERHEAD
        if self._size + size > self._maxsize:
            self._finish_shard()
        if self._shard is None:
            path = self._pattern % len(self.paths)
            self._shard = TFRecordWriter(path, compression=self._compression)
        try:
            self._shard.write(payload)
        except BaseException:
            self._shard, self._closed = None, True  # it has discarded itself
            raise
        self._count += 1
        self._size += size
        if self._count >= self._maxcount:
            self._finish_shard()

    def close(self) -> None:
        self._closed = True
        self._finish_shard()

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type and self._shard:
            self._shard.__exit__(error_type)
            self._shard = None
        self.close()

    def _finish_shard(self) -> None:
        shard, self._shard, self._count, self._size = self._shard, None, 0, 0
        if shard:
            shard.close()
            self.paths.append(shard.path)


def _check_compression(compression: str | None) -> None:
    if compression is not None and compression not in _WINDOW_BITS:
        raise ValueError(f'compression must be None, "gzip" or "zlib"; got {compression!r}')


def _local_path(path: str | os.PathLike[str]) -> str:
    if (local := local_path(os.fspath(path))) is None:
        raise ValueError("writers take local paths, not URLs; write the shards, then upload them")
    return local
