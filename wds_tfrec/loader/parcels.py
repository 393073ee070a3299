"""What a worker sends to the training process: a batch, and a note about it."""

from __future__ import annotations

import pickle
import traceback
from dataclasses import dataclass, field
from math import prod
from typing import Any

import cloudpickle
import torch

from ..backends.tensors import join, split

_ALIGNMENT = 64
# Smaller tensors go through the pipe. That is cheaper than setting up shared memory, and labels
# that the user keeps don't keep the images alive.
_SHARED_FROM = 32 << 10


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
    """Puts the tensors of a batch into two buffers, since each transfer has a fixed cost."""
    batch, note = parcel
    try:
        skeleton, tensors = split(batch)
        # Pickled here: the queue's own thread would only print an error, and the loop would hang.
        pickled = pickle.dumps(skeleton)
    except Exception as error:
        pickled, tensors, note = pickle.dumps(None), [], Note(note.worker, error=error)
    slots: list[Any] = []
    sizes = [0, 0]  # piped, shared
    for tensor in tensors:
        is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
        if is_plain and tensor.numel() and not (tensor.requires_grad or tensor.is_quantized):
            way = int(tensor.nbytes >= _SHARED_FROM)
            slots.append((way, sizes[way], tensor.dtype, tuple(tensor.shape)))
            sizes[way] += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        else:
            slots.append(tensor.detach())
    buffers = bytearray(sizes[0]), shared_bytes(sizes[1]) if sizes[1] else None
    for target, tensor, slot in zip(_views(buffers, slots), tensors, slots, strict=True):
        if target is not slot:
            target.copy_(tensor)
    failure, note.error = note.error and _portable(note.error), None
    return pickled, buffers, slots, note, failure


def unpack(packed: tuple[Any, ...]) -> Parcel:
    pickled, buffers, slots, note, failure = packed
    if failure:
        note.error = cloudpickle.loads(failure[0])
        note.error.__cause__ = WorkerTraceback(f"in worker {note.worker}:\n{failure[1]}")
    return join(pickle.loads(pickled), _views(buffers, slots)), note


def shared_bytes(size: int) -> torch.Tensor:
    # As torch's own collation does. `share_memory_()` would copy, on OpenMP threads that leave a
    # forked child hanging.
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(
        torch.UntypedStorage._new_shared(size)
    )


def _views(buffers: Any, slots: list[Any]) -> list[torch.Tensor]:
    memory = buffers[0], None if buffers[1] is None else buffers[1].numpy()

    def view(way: int, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.frombuffer(memory[way], dtype=dtype, offset=offset, count=prod(shape)).view(
            shape
        )

    return [view(*slot) if isinstance(slot, tuple) else slot for slot in slots]


def _portable(error: BaseException) -> tuple[bytes, str]:
    try:
        pickled = cloudpickle.dumps(error)
        cloudpickle.loads(pickled)
    except Exception:
        pickled = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return pickled, "".join(traceback.format_exception(error))
