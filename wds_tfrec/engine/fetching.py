"""Fetches extents into chunks and frames them. The careful reader takes over at any fault."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from ..forking import cached_property
from ..format import Records
from ..format.core import loops
from ..format.extents import (
    COUNT,
    END,
    FILE,
    FOUND,
    GOT,
    LENGTH,
    OFFSET,
    START,
    WIDTH,
    Extents,
    File,
    framed,
    local_file,
)
from ..format.records import LEAD, new_chunk
from ..plan.runs import Visit
from ..storage import RangesUnsupportedError, local_path
from .bodies import Body
from .executor import Job
from .shards import Mark, Piece, ShardReader

# The engine's table of extents has two more columns. STOP is the offset at which the records must
# end, or one of the values below. LENGTH may be a guess, which can grow up to LIMIT.
STOP, LIMIT = WIDTH, WIDTH + 1
ANYWHERE, END_OF_SHARD = -1, -2

CHUNK_BYTES = 8 << 20  # is what a job should read
_AHEAD_OF_A_DISK = 64 << 20


class Wanted(NamedTuple):
    """Extents, and what they are read for."""

    extents: Extents
    visit: Callable[[int], tuple[Visit, Mark | None]]  # one of them, for the careful reader
    # Leaves out what was only read through, from the records of a range of them.
    among: Callable[[Records, int, int], Records] = lambda records, start, stop: records


class Fetcher:
    """Only the way into a chunk differs between a disk and a store."""

    def __init__(self, shards: ShardReader) -> None:
        self.shards, self.is_local = shards, shards.catalog.is_local
        self.inflates = any(index.points for index in shards.catalog.indexes or ())
        self.reads_into_chunks = self.is_local and not self.inflates

    def worth_ahead(self, most_bytes: float) -> float:
        return min(most_bytes, _AHEAD_OF_A_DISK) if self.is_local else most_bytes

    def job(self, wanted: Wanted, nbytes: float) -> Job:
        """Its result is a list of pieces."""
        if self.reads_into_chunks:
            return Job(lambda: self.from_disk(wanted), nbytes, lambda: self.announce(wanted))
        _ = self.is_local and self._files  # which notes their versions
        ranges = wanted.extents[:, [FILE, OFFSET, LENGTH]].tolist()
        bodies = [Body(self.shards, file, start, start + length) for file, start, length in ranges]
        work = partial(self._from_bodies, wanted, bodies)
        return Job(work, nbytes, lambda: [each for body in bodies for each in body.request()])

    def announce(self, wanted: Wanted) -> tuple[()]:
        loops.announce_extents(np.ascontiguousarray(wanted.extents[:, :WIDTH]), self._files)
        return ()

    def from_disk(self, wanted: Wanted) -> list[Piece]:
        extents, pieces, done = wanted.extents, list[Piece](), 0
        while done < len(extents):
            ends = extents[done:, LENGTH].cumsum()
            stop = done + max(int(ends.searchsorted(2 * CHUNK_BYTES)), 1)
            part, size = extents[done:stop], int(ends[stop - done - 1])
            part[:, START] = LEAD + ends[: len(part)] - part[:, LENGTH]
            records = self._framed(part, new_chunk(size), self._files)
            pieces += self._pieces(wanted, done, stop, records, self._again_from_disk)
            done = stop
        return pieces

    def _again_from_disk(self, wanted: Wanted, number: int) -> Iterable[Piece]:
        """Its length was perhaps guessed too short."""
        extent = wanted.extents[number : number + 1]
        if not extent[0, GOT] == extent[0, LENGTH] < extent[0, LIMIT]:
            return self.shards.start(*wanted.visit(number))
        extent[0, LENGTH], extent[0, START] = min(4 * extent[0, LENGTH], extent[0, LIMIT]), LEAD
        records = self._framed(extent, new_chunk(int(extent[0, LENGTH])), self._files)
        return self._pieces(wanted, number, number + 1, records, self._again_from_disk)

    def _from_bodies(self, wanted: Wanted, bodies: list[Body]) -> list[Piece]:
        contents, failures = list[list[bytes]](), dict[int, OSError]()
        for number, body in enumerate(bodies):
            try:
                contents.append(body.result())
            except CancelledError:  # the reader was closed
                return []
            except OSError as error:
                failures[number] = error.with_traceback(None)
                contents.append([])
        extents = wanted.extents
        extents[:, GOT] = [sum(map(len, content)) for content in contents]
        ends = extents[:, GOT].cumsum()
        extents[:, START] = LEAD + ends - extents[:, GOT]
        chunk = new_chunk(int(ends[-1]))
        loops.join([piece for content in contents for piece in content], chunk[LEAD:])
        del contents

        def again(wanted: Wanted, number: int) -> Iterable[Piece]:
            (visit, mark), failure = wanted.visit(number), failures.get(number)
            if failure is None or isinstance(failure, RangesUnsupportedError):
                return self.shards.start(visit, mark)
            return self.shards.failed(visit, failure)

        return list(self._pieces(wanted, 0, len(extents), self._framed(extents, chunk), again))

    def _framed(
        self, extents: Extents, chunk: np.ndarray, files: tuple[File, ...] | None = None
    ) -> Records:
        own = np.ascontiguousarray(extents[:, :WIDTH])
        records = framed(own, chunk, self.shards.max_record_size, self.shards.verify, files)
        extents[:, GOT:WIDTH] = own[:, GOT:]
        return records

    def _pieces(
        self,
        wanted: Wanted,
        first: int,
        stop: int,
        records: Records,
        again: Callable[[Wanted, int], Iterable[Piece]],
    ) -> Iterator[Piece]:
        """The records of the extents that were as expected, and `again` for each of the others."""
        extents, start = wanted.extents[first:stop], 0
        rows = [0, *extents[:, FOUND].cumsum().tolist()]
        for fault in [*np.flatnonzero(~_are_as_expected(extents)).tolist(), len(extents)]:
            if start < fault:
                sound = records[rows[start] : rows[fault]]
                yield wanted.among(sound, first + start, first + fault).compacted()
            if fault < len(extents):
                yield from again(wanted, first + fault)
            start = fault + 1

    @cached_property
    def _files(self) -> tuple[File, ...]:
        """All versions are noted at once, since other consumers may come to a shard sooner."""
        files = []
        for url in self.shards.catalog.urls:
            version = -1, -1
            with suppress(OSError):  # the careful reader will report it
                version = self.shards.storage.local_version(url)
            files.append(local_file(local_path(url) or "", *version))
        return tuple(files)


def _are_as_expected(extents: Extents) -> np.ndarray:
    stops, ends, got = extents[:, STOP], extents[:, END], extents[:, GOT]
    ends_shard = (ends == extents[:, OFFSET] + got) & (got > 0) & (got < extents[:, LENGTH])
    ends_right = np.where(stops == END_OF_SHARD, ends_shard, (stops == ANYWHERE) | (stops == ends))
    return ends_right & (extents[:, FOUND] == extents[:, COUNT])
