"""Joins what the ranks hold, over XLA, torch.distributed or JAX."""

from __future__ import annotations

import inspect
import pickle
import threading
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any, overload

import numpy as np
import torch
import torch.distributed as dist

from .jax_processes import jax_process, over_jax
from .ranks import Rank, RankFinder, is_spmd_pod, process_group, xla_replica
from .tensors import map_tensors

_Exchange = Callable[[torch.Tensor], torch.Tensor]  # from this rank's row to those of all

# In int32 words: what one rank sends in a round, and what it receives from all together.
_NARROW_ROUND, _WIDE_ROUND, _ROUND_TOTAL = 1 << 10, 1 << 20, 1 << 22
_GLOO_TAG = 0x77647374  # keeps these messages apart from the program's own
_barriers: dict[int, threading.Barrier] = {}  # for the replicas that are threads of this process
_posted: dict[int, torch.Tensor] = {}  # their rows, by ordinal


@overload
def gather(rows: torch.Tensor, *, mask: Any = None) -> torch.Tensor: ...
@overload
def gather(rows: Iterable[Any], *, mask: Any = None) -> list[Any]: ...
def gather(rows: Any, *, mask: Any = None) -> Any:
    """Joins the ranks' rows, in rank order. Every rank must call it, and each gets the result.

    A tensor, on any device, gives a tensor on the CPU. Any other rows travel by pickle, and give a
    list. With `mask`, only the rows where it is true count. The ranks may differ in their number.
    """
    is_tensor = isinstance(rows, torch.Tensor)
    if is_tensor and not rows.ndim:
        raise ValueError("gather joins rows, and this tensor has no axis. Pass tensor[None].")
    is_from_device = any(getattr(given, "is_xla", False) for given in (rows, mask))
    own: Any = _on_this_host(rows) if is_tensor else list(rows)
    if mask is not None:
        mask = _on_this_host(torch.as_tensor(mask))
        if mask.shape != (len(own),):
            raise ValueError(f"gather got {len(own)} rows, and a mask of {tuple(mask.shape)}.")
        own = own[mask.bool()] if is_tensor else list(compress(own, mask.tolist()))
    parts = gather_words(_as_words(pickle.dumps(_flattened(own) if is_tensor else own)))
    if is_spmd_pod() and len(own) > 1 and not is_from_device:
        _refuse_copies(parts)
    found = [pickle.loads(part.data) for part in parts]
    if is_tensor:
        return torch.cat([_unflattened(*each) for each in found])
    return [row for each in found for row in each]


