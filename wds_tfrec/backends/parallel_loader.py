"""Keeps a stock MpDeviceLoader from losing or changing data. It never imports torch_xla."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

import torch

from .callers import mp_device_loader

_UNSIGNED = torch.uint16, torch.uint32, torch.uint64


def guard_mp_device_loader() -> None:
    """Wraps two of torch_xla's methods, once. It takes effect on threads that have started too."""
    module = sys.modules.get("torch_xla.distributed.parallel_loader")
    is_loaded = hasattr(module, "MpDeviceLoader")  # another thread may be importing it
    if module and is_loaded and not hasattr(module.kq.Queue.close_write, "__wrapped__"):
        _keep_unsigned_types(module)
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


def is_in_stock_loader() -> bool:
    """Whether the caller feeds torch_xla's own loader, and not the subclass that a Loader uses."""
    return type(mp_device_loader()).__module__ == "torch_xla.distributed.parallel_loader"


# The parent of forked workers never calls the dataset.
os.register_at_fork(before=guard_mp_device_loader)
