"""The file in which `counted` keeps its counts."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ..errors import printable
from ..plan.seeds import derive
from ..storage import MAX_JSON_BYTES, Storage, local_path
from ..storage.staging import Staging, replace_file
from ..storage.urls import shown
from .cache import Cache, name_for
from .catalog import Catalog
from .files import name_facts
from .items import SHARD, WIDTH, ItemCounts, ShardItems
from .versions import some_of, versions_of

FORMAT = "wds_tfrec counts"
_VERSION, _SCATTERED_VERSION = 1, 2  # the first has only gained fields that a reader may ignore
_CHECKED = "records", "offsets", "items", "inflated", "extents"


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

    def read(self, fingerprint: str | None) -> ItemCounts | None:
        """None if there is none. Raises ValueError if it is for something else."""
        try:
            content = self._storage.read_json(self._url)
        except FileNotFoundError:
            return None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ValueError(
                f"{shown(self._url)} exists and is not a file of counts. Name another."
            )
        if (version := content.get("version")) not in (_VERSION, _SCATTERED_VERSION):
            self._refuse(f"has format version {version!r}, and this release reads 1 and 2")
        if content.get("verbs") != self._made_by:
            theirs, ours = printable(str(content.get("verbs"))), self._made_by
            self._refuse(f"was counted for the verbs [{theirs}], and this chain has [{ours}]")
        entries: Any = content.get("shards")
        is_scattered = version == _SCATTERED_VERSION
        blocks: Any = content.get("parts") if is_scattered else entries
        seed = content.get("seed")
        if not (
            all(isinstance(each, list) and each for each in (entries, blocks))
            and all(isinstance(entry, dict) for entry in entries)
            and all(_is_sound(each, len(entries) if is_scattered else 0) for each in blocks)
            and (content.get("check") == _check_of(seed, blocks) or not is_scattered)
        ):
            self._refuse("is damaged: its lists of records, offsets and items don't fit each other")
        self._check_data(entries)
        if content.get("subset") != _describe_subset(self._catalog):
            self._refuse("was counted for another slice, fold or split of these shards")
        shards = [ShardItems(*map(each.get, ShardItems._fields)) for each in blocks]
        is_current = fingerprint is not None and fingerprint == content.get("fingerprint")
        is_current = is_current and (is_scattered or self._has_same_versions(entries))
        return ItemCounts(
            shards,
            content.get("fingerprint"),
            self.cure,
            seed if is_scattered else None,
            is_current,
        )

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
            if written := self.read(counts.fingerprint):
                return written
            if self._path:
                replace_file(self._path, self._text(counts))
            else:
                self._storage.write_bytes(self._url, self._text(counts).encode())
        return counts

    def _text(self, counts: ItemCounts) -> str:
        head = {"format": FORMAT, "version": _VERSION, "verbs": self._made_by}
        head |= {"subset": _describe_subset(self._catalog), "fingerprint": counts.fingerprint}
        shards, facts = counts.shards, _facts(self._catalog)
        versions = versions_of(self._catalog.storage, self._catalog.urls)
        facts = [one | {"version": version} for one, version in zip(facts, versions, strict=True)]
        if sum(len(shard.kept or "") for shard in shards) > MAX_JSON_BYTES // 2:
            # They only save work.
            shards = [shard._replace(kept=None, checks=None) for shard in shards]
        blocks = list(map(_stored, shards))
        if counts.seed is None:
            lists = {"shards": [one | other for one, other in zip(facts, blocks, strict=True)]}
        else:
            head |= {"version": _SCATTERED_VERSION, "seed": counts.seed}
            head |= {"check": _check_of(counts.seed, blocks)}
            lists = {"shards": facts, "parts": blocks}
        text = json.dumps(head)[:-1]
        for name, entries in lists.items():  # one line each, so that people can diff them
            lines = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
            text += f', "{name}": [\n{lines}\n]'
        text += "}\n"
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

    def _has_same_versions(self, entries: list[Any]) -> bool:
        """It looks at some shards with blocks that may never be read. Reading checks the others."""
        pairs = zip(self._catalog.urls, entries, strict=True)
        noted = {url: e.get("version") for url, e in pairs if 0 in e["items"] or "groups" in e}
        found = versions_of(self._catalog.storage, urls := some_of(list(noted)))
        return all(noted[url] in (None, version) for url, version in zip(urls, found, strict=True))

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{shown(self._url)} {reason}. Delete it to count again, or name another.")


def describe_counts(catalog: Catalog) -> list[Any]:
    """Which records of its shards a catalog has, as far as the user has said."""
    given = [shard.records for shard in catalog.indexes or ()] if catalog.is_given else None
    return [given, _describe_subset(catalog)]


def _facts(catalog: Catalog) -> list[dict[str, Any]]:
    """What stays the same when shards are copied to another disk or to a bucket."""
    unknown = [None] * len(catalog.urls)
    counts = [e.records for e in catalog.indexes or ()] if catalog.is_given else unknown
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


def _check_of(seed: Any, parts: list[Any]) -> str:
    """Nothing else would show that an extent or a part is missing."""
    return name_for(seed, [[part.get(field) for field in _CHECKED] for part in parts])


def _is_sound(entry: Any, scattered_over: int) -> bool:
    """`scattered_over` is the number of shards if the entry is a part, and else 0."""
    if not isinstance(entry, dict):
        return False
    shard = ShardItems(*map(entry.get, ShardItems._fields))  # type: ignore[arg-type]
    borders = [shard.offsets, [] if shard.inflated is None else shard.inflated]
    left_out = {} if shard.left_out is None else shard.left_out
    return (
        isinstance(left_out, dict)
        and all(map(_are_counts, (shard.records, shard.items, *borders, [*left_out.values()])))
        and _are_counts([shard.item_bytes])
        and len(shard.records) == len(shard.items) + 1
        and all(len(each) in (0, len(shard.records)) for each in borders)
        and all(a < b for each in (shard.records, *borders) for a, b in pairwise(each))
        and (shard.kept is shard.checks is None or _fits_its_bits(shard))
        and (shard.groups is None or _fits_its_labels(shard))
        and (_fits_its_extents(shard, scattered_over) if scattered_over else shard.extents is None)
    )


def _are_counts(values: Any) -> bool:
    return isinstance(values, list) and all(type(v) is int and 0 <= v < 1 << 56 for v in values)


def _fits_its_bits(shard: ShardItems) -> bool:
    try:
        octets = np.frombuffer(base64.b64decode(shard.kept or "", validate=True), np.uint8)
    except (TypeError, ValueError):
        return False
    starts = np.array(shard.records) - shard.records[0]
    has_checks = _are_counts(shard.checks) and len(shard.checks or ()) == len(shard.items)
    if not has_checks or len(octets) != -(-starts[-1] // 8):
        return False
    kept = np.flatnonzero(np.unpackbits(octets))
    return np.diff(kept.searchsorted(starts)).tolist() == shard.items


def _fits_its_labels(shard: ShardItems) -> bool:
    try:
        return len(shard.labels) == sum(shard.items)
    except (TypeError, ValueError, OverflowError, zlib.error):
        return False


def _fits_its_extents(part: ShardItems, shards: int) -> bool:
    blocks = part.extents
    return (
        isinstance(blocks, list)
        and len(blocks) == len(part.items) == len(part.borders) - 1
        and all(_are_counts(each) and each and not len(each) % WIDTH for each in blocks)
        and all(max(each[SHARD::WIDTH]) < shards for each in blocks)
    )
