"""Keeps a Loader's epochs and state right when something else stands between it and the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..backends import callers
from ..backends.parallel_loader import guard_mp_device_loader
from ..plan.state import State
from . import lightning
from .parcels import Parcel
from .progress import Progress

MoveOn = Callable[[int], None]  # to an epoch, keeping a pass that has yet to start


class Wrappers:
    """Allows for Lightning and MpDeviceLoader, which take batches ahead of the training loop."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._last_told: int | None = None
        self._has_state = False
        self.pass_ended()

    def pass_ended(self) -> None:
        self._queues: Any = None  # those of an MpDeviceLoader
        self._trained_up_to: State | None = None  # where Lightning keeps a batch in hand

    def state_was_loaded(self) -> None:
        self._last_told, self._has_state = None, True

    @property
    def choose_epochs(self) -> bool:
        """If so, it is no mistake to leave a pass early."""
        return self._last_told is not None

    def position_of_the_loop(self) -> State:
        callers.refuse_state_behind(self._queues)
        return self._trained_up_to or self._progress.position

    def epoch_when_told(self, told: int) -> int:
        """The loader's epoch, given the one that Lightning names to a sampler.

        That is needed, since it loads no state from a checkpoint made at an epoch's end. It can't
        simply be followed, since under max_steps it counts an empty epoch after such a checkpoint.
        """
        epoch = self._progress.start.epoch
        if told - 1 == self._last_told:
            if self._is_within_epoch():  # as under limit_train_batches
                epoch += 1
        elif told != self._last_told and not self._has_state:
            epoch = max(told, epoch)
        self._last_told, self._has_state = told, False
        return epoch

    def batches(
        self, begin: Callable[[], Iterator[Parcel]], move_on: MoveOn, warn: Callable[[str], None]
    ) -> Iterator[Any]:
        """Begins a pass, and gives its batches."""
        queues = callers.mp_device_loader()
        if queues is None:
            return self._following_lightning(begin(), move_on, warn)
        return self._behind_mp_device_loader(begin, queues)

    def _following_lightning(
        self, parcels: Iterator[Parcel], move_on: MoveOn, warn: Callable[[str], None]
    ) -> Iterator[Any]:
        if lightning.is_too_old_to_resume():
            warn(lightning.TOO_OLD)
        if lightning.batches_expected() == 0:
            return  # the epoch that it counts too many, in which it would train on one batch
        if lightning.resumes_between_epochs() and self._is_within_epoch():
            move_on(self._progress.start.epoch + 1)
        told = lightning.epoch_if_fetching_ahead()
        keeps_one_in_hand = told is not None
        if told is not None and not (self.choose_epochs or self._has_state):
            move_on(max(told, self._progress.start.epoch))

        while True:
            if keeps_one_in_hand:
                self._trained_up_to = self._progress.position
            if (parcel := next(parcels, None)) is None:
                break
            yield parcel[0]

    def _behind_mp_device_loader(
        self, begin: Callable[[], Iterator[Parcel]], queues: Any
    ) -> Iterator[Any]:
        # A generator, since an error in `iter()` itself makes MpDeviceLoader hang.
        guard_mp_device_loader()
        parcels = begin()
        self._queues = queues
        for batch, _ in parcels:
            yield batch

    def _is_within_epoch(self) -> bool:
        position = self._trained_up_to or self._progress.position
        return position.epoch == self._progress.start.epoch and any(position.received)
