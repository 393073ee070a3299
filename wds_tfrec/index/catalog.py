"""A dataset's shard list, with its counts where they are known or can be taken."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import operator
import os
import stat
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..errors import DataError
from ..forking import cached_property
from ..format import MAX_RECORD_SIZE, RecordReader
from ..format.restart_points import TRAILERS
from ..plan.subsets import Narrowing, Subset
from ..storage import Storage, local_path, redact
from ..storage.mounts import warn_of_counting_a_mounted_bucket
from ..storage.urls import identity
from ..storage.versions import Versions
from .counter import in_parallel
from .files import Manifest, file_identity, file_name
from .idx import read_idx
from .marks import Marks
from .scanning import count_shards, wrongly_empty
from .shard import ShardIndex

CURES = 'Write a manifest with `wds-tfrec index`, or pass counts= (a list, a function or "scan")'


class Catalog:
    """Shared by all datasets made from one, so that its shards are counted once."""

    def __init__(
        self,
        storage: Storage,
        urls: list[str],
        indexes: list[ShardIndex] | None = None,
        *,
        scan: bool = False,
        subset: Subset | None = None,
    ) -> None:
        self.storage, self.urls, self.indexes, self.subset = storage, urls, indexes, subset
        self.is_given, self.given = indexes is not None, indexes or ()
        self.is_shuffled = False  # as it is stored, so that any one shard is a fair sample
        self._has_same_offsets = False  # as every other host has
        self._has_checked_empty_shards = False
        self.has_counts = self.is_given or scan
        self.cuts: dict[Any, Any] = {}  # kept, as every epoch and saved state needs them
        self.versions: Versions = {}  # of the shards, for a pass that outlasts an epoch
        self.is_local = all(local_path(url) for url in urls)

    @classmethod
    def build(cls, storage: Storage, urls: Any, counts: Any = None, index: Any = None) -> Catalog:
        if counts is not None and index is not None:
            raise ValueError("counts= and index= both give the counts: pass only one.")
        urls, indexes = _with_manifests_opened(storage, storage.expand(urls))
        if isinstance(counts, str) and counts == "scan":
            return cls(storage, urls, scan=True)
        if counts is not None:
            indexes = _from_counts(urls, counts)
        elif index is not None:
            indexes = _from_index(storage, urls, index)
        return cls(storage, urls, indexes)

    @classmethod
    def of_parts(
        cls, storage: Storage, parts: Sequence[tuple[str, int, range]], index: Any = None
    ) -> Catalog:
        """From (URL, the shard's record count, the records to use) for each shard."""
        urls, counts = [url for url, _, _ in parts], [records for _, records, _ in parts]
        indexes = _from_counts(urls, counts) if index is None else _from_index(storage, urls, index)
        for url, count, shard in zip(urls, counts, indexes, strict=True):
            if shard.records != count:
                raise ValueError(
                    f"index= gives {redact(url)!r} {shard.records:,} records, and the folder's "
                    f"description {count:,}. Write it anew with `wds-tfrec index`."
                )
        return cls(storage, urls, indexes, subset=Subset([part for _, _, part in parts]))

    def uncounted(self) -> Catalog:
        """The whole shards, for a reader that holds them against no count."""
        return Catalog(self.storage, self.urls)

    def narrowed(self, narrowing: Narrowing) -> Catalog:
        """It needs to be counted already."""
        assert self.indexes is not None
        catalog = copy.copy(self)
        subset = self.subset or Subset([range(shard.records) for shard in self.indexes])
        catalog.subset = subset.narrowed(narrowing)
        catalog.has_counts, catalog.cuts = True, {}
        vars(catalog).pop("fingerprint", None)
        return catalog

    @cached_property
    def names(self) -> list[str]:
        """The URLs as samples and messages show them."""
        return [redact(url) for url in self.urls]

    @cached_property
    def sizes(self) -> list[int] | None:
        """Of local shards in bytes, with 0 for a missing one. None if any is not a plain file."""
        sizes = [_file_size(url) for url in self.urls] if self.is_local else [None]
        return None if None in sizes else [size or 0 for size in sizes]

    @cached_property
    def has_pipes(self) -> bool:
        """Whether some data comes from a command or a named pipe, which give it only once."""
        paths = filter(None, map(local_path, self.urls))
        return any(url.startswith("pipe:") for url in self.urls) or any(map(_is_named_pipe, paths))

    @property
    def is_on_disk(self) -> bool:
        """If so, it is counted when that is first needed."""
        return self.is_local and not self.has_pipes

    @property
    def has_index_at_hand(self) -> bool:
        """Whether the offsets of its records can be had with no download."""
        return self.is_on_disk or (self.is_given and not self.lacks_offsets)

    @cached_property
    def compression(self) -> str:
        """As far as the first shard with data tells."""
        if (first := self._first_with_data) is None:
            return "none"
        if self.given and (known := self.given[first].compression):
            return known
        stream = self.storage.open(self.urls[first], stop=16)
        with RecordReader(stream, self.names[first]) as reader:
            return reader.compression

    @property
    def is_compressed(self) -> bool:
        return self.compression != "none"

    @property
    def _first_with_data(self) -> int | None:
        places = (p for p in range(len(self.urls)) if not self.given or self.given[p].records)
        return next((p for p in places if self.given or not self.sizes or self.sizes[p]), None)

    def count(
        self, *, strict: bool, max_record_size: int = MAX_RECORD_SIZE, to_seek: bool = False
    ) -> np.ndarray:
        """The number of records to use in each shard. `to_seek` also prepares `marks`.

        For that it reads all shards, if the given counts lack offsets.
        """
        scan = partial(count_shards, self.storage, self.urls, max_record_size=max_record_size)
        scan = partial(scan, is_unasked=self.is_given or not self.has_counts)
        if not self.is_given and (self.indexes is None or to_seek > self._has_same_offsets):
            warn_of_counting_a_mounted_bucket(self.urls)
            self.indexes = scan(strict=strict, same_offsets=to_seek)
        elif to_seek > self._has_same_offsets and self.lacks_offsets:
            assert self.indexes is not None
            pairs = zip(self.indexes, scan(strict=False, same_offsets=True), strict=True)
            # A wrong count is kept, and so is reported when that shard is read.
            self.indexes = [new if new.records == old.records else old for old, new in pairs]
        self._has_same_offsets |= to_seek
        if self.subset:
            return self.subset.counts
        return np.array([shard.records for shard in self.indexes or ()], np.int64)

    def check_empty_shards(self, handler: Callable[[Exception], object]) -> None:
        """Takes each given count of 0 that is wrong to the handler, once."""
        if self.is_given and not (self._has_checked_empty_shards or self.has_pipes):
            pairs = zip(self.urls, self.indexes or (), strict=True)
            empty = [url for url, shard in pairs if not shard.records]
            empty = [url for url in empty if not local_path(url) or _file_size(url)]
            for error in wrongly_empty(self.storage, empty):
                handler(error)
        self._has_checked_empty_shards = True

    @cached_property
    def marks(self) -> Marks | None:
        """None unless a reader can seek in every shard."""
        assert self.indexes is not None and self._has_same_offsets
        if self.has_pipes:
            return None
        marks = Marks.of(self.indexes, self.sizes)
        return None if marks and self._has_useless_offsets(self.indexes) else marks

    @property
    def obstacle_to_seeking(self) -> str:
        """Why a reader can't start anywhere, as far as that shows without counting."""
        if self.has_pipes:
            return "a pipe can't seek"
        if self._obstacle_in_shards or not self._has_same_offsets or self.marks:
            return self._obstacle_in_shards
        return "some shards have no offsets"

    @cached_property
    def _obstacle_in_shards(self) -> str:
        with contextlib.suppress(OSError, DataError):  # reading will report it
            if not self.storage.serves_ranges(self.urls[self._first_with_data or 0]):
                return "the store serves these shards only whole"
            if self.compression not in ("none", *TRAILERS):
                return f"the shards are compressed with {self.compression}"
        return ""

    @cached_property
    def lacks_offsets(self) -> bool:
        """Whether counts were given, but not all that it takes to seek."""
        has_gaps = any(shard.records and not shard.offsets for shard in self.given)
        return has_gaps or self._has_useless_offsets(self.given)

    def _has_useless_offsets(self, indexes: Sequence[ShardIndex]) -> bool:
        """An .idx file does not say whether its shard is compressed."""
        is_unsure = any(shard.offsets and not shard.compression for shard in indexes)
        with contextlib.suppress(OSError, DataError):  # reading will report it
            return is_unsure and self.is_compressed
        return False

    @cached_property
    def fingerprint(self) -> str:
        """Tells datasets apart without counting them, and stays the same when a folder moves."""
        parts, narrowings = (self.subset.parts, self.subset.narrowings) if self.subset else ((), ())
        facts: list[Any] = [[[part.start, part.stop] for part in parts], *map(list, narrowings)]
        if self.is_local:
            probed = -(-len(self.urls) // 16)
            facts += [_local_facts(url, place % probed == 0) for place, url in enumerate(self.urls)]
        elif self.is_given and self.indexes:
            facts += [
                [file_identity(u), s.records] for u, s in zip(self.urls, self.indexes, strict=True)
            ]
        else:
            facts += map(identity, self.urls)
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]


def _file_size(url: str) -> int | None:
    try:
        found = os.stat(local_path(url) or "")
    except FileNotFoundError:
        return 0
    return found.st_size if stat.S_ISREG(found.st_mode) else None


def _is_named_pipe(path: str) -> bool:
    with contextlib.suppress(OSError):  # reading will report it
        mode = os.stat(path).st_mode
        return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))
    return False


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
) -> tuple[list[str], list[ShardIndex] | None]:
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
    return located, [shard for manifest in manifests for shard in manifest.indexes]


def _from_counts(urls: list[str], counts: Any) -> list[ShardIndex]:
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
    return [ShardIndex(number) for number in numbers]


def _from_index(storage: Storage, urls: list[str], index: Any) -> list[ShardIndex]:
    files = [os.fspath(index(url)) for url in urls] if callable(index) else storage.expand(index)
    if len(files) == 1 and _is_manifest(files[0]):
        return Manifest.read(storage, files[0]).indexes_for(urls)
    if len(files) != len(urls):
        raise ValueError(f"index= names {len(files)} files for {len(urls)} shards.")
    return list(
        in_parallel(lambda file: ShardIndex.of(*read_idx(storage, file), None, len(urls)), files)
    )
