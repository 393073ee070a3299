"""Carries parcels from a worker to the training process, with their arrays in shared memory."""

from __future__ import annotations

import io
import pickle
import traceback
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import cloudpickle
import numpy as np
import torch

from ..backends.shared_memory import shared_bytes
from ..backends.tensors import as_arrays, map_tensors
from ..format import recycling
from ..plan.steps import ceil_div
from .parcels import Note, Parcel

_ALIGNMENT = 64
# Smaller arrays go through the pipe. That is cheaper than setting up shared memory, and labels
# that the user keeps don't keep the images alive.
_SHARED_FROM = 32 << 10
# New shared memory costs many times more than a copy. So batches up to this size travel on trays
# that are used again. Larger ones would need new memory to be copied to, and stay where they are.
_LARGEST_TRAY = recycling.LARGEST

_unpackers: weakref.WeakValueDictionary[int, Unpacker] = weakref.WeakValueDictionary()


class WorkerTraceback(Exception):
    """Where in a worker process an error was raised."""


@dataclass
class Packed:
    """A batch's arrays lie in two buffers, since each transfer has a fixed cost."""

    address: int  # of its unpacker
    note: Note
    failure: tuple[bytes, str] | None
    pickled: bytes
    slots: list[Any]
    piped: bytearray
    shared_size: int
    tray: int | None
    memory: torch.Tensor | None  # unless the other side has it already
    shared: np.ndarray | None = None  # once it is unloaded

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, tuple(vars(self).values())


def _arrived(*fields: Any) -> Packed:
    """DataLoader shows a parcel only in its turn, but unpickles it as soon as it comes."""
    packed = Packed(*fields)
    if unpacker := _unpackers.get(packed.address):
        unpacker.arrive(packed)
    return packed


