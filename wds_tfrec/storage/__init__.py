"""Patterns to URLs, and URLs to byte streams."""

from __future__ import annotations

import io
import itertools
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from . import patterns
from .pipes import PipeStream
from .urls import local_path, parent, redact, resolve, shown

__all__ = ["Storage", "local_path", "parent", "redact", "resolve"]

MAX_JSON_BYTES = 256 << 20
MAX_JSON_DEPTH = 100


class Storage:
    """How shards are reached. It holds only settings, so it can be pickled, forked and shared."""

    def __init__(
        self,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: float | None = None,
        timeout: float = 30.0,
        retries: int = 8,
    ) -> None:
        pass

    def expand(self, urls: patterns.Urls) -> list[str]:
        """The shards that patterns name, in the order given; each glob is sorted."""
        return patterns.expand(urls, lambda pattern: [])

    def open(self, url: str, offset: int = 0) -> io.RawIOBase:
        """The bytes of `url` from `offset` on. The URL is taken literally."""
        if url.startswith("pipe:"):
            return PipeStream(url, offset)
        path = local_path(url)
        assert path is not None
        file = io.FileIO(path)
        if offset:
            file.seek(offset)
        return file

    def read_bytes(self, url: str, *, limit: int) -> bytes:
        """A whole file, or ValueError as soon as it passes `limit` bytes."""
        content = io.BytesIO()
        with self.open(url) as stream:
            while chunk := stream.read(1 << 18):
                content.write(chunk)
                if content.tell() > limit:
                    raise ValueError(f"{shown(url)} is larger than the limit of {limit:,} bytes.")
        return content.getvalue()

    def read_json(self, url: str) -> Any:
        content = self.read_bytes(url, limit=MAX_JSON_BYTES)
        try:
            text = content.decode("utf-8-sig")
            _check_nesting(text)
            return json.loads(text)
        except ValueError as error:
            raise ValueError(f"{shown(url)} can't be read as JSON: {error}") from None

    def exists(self, url: str) -> bool:
        path = local_path(url)
        return path is not None and os.path.exists(path)

    def list_folder(self, url: str) -> list[str]:
        """The sorted names of the files and folders in a folder."""
        return sorted(os.listdir(local_path(url)))


def _check_nesting(text: str) -> None:
    """Refuses what would overflow the stack of the parser, or of code that walks the result."""
    without_escapes = text.replace("\\\\", "").replace('\\"', "")
    brackets = re.sub(r'"[^"]*"|[^][{}"]+|"', "", without_escapes)
    depths = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    if any(depth > MAX_JSON_DEPTH for depth in depths):
        raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} deep, which is the limit")
