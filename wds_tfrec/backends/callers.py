"""Finds the wrappers that a dataset or a loader runs inside.

They don't tell what they wrap, and some would lose data in silence, so the call stack is asked.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple


def frames_in(*modules: str) -> Iterator[FrameType]:
    """The calls in progress within these modules, from the innermost."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back


def callers_in(*modules: str) -> Iterator[Any]:
    """The objects of these modules whose methods are in progress, from the innermost."""
    return (frame.f_locals["self"] for frame in frames_in(*modules) if "self" in frame.f_locals)


def mp_device_loader() -> Any:
    """The MpDeviceLoader that is calling, or the ParallelLoader whose thread this is, or None."""
    return next(callers_in("torch_xla.distributed.parallel_loader"), None)


class Wrapping(NamedTuple):
    """What stands between the caller and the training loop."""

    batch: int = 1  # the items of which a stock DataLoader makes one batch
    ahead: int = 0  # the batches that are taken before the loop asks for them


def wrapping() -> Wrapping:
    """A forked worker still has its parent's stack."""
    batches = next(callers_in("torch.utils.data.dataloader"), None)
    ahead = (getattr(batches, "_prefetch_factor", 0) or 0) * getattr(batches, "_num_workers", 0)
    for queues in getattr(mp_device_loader(), "_queues", {}).values():
        # Besides what the two queues hold, each has a thread with batches in hand.
        ahead += queues.cpu_loader_queue.max_size() + 2 * queues.queue.max_size() + 1
    return Wrapping(getattr(getattr(batches, "_index_sampler", None), "batch_size", 1), ahead)


def accelerate_splits() -> bool:
    """Whether the caller is a loader from `prepare()` that shares a stream among processes."""
    if "accelerate.data_loader" not in sys.modules:
        return False
    for caller in callers_in("accelerate.data_loader"):
        # By name, since these loaders pass themselves off as a DataLoader.
        kind = type(caller).__name__
        if kind == "IterableDatasetShard":
            return bool(caller.num_processes > 1)
        if kind == "DataLoaderDispatcher":
            return bool(sys.modules["accelerate.state"].PartialState().num_processes > 1)
    return False
