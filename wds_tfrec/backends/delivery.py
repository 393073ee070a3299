"""Moves batches to a device. Each batch has a note, which stays on the host."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator
from time import perf_counter
from typing import Any, TypeVar

import torch

from .ranks import xla_replica
from .tensors import has_own_to, map_tensors, sent_to
from .versions import check_torch_xla

Note = TypeVar("Note")

XLA_OPTIONS = (
    "input_sharding",
    "batches_per_execution",
    "loader_prefetch_size",
    "device_prefetch_size",
    "host_to_device_transfer_threads",
)
# These copy from pinned memory while the host goes on. All others get a plain, blocking copy.
_PINNING = ("cuda", "xpu")


def own_device(device: str | int | torch.device) -> torch.device:
    """The device as the calling thread means it. It never starts the XLA runtime."""
    device = torch.device(device)
    if device.type != "xla":
        return device
    check_torch_xla()
    if xla_replica() is None:
        return device
    own: torch.device = sys.modules["torch_xla"].device()
    if device.index not in (None, own.index):
        raise ValueError(f'This replica runs on {own}, not on {device}. Pass device="xla".')
    return own


def mark_as_mp_device_loader(loader: object) -> None:
    """Makes it an instance of the class whose work it does, which Lightning would wrap it in."""
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    kind = type(loader)
    loader.__class__ = type(kind.__name__, (kind, MpDeviceLoader), {"__module__": kind.__module__})


def to_xla_device(*arguments: Any) -> Generator[tuple[Any, Any], None, None]:
    from . import xla_delivery  # which imports torch_xla

    return xla_delivery.to_xla_device(*arguments)


def pins(device: torch.device | None, is_asked: bool) -> bool:
    if device is not None and device.type in _PINNING:
        return True
    return is_asked and any(getattr(torch, kind).is_available() for kind in _PINNING)


def to_torch_device(
    batches: Iterator[tuple[Any, Note]],
    device: torch.device | None,
    pin: bool,
    waited: Callable[[float], None],
) -> Generator[tuple[Any, Note], None, None]:
    overlaps = device is not None and device.type in _PINNING
    pin = pins(device, pin)

    def pinned(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory() if tensor.is_cpu else tensor

    def moved(part: Any) -> Any:
        assert device is not None
        if not isinstance(part, torch.Tensor):
            return sent_to(part, device)
        return part if part.device == device else part.to(device, non_blocking=overlaps)

    asked = perf_counter()
    for batch, note in batches:
        if pin:
            batch = map_tensors(batch, pinned)
        if device is not None:
            batch = map_tensors(batch, moved, has_own_to)
        waited(perf_counter() - asked)
        yield batch, note
        asked = perf_counter()
