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


def pinner(device: torch.device | None, is_asked: bool) -> Callable[[Any], Any] | None:
    """A function with which any thread can pin a batch, if batches are to be pinned."""
    can_pin = is_asked and any(getattr(torch, kind).is_available() for kind in _PINNING)
    if not (can_pin or (device is not None and device.type in _PINNING)):
        return None
    number = -1
    if torch.cuda.is_available():
        is_named = device is not None and device.type == "cuda" and device.index is not None
        number = device.index if device and is_named else torch.cuda.current_device()

    def pinned(batch: Any) -> Any:
        with torch.cuda.device(number):  # or a new thread would make a context on GPU 0
            return map_tensors(batch, lambda each: each.pin_memory() if each.is_cpu else each)

    return pinned


def _moved_to(device: torch.device, batch: Any) -> Any:
    overlaps = device.type in _PINNING

    def moved(part: Any) -> Any:
        if not isinstance(part, torch.Tensor):
            return sent_to(part, device)
        return part if part.device == device else part.to(device, non_blocking=overlaps)

    return map_tensors(batch, moved, has_own_to)


def to_torch_device(
    batches: Iterator[tuple[Any, Note]],
    device: torch.device | None,
    waited: Callable[[float], None],
) -> Generator[tuple[Any, Note], None, None]:
    asked = perf_counter()
    for parcel in batches:
        if device is not None:
            parcel = _moved_to(device, parcel[0]), parcel[1]
        waited(perf_counter() - asked)
        yield parcel
        asked = perf_counter()
