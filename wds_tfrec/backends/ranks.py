"""Finds out which rank this is, without ever starting the XLA runtime ahead of `launch`."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from .callers import accelerate_splits, frames_in, mp_device_loader
from .jax_processes import jax_process
from .parallel_loader import guard_mp_device_loader, is_in_stock_loader

_UNKNOWN = (
    "This process runs several XLA replicas, and this dataset can't tell which of them it feeds, "
    "so every core would get the same samples. Build the dataset inside the function that you "
    "pass to torch_xla.launch, or load it there with wds_tfrec.Loader, or pass rank= and "
    "world_size=."
)
_SPMD_NOT_STARTED = (
    "This worker was forked before the XLA runtime started, so it can't tell which host it is on. "
    "On a pod, every host would get the same samples. Put the model on the device first, or use "
    "wds_tfrec.Loader."
)
_WOULD_REPLICATE = (
    "Under SPMD each host loads its own rows, but MpDeviceLoader takes any tensor that its spec "
    "does not fit for the same on all hosts, so most records would never be trained on. Use "
    'wds_tfrec.Loader(dataset, device="xla") in its place.'
)
_SECOND_SPLIT = (
    "Accelerate is about to split a stream that is split among the ranks already, so most records "
    "would never arrive. With Hugging Face's Trainer, use wds_tfrec.for_transformers.Trainer in "
    "its place. With prepare(), use wds_tfrec.Loader(dataset, device=accelerator.device) in place "
    "of the DataLoader. Or leave the split to Accelerate, with rank=0, world_size=1 on the dataset."
)
_thread = threading.local()


class Rank(NamedTuple):
    rank: int
    ranks: int


class RankFinder:
    """Remembers what only the building thread, or only the parent of a worker, can know."""

    def __init__(self, rank: int | None = None, world_size: int | None = None) -> None:
        self.given: Rank | None = None
        if rank is not None or world_size is not None:
            if rank is None or world_size is None or not 0 <= rank < world_size:
                raise ValueError(
                    "rank and world_size go together, with 0 <= rank < world_size; "
                    f"got rank={rank!r} and world_size={world_size!r}"
                )
            self.given = Rank(int(rank), int(world_size))
        self._builder = xla_replica()
        self._parent: Rank | RuntimeError | None = None
        self._sent_by_accelerate = self._sent_to_replicate = False

    def find(self, loader_replica: Rank | None = None) -> Rank:
        guard_mp_device_loader()
        known = self.given or loader_replica or getattr(_thread, "rank", None) or self._builder
        found = known or _running() or (self._parent if get_worker_info() else None)
        if isinstance(found, RuntimeError):
            raise found
        if not found and _spmd_runtime():
            raise RuntimeError(_SPMD_NOT_STARTED)
        found = found or _from_environment()
        if found.ranks > 1 and (self._sent_by_accelerate or accelerate_splits()):
            raise RuntimeError(_SECOND_SPLIT)
        if found.ranks > 1 and (self._sent_to_replicate or _would_replicate()):
            raise RuntimeError(_WOULD_REPLICATE)
        return found

    def refuse_second_split(self) -> None:
        """Raises on every rank, where Accelerate would read on rank 0 alone or in workers."""
        if accelerate_splits():
            self.find()

    def __getstate__(self) -> dict[str, Any]:
        guard_mp_device_loader()
        # A spawned worker has no runtime and no process group to ask.
        parent = None if self.given or self._builder else _running()
        return {
            **vars(self),
            "_parent": parent,
            "_sent_by_accelerate": accelerate_splits(),
            "_sent_to_replicate": _would_replicate(),
        }


@contextmanager
def assumed(rank: Rank | None) -> Iterator[None]:
    """Lets a Loader tell its rank to stages inside a dataset that is not ours."""
    before = getattr(_thread, "rank", None)
    _thread.rank = rank
    try:
        yield
    finally:
        _thread.rank = before


def xla_replica() -> Rank | None:
    """The calling thread's replica, or its host under SPMD. None if there is no sure answer."""
    xla = _started_xla()
    if xla is None:
        return None
    if xla.runtime.is_spmd():
        return Rank(xla.runtime.process_index(), xla.runtime.process_count())
    # Any other thread claims to be the process's first replica.
    is_replica_thread = any(frames_in("torch_xla._internal.pjrt"))
    if not _replicated(xla) or (
        xla.runtime.addressable_device_count() > 1 and not is_replica_thread
    ):
        return None
    return Rank(xla.runtime.global_ordinal(), xla.runtime.global_device_count())


def replica_thread() -> int | None:
    """The number of the caller's device, if other ranks are threads of the same process."""
    if xla_replicas_here() == 1:
        return None
    if xla_replica() is not None:
        return int(sys.modules["torch_xla"].device().index)
    feeding = mp_device_loader()  # whose threads work for the replica that made it
    return feeding and feeding._devices[0].index


def xla_replicas_here() -> int:
    """How many replicas are threads of this process."""
    xla = _started_xla()
    return xla.runtime.addressable_device_count() if xla and _replicated(xla) else 1


def is_spmd() -> bool:
    return _spmd_runtime() is not None


def is_spmd_pod() -> bool:
    """Whether an XLA tensor is one for several hosts, of which each has loaded a part."""
    runtime = _spmd_runtime()
    return bool(runtime and _started_xla() and runtime.process_count() > 1)


def process_group() -> Rank | None:
    if dist.is_available() and dist.is_initialized():
        return Rank(dist.get_rank(), dist.get_world_size())
    return None


def _running() -> Rank | RuntimeError | None:
    # SPMD has no `launch` to wait for, and only a started runtime knows the hosts.
    if (runtime := _spmd_runtime()) and not get_worker_info():
        return Rank(runtime.process_index(), runtime.process_count())
    xla = _started_xla()
    if (replica := xla_replica()) or xla is None or not _replicated(xla):
        return replica or process_group() or _jax_rank()
    return RuntimeError(_UNKNOWN)


def _jax_rank() -> Rank | None:
    return Rank(*found) if (found := jax_process()) else None


def _would_replicate() -> bool:
    return is_spmd_pod() and is_in_stock_loader()


def _spmd_runtime() -> Any:
    runtime = sys.modules.get("torch_xla.runtime")
    return runtime if runtime and runtime.is_spmd() else None


def _from_environment() -> Rank:
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        found = Rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        if not 0 <= found.rank < found.ranks:
            raise ValueError(f"RANK={found.rank} does not fit WORLD_SIZE={found.ranks}")
        return found
    return Rank(0, 1)


def _started_xla() -> Any:
    xla = sys.modules.get("torch_xla")
    return xla if xla and xla._XLAC._xla_runtime_is_initialized() else None


def _replicated(xla: Any) -> bool:
    return bool(xla._XLAC._xla_get_replication_devices_count())
