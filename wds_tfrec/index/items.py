"""How many items each block of records gives, and the file that keeps it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..errors import printable
from ..plan.runs import COUNT, SHARD, Runs
from ..plan.seeds import derive
from ..storage import MAX_JSON_BYTES, Storage, local_path
from ..storage.urls import shown
from .catalog import Catalog
from .counting import replace_file
from .files import name_facts

FORMAT, VERSION = "wds_tfrec counts", 1


class ShardItems(NamedTuple):
    """The first two lists hold each block's start, and then the last one's end."""

    records: list[int]
    offsets: list[int]  # none in a compressed shard
    items: list[int]
    item_bytes: int  # about how much memory one takes
    left_out: dict[str, int] | None = None  # the counters of the blocks that gave no item


class ItemCounts:
    """For all shards of a catalog, and for the verbs that `made_by` describes."""

    def __init__(
        self, made_by: str, fingerprint: str | None, shards: Sequence[ShardItems], cure: str
    ) -> None:
        self.made_by, self.shards = made_by, list(shards)
        self.fingerprint = fingerprint  # of the functions that were counted, if they had one
        self.cure = cure  # for a block that gives another number
        self.edges = [np.cumsum([0, *shard.items], dtype=np.int64) for shard in shards]
        self.counts = np.array([edges[-1] for edges in self.edges], np.int64)
        self.digest = derive([(shard.records, shard.items) for shard in shards])
        # No plan leads to a block without items, so its counters go with the first item of its
        # shard, or else of a shard that has one.
        self.left_out = [Counter(shard.left_out) for shard in shards]
        for empty in np.flatnonzero(self.counts == 0) if self.counts.any() else ():
            self.left_out[self.counts.argmax()] += self.left_out[empty]

    def bytes_of(self, runs: Runs) -> float:
        """About how much memory these items would take."""
        item_bytes = np.array([shard.item_bytes for shard in self.shards])
        return float(item_bytes[runs[:, SHARD]] @ runs[:, COUNT])

    @classmethod
    def read(
        cls, storage: Storage, url: str, catalog: Catalog, made_by: str, cure: str
    ) -> ItemCounts:
        """Raises FileNotFoundError if there is none, and ValueError if it is for something else."""

        def refuse(reason: str) -> NoReturn:
            raise ValueError(f"{shown(url)} {reason}. Delete it to count again, or name another.")

        content = storage.read_json(url)
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ValueError(f"{shown(url)} exists and is not a file of counts. Name another.")
        if content.get("version") != VERSION:
            refuse(f"has format version {content.get('version')!r}, and this release reads 1")
        if content.get("verbs") != made_by:
            theirs = printable(str(content.get("verbs")))
            refuse(f"was counted for the verbs [{theirs}], and this chain has [{made_by}]")
        entries = content.get("shards")
        if not (isinstance(entries, list) and all(map(_is_sound, entries))):
            refuse("is damaged: its lists of records, offsets and items don't fit each other")
        if len(entries) != len(catalog.urls):
            refuse(f"was counted for {len(entries)} shards, and there are {len(catalog.urls)}")
        for entry, present in zip(entries, _facts(catalog), strict=True):
            name = present["name"] or "a shard"
            for fact, value in present.items():
                if None not in (value, entry.get(fact)) and value != entry[fact]:
                    refuse(
                        f"was counted for other data: the {fact} of {name!r} is "
                        f"{value!r}, and was {entry[fact]!r}"
                    )
        if content.get("subset") != _describe_subset(catalog):
            refuse("was counted for another slice, fold or split of these shards")
        shards = [ShardItems(*map(entry.get, ShardItems._fields)) for entry in entries]
        return cls(made_by, content.get("fingerprint"), shards, cure)

    def write(self, storage: Storage, url: str, catalog: Catalog) -> None:
        head = {"format": FORMAT, "version": VERSION, "verbs": self.made_by}
        lines = [
            json.dumps({**facts, **_stored(shard)}, separators=(",", ":"))
            for facts, shard in zip(_facts(catalog), self.shards, strict=True)
        ]
        head |= {"subset": _describe_subset(catalog), "fingerprint": self.fingerprint}
        text = json.dumps(head)[:-1]
        text += ', "shards": [\n' + ",\n".join(lines) + "\n]}\n"
        if len(text) > MAX_JSON_BYTES:
            raise ValueError(
                f"The counts would take {len(text):,} bytes, and none over {MAX_JSON_BYTES:,} are "
                "read. Count the shards as several datasets, and join them with wds_tfrec.mix."
            )
        if (path := local_path(url)) is None:
            storage.write_bytes(url, text.encode())
        else:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            replace_file(Path(path), text)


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
