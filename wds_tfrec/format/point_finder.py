"""Finds the restart points of a gzip or zlib shard while its records are read."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..errors import InflateError
from . import primers
from .restart_points import Point, inflate
from .zlib_stream import ZlibStream

_USUAL_COST, _MOST_COST = 0.04, 0.048  # of the stored bytes
_MOST_BEHIND = 64 << 20  # stored bytes that are held for a record whose offset is yet to come


class Found(NamedTuple):
    points: list[Point]
    stride: int  # nearly every record whose number is a multiple of this has a point
    spacing: int
    stored: int  # the shard's size
    is_whole: bool  # whether the compressed data has a proper end


class PointFinder:
    """Inflates a shard for its reader, and is told where the records end.

    It inflates with ISA-L, as every reader does, so all agree where damage ends a shard. zlib
    follows, since only zlib tells which bit gives a byte.

    Points lie at records whose numbers are multiples of a power of two. They are at least `spacing`
    inflated bytes apart, and as much further as keeps them cheap.
    """

    def __init__(self, spacing: int) -> None:
        self._spacing = spacing
        self._zlib: ZlibStream | None = None
        self._waiting = deque[tuple[int, np.ndarray]]()  # a record's number; offsets from it on
        self._points: list[Point] = []
        self._stride, self._records, self._passed = 1, 0, 0  # the last is a record's number
        self._mean_cost = self._spent = self._stored = 0
        self._is_whole = False

    def inflate(self, steps: Iterable[memoryview], compression: str) -> Iterator[memoryview]:
        self._zlib = ZlibStream(compression)
        yield from inflate(map(self._held_for_zlib, steps), compression)
        self._is_whole = True

    def note(self, ends: np.ndarray) -> None:
        """The offsets at which the next records end. Damage counts as a record."""
        if self._zlib:
            self._waiting.append((self._records + 1, ends))
            self._follow()
        self._records += len(ends)

    def finish(self) -> Found:
        self._follow(lookahead=0)
        stretches = len(self._points) * 9 // 8 + 1  # a few may have been left out for their cost
        stride = 1 << max(-(-self._records // stretches) - 1, 0).bit_length()
        return Found(self._points, stride, self._spacing, self._stored, self._is_whole)

    def _held_for_zlib(self, step: memoryview) -> memoryview:
        if self._zlib and len(self._zlib.stored) > _MOST_BEHIND:
            self._follow(to_the_end=True)
        if self._zlib:
            self._zlib.stored += step
        self._stored += len(step)
        return step

    def _follow(self, *, to_the_end: bool = False, lookahead: int = primers.LOOKAHEAD) -> None:
        if (zlib := self._zlib) is None:
            return
        try:
            while due := self._due():
                number, offset = due
                if offset >= zlib.offset:
                    if not zlib.advance(offset) or zlib.unread < lookahead:
                        break
                    self._consider(zlib, number, offset)
                self._passed = number
            if to_the_end:
                zlib.advance(sys.maxsize)
            zlib.let_go()
        except InflateError:  # the points so far are sound
            self._zlib = None

    def _due(self) -> tuple[int, int] | None:
        """The number and the offset of the next record that should get a point."""
        while self._waiting:
            first, offsets = self._waiting[0]
            number = max(first, self._passed + 1)
            number += -number % self._stride
            if number - first >= len(offsets):
                self._waiting.popleft()
            elif (offset := int(offsets[number - first])) * self._stride < self._spacing * number:
                self._stride *= 2
            else:
                return number, offset
        return None

    def _consider(self, zlib: ZlibStream, number: int, offset: int) -> None:
        """zlib stands at this record."""
        place = zlib.place()
        start = -(-place.bit // 8)
        lead = primers.lead_in(place, zlib.bits(place.bit, start * 8))
        at = start - zlib.first
        needed = primers.needed_of_window(lead + zlib.stored[at : at + primers.LOOKAHEAD])
        cost = primers.likely_size(needed, lead)
        self._mean_cost = (7 * self._mean_cost + cost) // 8 if self._mean_cost else cost
        share = self._stride / number  # of the data so far, for each point
        affordable = start * share * _USUAL_COST
        if self._mean_cost > affordable:
            self._stride *= 2
        elif 4 * self._mean_cost < affordable and offset * share > 3 * self._spacing:
            self._stride = max(self._stride // 2, 1)
        if number % self._stride == 0 and self._spent + cost <= start * _MOST_COST:
            window = place.window[: len(place.window) - place.given]
            primer, size = primers.primer(window, needed, lead)
            self._points.append(Point(offset, start, size + place.given, primer))
            self._spent += cost
