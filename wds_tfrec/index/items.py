"""How many items each block of records gives.

A block is the records that the head of a chain runs on at one time. Mostly they are neighbours, and
the blocks are listed shard by shard. *Scattered* blocks each take extents from all over the data.
They are listed in parts, which a plan takes for shards.
"""

from __future__ import annotations

import base64
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..forking import cached_property
from ..format import Records
from ..plan import runs as run
from ..plan.runs import Runs
from ..plan.seeds import derive

# The columns of an extent: COUNT records of SHARD from number FIRST on, in LENGTH bytes at OFFSET.
SHARD, FIRST, COUNT, OFFSET, LENGTH, ENDS_SHARD = range(WIDTH := 6)


class ShardItems(NamedTuple):
    """`records` and `offsets` hold each block's start, and then the last one's end.

    In a part of scattered blocks, they count as if its extents lay end to end.
    """

    records: list[int]
    offsets: list[int]  # none in a compressed shard, in which an earlier release would seek by them
    items: list[int]
    item_bytes: int  # about how much memory one takes
    left_out: dict[str, int] | None = None  # the counters of the blocks that gave no item
    inflated: list[int] | None = None  # the offsets in a compressed shard
    kept: str | None = None  # by a filter: a bit for each record from the first on, in base 64
    checks: list[int] | None = None  # of each block's records, for which alone those bits hold
    extents: Sequence[Sequence[int]] | None = None  # of each scattered block, row after row
    groups: str | None = None  # a byte for each item, deflated and in base 64

    @property
    def borders(self) -> list[int]:
        """The offsets, of whichever kind."""
        return self.offsets or self.inflated or []

    @property
    def labels(self) -> np.ndarray:
        """The group of each item."""
        packed = base64.b64decode(self.groups or "", validate=True)
        return np.frombuffer(zlib.decompressobj().decompress(packed, sum(self.items) + 1), np.uint8)

    def are_kept(self, numbers: np.ndarray) -> np.ndarray:
        """For some rising numbers of records. It decodes only their stretch of the text."""
        assert self.kept is not None
        places = numbers - self.records[0]
        first, last = (int(place) // 24 for place in places[[0, -1]])  # four letters each
        octets = base64.b64decode(self.kept[4 * first : 4 * last + 4])
        return np.unpackbits(np.frombuffer(octets, np.uint8))[places - 24 * first] > 0


def check_of(records: Records) -> int:
    """For `ShardItems.checks`."""
    return zlib.crc32(b"".join(records))


def kept_as_text(records: list[int], kept: np.ndarray) -> str:
    """For `ShardItems.kept`, from the numbers of the records that were kept."""
    bits = np.zeros(records[-1] - records[0], bool)
    bits[kept - records[0]] = True
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


def labels_as_text(labels: list[np.ndarray]) -> str:
    """For `ShardItems.groups`, from those of each block."""
    return base64.b64encode(zlib.compress(b"".join(map(np.ndarray.tobytes, labels)))).decode()


@dataclass(frozen=True, eq=False)
class ItemCounts:
    """For all shards of a catalog."""

    shards: Sequence[ShardItems]
    fingerprint: str | None  # of the functions that were counted, if they had one
    cure: str  # for a block that gives another number
    seed: int | None = None  # of the order within scattered blocks; None if they are not
    is_current: bool = True  # whether the functions and the data seem to be those that were counted

    @cached_property
    def edges(self) -> list[np.ndarray]:
        return [np.cumsum([0, *shard.items], dtype=np.int64) for shard in self.shards]

    @cached_property
    def counts(self) -> np.ndarray:
        return np.array([edges[-1] for edges in self.edges], np.int64)

    @cached_property
    def are_compressed(self) -> bool:
        return any(shard.inflated for shard in self.shards)

    @cached_property
    def digest(self) -> int:
        blocks = [(shard.records, shard.items) for shard in self.shards]
        return derive(blocks) if self.seed is None else derive(blocks, self.seed)

    @cached_property
    def left_out(self) -> list[Counter[str]]:
        """No plan leads to a block without items, so its counters go with the first item of its
        shard, or else of a shard that has one."""
        left_out, largest = [Counter(shard.left_out) for shard in self.shards], self.counts.argmax()
        for empty in np.flatnonzero(self.counts == 0) if self.counts.any() else ():
            left_out[largest] += left_out[empty]
        return left_out

    @cached_property
    def as_records(self) -> ItemCounts:
        """The same, for items that are held as the encoded records that a filter has kept."""

        def encoded(shard: ShardItems) -> ShardItems:
            if not (shard.borders and shard.items):
                return shard
            stored = shard.borders[-1] - shard.borders[0]
            return shard._replace(item_bytes=stored // (shard.records[-1] - shard.records[0]))

        return replace(self, shards=list(map(encoded, self.shards)))

    @cached_property
    def item_bytes(self) -> np.ndarray:
        return np.array([shard.item_bytes for shard in self.shards])

    @cached_property
    def all_labels(self) -> list[np.ndarray]:
        return [shard.labels for shard in self.shards]

    def labels(self, shard: int, block: int) -> np.ndarray:
        """The groups of a block's items."""
        return self.all_labels[shard][slice(*self.edges[shard][block : block + 2])]

    def bytes_of(self, runs: Runs) -> float:
        """About how much memory these items would take."""
        return float(self.item_bytes[runs[:, run.SHARD]] @ runs[:, run.COUNT])