class Packer:
    """Serves one worker for one pass. It has one parcel on its way, and more if they fit."""

    def __init__(
        self,
        address: int,
        arrays: str,
        most_bytes: float,
        most_parcels: int,
        wait_for: Callable[[int], bool],
    ) -> None:
        """`wait_for` waits until so many parcels are unloaded, or says that they never will be."""
        self._address, self._arrays, self._wait_for = address, arrays, wait_for
        self._most_bytes, self._most_parcels = most_bytes, most_parcels
        self._trays: dict[int, np.ndarray] = {}
        self._on_the_way = deque[tuple[int, int | None]]()  # the size and the tray of each
        self._unloaded = 0

    def pack(self, parcel: Parcel) -> Packed | None:
        batch, note = parcel
        try:
            # Pickled here: the queue's thread would only print an error, and the loop would hang.
            pickled, arrays = _ArraysApart.dumps(self._with_new_arrays(batch))
        except Exception as error:
            pickled, arrays, note = pickle.dumps(None), [], Note(note.worker, error=error)
        slots, (piped_size, shared_size) = _lay_out(arrays)
        note.nbytes = len(pickled) + piped_size + shared_size
        if not self._make_way(note.nbytes):
            return None
        piped, (tray, memory, shared) = bytearray(piped_size), self._room_for(shared_size)
        for target, array, slot in zip(_views(piped, shared, slots), arrays, slots, strict=True):
            if target is not slot:
                target.copy_(array) if torch.is_tensor(array) else np.copyto(target, array)
        self._on_the_way.append((note.nbytes, tray))
        failure, note.error = _portable(note.error) if note.error else None, None
        return Packed(
            self._address, note, failure, pickled, slots, piped, shared_size, tray, memory
        )

    def _with_new_arrays(self, batch: Any) -> Any:
        """One that stands under two keys becomes two, so that each may be changed in place."""
        if self._arrays == "numpy":
            return as_arrays(batch, np.ndarray.view)
        return map_tensors(batch, torch.Tensor.detach)

    def _make_way(self, nbytes: int) -> bool:
        sent = self._on_the_way
        while sent and (
            len(sent) >= self._most_parcels
            or nbytes + sum(size for size, _ in sent) > self._most_bytes
        ):
            sent.popleft()
            self._unloaded += 1
        return self._wait_for(self._unloaded)

    def _room_for(self, size: int) -> tuple[int | None, torch.Tensor | None, Any]:
        """The tray's number, the memory if the other side does not have it yet, and the room."""
        if not size:
            return None, None, None
        if size > _LARGEST_TRAY:
            return None, (memory := shared_bytes(size)), memory.numpy()
        taken = {tray for _, tray in self._on_the_way}
        number = min(set(range(len(taken) + 1)) - taken)
        if len(self._trays.get(number, ())) >= size:
            return number, None, self._trays[number]
        memory = shared_bytes(size + size // 8)  # so that growing batches seldom need a new one
        self._trays[number] = memory.numpy()
        return number, memory, self._trays[number]


class Unpacker:
    """Serves all workers for one pass. It unloads parcels before their turn, as far as they fit."""

    def __init__(self, address: int, unloaded: np.ndarray, most_bytes: float) -> None:
        self._address, self._unloaded, self._room = address, unloaded, most_bytes
        self._trays: dict[tuple[int, int], np.ndarray] = {}
        self._loaded = defaultdict[int, deque[Packed]](deque)  # by worker, oldest first
        _unpackers[address] = self

    def close(self) -> None:
        del _unpackers[self._address]

    def arrive(self, packed: Packed) -> None:
        self._loaded[packed.note.worker].append(packed)
        self._unload_what_fits(packed.note.worker)

    def unpack(self, packed: Packed) -> Parcel:
        note, loaded = packed.note, self._loaded[packed.note.worker]
        if loaded and loaded[0] is packed:
            self._unload(loaded.popleft())
        self._room += note.nbytes
        self._unload_what_fits(note.worker)
        if packed.failure:
            pickled, trace = packed.failure
            note.error = pickle.loads(pickled)
            note.error.__cause__ = WorkerTraceback(f"in worker {note.worker}:\n{trace}")
        arrays = _views(packed.piped, packed.shared, packed.slots)
        return _ArraysBack(packed.pickled, arrays).load(), note

    def _unload_what_fits(self, worker: int) -> None:
        loaded = self._loaded[worker]
        while loaded and loaded[0].note.nbytes <= self._room:
            self._unload(loaded.popleft())

    def _unload(self, packed: Packed) -> None:
        worker = packed.note.worker
        packed.shared = None if packed.memory is None else packed.memory.numpy()
        if packed.tray is not None:
            if packed.shared is not None:
                self._trays[worker, packed.tray] = packed.shared
            packed.shared = recycling.empty((packed.shared_size,), np.dtype(np.uint8))
            packed.shared[:] = self._trays[worker, packed.tray][: packed.shared_size]
        self._room -= packed.note.nbytes
        self._unloaded[worker] += 1


class _ArraysApart(pickle.Pickler):
    """Leaves out the tensors and arrays of any object, which is then rebuilt by its own rules."""

    _arrays: list[Any]

    @classmethod
    def dumps(cls, batch: Any) -> tuple[bytes, list[Any]]:
        pickler = cls(file := io.BytesIO())
        pickler._arrays = []
        pickler.dump(batch)
        return file.getvalue(), pickler._arrays

    def reducer_override(self, value: Any) -> Any:
        has_numbers = type(value) is np.ndarray and value.dtype.kind in "biufc" and value.size
        if not (has_numbers or isinstance(value, torch.Tensor)):
            return NotImplemented
        self._arrays.append(value)
        return _array_at, (len(self._arrays) - 1,)


class _ArraysBack(pickle.Unpickler):
    def __init__(self, pickled: bytes, arrays: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._arrays = arrays

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _array_at.__name__):
            return self._arrays.__getitem__
        return super().find_class(module, name)


def _array_at(place: int) -> Any:
    """A name for pickles, in whose place `_ArraysBack` puts the batch's arrays."""
    raise pickle.UnpicklingError(f"Array {place} of this batch travels apart.")


def _lay_out(arrays: list[Any]) -> tuple[list[Any], list[int]]:
    """For each its place, or itself if it is an unusual tensor; and the buffers' sizes."""
    slots: list[Any] = []
    sizes = [0, 0]  # piped, shared
    for array in arrays:
        if type(array) is np.ndarray or _is_plain(array):
            way = int(array.nbytes >= _SHARED_FROM)
            slots.append((way, sizes[way], array.dtype, tuple(array.shape)))
            sizes[way] += ceil_div(array.nbytes, _ALIGNMENT) * _ALIGNMENT
        else:
            slots.append(array.detach())
    return slots, sizes


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    return is_dense and tensor.numel() > 0 and not (tensor.requires_grad or tensor.is_quantized)


def _views(piped: bytearray, shared: Any, slots: list[Any]) -> list[Any]:
    memory = piped, shared

    def view(way: int, offset: int, dtype: Any, shape: tuple[int, ...]) -> Any:
        library: Any = np if isinstance(dtype, np.dtype) else torch
        flat = library.frombuffer(memory[way], dtype=dtype, offset=offset, count=prod(shape))
        return flat.reshape(shape)

    return [view(*slot) if isinstance(slot, tuple) else slot for slot in slots]


def _portable(error: BaseException) -> tuple[bytes, str]:
    trace = "".join(traceback.format_exception(error))
    # By name first: cloudpickle would make a second class, which no `except` of the user's names.
    for dumps in pickle.dumps, cloudpickle.dumps:
        with suppress(Exception):  # a user's class may refuse in any way
            pickle.loads(pickled := dumps(error))
            return pickled, trace
    return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}")), trace
