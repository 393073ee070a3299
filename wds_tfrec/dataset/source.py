"""One source of a schedule: how many items it has, and where each position of its line lies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from ..compile.program import Program
from ..engine.shards import ShardReader
from ..forking import cached_property
from ..format import Records
from ..index import Catalog
from ..index.items import ItemCounts
from ..plan import cutting
from ..plan.blocks import Load, loads
from ..plan.bundles import Blocks, Bundles
from ..plan.cursor import Slice
from ..plan.lanes import FEW_SHARDS, Lanes
from ..plan.lines import RunLine
from ..plan.order import Order, Strategy
from ..plan.runs import COUNT, PASS, UNCOUNTED, Runs, Visit, table, visits_of
from ..plan.seeds import derive, digest_of, permutation
from ..plan.steps import Layout
from .counting import catalog_of_blocks, find_points, item_counts, obstacle_to_blocks

Part = Load | Lanes  # what a consumer reads in one go

_LEAST_SHARED_BUFFER = 16
_LOCAL_LANES_OF_A_MIX, _REMOTE_LANES, _FEW_LANES = 256, 64, 8
_SHARDS_OF_A_SHORT_EPOCH = 4  # one that takes fewer needs an index to be a fair sample
_MANY_SHARERS = 4  # of a shard, each of which would read it from its beginning


def key_of(name: str | int) -> str:
    """A source's name in a state."""
    return f"#{name}" if isinstance(name, int) else name


class _Buffer(NamedTuple):
    items: int
    lanes: int
    max_bytes: int


