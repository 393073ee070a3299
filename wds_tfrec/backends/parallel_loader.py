"""Keeps a stock MpDeviceLoader from losing or changing data. It never imports torch_xla."""

from __future__ import annotations

import functools
import os
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from .callers import mp_device_loader

_UNSIGNED = torch.uint16, torch.uint32, torch.uint64


def guard_mp_device_loader() -> None:
    """Wraps three of torch_xla's methods, once. That reaches threads that have started too."""
    module = sys.modules.get("torch_xla.distributed.parallel_loader")
    is_loaded = hasattr(module, "MpDeviceLoader")  # another thread may be importing it
    if module and is_loaded and not hasattr(module.kq.Queue.close_write, "__wrapped__"):
        _keep_unsigned_types(module)
        _tell_chains(module)
        _pass_errors_on(module)


def _pass_errors_on(module: Any) -> None:
    """The reading thread closes its queues as it dies, which the loop takes for the epoch's end.

    A worker's error is raised again there by DataLoader, where none of our code is on the stack.
    """
    close_write = module.kq.Queue.close_write

    @functools.wraps(close_write)
    def close_write_with_error(self: Any) -> None:
        if (error := sys.exc_info()[1]) and (loader := mp_device_loader()):
            loader._exception_queue.put(error)  # which the loop looks at when the batches end
        close_write(self)

    module.kq.Queue.close_write = close_write_with_error


def _keep_unsigned_types(module: Any) -> None:
    """Its transfer labels them as signed, which `.to` does not."""
    send = module.ParallelLoader.send_cpu_data_to_device

    def is_unsigned(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype in _UNSIGNED

    @functools.wraps(send)
    def send_unsigned_first(self: Any, batches: Any, device: torch.device) -> Any:
        batches = module.xu.for_each_instance_rewrite(batches, is_unsigned, lambda t: t.to(device))
        return send(self, batches, device)

    module.ParallelLoader.send_cpu_data_to_device = send_unsigned_first


def _tell_chains(module: Any) -> None:
    """How far its thread has read is a matter of timing, on which ranks would not agree.

    So a chain that it reads, bare or through a DataLoader, is told what the training loop takes.
    """
    put = module.kq.Queue.put

    @functools.wraps(put)
    def put_with_watch(self: Any, item: Any) -> None:
        if not hasattr(self, "_has_been_put_to"):
            self._has_been_put_to = True
            loader = mp_device_loader()
            queues = getattr(loader, "_queues", {}).values()
            if [each.cpu_loader_queue for each in queues] == [self]:
                _watch_for_chain(loader)
        put(self, item)

    module.kq.Queue.put = put_with_watch


def _watch_for_chain(loader: Any) -> None:
    source = loader._cpu_loader
    chain = source.dataset if isinstance(source, DataLoader) else source
    if not hasattr(chain, "_watched_pass"):
        return
    watched, (queues,) = chain._watched_pass(), loader._queues.values()
    get = queues.queue.get

    def get_or_finish() -> Any:
        item = get()
        if item is None and not loader._done and loader._exception_queue.empty():
            watched.finish()
        return item

    watch_hand_over(loader, watched.count_batch)
    queues.queue.get = get_or_finish


class _Watched(deque[Any]):
    taken: Callable[[], None]

    def popleft(self) -> Any:
        self.taken()
        return super().popleft()


def watch_hand_over(parallel_loader: Any, taken: Callable[[], None]) -> None:
    """Has the training loop call `taken` as it takes a batch. No batch may be on its way yet."""
    for each in parallel_loader._queues.values():
        each.queue._items = items = _Watched()
        items.taken = taken


def keeps_order(parallel_loader: Any) -> bool:
    """One thread reads. If several transfer, they overtake one another."""
    return len(parallel_loader._threads) <= 2


def may_hold_batches(parallel_loader: Any) -> bool:
    """Whether it may have taken some that the training loop has not received."""
    queues = [each.queue for each in parallel_loader._queues.values()]
    return parallel_loader._done or any(queue._items or not queue._close_write for queue in queues)


def is_in_stock_loader() -> bool:
    """Whether the caller feeds torch_xla's own loader, and not the subclass that a Loader uses."""
    return type(mp_device_loader()).__module__ == "torch_xla.distributed.parallel_loader"


# The parent of forked workers never calls the dataset.
os.register_at_fork(before=guard_mp_device_loader)
