"""Keeps a Loader's place right when threads of torch_xla stand between it and the training loop."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..backends import parallel_loader
from ..backends.callers import mp_device_loader, wrapping
from ..backends.ranks import replica_thread
from .parcels import Note, Parcel
from .progress import Progress

_SHARED = (
    "This Loader was not built by the XLA replica that is using it. The replicas are threads of "
    "one process, and would take each other's batches and epochs. Build the Loader inside the "
    "function that you pass to torch_xla.launch."
)
_UNKNOWN_POSITION = (
    "This Loader runs inside an MpDeviceLoader, which takes dozens of batches ahead of the "
    'training loop, and a state would skip them. Use Loader(..., device="xla") alone.'
)


class Wrappers:
    """Behind an MpDeviceLoader, a batch counts when the loop takes it out of the last queue."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._owner = progress, replica_thread()
        self._reading = threading.RLock()  # held by the wrapper's thread while it is in the Loader
        self._counting = threading.Lock()
        self._wrapper: Any = None  # the ParallelLoader of the pass in progress
        self._on_the_way: deque[Note] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return Wrappers, (self._progress,)  # a copy has no pass under way

    @contextmanager
    def ending_pass(self) -> Iterator[None]:
        """Whatever moves a Loader comes this way first."""
        if replica_thread() not in (None, self._owner):
            raise RuntimeError(_SHARED)
        with self._reading:
            with self._counting:
                self._wrapper = self._progress.defer = None
                self._on_the_way.clear()
            yield

    def unseen(self, loader: object) -> int:
        """How many batches the caller may take that count, though the loop never gets them."""
        return 0 if _reads_directly(mp_device_loader(), loader) else wrapping().ahead

    def check_position_is_known(self) -> None:
        if (wrapper := self._wrapper) is None:
            return
        is_counted = self._progress.defer and parallel_loader.keeps_order(wrapper)
        if not is_counted and parallel_loader.may_hold_batches(wrapper):
            raise RuntimeError(_UNKNOWN_POSITION)

    def batches(self, loader: object, begin: Callable[[], Iterator[Parcel]]) -> Iterator[Any]:
        """Begins a pass, and gives its batches."""
        if (wrapper := mp_device_loader()) is None:
            return (batch for batch, _ in begin())
        return self._behind(wrapper, _reads_directly(wrapper, loader), begin)

    def _behind(
        self, wrapper: Any, is_direct: bool, begin: Callable[[], Iterator[Parcel]]
    ) -> Iterator[Any]:
        # A generator, since an error in `iter()` itself makes MpDeviceLoader hang.
        parallel_loader.guard_mp_device_loader()
        with self._reading:
            parcels = begin()
            self._wrapper = wrapper
            if is_direct:
                self._progress.defer = self._sent
                parallel_loader.watch_hand_over(wrapper, partial(self._taken, wrapper))
        while True:
            with self._reading:
                try:
                    parcel = next(parcels, None)
                except RuntimeError as error:
                    if not is_direct or wrapper is self._wrapper:
                        raise
                    # The pass was ended, which is news only to a loop that still reads it.
                    wrapper._exception_queue.put(error)
                    return
            if parcel is None:
                return
            yield parcel[0]

    def _sent(self, note: Note) -> None:
        with self._counting:
            if note.has_batch:
                self._on_the_way.append(note)
            else:  # only a pass's first note can be without a batch
                self._progress.count(note)

    def _taken(self, wrapper: Any) -> None:
        with self._counting:
            if wrapper is self._wrapper:
                self._progress.count(self._on_the_way.popleft())


def _reads_directly(wrapper: Any, loader: object) -> bool:
    """Code in between might join or drop batches."""
    return wrapper is not None and wrapper._cpu_loader is loader
