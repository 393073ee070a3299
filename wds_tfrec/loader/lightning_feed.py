"""One Loader as Lightning's training loop sees it: where the steps that count have left it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..plan.state import State
from .parcels import Parcel
from .progress import Progress


class Boundary(NamedTuple):
    """A point between two optimizer steps, from which training can go on."""

    position: State
    batches: int  # that Lightning has processed, over all epochs
    steps: int  # of its optimizers
    ends_epoch: bool = False


class Feed:
    """A checkpoint holds no gradients and no batch in hand, so neither counts as received."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.pass_ended()

    def pass_ended(self) -> None:
        self._before_batch_in_hand: State | None = None
        self._step_start: Boundary | None = None
        self._processed_at_fetch = 0

    @property
    def position(self) -> State:
        """After the last batch that was given to the module."""
        return self._before_batch_in_hand or self._progress.position

    def begin_epoch(self) -> None:
        self._step_start = None

    def batches(self, loop: Any, begin: Callable[[], Iterator[Parcel]]) -> Iterator[Any]:
        """A pass that begins with its first batch, as Lightning opens some that it never reads."""
        step_start, in_hand = self._step_start, self._before_batch_in_hand
        if in_hand:
            self._progress.move_to(in_hand)
        parcels = begin()
        # The shorter of several loaders begins anew within a step.
        self._step_start, self._before_batch_in_hand = step_start, in_hand
        fetcher = loop._data_fetcher
        keeps_one_in_hand = fetcher.length is None and hasattr(fetcher, "batches")
        while True:
            self._step_start = self.last_boundary(loop)
            self._processed_at_fetch = loop.epoch_loop.batch_progress.total.processed
            if keeps_one_in_hand:
                self._before_batch_in_hand = self._progress.position
            if (parcel := next(parcels, None)) is None:
                return
            yield parcel[0]

    def last_boundary(self, loop: Any) -> Boundary:
        trainer, counts = loop.trainer, loop.epoch_loop.batch_progress
        start, processed, steps = self._step_start, counts.total.processed, trainer.global_step
        if start is None:
            return Boundary(self.position, processed, steps)
        if processed == self._processed_at_fetch:
            return start
        is_last = counts.is_last_batch or counts.current.processed >= loop.max_batches
        if is_last or steps != start.steps or not (steps or _may_accumulate(trainer)):
            return Boundary(self.position, processed, steps, is_last)
        return start


def _may_accumulate(trainer: Any) -> bool:
    """A module that uses none of Lightning's optimizers shows it only by its gradients."""
    module = trainer.lightning_module
    return module.automatic_optimization or any(p.grad is not None for p in module.parameters())
