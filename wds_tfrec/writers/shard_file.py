"""Payloads to the bytes of one shard."""

from __future__ import annotations

import os
import zlib

from ..format import frames
from ..storage.staging import Staging

_BUFFER_BYTES = 64 << 10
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


class ShardFile:
    """A draft of `staging`. `size` counts bytes before compression."""

    def __init__(self, staging: Staging, path: str, compression: str | None) -> None:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        self.path, self._draft = path, staging.start(path)
        self._compressor = (
            zlib.compressobj(wbits=_WINDOW_BITS[compression]) if compression else None
        )
        self._buffer = bytearray()
        self.count = self.size = 0

    @property
    def draft_path(self) -> str:
        """Where it lies until it is published."""
        return self._draft.hidden

    def write(self, payload: bytes) -> None:
        for piece in frames.make_header(len(payload)), payload, frames.checksum(payload):
            stored = self._compressor.compress(piece) if self._compressor else piece
            if len(self._buffer) + len(stored) <= _BUFFER_BYTES:
                self._buffer += stored
            else:
                self._flush()
                self._draft.write(stored)
        self.count += 1
        self.size += len(payload) + frames.OVERHEAD

    def finish(self) -> None:
        if self._compressor:
            self._buffer += self._compressor.flush()
        self._flush()
        self._draft.finish()

    def _flush(self) -> None:
        self._draft.write(self._buffer)
        self._buffer.clear()


def choose_compression(path: str, compression: str | None) -> str | None:
    """None follows the name. Other readers trust a name, so a shard never belies it."""
    if compression is not None and compression not in _WINDOW_BITS:
        raise ValueError(f'compression must be None, "gzip" or "zlib"; got {compression!r}')
    suffix = os.path.splitext(path)[1]
    named = _CODEC_OF_SUFFIX.get(suffix.lower())
    if compression is None and named in _WINDOW_BITS:
        return named
    if named not in (None, compression):
        raise ValueError(
            f"A name that ends in {suffix} promises {named} data, but the shard would get "
            f"{compression or 'plain'} data, which would mislead other readers. Change the name."
        )
    return compression
