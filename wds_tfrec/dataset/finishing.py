"""The last work on the columns of a counted chain or a mix, once they are in their order."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from ..engine.executor import Job
from ..features.parsers import WHOLE_SAMPLES
from ..plan.passes import Pass
from ..stages.columns import Columns
from ..stages.feeds import BlockFeed, Rows
from ..stages.origins import SHARD, SOURCE
from ..verbs.streams import Consumer, Opened, Stream
from .schedule import Schedule

_BLOCK_BYTES, _BLOCK_ROWS = 4 << 20, 4096


def whole_batches(like: Rows, batch: int, most: int) -> int:
    """The rows of the next block: whole batches, which `batched` slices apart without a copy."""
    fitting = min(_BLOCK_BYTES * len(like) // max(like.nbytes, 1), most)
    return max(fitting // batch, 1) * batch


class Finished:
    """Writes packed rows out, on the threads, and gives the rows of a mix their source's name."""

    gives_columns = True

    def __init__(self, inputs: Stream, schedule: Schedule, consumer: Consumer) -> None:
        self._inputs, self._consumer = inputs, consumer
        self._batch, self._are_packed = schedule.program.batch, bool(schedule.program.row_tokens)
        names = [member.name for member in schedule.program.members]
        self._names = np.array(names, object if names and isinstance(names[0], str) else np.int64)
        self._sources_of = schedule.sources_of

    def open(self, pass_: Pass, skip: int) -> Opened:
        skipped, blocks = self._inputs.open(pass_, skip)
        if not self._are_packed:
            return skipped, map(self._finished, blocks)
        jobs = (Job(partial(self._finished, b), b.nbytes) for b in self._in_batches(blocks))
        done = self._consumer.executor.ahead(jobs, self._consumer.budget.filled)
        return skipped, self._consumer.tally.timed("pack", done)

    def _in_batches(self, blocks: Iterator[Columns]) -> Iterator[Columns]:
        feed, rows = BlockFeed(blocks, Columns.concat), self._batch
        while len(block := feed.take_what_comes(rows)):
            rows = whole_batches(block, self._batch, _BLOCK_ROWS)
            yield block

    def _finished(self, block: Columns) -> Columns:
        if not len(self._names):
            return Columns(block.values, block.origins)
        names = self._names[self._sources_of(block.origins[:, SHARD])]
        if block.is_uneven:
            pairs = zip(block.values[WHOLE_SAMPLES], names.tolist(), strict=True)
            samples = [{**sample, SOURCE: name} for sample, name in pairs]
            return Columns({WHOLE_SAMPLES: samples}, block.origins)
        column = names.tolist() if names.dtype == object else names
        return Columns({**block.values, SOURCE: column}, block.origins)
