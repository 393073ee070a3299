"""Reads the starts of shards from all over the list, for a bounded amount of work."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import DataError
from ..format import RecordReader, Records
from ..index import Catalog
from ..plan.steps import ceil_div
from ..storage import Storage, local_path, redact
from .shards import locate

# Work is counted in bytes read, or what takes as long. It is not timed, so that results repeat.
_LOCAL = 24 << 20, 8, 128 << 10  # in all; shards to spread it over; to open a shard
_REMOTE = 12 << 20, 4, 1 << 20
_RECORDS_AT_ONCE = 256
_SHARDS_MEASURED = 1000


def find_shards(urls: list[str], options: dict[str, Any] | None) -> Catalog:
    """The shards that are there, with a warning for each that a TFDS folder lacks."""
    catalog, missing, _ = locate(Storage(storage_options=options), urls)
    for error in missing:
        warnings.warn(str(error), stacklevel=1)
    return catalog


class Sample:
    """Hands records to `take`, which returns the work that they were. Damage ends a shard."""

    def __init__(
        self,
        catalog: Catalog,
        take: Callable[[Records], int],
        *,
        everything: bool = False,
        at_least: int = 1,
    ) -> None:
        self.catalog, self._take = catalog, take
        self.records = self.shards = 0
        self.compressions: set[str] = set()
        self.damage: list[DataError] = []
        self._whole: list[int] = []  # the counts of the shards that were read to their end
        self._counted_records = self._counted_bytes = 0
        budget, spread, opening = _LOCAL if catalog.is_local else _REMOTE
        budget, spread = sys.maxsize if everything else budget, min(spread, len(catalog.urls))
        share, spent = budget // spread, 0
        with _progress() as self._advance:
            for place in _spread_out(len(catalog.urls)):
                # Shards without a record don't end the search at once, yet they do end it.
                if spent >= budget and (self.records >= at_least or self.shards >= 8 * spread):
                    break
                spent += opening + self._read(place, share, ceil_div(at_least, spread))
        if self.damage and not self.records:
            raise self.damage[0]
        self.is_complete = len(self._whole) == len(catalog.urls)

    def total(self) -> tuple[int, str]:
        """The number of records in all shards, and whether that is "exact", "about", "at least"."""
        urls = self.catalog.urls
        if self.is_complete:
            return self.records, "exact"
        if self.catalog.indexes:
            return sum(shard.records for shard in self.catalog.indexes), "exact"
        if self.catalog.is_local and self._counted_bytes and not self.damage:
            measured = urls[:: ceil_div(len(urls), _SHARDS_MEASURED)]
            size = sum(os.path.getsize(local_path(url) or "") for url in measured) / len(measured)
            each = size * self._counted_records / self._counted_bytes
        elif len(self._whole) == self.shards:
            each = self.records / self.shards
        else:
            return self.records, "at least"
        return max(int(float(f"{each * len(urls):.2g}")), self.records), "about"

    def _read(self, place: int, share: int, at_least: int) -> int:
        url, work = self.catalog.urls[place], 0
        stream = self.catalog.storage.open(url)
        self.shards += 1
        with RecordReader(stream, redact(url), shard=place) as reader:
            try:
                while work < share or reader.number < at_least:
                    if not (records := reader.read(_RECORDS_AT_ONCE)):
                        self._whole.append(reader.number)
                        break
                    work += self._take(records)
                    self.records += len(records)
                    self._advance(len(records))
            except DataError as error:
                self.damage.append(error)
            else:
                if self.catalog.is_local and stream.seekable():
                    self._measure(reader, stream)
            self.compressions.add(reader.compression)
        return work

    def _measure(self, reader: RecordReader, stream: io.RawIOBase) -> None:
        """Notes how many records lie in how many bytes of the file."""
        is_plain, step = reader.compression == "none", reader.number // 8 + 1
        # Inflating reads ahead, which only a longer stretch makes a small error.
        while not is_plain and stream.tell() < 2 << 20 and reader.offset < 8 << 20:
            if not reader.skip(step):
                break
        self._counted_records += reader.number
        self._counted_bytes += reader.offset if is_plain else stream.tell()


def _spread_out(count: int) -> Iterator[int]:
    """All places once: the first, the last, the middle, the quarters and so on."""
    yield from range(0, count, max(count - 1, 1))
    for power in reversed(range(count.bit_length())):
        yield from range(1 << power, count - 1, 2 << power)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[int], object]]:
    if not sys.stderr.isatty():  # importing tqdm is a good part of a quick run
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(desc="Reading", unit=" records", leave=False, delay=0.5) as bar:
        yield bar.update
