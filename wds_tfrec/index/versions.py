"""Two ways to tell that a shard has changed.

A *stamp* is a file's times or an object's ETag. It sees every change, but a copy has another, so it
serves the cache. A *version* is the size and a digest of both ends. It survives a copy, so it
serves manifests and states.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ..storage import Storage, local_path
from .counter import in_parallel

_MOST_SAMPLES = 32
_END_BYTES = 1 << 10  # the end holds a checksum of the last record, or of all that is compressed


class Stamp(NamedTuple):
    place: str
    facts: list[Any]  # the first is the size, if that is known

    @property
    def size(self) -> int | None:
        return self.facts[0]


def stamps_of(storage: Storage, urls: Sequence[str]) -> list[Stamp | None]:
    """None where there is no telling."""

    def stamp_of(url: str) -> Stamp | None:
        try:
            return Stamp(*found) if (found := storage.version(url)) else None
        except OSError:  # reading will report it
            return None

    is_local = all(map(local_path, urls))
    return list(map(stamp_of, urls) if is_local else in_parallel(stamp_of, urls, "Finding shards"))


def version_of(storage: Storage, url: str) -> str | None:
    """None where there is no telling."""
    try:
        ends = storage.ends(url, _END_BYTES)
    except OSError:  # reading will report it
        return None
    return ends and f"{ends[0]}:{hashlib.blake2b(ends[1] + ends[2], digest_size=8).hexdigest()}"


def stored_size(storage: Storage, url: str) -> int | None:
    """From a cached copy too. None where there is no telling."""
    if not url.startswith("pipe:"):
        with contextlib.suppress(OSError), storage.open(url, stop=1) as stream:
            stream.read(1)
            return stream.size
    return None


def versions_of(storage: Storage, urls: Sequence[str]) -> list[str | None]:
    look = partial(version_of, storage)
    if not all(map(local_path, urls)):
        with contextlib.suppress(RuntimeError):  # no thread starts once Python is exiting
            return list(in_parallel(look, urls, "Finding shards"))
    return list(map(look, urls))


def some_of(urls: Sequence[str]) -> Sequence[str]:
    """As many as each start of a job can afford to look at."""
    return urls[:: -(-len(urls) // _MOST_SAMPLES) or 1]