class Source:
    """It counts and looks at the data only when it is asked. One dataset is a mix of one."""

    def __init__(
        self,
        name: str | int,
        program: Program,
        layout: Layout,
        mix: Program | None = None,
        first_shard: int = 0,
    ) -> None:
        self.name, self.program, self.recipe = name, program, program.recipe
        self.first_shard, self._mix, self._catalog = first_shard, mix, program.recipe.catalog
        self.layout, self._job = layout, mix or program
        self.key = key_of(name)
        self.seed = derive(self.recipe.seed, name) if mix else self.recipe.seed
        self.shuffles = program.shuffles_shards
        if mix and self.recipe.shardshuffle is None:
            self.shuffles |= mix.shuffles_shards
        in_windows = self.shuffles or program.draft.grouped
        self._shuffled = [each for each in (program, mix) if each and each.buffer and in_windows]
        self._lines: dict[tuple[Order, int], RunLine] = {}

    @property
    def strategy(self) -> tuple[Strategy, str]:
        """And the reason for it. This counts nothing."""
        recipe = self.recipe
        if recipe.has_hook or recipe.split_by == "shards":
            return "sharded", "there is a hook" if recipe.has_hook else "split_by says so"
        if not recipe.can_count:
            return "sharded", "the shards have no counts"
        unshuffled = "shardshuffle is off" if self.program.window else "there is no shuffle"
        obstacle = self.obstacle_to_seeking if self._shuffled else unshuffled
        need = "it has buckets" if recipe.grouped else "it shuffles"
        return ("sequential", obstacle) if obstacle else ("indexed", f"{need}, and can seek")

    @property
    def obstacle_to_seeking(self) -> str:
        catalog, lacking = self._catalog, "the counts have no offsets"
        if items := self.program.head and self.program.head.mark.counts:
            return obstacle_to_blocks(catalog, items)
        return catalog.obstacle_to_seeking if catalog.has_pipes or self._gets_offsets else lacking

    @cached_property
    def items(self) -> ItemCounts | None:
        items = self.program.head and item_counts(self.recipe, self.program.head)
        if items and items.seed is not None and not self.recipe.by_records:
            raise ValueError(
                "With a shuffle before pack, a row has documents of many shards, so it can't be "
                "split by shards or by a hook. Put the shuffle after pack, and count again."
            )
        return items

    @cached_property
    def counts(self) -> np.ndarray:
        """Of each shard."""
        if self.items:
            if self._shuffled or self._has_many_sharers:
                find_points(self.recipe, self.items)
            return self.items.counts
        wants_offsets = self._gets_offsets if self._shuffled else self._has_many_sharers
        return self._count(self.recipe.by_records and wants_offsets)

    @property
    def shards(self) -> int:
        """How many a plan sees. Scattered blocks come in parts, which stand for them."""
        return len(self.items.shards if self.items else self._catalog.urls)

    @property
    def catalog_to_read(self) -> Catalog:
        if not self.items:
            return self._catalog
        _ = self.counts  # which finds any restart points
        return catalog_of_blocks(self._catalog, self.items)

    @cached_property
    def size(self) -> int:
        return int(self.counts.sum())

    @property
    def records(self) -> int:
        """That its counted items are made of."""
        assert self.items
        if self._catalog.subset:
            return int(self._catalog.subset.counts.sum())
        return sum(shard.records[-1] - shard.records[0] for shard in self.items.shards)

    @cached_property
    def data(self) -> str:
        """What tells it from other sources."""
        return f"{derive(self._catalog.fingerprint, self.recipe.seed):016x}"

    def order(self, seed: int, rotates: bool, share: float, is_counted: bool) -> Order:
        """Today's numbers for this source, which has a `share` of its mix."""
        is_indexed = is_counted and self.size > 0 and self.strategy[0] == "indexed"
        strategy: Strategy = "sequential" if self.recipe.by_records else "sharded"
        items, lanes, max_bytes = self._buffer(share, is_indexed)
        shuffle = (self._mix and self._mix.window) or self.program.window
        order = Order("indexed" if is_indexed else strategy, seed >> 12, self.shuffles, rotates)
        order = order._replace(buffer_seed=derive(shuffle and shuffle.seed) >> 12)
        if is_indexed:
            order = self._in_blocks(order._replace(buffer=items, max_bytes=max_bytes), share)
        elif max_bytes and self.items:  # only records know their own size
            order, lanes = order._replace(buffer=items), min(lanes, items // 256)
        else:  # each lane holds an item or two besides the buffer
            order = order._replace(buffer=items, max_bytes=max_bytes)
            lanes = min(lanes, items // 4) if max_bytes else lanes
        digest = self.digest(order) if is_counted and self.recipe.by_records else ""
        return order._replace(lanes=max(lanes, 1), digest=digest)

    def digest(self, order: Order) -> str:
        """It changes if the counts or the offsets give positions another meaning."""
        groups = grouped.groups.digest if (grouped := self.program.draft.grouped) else ""
        if order.strategy != "indexed":
            return self._blocks(order)[1] + groups
        if self.items:  # a chain that no longer shuffles may have a shuffled pass to finish
            find_points(self.recipe, self.items)
        else:
            self._count(to_seek=True)
        obstacle = (self if self.items else self._catalog).obstacle_to_seeking
        digest = self._blocks(order)[1] if self.size and not obstacle else "none"
        return digest + groups

    def parts(self, part: Slice) -> Iterator[Part]:
        runs = self.line(part.order, part.start, part.stop)
        if part.order.strategy == "indexed":
            return loads(part, runs, self.bytes_of, slices_runs=not self.items)
        hi = None if part.start + part.hi == part.stop else part.hi
        return iter([Lanes.of(visits_of(runs), part.order, part.start, part.lo, hi)])

    def line(self, order: Order, start: int, stop: int) -> Runs:
        """The items between two positions in one pass."""
        (number, first), bundles = divmod(start, self.size), self._blocks(order)[0]
        if (order, number) not in self._lines:
            runs, seed = bundles.runs, derive(order.seed, number)
            runs = runs[permutation(seed, len(runs))] if order.shuffles else runs
            self._lines = {(order, number): RunLine(runs, seed * order.rotates)}
        runs = bundles.in_shards(self._lines[order, number](first, first + stop - start))
        runs[:, PASS] = number
        return runs

    def bytes_of(self, runs: Runs) -> float:
        """About how much memory these would take. It needs offsets."""
        if self.items:
            return self.items.bytes_of(runs)
        assert self._catalog.marks
        return self._catalog.marks.bytes_of(runs, self._catalog.subset)

    @property
    def _gets_offsets(self) -> bool:
        """Given counts spare remote shards a reading, unless lanes could not mix them."""
        catalog = self._catalog
        if catalog.is_on_disk or not catalog.lacks_offsets:
            return True
        records = sum(extent.records for extent in catalog.given)
        is_short = 0 < self._quota * len(catalog.urls) < _SHARDS_OF_A_SHORT_EPOCH * records
        is_few = len(self._job.recipe.catalog.urls) <= FEW_SHARDS
        return bool(self._shuffled) and (is_few or (is_short and not catalog.is_shuffled))

    @property
    def _has_many_sharers(self) -> bool:
        """Then offsets save reading, and change no order."""
        catalog = self._catalog
        if self.layout.consumers < _MANY_SHARERS * len(catalog.urls) or catalog.obstacle_to_seeking:
            return False
        return not catalog.is_local or catalog.is_compressed

    @property
    def _quota(self) -> int:
        """A rank's items in an epoch that `with_epoch` ends, and else 0."""
        return self._job.quota * self._job.draft.rows_per_item

    def _count(self, to_seek: bool) -> np.ndarray:
        self._catalog.check_empty_shards(self.recipe.handler)
        to_seek = to_seek and not self._catalog.obstacle_to_seeking
        return self.recipe.count_records(to_seek=to_seek)

    def _blocks(self, order: Order) -> tuple[Bundles, str]:
        """What each pass permutes, and its digest."""

        def cut() -> tuple[Bundles, str]:
            catalog = self._catalog
            if order.strategy != "indexed":
                blocks: Blocks = table(np.arange(len(self.counts)), 0, self.counts)
            elif self.items:
                shards = [(shard.items, shard.borders) for shard in self.items.shards]
                blocks = cutting.blocks_of_items(order, shards)
            else:
                marks = catalog.marks
                assert marks
                facts = marks.records, marks.record_bytes, marks.strides, marks.point_strides
                marked = cutting.Shards(*facts)
                blocks = cutting.RecordBlocks(order, self._data, marked, catalog.subset)
            bundles = Bundles(blocks, may_bundle=order.strategy == "indexed")
            digest = derive(digest_of(bundles.runs[:, COUNT]), self.items and self.items.digest)
            return bundles, f"{digest:x}"

        return self._kept((order.strategy, order.block, order.block_bytes), cut)

    @cached_property
    def _data(self) -> cutting.Data:
        """It needs offsets."""
        if self.items:
            stored = sum(s.borders[-1] - s.borders[0] for s in self.items.shards if s.borders)
            marks = self._catalog.marks if self.items.are_compressed else None
            point_bytes = marks.point_bytes if marks else 0
            return cutting.Data(self.size, stored / self.size, self._catalog.is_local, point_bytes)
        marks = self._catalog.marks
        assert marks
        item_bytes = float(marks.records @ marks.record_bytes) / int(marks.records.sum())
        return cutting.Data(self.size, item_bytes, self._catalog.is_local, marks.point_bytes)

    def _in_blocks(self, order: Order, share: float) -> Order:
        """Blocks are cut for the largest buffer, so that the weights of a mix may change."""
        items, _, max_bytes = max(self._own_buffer(each, True) for each in self._shuffled)
        data, layout = self._data, self.layout
        block, block_bytes = cutting.block_size(data, items, layout.ranks, self._quota, max_bytes)
        if given := max(p.buffer.block_bytes or 0 for p in self._shuffled if p.buffer):
            block, block_bytes = 1, given
        order = order._replace(block=block, block_bytes=block_bytes)
        buffer, mean = order.buffer, ceil(self.size / self._blocks(order)[0].blocks)
        if data.has_cheap_reads and not (given or self.items):
            return order._replace(window=cutting.spread_window(data, buffer, mean))
        if not (data.has_cheap_reads or (self.items and self.items.seed is not None)):
            held = data._replace(item_bytes=self._item_bytes)
            least = cutting.least_buffer(held, mean, layout.workers, max_bytes)
            buffer = max(buffer, ceil(least * share))
        return order._replace(buffer=max(buffer, mean), window=max(buffer, mean))  # read whole

    def _buffer(self, share: float, is_indexed: bool) -> _Buffer:
        """Its own, or else its part of the mix's, if that is larger."""
        own = self._own_buffer(self.program, is_indexed)
        shared = self._own_buffer(self._job, is_indexed)
        items, lanes, max_bytes = (ceil(number * share) for number in shared)
        items = max(items, 1 if max_bytes else min(shared.items, _LEAST_SHARED_BUFFER))
        buffer = _Buffer(items, lanes, max_bytes) if items >= own.items else own
        if self._mix and not self.recipe.interleave:  # each lane holds a file or a connection
            most = _LOCAL_LANES_OF_A_MIX if self._catalog.is_local else _REMOTE_LANES
            return buffer._replace(lanes=min(buffer.lanes, int(most * share)))
        return buffer

    def _own_buffer(self, program: Program, is_indexed: bool) -> _Buffer:
        # A later shuffle mixes by itself what lanes give, but blocks need a buffer to be cut by.
        shuffle, head = program.buffer if is_indexed else program.window, self.program.head
        lanes = self.recipe.interleave or self._lanes(program)
        if shuffle is None:
            return _Buffer(1, lanes, 0)
        items = shuffle.size
        if self.items and head and head.follows_shuffle and shuffle is self.program.window:
            # It was written before the items were made, so it holds that many records' items.
            items *= max(round(self.size / (self.records or 1)), 1)
        if shuffle.max_bytes:
            items = max(min(items, int(shuffle.max_bytes / max(self._item_bytes, 1))), 1)
        return _Buffer(items, lanes, shuffle.max_bytes or 0)

    def _lanes(self, program: Program) -> int:
        catalog, shuffle = self._catalog, program.window
        if catalog.is_local or program.lanes == 1:
            return program.lanes
        if catalog.has_pipes or not shuffle or shuffle.max_bytes:
            return _FEW_LANES
        # Whatever the buffer, since nothing else mixes shards that are too many to index.
        return max(min(_REMOTE_LANES, 2 * _REMOTE_LANES // self.layout.workers), _FEW_LANES)

    @cached_property
    def _item_bytes(self) -> float:
        """The mean where that is known, and else the first record's."""
        if self.items:
            return float(self.counts @ self.items.item_bytes) / (self.size or 1)
        if self.strategy[0] == "indexed" and self.size and self._catalog.marks:
            return self._data.item_bytes
        return self._kept("first record", self._first_record_bytes)

    def _first_record_bytes(self) -> int:
        if self._catalog.has_pipes and self._catalog.is_local:
            return 0  # a named pipe gives its data once
        with closing(ShardReader(self._catalog.uncounted())) as reader:
            visits = [Visit(shard, range(UNCOUNTED)) for shard in range(len(self._catalog.urls))]
            pieces = (p for visit in visits for p in islice(reader.start(visit), 1))
            first = next((piece for piece in pieces if isinstance(piece, Records)), None)
        return first[:1].nbytes if first else 0

    def _kept(self, key: object, make: Callable[[], Any]) -> Any:
        """Every epoch and every saved state needs these again."""
        if (key, self.items) not in self._catalog.cuts:
            self._catalog.cuts[key, self.items] = make()
        return self._catalog.cuts[key, self.items]