def _on_this_host(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's rows, on the CPU. On a pod under SPMD, every host must call it."""
    if not (tensor.device.type == "xla" and tensor.ndim and is_spmd_pod()):
        return tensor.detach().cpu()
    from . import spmd  # which imports torch_xla

    return spmd.own_rows(tensor.detach())


def as_loaded(batch: Any) -> Any:
    """On a pod under SPMD, the batch with this host's rows alone. Every host must call it."""
    return map_tensors(batch, _on_this_host) if is_spmd_pod() else batch


def gather_words(words: np.ndarray) -> list[np.ndarray]:
    """Each rank's 1-D int32 array, the one type that is exact on every XLA device."""
    if peers().ranks == 1:
        return [words]
    exchange = _exchange()
    assert exchange
    length = np.array([len(words)], np.int64).view(np.int32)
    lengths = [int(row[:2].view(np.int64)[0]) for row in _round(exchange, length, _NARROW_ROUND)]

    # XLA compiles once per shape, so there are only two.
    wide = max(_NARROW_ROUND, min(_WIDE_ROUND, _ROUND_TOTAL // len(lengths)))
    width = _NARROW_ROUND if max(lengths) <= 8 * _NARROW_ROUND else wide
    parts = [np.empty(length, np.int32) for length in lengths]
    for start in range(0, max(lengths), width):
        rows = _round(exchange, words[start : start + width], width)
        for part, row in zip(parts, rows, strict=True):
            wanted = part[start : start + width]
            wanted[:] = row[: len(wanted)]
    return parts


def peers() -> Rank:
    """This rank among those that `gather` reaches."""
    found = RankFinder().find()
    if found.ranks > 1 and not _exchange():
        raise RuntimeError(
            f"This is rank {found.rank} of {found.ranks}, with no way to reach the others. Call "
            "torch.distributed.init_process_group first."
        )
    return found


def _refuse_copies(parts: list[np.ndarray]) -> None:
    if all(np.array_equal(part, parts[0]) for part in parts):
        raise ValueError(
            "Every host gave gather the same rows, so each would count once for each host. Under "
            "SPMD, .cpu() and .tolist() give the rows of all hosts. Give gather the tensor while "
            'it is on the device, as in gather(values, mask=batch["__mask__"]).'
        )


def _flattened(tensor: torch.Tensor) -> tuple[torch.dtype, tuple[int, ...], bytes]:
    """Pickling a tensor would send all of the memory that it is a view of."""
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor).view(-1)
    return tensor.dtype, tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes()


def _unflattened(dtype: torch.dtype, shape: tuple[int, ...], data: bytes) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor


def _as_words(data: bytes) -> np.ndarray:
    return np.frombuffer(data + bytes(-len(data) % 4), np.int32)


def _round(exchange: _Exchange, words: np.ndarray, width: int) -> np.ndarray:
    """A row of `width` words from each rank."""
    row = np.zeros((1, width), np.int32)
    row[0, : len(words)] = words
    return exchange(torch.from_numpy(row)).numpy()


def _exchange() -> _Exchange | None:
    """The way to the other ranks, by the same precedence as the search for the rank."""
    if is_spmd_pod():
        from . import spmd  # which imports torch_xla

        return spmd.over_spmd
    if xla_replica() is not None:
        return _over_xla
    if process_group():
        return _over_process_group
    return over_jax if jax_process() else None


def _over_xla(row: torch.Tensor) -> torch.Tensor:
    import torch_xla
    import torch_xla.core.xla_model as xm

    options: dict[str, Any] = {}
    # Pending work stays out of the collective's graph, which must be the same on all ranks.
    torch_xla.sync(wait=True)
    if torch_xla.runtime.device_type() == "CPU":
        # There the plain call aborts, and so does any that waits long for a slower replica.
        options = {"pin_layout": False, "channel_id": 1, "use_global_device_ids": False}
        replicas = torch_xla.runtime.addressable_device_count()
        barrier = _barriers.setdefault(replicas, threading.Barrier(replicas))
        barrier.wait()
        if "channel_id" not in inspect.signature(xm.all_gather).parameters:
            return _between_threads(row, torch_xla.runtime.global_ordinal(), barrier)
    rows = xm.all_gather(row.to(torch_xla.device()), **options)
    torch_xla.sync()
    return rows.cpu()


def _between_threads(row: torch.Tensor, rank: int, barrier: threading.Barrier) -> torch.Tensor:
    """For CPU devices under a torch_xla as old as 2.6, where all_gather waits for ever."""
    _posted[rank] = row
    barrier.wait()
    # No row is replaced meanwhile, since the next round starts with a wait too.
    return torch.cat([_posted[each] for each in range(barrier.parties)])


def _over_process_group(row: torch.Tensor) -> torch.Tensor:
    # Such as "cpu:gloo,cuda:nccl" or "tpu:tpu_dist". get_backend() says "undefined" unless named.
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    if backends.get("cpu") == "gloo":
        return _over_gloo(row)
    if "cpu" not in backends:
        # The device given to init_process_group, or else the current one of the backend's kind.
        row = row.to(getattr(dist.group.WORLD, "bound_device_id", None) or next(iter(backends)))
    rows = [torch.empty_like(row) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, row)
    return torch.cat(rows).cpu()


def _over_gloo(row: torch.Tensor) -> torch.Tensor:
    # Not all_gather: gloo's threads free its tensors after it has returned. That takes the GIL,
    # and aborts the process if Python is exiting by then. These calls stay off those threads.
    rows = row.repeat(dist.get_world_size(), 1)
    others = [rank for rank in range(len(rows)) if rank != dist.get_rank()]
    transfers = [dist.irecv(rows[rank], rank, tag=_GLOO_TAG) for rank in others]
    transfers += [dist.isend(row, rank, tag=_GLOO_TAG) for rank in others]
    for transfer in filter(None, transfers):
        transfer.wait()
    return rows
