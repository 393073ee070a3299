"""Writes TFRecord shards that TensorFlow can read."""

from __future__ import annotations

import contextlib
import glob
import os
import uuid
import warnings
import weakref
import zlib
from typing import Any

from .errors import name_file
from .features.serialize import serialize
from .format import frames
from .storage import local_path

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}
_CODEC_OF_SUFFIX = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zlib": "zlib",
    ".zz": "zlib",
    ".bz2": "bzip2",
    ".lz4": "LZ4",
    ".snappy": "snappy",
    ".xz": "xz",
    ".zst": "zstd",
    ".zstd": "zstd",
}


class TFRecordWriter:
    """Writes one local shard, which appears under `path` only once it is closed.

    `compression` is "gzip", "zlib", or None to follow the name, which is plain unless it has an
    ending such as ".gz". An exception in a `with` block discards the shard. So does a failure to
    store it, after which `write` and `close` raise.
    """

    def __init__(self, path: str | os.PathLike[str], *, compression: str | None = None) -> None:
        self.path = _local_path(path)
        self.compression = compression = choose_compression(self.path, compression)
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
        self._count = 0
        self._loss: str | None = None
        unclosed = f"{self.path!r} was not written, since its writer was never closed; use `with`"
        self._reminder = weakref.finalize(self, warnings.warn, unclosed, RuntimeWarning)

    def write(self, record: Any) -> None:
        """Takes a dict of features, the bytes of a record, or a protobuf message."""
        payload = serialize(record)
        if self._file.closed:
            raise ValueError(self._loss or f"the writer of {self.path!r} is closed")
        try:
            for piece in frames.make_header(len(payload)), payload, frames.checksum(payload):
                self._file.write(self._compressor.compress(piece) if self._compressor else piece)
        except BaseException as error:
            self._fail(error)  # half a frame would damage all that follows
            raise
        self._count += 1

    def close(self) -> None:
        if self._loss:  # the caller may have taken the first error for that of one record
            raise OSError(self._loss)
        if self._file.closed:
            return
        try:
            if self._compressor:
                self._file.write(self._compressor.flush())
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            os.replace(self._partial, self._target)
        except BaseException as error:
            self._fail(error)
            raise
        self._reminder.detach()

    def __enter__(self) -> TFRecordWriter:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type:
            self._discard()
        else:
            self.close()

    def _fail(self, error: BaseException) -> None:
        self._discard()
        self._loss = (
            f"the writer of {self.path!r} is closed after {error!r}. That shard was not stored, "
            f"and the {self._count:,} records in it must be written again"
        )
        if isinstance(error, OSError):
            name_file(error, self.path)

    def _discard(self) -> None:
        self._reminder.detach()
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._partial)


class ShardWriter:
    """Writes shards named `pattern % 0`, `pattern % 1` and so on, such as "train-%05d.tfrecord".

    A shard has at most `maxcount` records, and at most `maxsize` bytes before compression unless
    one record is larger. `paths` lists the finished shards. Once a shard can't be stored, `write`
    and `close` raise.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        maxcount: int = 100_000,
        maxsize: float = 3e9,
        compression: str | None = None,
    ) -> None:
        self._pattern = _local_path(pattern)
        check_pattern(self._pattern)
        _check_compression(compression)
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
        self._shard.write(payload)
        self._count += 1
        self._size += size
        if self._count >= self._maxcount:
            self._finish_shard()

    def close(self) -> None:
        was_closed, self._closed = self._closed, True
        self._finish_shard()
        if not was_closed and (stale := other_shards(self._pattern, self.paths)):
            warnings.warn(
                f"{len(stale):,} other shards, from {stale[0]!r} to {stale[-1]!r}, have names like "
                f"the {len(self.paths):,} just written, so a glob would read them too. If an "
                "earlier run left them, delete them.",
                stacklevel=2,
            )

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if not error_type:
            self.close()
            return
        if self._shard:
            self._shard.__exit__(error_type)
        self._shard, self._closed = None, True

    def _finish_shard(self) -> None:
        # A shard that failed stays the current one, and so refuses all that follows.
        if self._shard:
            self._shard.close()
            self.paths.append(self._shard.path)
        self._shard, self._count, self._size = None, 0, 0


def check_pattern(pattern: str) -> None:
    try:
        is_numbered = pattern % 0 != pattern % 1
    except (TypeError, ValueError):
        is_numbered = False
    if not is_numbered:
        raise ValueError(f"the pattern needs one place for a number, like %05d; got {pattern!r}")


def other_shards(pattern: str, paths: list[str]) -> list[str]:
    """The files that have `pattern`'s name with any number, and are not among `paths`."""
    mark = 10**18 + 1
    start, _, end = os.path.normpath(pattern % mark).partition(str(mark))
    found = set(glob.glob(f"{glob.escape(start)}*{glob.escape(end)}"))
    found -= set(map(os.path.normpath, paths))
    return sorted(path for path in found if path.removeprefix(start).removesuffix(end).isdigit())


def choose_compression(path: str, compression: str | None) -> str | None:
    _check_compression(compression)
    suffix = os.path.splitext(path)[1]
    named = _CODEC_OF_SUFFIX.get(suffix.lower())
    if compression is None and named in _WINDOW_BITS:
        return named
    if named not in (None, compression):
        warnings.warn(
            f"A name that ends in {suffix} promises {named} data, but the shard gets "
            f"{compression or 'plain'} data, which will mislead other readers. Change the name.",
            stacklevel=3,
        )
    return compression


def _check_compression(compression: str | None) -> None:
    if compression is not None and compression not in _WINDOW_BITS:
        raise ValueError(f'compression must be None, "gzip" or "zlib"; got {compression!r}')


def _local_path(path: str | os.PathLike[str]) -> str:
    if (local := local_path(os.fspath(path))) is None:
        raise ValueError("writers take local paths, not URLs; write the shards, then upload them")
    return local
