"""Where in its data a job stands."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .cursor import Cursor
from .order import Order


class Start(NamedTuple):
    """Where the sources stood when the present layout took over. They are known by name."""

    cursors: Mapping[str, Cursor] = {}  # also of sources that have left the mix
    data: Mapping[str, str] = {}  # what tells each from other data
    sizes: Mapping[str, int] = {}  # of their passes, where they are counted
    phase: int = 0  # the items that the mix has given
    items: int = 0  # that earlier layouts have delivered in this epoch, over all ranks
    quota: int = 0  # and how much of `with_epoch`'s that was
    orders: Mapping[str, Order] = {}  # for the rest of this epoch, if it began before a resume

    def cursor(self, source: str) -> Cursor:
        return self.cursors.get(source, Cursor())


@dataclass(frozen=True)
class State:
    """All that a pass needs to know of what went before it."""

    epoch: int = 0
    restarts: int = 0  # the passes of this epoch that were left early
    start: Start = field(default_factory=Start)
    ahead: int = 0  # the epochs and restarts since `start`, which only counts can turn into items
    received: tuple[int, ...] = ()  # by the training loop, from each worker
    closed_up: frozenset[str] = frozenset()  # the stages whose losses have shifted later rows
    last: tuple[int, ...] = ()  # a digest of each worker's last item, where a replay may differ
    keeps_len: bool = False  # whether a trainer trusts `len`
    planner: Any = None  # makes the schedule in place of `Schedule`, for a migrated state

    @property
    def is_within_epoch(self) -> bool:
        return any(self.received) or (bool(self.start.items) and not self.ahead)

    def at_epoch(self, epoch: int) -> State:
        """The start of another epoch of the same job. The present one keeps its position."""
        if epoch <= self.epoch:
            return self if epoch == self.epoch else State(epoch, ahead=epoch)
        return State(epoch, 0, self.start, self.ahead + epoch - self.epoch, planner=self.planner)

    def whole_epoch(self) -> State:
        """The present one from its start, as if it had always had this layout."""
        if not self.is_within_epoch:
            return self
        if self.start.items and not self.ahead:
            return State(self.epoch, ahead=self.epoch)
        return replace(self, received=(), closed_up=frozenset(), last=())

    def restarted(self, times: int) -> State:
        """The same epoch, whole, and with other batches."""
        if not times:
            return self
        return replace(
            self.at_epoch(self.epoch + times), epoch=self.epoch, restarts=self.restarts + times
        )

    def is_ahead(self, worker: int) -> bool:
        """Whether this worker has delivered in the round of steps that is under way."""
        latest = [w for w, n in enumerate(self.received) if n == max(self.received)]
        return bool(latest) and worker <= latest[-1] < len(self.received) - 1
