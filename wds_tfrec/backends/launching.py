"""Runs a function once on every XLA core, SPMD host or gloo rank, and returns its result."""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .versions import check_torch_xla

# Called with the rank's device. All ranks must return the same.
Work = Callable[[torch.device], Any]


def on_xla_cores(work: Work, cores: int | None, say: Callable[[str], None]) -> Any:
    cores = _choose_xla_devices(cores, say)
    import torch_xla

    with tempfile.TemporaryDirectory() as folder:
        torch_xla.launch(_xla_replica, (work, folder, cores), debug_single_process=cores == 1)
        return _result(folder)


def on_spmd_host(work: Work, cores: int | None, say: Callable[[str], None]) -> Any:
    """In this process, which drives all the devices of its host."""
    cores = _choose_xla_devices(cores, say)
    import torch_xla

    torch_xla.runtime.use_spmd()
    if cores not in (None, present := torch_xla.runtime.global_runtime_device_count()):
        raise ValueError(f"SPMD runs on all {present} cores, not on {cores}.")
    return work(torch_xla.device())


def on_gloo_ranks(work: Work, ranks: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        # Forking spares each rank, and each of its workers, the import of torch.
        method = "fork" if sys.platform == "linux" else "spawn"
        torch.multiprocessing.start_processes(
            _gloo_rank, (work, folder, ranks), ranks, start_method=method
        )
        return _result(folder)


def is_under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def in_process_group(work: Work, **options: Any) -> Any:
    dist.init_process_group("gloo", **options)
    try:
        return work(torch.device("cpu"))
    finally:
        dist.destroy_process_group()


def _choose_xla_devices(cores: int | None, say: Callable[[str], None]) -> int | None:
    """A TPU's, or else so many CPU devices. Returns their number, if it is fixed."""
    check_torch_xla()
    os.environ.setdefault("PJRT_DEVICE", "TPU" if _has_tpu() else "CPU")
    import torch_xla

    if torch_xla.runtime.device_type() == "CPU":
        cores = cores or int(os.environ.get("CPU_NUM_DEVICES", "8"))
        say(f"No TPU: using {cores} of XLA's CPU devices.")
        # A collective holds one thread for each device, and waits for ever if there are fewer.
        os.environ.update(CPU_NUM_DEVICES=str(cores), XLA_THREAD_POOL_SIZE=str(2 * cores + 2))
    return cores


def _has_tpu() -> bool:
    # Read by the import below, which would otherwise choose for itself and log about it.
    os.environ["PJRT_SELECT_DEFAULT_DEVICE"] = "0"
    from torch_xla._internal import tpu

    return bool(tpu.num_available_chips())


def _xla_replica(index: int, work: Work, folder: str, cores: int | None) -> None:
    import torch_xla

    if cores not in (None, present := torch_xla.runtime.world_size()):
        raise ValueError(f"torch_xla runs on one core or on all {present}, not on {cores}.")
    Path(folder, f"result-{index}").write_bytes(pickle.dumps(work(torch_xla.device())))


def _gloo_rank(rank: int, work: Work, folder: str, ranks: int) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    store = Path(folder, "store").as_uri()
    result = in_process_group(work, init_method=store, rank=rank, world_size=ranks)
    Path(folder, f"result-{rank}").write_bytes(pickle.dumps(result))


def _result(folder: str) -> Any:
    return pickle.loads(min(Path(folder).glob("result-*")).read_bytes())
