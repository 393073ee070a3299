"""What a worker sends to the training process: a batch, and a note about it."""

from __future__ import annotations

import pickle
import traceback
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch

from ..backends.tensors import join, split

_ALIGNMENT = 64
# Below this, a copy through the pipe is cheaper than setting up shared memory.
_SHARED_FROM = 128 << 10


@dataclass
class Note:
    worker: int
    has_batch: bool = False
    tag: Any = None
    counts: dict[str, int] = field(default_factory=dict)  # the worker's totals so far
    seconds: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    error: BaseException | None = None
    # Set in the training process: the notes with no batch that came before the next batch.
    following: list[Note] = field(default_factory=list)
    is_last: bool = False


Parcel = tuple[Any, Note]


class WorkerTraceback(Exception):
    """Where in a worker process an error was raised."""


def pack(parcel: Any) -> tuple[Any, ...]:
    """Puts all tensors of a batch into one buffer, since each transfer has a fixed cost."""
    batch, note = parcel
    try:
        skeleton, tensors = split(batch)
        # Pickled here: the queue's own thread would only print an error, and the loop would hang.
        pickled = pickle.dumps(skeleton)
    except Exception as error:
        pickled, tensors, note = pickle.dumps(None), [], Note(note.worker, error=error)
    slots: list[Any] = []
    size = 0
    for tensor in tensors:
        is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
        if is_plain and tensor.numel() and not (tensor.requires_grad or tensor.is_quantized):
            slots.append((tensor.dtype, tuple(tensor.shape), size, tensor.numel()))
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        else:
            slots.append(tensor.detach())
    buffer: Any = bytearray(size) if size < _SHARED_FROM else shared_bytes(size)
    for target, tensor, slot in zip(_views(buffer, slots), tensors, slots, strict=True):
        if target is not slot:
            target.copy_(tensor)
    failure, note.error = note.error and _portable(note.error), None
    return pickled, buffer, slots, note, failure


def unpack(packed: tuple[Any, ...]) -> Parcel:
    pickled, buffer, slots, note, failure = packed
    if failure:
        note.error = cloudpickle.loads(failure[0])
        note.error.__cause__ = WorkerTraceback(f"in worker {note.worker}:\n{failure[1]}")
    return join(pickle.loads(pickled), _views(buffer, slots)), note


def shared_bytes(size: int) -> torch.Tensor:
    # As torch's own collation does. `share_memory_()` would copy, on OpenMP threads that leave a
    # forked child hanging.
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(
        torch.UntypedStorage._new_shared(size)
    )


def _views(buffer: Any, slots: list[Any]) -> list[torch.Tensor]:
    memory = buffer.numpy() if isinstance(buffer, torch.Tensor) else buffer
    return [
        torch.frombuffer(memory, dtype=slot[0], offset=slot[2], count=slot[3]).view(slot[1])
        if isinstance(slot, tuple)
        else slot
        for slot in slots
    ]


def _portable(error: BaseException) -> tuple[bytes, str]:
    try:
        pickled = cloudpickle.dumps(error)
        cloudpickle.loads(pickled)
    except Exception:
        pickled = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return pickled, "".join(traceback.format_exception(error))
