"""A dataset's shard list, with its counts where they are known or can be taken."""

from __future__ import annotations

import contextlib
import hashlib
import operator
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..format import MAX_RECORD_SIZE
from ..storage import Storage, local_path, redact
from ..storage.mounts import warn_of_counting_a_mounted_bucket
from .counting import Extent, count_shards, in_parallel
from .files import Manifest, file_name, read_idx

CURES = 'Write a manifest with `wds-tfrec index`, or pass counts= (a list, a function or "scan")'


class Catalog:
    def __init__(
        self,
        storage: Storage,
        urls: list[str],
        extents: list[Extent] | None = None,
        *,
        scan: bool = False,
        parts: list[range] | None = None,
    ) -> None:
        """`parts` narrows each shard to some of its records; it needs `extents`."""
        self.storage, self.urls, self.extents, self.parts = storage, urls, extents, parts
        self._is_given = extents is not None
        self.has_counts = self._is_given or scan
        self.is_local = all(local_path(url) for url in urls)

    @classmethod
    def build(cls, storage: Storage, urls: Any, counts: Any = None, index: Any = None) -> Catalog:
        if counts is not None and index is not None:
            raise ValueError("counts= and index= both give the counts: pass only one.")
        urls, extents = _with_manifests_opened(storage, storage.expand(urls))
        if isinstance(counts, str) and counts == "scan":
            return cls(storage, urls, scan=True)
        if counts is not None:
            extents = _from_counts(urls, counts)
        elif index is not None:
            extents = _from_index(storage, urls, index)
        return cls(storage, urls, extents)

    @classmethod
    def of_parts(cls, storage: Storage, parts: Sequence[tuple[str, int, range]]) -> Catalog:
        """From (URL, the shard's record count, the records to use) for each shard."""
        extents = [Extent(records) for _, records, _ in parts]
        return cls(storage, [url for url, _, _ in parts], extents, parts=[p for _, _, p in parts])

    @cached_property
    def names(self) -> list[str]:
        """The URLs as samples and messages show them."""
        return [redact(url) for url in self.urls]

    def count(self, *, strict: bool, max_record_size: int = MAX_RECORD_SIZE) -> np.ndarray:
        """The number of records to use in each shard."""
        if self.extents is None:
            warn_of_counting_a_mounted_bucket(self.urls)
            self.extents = count_shards(
                self.storage, self.urls, strict=strict, max_record_size=max_record_size
            )
        if self.parts:
            return np.array([len(part) for part in self.parts], np.int64)
        return np.array([extent.records for extent in self.extents], np.int64)

    @cached_property
    def fingerprint(self) -> str:
        """Tells datasets apart without counting them, and stays the same when a folder moves."""
        facts: list[Any] = [[[part.start, part.stop] for part in self.parts or ()]]
        if self.is_local:
            probed = -(-len(self.urls) // 16)
            facts += [_local_facts(url, place % probed == 0) for place, url in enumerate(self.urls)]
        elif self._is_given and self.extents:
            facts += [
                [file_name(u), e.records] for u, e in zip(self.urls, self.extents, strict=True)
            ]
        else:
            facts += self.names
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]


def _local_facts(url: str, with_content: bool) -> list[Any]:
    path, facts = local_path(url) or "", [file_name(url)]
    with contextlib.suppress(OSError):
        size = os.path.getsize(path)
        facts.append(str(size))
        if with_content and size:
            with open(path, "rb") as file:
                ends = file.read(4096) + os.pread(file.fileno(), 4096, max(size - 4096, 0))
            facts.append(hashlib.sha256(ends).hexdigest())
    return facts


def _is_manifest(url: str) -> bool:
    return ".json" in url and not url.startswith("pipe:") and redact(url).endswith(".json")


def _with_manifests_opened(
    storage: Storage, urls: list[str]
) -> tuple[list[str], list[Extent] | None]:
    names = [url for url in urls if _is_manifest(url)]
    if not names:
        return urls, None
    if len(names) < len(urls):
        raise ValueError(
            f"The URLs mix shards with the JSON file {redact(names[0])!r}. Narrow the pattern to "
            "the shards, or pass only manifests."
        )
    manifests = [Manifest.read(storage, url) for url in urls]
    located = [url for manifest in manifests for url in manifest.locate(storage)]
    return located, [extent for manifest in manifests for extent in manifest.extents]


def _from_counts(urls: list[str], counts: Any) -> list[Extent]:
    try:
        numbers = [operator.index(n) for n in (map(counts, urls) if callable(counts) else counts)]
    except TypeError as error:
        raise TypeError(
            f'counts= takes whole numbers, as a list or a function of the URL, or "scan": {error}'
        ) from error
    if len(numbers) != len(urls):
        raise ValueError(f"counts= has {len(numbers)} numbers for {len(urls)} shards.")
    if min(numbers) < 0:
        raise ValueError(f"counts= has the negative number {min(numbers)}.")
    return [Extent(number) for number in numbers]


def _from_index(storage: Storage, urls: list[str], index: Any) -> list[Extent]:
    files = [os.fspath(index(url)) for url in urls] if callable(index) else storage.expand(index)
    if len(files) == 1 and _is_manifest(files[0]):
        return Manifest.read(storage, files[0]).extents_for(urls)
    if len(files) != len(urls):
        raise ValueError(f"index= names {len(files)} files for {len(urls)} shards.")
    return list(in_parallel(lambda file: Extent.of(*read_idx(storage, file), None), files))
