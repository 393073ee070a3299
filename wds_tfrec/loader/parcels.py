"""What a worker sends to the training process: a batch, and a note about it."""

from __future__ import annotations

import io
import pickle
import traceback
from dataclasses import dataclass, field
from math import prod
from typing import Any

import cloudpickle
import torch

from ..backends.tensors import map_tensors
from ..format import recycling
from ..plan.steps import ceil_div

_ALIGNMENT = 64
# Smaller tensors go through the pipe. That is cheaper than setting up shared memory, and labels
# that the user keeps don't keep the images alive.
_SHARED_FROM = 32 << 10
# New shared memory costs many times more than a copy. So batches up to this size travel on trays
# that are used again; copying larger ones out would hold the training loop up.
_LARGEST_TRAY = 4 << 20


@dataclass(slots=True)
class Note:
    worker: int
    has_batch: bool = False
    origin: Any = None
    counts: dict[str, int] = field(default_factory=dict)  # the worker's totals so far
    seconds: dict[str, float] = field(default_factory=dict)
    closed_up: frozenset[str] = frozenset()
    warnings: list[str] = field(default_factory=list)
    error: BaseException | None = None
    # Set in the training process: the notes with no batch that came before the next batch.
    following: list[Note] = field(default_factory=list)
    is_last: bool = False


Parcel = tuple[Any, Note]


class WorkerTraceback(Exception):
    """Where in a worker process an error was raised."""


class Packer:
    """Puts the tensors of a batch into two buffers, since each transfer has a fixed cost.

    One serves one worker for one pass.
    """

    def __init__(self) -> None:
        self._trays: list[torch.Tensor] = []

    def pack(self, parcel: Parcel) -> tuple[Any, ...]:
        batch, note = parcel
        try:
            # Pickled here: the queue's thread would only print an error, and the loop would hang.
            pickled, tensors = _TensorsApart.dumps(batch)
        except Exception as error:
            pickled, tensors, note = pickle.dumps(None), [], Note(note.worker, error=error)
        slots, (piped_size, shared_size) = _lay_out(tensors)
        piped, (tray, to_send, shared) = bytearray(piped_size), self._room_for(shared_size)
        for target, tensor, slot in zip(_views(piped, shared, slots), tensors, slots, strict=True):
            if target is not slot:
                target.copy_(tensor)
        failure, note.error = note.error and _portable(note.error), None
        return pickled, slots, piped, (tray, to_send, shared_size), note, failure

    def _room_for(self, size: int) -> tuple[int | None, torch.Tensor | None, Any]:
        """The tray's number, the memory if the other side does not have it yet, and the room."""
        if not size:
            return None, None, None
        if size > _LARGEST_TRAY:
            return None, (memory := shared_bytes(size)), memory.numpy()
        arrays = [tray.numpy() for tray in self._trays]
        free = (
            n for n, array in enumerate(arrays) if not array[0] and len(array) >= _ALIGNMENT + size
        )
        if is_new := (number := next(free, len(arrays))) == len(arrays):
            # Sizes are rounded up, so that growing batches leave few trays that are too small.
            self._trays.append(shared_bytes(_ALIGNMENT + (1 << (size - 1).bit_length())))
        tray = self._trays[number]
        tray[0] = True  # until the other side has emptied it
        return number, tray if is_new else None, tray.numpy()[_ALIGNMENT:]


class Unpacker:
    """One serves all workers for one pass."""

    def __init__(self) -> None:
        self._trays: dict[tuple[int, int], Any] = {}

    def unpack(self, packed: tuple[Any, ...]) -> Parcel:
        pickled, slots, piped, (number, memory, size), note, failure = packed
        shared = None if memory is None else memory.numpy()
        if number is not None:
            tray = self._trays.setdefault((note.worker, number), shared)
            shared = recycling.empty((size,), tray.dtype)
            shared[:] = tray[_ALIGNMENT : _ALIGNMENT + size]
            tray[0] = False
        if failure:
            note.error = cloudpickle.loads(failure[0])
            note.error.__cause__ = WorkerTraceback(f"in worker {note.worker}:\n{failure[1]}")
        return _TensorsBack(pickled, _views(piped, shared, slots)).load(), note


class _TensorsApart(pickle.Pickler):
    """Leaves out the tensors of any object, which is then rebuilt by its own rules."""

    _tensors: list[torch.Tensor]

    @classmethod
    def dumps(cls, batch: Any) -> tuple[bytes, list[torch.Tensor]]:
        pickler = cls(file := io.BytesIO())
        pickler._tensors = []
        # A tensor that stands under two keys becomes two, so that each may be changed in place.
        pickler.dump(map_tensors(batch, lambda tensor: tensor.detach()))
        return file.getvalue(), pickler._tensors

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        self._tensors.append(value)
        return _tensor_at, (len(self._tensors) - 1,)


class _TensorsBack(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _tensor_at.__name__):
            return self._tensors.__getitem__
        return super().find_class(module, name)


def _tensor_at(place: int) -> torch.Tensor:
    """A name for pickles, in whose place `_TensorsBack` puts the batch's tensors."""
    raise pickle.UnpicklingError(f"Tensor {place} of this batch travels apart.")


def _lay_out(tensors: list[torch.Tensor]) -> tuple[list[Any], list[int]]:
    """For each tensor its place, or itself if it is of an unusual kind; and the buffers' sizes."""
    slots: list[Any] = []
    sizes = [0, 0]  # piped, shared
    for tensor in tensors:
        is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
        if is_plain and tensor.numel() and not (tensor.requires_grad or tensor.is_quantized):
            way = int(tensor.nbytes >= _SHARED_FROM)
            slots.append((way, sizes[way], tensor.dtype, tuple(tensor.shape)))
            sizes[way] += ceil_div(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT
        else:
            slots.append(tensor.detach())
    return slots, sizes


def shared_bytes(size: int) -> torch.Tensor:
    # As torch's own collation does. `share_memory_()` would copy, on OpenMP threads that leave a
    # forked child hanging.
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(
        torch.UntypedStorage._new_shared(size)
    )


def _views(piped: bytearray, shared: Any, slots: list[Any]) -> list[torch.Tensor]:
    memory = piped, shared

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
