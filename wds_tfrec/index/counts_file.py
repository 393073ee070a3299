"""The file in which `counted` keeps its counts."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from ..errors import printable
from ..plan.seeds import derive
from ..storage import MAX_JSON_BYTES, Storage, local_path
from ..storage.staging import Staging, replace_file
from ..storage.urls import shown
from .cache import Cache, name_for
from .catalog import Catalog
from .files import name_facts
from .items import ItemCounts, ShardItems

FORMAT, VERSION = "wds_tfrec counts", 1


class CountsFile:
    """For the shards of a catalog, and for the verbs that `made_by` describes."""

    def __init__(self, url: str, catalog: Catalog, made_by: str, other_cure: str) -> None:
        self._url, self._catalog, self._made_by = url, catalog, made_by
        self.cure = f"Delete {shown(url)} to count again. {other_cure}"
        if (path := local_path(url)) is None:
            self._path, self._storage = None, catalog.storage
            self._unfinished = Cache.of_host("unfinished", url)
        else:  # hosts that will share the file can then share the work
            self._path, self._storage = Path(path), Storage()
            name = f".{name_for(self._path.name)}.counting"
            self._unfinished = Cache(self._path.absolute().with_name(name))

    def read(self) -> ItemCounts | None:
        """None if there is none. Raises ValueError if it is for something else."""
        try:
            content = self._storage.read_json(self._url)
        except FileNotFoundError:
            return None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ValueError(
                f"{shown(self._url)} exists and is not a file of counts. Name another."
            )
        if (version := content.get("version")) != VERSION:
            self._refuse(f"has format version {version!r}, and this release reads 1")
        if content.get("verbs") != self._made_by:
            theirs, ours = printable(str(content.get("verbs"))), self._made_by
            self._refuse(f"was counted for the verbs [{theirs}], and this chain has [{ours}]")
        entries = content.get("shards")
        if not (isinstance(entries, list) and all(map(_is_sound, entries))):
            self._refuse("is damaged: its lists of records, offsets and items don't fit each other")
        self._check_data(entries)
        if content.get("subset") != _describe_subset(self._catalog):
            self._refuse("was counted for another slice, fold or split of these shards")
        shards = [ShardItems(*map(entry.get, ShardItems._fields)) for entry in entries]
        return ItemCounts(self._made_by, content.get("fingerprint"), shards, self.cure)

    @contextlib.contextmanager
    def being_counted(self) -> Iterator[Cache]:
        """Raises unless the file can be written. Gives a cache that lasts until it has been."""
        self._storage.check_writable(self._url)
        if self._path:
            with contextlib.suppress(FileExistsError):  # the next step says what is wrong
                self._path.parent.mkdir(parents=True)
            with Staging() as staging:
                staging.start(os.fspath(self._path))
        with self._unfinished.until_done():
            yield self._unfinished

    def write_once(self, counts: ItemCounts) -> ItemCounts:
        """Returns what the file holds. Of the ranks that share the count, the first writes it."""
        with self._unfinished.entry("writing").locked(waits=True):
            if written := self.read():
                return written
            if self._path:
                replace_file(self._path, self._text(counts))
            else:
                self._storage.write_bytes(self._url, self._text(counts).encode())
        return counts

    def _text(self, counts: ItemCounts) -> str:
        head = {"format": FORMAT, "version": VERSION, "verbs": self._made_by}
        lines = [
            json.dumps({**facts, **_stored(shard)}, separators=(",", ":"))
            for facts, shard in zip(_facts(self._catalog), counts.shards, strict=True)
        ]
        head |= {"subset": _describe_subset(self._catalog), "fingerprint": counts.fingerprint}
        text = json.dumps(head)[:-1] + ', "shards": [\n' + ",\n".join(lines) + "\n]}\n"
        if len(text) > MAX_JSON_BYTES:
            raise ValueError(
                f"The counts would take {len(text):,} bytes, and none over {MAX_JSON_BYTES:,} are "
                "read. Count the shards as several datasets, and join them with wds_tfrec.mix."
            )
        return text

    def _check_data(self, entries: list[Any]) -> None:
        if len(entries) != (shards := len(self._catalog.urls)):
            self._refuse(f"was counted for {len(entries)} shards, and there are {shards}")
        for entry, present in zip(entries, _facts(self._catalog), strict=True):
            name = present["name"] or "a shard"
            for fact, value in present.items():
                if None not in (value, entry.get(fact)) and value != entry[fact]:
                    self._refuse(
                        f"was counted for other data: the {fact} of {name!r} is "
                        f"{value!r}, and was {entry[fact]!r}"
                    )

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{shown(self._url)} {reason}. Delete it to count again, or name another.")


def describe_counts(catalog: Catalog) -> list[Any]:
    """Which records of its shards a catalog has, as far as the user has said."""
    given = [shard.records for shard in catalog.extents or ()] if catalog.is_given else None
    return [given, _describe_subset(catalog)]


def _facts(catalog: Catalog) -> list[dict[str, Any]]:
    """What stays the same when shards are copied to another disk or to a bucket."""
    unknown = [None] * len(catalog.urls)
    counts = [e.records for e in catalog.extents or ()] if catalog.is_given else unknown
    return [
        {**name_facts(url), "size": size, "count": count}
        for url, size, count in zip(catalog.urls, catalog.sizes or unknown, counts, strict=True)
    ]


def _stored(shard: ShardItems) -> dict[str, Any]:
    return {field: value for field, value in shard._asdict().items() if value is not None}


def _describe_subset(catalog: Catalog) -> str | None:
    if (subset := catalog.subset) is None:
        return None
    return f"{derive([(p.start, p.stop) for p in subset.parts], subset.narrowings):016x}"


def _is_sound(entry: Any) -> bool:
    def are_counts(values: Any) -> bool:
        return isinstance(values, list) and all(type(v) is int and 0 <= v < 1 << 56 for v in values)

    match entry:
        case {"records": records, "offsets": offsets, "items": items, "item_bytes": int()}:
            return (
                all(map(are_counts, (records, offsets, items)))
                and isinstance(left_out := entry.get("left_out", {}), dict)
                and are_counts(list(left_out.values()))
                and len(records) == len(items) + 1
                and len(offsets) in (0, len(records))
                and all(a < b for each in (records, offsets) for a, b in pairwise(each))
            )
    return False
