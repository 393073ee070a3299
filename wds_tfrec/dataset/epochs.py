"""The epoch of a dataset that is iterated without our Loader."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ..stages.surroundings import surroundings

_EPOCH, _WAS_SET, _LAST_RUN, _WARNED = range(4)  # the cells that workers share
_NO_EPOCH = -1
_spare_cells: dict[int, list[torch.Tensor]] = {}  # by process


class OnePass:
    """Notes that an epoch has been run, once more of it is taken than a peek would take."""

    # Watched passes that took their epoch from the surroundings. If one starts during a pass, as
    # inside its `compose`, that pass has an order to repeat even if it does not shuffle.
    inner_passes = 0

    def __init__(self, epoch: int, cells: torch.Tensor, is_watched: bool) -> None:
        self.epoch, self._cells, self._is_watched = epoch, cells, is_watched
        self._inner_before = OnePass.inner_passes
        self._peek_left = 3 if get_worker_info() else 1  # a worker fetches ahead

    def count_item(self) -> None:
        if self._peek_left == 0:
            self.note()
        self._peek_left -= 1

    def note(self) -> None:
        holds_watched = OnePass.inner_passes > self._inner_before and not surroundings()
        if self._is_watched or holds_watched:
            self._cells[_LAST_RUN] = self.epoch


class EpochKeeper:
    """Takes the epoch from `set_epoch` or from the surroundings, and warns if it stands still."""

    def __init__(self, epoch: int = 0, calls: int = 0) -> None:
        self.epoch, self.calls = epoch, calls
        self._take_cells()

    def copy(self) -> EpochKeeper:
        return EpochKeeper(self.epoch, self.calls)

    def set(self, epoch: int) -> None:
        self.epoch = epoch
        self.calls += 1
        if self._owner != os.getpid():  # another rank's copy must not move this one's workers
            self._take_cells()
        self._cells[:_WARNED] = torch.tensor([epoch, True, _NO_EPOCH], device="cpu")

    @contextmanager
    def passing(self, is_watched: bool) -> Iterator[OnePass]:
        epoch, was_set, last_run, warned = self._cells.tolist()
        if not get_worker_info():
            epoch, was_set = self.epoch, self.calls
        if (outer := surroundings()) and not was_set:
            epoch = outer.epoch_for(self)
            OnePass.inner_passes += is_watched
            is_watched &= not outer.sees_every_pass
        if (is_watched or not outer) and epoch == last_run and not warned:
            self._cells[_WARNED] = True
            warnings.warn(
                f"This pass repeats the order of the last one, epoch {epoch}. Call "
                "dataset.set_epoch(n) before each epoch, or use wds_tfrec.Loader.",
                stacklevel=4,
            )
        yield (one_pass := OnePass(epoch, self._cells, is_watched))
        one_pass.note()

    def _take_cells(self) -> None:
        self._owner = os.getpid()
        # Cut from larger blocks, since each block of shared memory holds a file descriptor.
        spare = _spare_cells.setdefault(self._owner, [])
        try:
            self._cells = spare.pop()
        except IndexError:
            block = torch.zeros(256, 4, dtype=torch.int64, device="cpu").share_memory_()
            self._cells, *spare[:] = block
        values = [self.epoch, self.calls > 0, _NO_EPOCH, False]
        self._cells[:] = torch.tensor(values, device="cpu")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._cells.share_memory_()
