"""Keeps a stock MpDeviceLoader from losing data in silence. It never imports torch_xla."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from .callers import mp_device_loader


def pass_errors_on() -> None:
    """Makes an MpDeviceLoader raise its reading thread's error in the training loop.

    Left alone, that thread closes its queues as it dies, which the loop takes for the epoch's end.
    A worker's error is raised again there by DataLoader, where none of our code is on the stack.
    Closing is the one step that can still be changed once the thread has started.
    """
    queue = getattr(sys.modules.get("torch_xla.utils.keyd_queue"), "Queue", None)
    if queue is None or hasattr(queue.close_write, "__wrapped__"):
        return
    close_write = queue.close_write

    @functools.wraps(close_write)
    def close_write_with_error(self: Any) -> None:
        if (error := sys.exc_info()[1]) and (loader := mp_device_loader()):
            loader._exception_queue.put(error)  # which the loop looks at when the batches end
        close_write(self)

    queue.close_write = close_write_with_error


def is_in_stock_loader() -> bool:
    """Whether the caller feeds torch_xla's own loader, and not the subclass that a Loader uses."""
    return type(mp_device_loader()).__module__ == "torch_xla.distributed.parallel_loader"


os.register_at_fork(before=pass_errors_on)  # the parent of forked workers never calls the dataset
