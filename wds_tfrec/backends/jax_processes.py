"""The processes of a JAX job. It never imports JAX, and never starts its backends."""

from __future__ import annotations

import sys

import numpy as np
import torch


def jax_process() -> tuple[int, int] | None:
    """This process's number and their count, if the job has several."""
    # Not jax.process_index(), which starts the backends. A forked worker must not do that.
    job = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if job is not None and job.client is not None:
        return (job.process_id, job.num_processes) if job.num_processes > 1 else None
    # On a TPU pod the backend finds the other hosts by itself.
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized() and bridge.process_count() > 1:
        return bridge.process_index(), bridge.process_count()
    return None


def over_jax(row: torch.Tensor) -> torch.Tensor:
    """Each process's row, in the order of the numbers that `jax_process` gives."""
    from jax.experimental.multihost_utils import process_allgather

    number, _ = jax_process() or (0, 1)
    rows, numbers = process_allgather((row.numpy(), np.array([number], np.int32)), tiled=True)
    return torch.from_numpy(np.asarray(rows)[np.argsort(numbers)])
