"""Reads the visits of a lane in turn, with the next remote shards already on their way."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..format import Records
from ..plan.runs import UNCOUNTED, Visit
from ..storage.streams import Stream
from .budget import growing
from .shards import Piece, ShardReader, ends_of

_LEAST_AHEAD = 256 << 10
_MOST_SHARDS_AHEAD = 16


@dataclass
class Allowance:
    """The bytes that lanes may request ahead. Those that have ended leave theirs to the rest."""

    nbytes: float = 32 << 20  # the default is for a reader that is part of no pass
    lanes: int = 1


class _Begun(NamedTuple):
    visit: Visit
    stream: Stream | None  # of a remote shard
    pieces: Iterator[Piece]


class Lane:
    """Its allowance goes to the rest of the present shard, and then to those that follow."""

    def __init__(
        self, reader: ShardReader, visits: list[Visit], allowance: Allowance | None = None
    ) -> None:
        self._reader, self._visits = reader, reader.narrowed(visits)
        self._allowance, self._used_bytes = allowance or Allowance(), 0
        self._begun = deque[_Begun]()
        self._begin_next(self._room)

    def __iter__(self) -> Iterator[Piece]:
        while (self._begun or self._begin_next(self._room)) and not self._reader.is_closed:
            visit, stream, pieces = self._begun.popleft()
            first, stop = ends_of(visit)
            if stream:  # what precedes the first record may have to be read through
                stream.ahead = int(self._most_bytes if first else self._room)
            for piece in pieces:
                if stream and isinstance(piece, Records) and len(piece):
                    self._used_bytes += piece.nbytes
                    self._look_ahead(stream, visit.shard, stop - int(piece.places()[-1, 1]))
                yield piece
        self._allowance.lanes -= 1

    @property
    def _most_bytes(self) -> float:
        return max(self._allowance.nbytes / self._allowance.lanes, _LEAST_AHEAD)

    @property
    def _room(self) -> float:
        return max(growing(self._most_bytes, self._used_bytes), _LEAST_AHEAD)

    def _look_ahead(self, stream: Stream, shard: int, records_left: int) -> None:
        """The present shard tells how large others are likely to be."""
        size, count, room = stream.size or self._room, self._reader.count(shard), self._room
        # Without a count, the shard may end at any moment.
        rest = size * records_left / count if 0 < count < UNCOUNTED else min(size, room / 2)
        stream.ahead = int(min(room, rest + _LEAST_AHEAD))
        room -= rest
        for number in range(_MOST_SHARDS_AHEAD):
            nbytes = 1.125 * size + 1
            if room < min(nbytes, _LEAST_AHEAD / 2):
                return
            if number == len(self._begun) and not self._begin_next(min(nbytes, room)):
                return
            if later := self._begun[number].stream:
                later.ahead = int(min(nbytes, room))
            room -= nbytes

    def _begin_next(self, nbytes: float) -> bool:
        if (visit := next(self._visits, None)) is None:
            return False
        self._begun.append(_Begun(visit, *self._reader.begin(visit, ahead=int(nbytes))))
        return True
