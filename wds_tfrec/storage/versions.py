"""Holds each shard to the version that was first seen of it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import MutableMapping
from typing import Any

from ..errors import StaleError
from .urls import redact

# A size and a tag: a file's time, or a digest of what a store calls the version.
Version = tuple[Any, Any]
Versions = MutableMapping[str, Version]  # by URL


def version_digest(version: str | None) -> bytes:
    return hashlib.sha256(ascii(version).encode()).digest() if version else b""


def hold(versions: Versions | None, url: str, size: int | None, tag: int | str | None) -> None:
    """Notes what is new, and compares the rest. None is what a source or a copy doesn't tell."""
    seen = size, tag
    if versions is None or (noted := versions.setdefault(url, seen)) == seen:
        return
    if any(None not in pair and pair[0] != pair[1] for pair in zip(noted, seen, strict=True)):
        raise replaced(url)
    versions[url] = noted[0] if size is None else size, noted[1] if tag is None else tag


def hold_file(versions: Versions | None, url: str, status: os.stat_result) -> None:
    hold(versions, url, status.st_size, status.st_mtime_ns)


def replaced(url: str) -> StaleError:
    return StaleError(
        "the shard changed while it was being read, and going on would blend two versions. "
        "Give new data a new name, or index the shards anew and build the dataset again.",
        redact(url),
    )
