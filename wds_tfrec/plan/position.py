"""Where in its data a job stands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .legs import Trail


class Lap(NamedTuple):
    """One pass over the data within an epoch. Each has a plan and seeds of its own."""

    path: tuple[tuple[str, int], ...] = ()  # (stage, round) for each stage that went round again
    number: int = 0  # the round of `repeat`
    borrows: bool = False  # the consumer's own share gave nothing, so it reads all the data
    fills: Lap | None = None  # the lap that ran short, if this one only makes up its quota

    @property
    def is_spare(self) -> bool:
        """Whether its rows are repeats, which the epoch itself does not hold."""
        return self.borrows or self.fills is not None

    def again(self, stage: str, round_number: int) -> Lap:
        return self._replace(path=(*self.path, (stage, round_number))) if round_number else self


class EarlierLayout(NamedTuple):
    """A part of an epoch that ran on other ranks or workers."""

    ranks: int
    workers: int
    steps: int


@dataclass(frozen=True)
class Position:
    """All that a pass needs to know of what went before it."""

    epoch: int
    is_released_order: bool = False  # the job began with a state of version 1
    earlier: tuple[EarlierLayout, ...] = ()
    received: tuple[int, ...] = ()  # by the training loop, from each worker
    dropped: bool = False  # whether a sample was lost on the way here
    map_dropped: bool = False  # whether that was by a `map` that returned None
    is_own: bool = True  # if not, these two speak of another rank
    last: tuple[int, ...] = ()  # a digest of each worker's last item, where a replay may differ
    trail: Trail | None = None  # None for a job that has always had this layout

    @property
    def may_have_dropped(self) -> bool:
        return self.dropped or not self.is_own

    def at_epoch(self, epoch: int) -> Position:
        """The start of another epoch of the same job."""
        trail = self.trail
        if trail and not (trail.continues and (epoch, 0) >= (trail.epoch, trail.steps)):
            trail = None
        return Position(epoch, self.is_released_order, trail=trail)

    def is_ahead(self, worker: int) -> bool:
        """Whether this worker has delivered in the round of steps that is under way."""
        latest = [w for w, n in enumerate(self.received) if n == max(self.received)]
        return bool(latest) and worker <= latest[-1] < len(self.received) - 1
