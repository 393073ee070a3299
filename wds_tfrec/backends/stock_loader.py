"""Tells a chain what the training loop takes from a stock DataLoader with workers.

How far the workers have read is a matter of timing, on which ranks would not agree.
"""

from __future__ import annotations

import os
import weakref
from typing import Any

from .callers import callers_in, mp_device_loader


def watch_stock_loader() -> None:
    """For the iterator that is starting a worker now. Behind an MpDeviceLoader, that one tells."""
    batches: Any = next(callers_in("torch.utils.data.dataloader"), None)
    chain: Any = getattr(batches, "_dataset", None)
    if not hasattr(chain, "_watched_pass") or "_next_data" in vars(batches) or mp_device_loader():
        return
    # Weakly, since an iterator ends its workers when it is dropped.
    iterator, take, watched = weakref.proxy(batches), type(batches)._next_data, list[Any]()

    def take_and_tell() -> Any:
        if not iterator._num_yielded:  # persistent workers use one iterator for all passes
            watched.clear()
        try:
            batch = take(iterator)
        except StopIteration:
            if watched:
                watched.pop().finish()
            raise
        if not watched:  # only now is it sure that a worker has begun the pass
            watched.append(chain._watched_pass())
        watched[0].count_batch()
        return batch

    batches._next_data = take_and_tell


os.register_at_fork(before=watch_stock_loader)
