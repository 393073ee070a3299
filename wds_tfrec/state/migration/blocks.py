"""The old order of a consumer that could seek, and the blocks that it shuffled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...forking import cached_property
from ...index import Catalog
from ...index.items import ItemCounts
from ...plan.runs import COUNT, FIRST, PASS, SHARD, Runs, one_by_one, places_within, stored_order
from ...plan.seeds import derive
from ...plan.steps import ceil_div, dealt
from ...verbs.shuffle import Shuffle
from .lines import NO_RUNS, Line, joined, line_of, onwards, permutation, table

_MOST_BLOCKS = 1 << 18
_BLOCKS_A_WINDOW, _LEAST_PLACES = 512, 256
_CHEAP_TO_SKIP = 8 << 10
_REMOTE_BLOCK_BYTES = 256 << 10, 1 << 20
_REMOTE_PLACES, _REMOTE_WINDOW_BYTES = 32, 64 << 20


class Blocks(NamedTuple):
    runs: Runs  # in the stored order, and none is empty
    bytes_of: Callable[[Runs], float]
    places: int = 1  # so many blocks are read side by side, if they don't fit a window
    least_window: int = 1

    @property
    def mean_size(self) -> int:
        return ceil_div(int(self.runs[:, COUNT].sum()), len(self.runs) or 1)


def blocks_of_records(catalog: Catalog, shuffle: Shuffle) -> Blocks | None:
    if (marks := catalog.marks) is None or marks.point_bytes:
        return None
    records, strides, record_bytes = marks.records, marks.strides, marks.record_bytes
    subset, block_bytes, max_bytes = catalog.subset, shuffle.block_bytes, shuffle.max_bytes

    def bytes_of(runs: Runs) -> float:
        shards, firsts, lasts = runs[:, SHARD], runs[:, FIRST], runs[:, FIRST] + runs[:, COUNT] - 1
        if subset:
            firsts, lasts = (subset.record_numbers(shards, each) for each in (firsts, lasts))
        spanned = marks.offsets_near(shards, lasts + 1) - marks.offsets_near(shards, firsts)
        return float(np.sum(spanned * (runs[:, COUNT] / (lasts + 1 - firsts))))

    items = int((subset.counts if subset else records).sum())
    mean_bytes = max(float(records @ record_bytes) / max(int(records.sum()), 1), 1.0)
    window = min(shuffle.size, items, int(max_bytes / mean_bytes) if max_bytes else items)
    lengths = np.full(len(records), max(window // _BLOCKS_A_WINDOW, 1))
    if block_bytes:
        lengths = (block_bytes // record_bytes.clip(1)).clip(1).astype(np.int64)
    elif not catalog.is_local:
        nbytes = float(np.clip(items * mean_bytes / _LEAST_PLACES, *_REMOTE_BLOCK_BYTES))
        lengths = np.maximum(lengths, nbytes // record_bytes.clip(1)).astype(np.int64)
    lengths = np.maximum(lengths, ceil_div(items, _MOST_BLOCKS))
    is_free = (lengths < strides) & (strides * record_bytes <= _CHEAP_TO_SKIP) & catalog.is_local
    lengths = np.where(is_free, lengths, np.maximum(lengths // strides, 1) * strides)
    runs = _cut(catalog, records, lengths)
    if catalog.is_local:
        return Blocks(runs, bytes_of, 1 if block_bytes else _LEAST_PLACES)
    places = min(_REMOTE_PLACES * items // max(len(runs), 1), items // _REMOTE_PLACES)
    most = int(min(_REMOTE_WINDOW_BYTES, max_bytes or _REMOTE_WINDOW_BYTES) / mean_bytes)
    return Blocks(runs, bytes_of, least_window=max(min(places, most), 1))


def _cut(catalog: Catalog, records: np.ndarray, lengths: np.ndarray) -> Runs:
    """Blocks start at multiples of their length in the shard."""
    starts, stops = np.zeros_like(records), records
    if subset := catalog.subset:
        shards, counts = np.arange(len(records)), subset.counts
        starts = np.where(counts > 0, subset.record_numbers(shards, starts), 0)
        stops = np.where(counts > 0, subset.record_numbers(shards, counts - 1) + 1, 0)
    each = ceil_div(stops, lengths) - starts // lengths
    shards = np.repeat(np.arange(len(records)), each)
    firsts = (places_within(each) + (starts // lengths)[shards]) * lengths[shards]
    ends = np.minimum(firsts + lengths[shards], stops[shards])
    if subset:
        firsts, ends = subset.members_before(shards, firsts), subset.members_before(shards, ends)
    return table(shards, firsts, ends - firsts)[ends > firsts]


def blocks_of_items(
    catalog: Catalog, counted: ItemCounts, window: int, block_bytes: int | None
) -> Blocks | None:
    """Joins some of the blocks in which the items were counted."""
    if catalog.has_pipes or any(shard.items and not shard.offsets for shard in counted.shards):
        return None
    total = int(counted.counts.sum())
    least_items = max(min(window, total) // _BLOCKS_A_WINDOW, ceil_div(total, _MOST_BLOCKS))
    if not (catalog.is_local or block_bytes):
        stored = sum(s.offsets[-1] - s.offsets[0] for s in counted.shards if s.offsets)
        block_bytes = int(np.clip(stored / _LEAST_PLACES, *_REMOTE_BLOCK_BYTES))
    parts = [NO_RUNS]
    for number, (shard, edges) in enumerate(zip(counted.shards, counted.edges, strict=True)):
        offsets = np.array(shard.offsets[:-1], int)
        groups = offsets // block_bytes if block_bytes else edges[:-1] // least_items
        edges = np.unique(np.append(edges[np.flatnonzero(np.diff(groups, prepend=-1))], edges[-1]))
        parts.append(table(number, edges[:-1], np.diff(edges)))
    item_bytes = np.array([shard.item_bytes for shard in counted.shards])
    return Blocks(
        np.concatenate(parts), lambda runs: float(item_bytes[runs[:, SHARD]] @ runs[:, COUNT])
    )


class Window(NamedTuple):
    """Items that were read together, and given out in a random order."""

    start: int  # its position in the consumer's share
    runs: Runs  # in the stored order
    seed: int

    def shuffled(self, items: int) -> np.ndarray:
        """There are fewer items than its runs hold if some were lost."""
        places = permutation(self.seed, items)
        if items and self.runs[0, PASS] != self.runs[-1, PASS]:  # a pass ends before the next
            passes = np.repeat(self.runs[:, PASS], self.runs[:, COUNT])
            places = places[np.argsort(passes[places], kind="stable")]
        return places


@dataclass(frozen=True)
class BlockOrder:
    """Cuts a share into even groups, and deals a slice of each run to each window of its group."""

    line: Line
    size: int
    blocks: Blocks
    window: int
    seed: int
    max_bytes: int | None

    def windows(self, position: int) -> Iterator[Window]:
        """From the one that holds this position."""
        for group in range(self._group_at(position), self._groups):
            start, stop, runs, hands = self._group(group)
            for hand, items in enumerate([dealt(stop - start, n, hands) for n in range(hands)]):
                if start + items > position:
                    own = _slices(runs, hand, hand + 1, hands)
                    yield Window(start, own[stored_order(own)], derive(self.seed, start))
                start += items

    def rest(self, done: int, line: Line) -> Line:
        """The items that have yet to come. Those after the group under way are from `line`."""
        if not done:
            return line
        window = next(self.windows(done))
        start, stop, runs, hands = self._group(self._group_at(done))
        ends = start + np.cumsum([dealt(stop - start, hand, hands) for hand in range(hands)])
        hand = int(np.searchsorted(ends, done, "right"))
        items = one_by_one(_slices(runs, hand, hand + 1, hands))
        waiting = stored_order(items)[window.shuffled(len(items))[done - window.start :]]
        near = np.vstack([items[np.sort(waiting)], _slices(runs, hand + 1, hands, hands)])
        parts = line_of(near), onwards(line, stop)
        return joined([stop - done, self.size - stop], parts.__getitem__)

    @cached_property
    def _groups(self) -> int:
        places = min(self.blocks.places, self.window)
        windows = max((places - 1) * self.blocks.mean_size // self.window + 1, 1)
        return ceil_div(self.size, windows * self.window)

    def _group_at(self, position: int) -> int:
        return ((position + 1) * self._groups - 1) // self.size if self.size else 0

    def _group(self, group: int) -> tuple[int, int, Runs, int]:
        """Its start and stop, its runs, and the number of its windows."""
        start, stop = (self.size * edge // self._groups for edge in (group, group + 1))
        runs, hands = self.line(start, stop), ceil_div(stop - start, self.window)
        if self.max_bytes:
            hands = max(hands, ceil_div(int(self.blocks.bytes_of(runs)), self.max_bytes))
        return start, stop, runs, min(hands, stop - start)


def _slices(runs: Runs, first: int, stop: int, hands: int) -> Runs:
    """The part of each run that goes to the hands from `first` to before `stop`."""
    if hands == stop - first:
        return runs
    rounds, extra = np.divmod(np.concatenate([[0], np.cumsum(runs[:, COUNT])]), hands)
    starts, stops = (np.diff(rounds * hand + np.minimum(extra, hand)) for hand in (first, stop))
    slices = runs.copy()
    slices[:, FIRST] += starts
    slices[:, COUNT] = stops - starts
    return slices[stops > starts]
