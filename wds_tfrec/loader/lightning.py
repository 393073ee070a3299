"""Keeps Loaders in step with the Lightning loop that trains on them.

Lightning's own hooks drive this: a sampler's `set_epoch`, and a loader's `state_dict`. None of them
names the trainer, so the call stack is asked for it. Its loop's counters are private parts of
Lightning 2, and tests/loader/test_lightning.py shows if they change.
"""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..backends.callers import callers_in
from ..backends.delivery import XLA_OPTIONS
from ..plan.state import State
from . import lightning_counters as counters
from .lightning_feed import Boundary, Feed
from .lightning_states import KEY, Count, restore, take_over
from .parcels import Parcel
from .progress import Progress

_FIT_LOOPS = "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"
_TOO_OLD = (
    "Before version 2.5, Lightning loses its place in the epoch when it resumes, so batches would "
    "be repeated or left out. Install Lightning 2.5 or later."
)


class Sampler:
    """Stands in for a DistributedSampler, and is a Loader's link to Lightning."""

    def __init__(self, loader: Any, progress: Progress) -> None:
        self.loader = weakref.ref(loader)  # so that a dropped Loader ends its workers at once
        self.progress, self.feed = progress, Feed(progress)
        self.fit: Callable[[], Fit | None] = lambda: None

    def set_epoch(self, epoch: int) -> None:
        """It never goes back."""
        if fit := self._joined_fit():
            fit.begin_epoch()
        elif (loader := self.loader()) and epoch > loader.epoch:
            loader.set_epoch(epoch)

    def batches(self, begin: Callable[[], Iterator[Parcel]]) -> Iterator[Any] | None:
        """A pass for Lightning's training loop, if that is who asks."""
        if fit := self._joined_fit():
            return self.feed.batches(fit.loop, begin)
        return _when_first_asked(begin) if _training_loop() else None

    def position_to_save(self) -> tuple[State, dict[str, Any]]:
        """Where a resume goes on, and what Lightning's counters must say then."""
        if (fit := self.fit()) is None:
            return self.feed.position, {}
        boundary = self.feed.last_boundary(fit.loop)
        position, count = boundary.position, fit.count_at(boundary)
        if count.ends_epoch and position.is_within_epoch:  # as under limit_train_batches
            position = position.at_epoch(position.epoch + 1)
        return position, {KEY: count._asdict()}

    def _joined_fit(self) -> Fit | None:
        fit = join_training()
        return fit if fit and fit is self.fit() else None


