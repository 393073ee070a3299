"""Reads the visits of a lane in turn, with the next remote shards already on their way."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ..format import Records
from ..plan.runs import UNCOUNTED, Visit
from ..storage.streams import Stream
from .budget import growing
from .shards import Piece, ShardReader, ends_of

_LEAST_AHEAD = 256 << 10
_MOST_SHARDS_AHEAD = 16
_BYTES_ALONE = 32 << 20  # for a reader that is part of no pass


class _Begun(NamedTuple):
    visit: Visit
    stream: Stream | None  # of a remote shard
    pieces: Iterator[Piece]
    nbytes: float  # that it may fetch before its turn


class Lane:
    """Half of `most_bytes` is for the present shard, and half for those that follow."""

    def __init__(
        self,
        reader: ShardReader,
        visits: list[Visit],
        most_bytes: float = _BYTES_ALONE,
    ) -> None:
        self._reader, self._visits = reader, reader.narrowed(visits)
        self._most_bytes, self._used_bytes = max(most_bytes / 2, _LEAST_AHEAD), 0
        self._begun = deque[_Begun]()
        self._begin_next(self._room)

    def __iter__(self) -> Iterator[Piece]:
        while (self._begun or self._begin_next(self._room)) and not self._reader.is_closed:
            visit, stream, pieces, _ = self._begun.popleft()
            first, stop = ends_of(visit)
            if stream:  # what precedes the first record may have to be read through
                stream.ahead = int(self._most_bytes if first else self._room)
            for piece in pieces:
                if stream and isinstance(piece, Records) and len(piece):
                    self._used_bytes += piece.nbytes
                    self._look_ahead(stream, visit.shard, stop - int(piece.places()[-1, 1]))
                yield piece

    @property
    def _room(self) -> float:
        return max(growing(self._most_bytes, self._used_bytes), _LEAST_AHEAD)

    def _look_ahead(self, stream: Stream, shard: int, records_left: int) -> None:
        """The present shard tells how large others are likely to be."""
        size, count, room = stream.size or self._room, self._reader.count(shard), self._room
        is_counted = 0 < count < UNCOUNTED
        rest = size * records_left / count if is_counted else size
        stream.ahead = int(min(room, 1.25 * rest + _LEAST_AHEAD))
        room -= sum(each.nbytes for each in self._begun)
        nbytes = 1.125 * size + 1
        while len(self._begun) < _MOST_SHARDS_AHEAD and (room >= nbytes or not self._begun):
            if not self._begin_next(min(nbytes, room)):
                return
            room -= nbytes

    def _begin_next(self, nbytes: float) -> bool:
        if (visit := next(self._visits, None)) is None:
            return False
        stream, pieces = self._reader.begin(visit, ahead=int(nbytes))
        self._begun.append(_Begun(visit, stream, pieces, nbytes))
        return True