class Fit:
    """One Trainer's training loaders, from epoch to epoch and from one set to the next."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self._earlier_batches = 0  # that it processed before this epoch
        self._has_no_batch_left = False
        self._loaders: list[Any] = []
        self._combined: Any = None
        self._states_taken: list[Any] | None = None
        self._resume: Count | None = None  # until the counters have been set
        self._was_open = False
        self._epoch: int | None = None  # Lightning's number for the one that they have begun

    def follow(self) -> None:
        """Takes up new loaders, and a checkpoint that has been read, before any batch is made."""
        loop = self.loop
        if (combined := loop._combined_loader) is None:
            return
        combined.flattened = [_unwrapped(each) for each in combined.flattened]
        earlier = self._loaders
        if is_new := combined is not self._combined:
            self._take_up(combined)
        if self._loaders and self._has_new_checkpoint():
            self._restore()
        elif is_new and earlier:
            for number, loader in enumerate(self._loaders):
                take_over(loader, earlier[min(number, len(earlier) - 1)])
        for loader in earlier:
            if loader not in self._loaders:
                loader.sampler.fit = lambda: None

    def begin_epoch(self) -> None:
        """Lightning tells each loader, and the first of them does it for all."""
        loop = self.loop
        if self._epoch == loop.epoch_progress.total.processed and not self._resume:
            return
        self._has_no_batch_left, batches = False, 0
        if resume := self._resume:
            self._resume, batches = None, self._go_on(resume)
        elif self._epoch is not None:
            self._finish_epoch()
        elif batches := self._steps_done() or 0:  # a position that was loaded by hand
            counters.go_on_after(loop, batches)
        self._epoch = loop.epoch_progress.total.processed
        self._earlier_batches = loop.epoch_loop.batch_progress.total.processed - batches
        for loader in self._loaders:
            loader.sampler.feed.begin_epoch()

    def count_at(self, boundary: Boundary) -> Count:
        return self._resume or Count(
            boundary.batches - self._earlier_batches,
            boundary.ends_epoch or self._has_no_batch_left,
            self.loop.epoch_loop.batch_progress.total.processed - boundary.batches,
        )

    def _take_up(self, combined: Any) -> None:
        if self._epoch is not None:
            self._finish_epoch()
        self._loaders = list(_loaders_in(combined).values())
        self._combined, self._epoch = combined, None
        for loader in self._loaders:
            loader.sampler.fit = weakref.ref(self)
            loader.sampler.progress.begin_pass(0)  # which settles one that was left before

    def _finish_epoch(self) -> None:
        """Lightning's may end before a loader's does, as under limit_train_batches."""
        for loader in self._loaders:
            if (position := loader.sampler.feed.position).is_within_epoch:
                loader.set_epoch(position.epoch + 1)

    def _has_new_checkpoint(self) -> bool:
        loop = self.loop
        if loop.trainer.ckpt_path and _version_of(loop) < (2, 5):
            raise RuntimeError(_TOO_OLD)
        is_loaded = getattr(loop, "_loaded_from_state_dict", False)
        return is_loaded and loop._combined_loader_states_to_load is not self._states_taken

    def _restore(self) -> None:
        loop, states = self.loop, self.loop._combined_loader_states_to_load
        loop._combined_loader_states_to_load = self._states_taken = []
        self._resume = restore(loop, _loaders_in(self._combined), states)
        # `estimated_stepping_batches` opens the loaders before the checkpoint is read.
        self._was_open = loop._data_fetcher is not None

    def _go_on(self, resume: Count) -> int:
        """Sets Lightning's counters, and returns how many batches of its epoch are done."""
        loop, batches, ends_epoch = self.loop, resume.batches, resume.ends_epoch
        if len(self._loaders) == len(self._combined.flattened):
            places = [loader.sampler.feed.position for loader in self._loaders]
            ends_epoch |= bool(batches) and not any(place.is_within_epoch for place in places)
        if not ends_epoch and (done := self._steps_done()) is not None:
            batches = done  # which are others if the layout has changed
        if ends_epoch := ends_epoch or batches >= loop.max_batches:
            self._finish_epoch()
        is_closed = counters.has_closed_epoch(loop)
        if is_closed:
            counters.open_next_epoch(loop)
        if ends_epoch and is_closed:
            batches = 0
        elif ends_epoch and loop.max_batches != float("inf"):
            batches = loop.max_batches
        counters.go_on_after(loop, batches, resume.untrained)
        if self._was_open:
            iter(loop._data_fetcher)
        if ends_epoch and is_closed:
            loop.setup_data()  # which builds new loaders if they are due in that epoch
        elif ends_epoch:
            self._has_no_batch_left = True
            counters.give_no_more_batches(loop)
        return batches

    def _steps_done(self) -> int | None:
        """By the count of the loader that decides how long an epoch is."""
        is_alone = len(self._combined.flattened) == 1
        for loader in self._loaders:
            done = loader._steps_done() if loader.sampler.progress.start.is_within_epoch else None
            if done is not None and (is_alone or len(loader) == self.loop.max_batches):
                return int(done)
        return None


def join_training() -> Fit | None:
    """That of the Lightning loop that is calling, if it is training."""
    if (loop := _training_loop()) is None:
        return None
    if not hasattr(loop, "_wds_tfrec"):
        loop._wds_tfrec = Fit(loop)
    fit: Fit = loop._wds_tfrec
    fit.follow()
    return fit


def _training_loop() -> Any:
    loop = next(callers_in(*_FIT_LOOPS), None)
    return loop if loop and loop.trainer.training else None


def _when_first_asked(begin: Callable[[], Iterator[Parcel]]) -> Iterator[Any]:
    """Lightning opens a pass just to see that it can."""
    for batch, _ in begin():
        yield batch


def _unwrapped(each: Any) -> Any:
    """An MpDeviceLoader would hide the state and the sampler. The Loader can do its work."""
    inner = getattr(each, "_loader", None)
    if not (hasattr(each, "_parallel_loader_kwargs") and hasattr(inner, "_deliver_to")):
        return each
    if reading := getattr(each, "_parallel_loader", None):
        reading.close()
    options = {k: v for k, v in each._parallel_loader_kwargs.items() if k in XLA_OPTIONS}
    if not isinstance(inner, type(each)):
        inner._deliver_to(each._device, options)  # type: ignore[union-attr]
    return inner


def _loaders_in(combined: Any) -> dict[int, Any]:
    """By their samplers, which a wrapper of the user's may hand on."""
    samplers = [getattr(each, "sampler", None) for each in combined.flattened]
    return {n: each.loader() for n, each in enumerate(samplers) if isinstance(each, Sampler)}


def _version_of(loop: Any) -> tuple[int, ...]:
    package = sys.modules[type(loop).__module__.partition(".")[0]]
    return tuple(map(int, re.findall(r"\d+", package.__version__)[:2]))
