"""How many cores one rank may keep busy."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
# As torchrun, torch_xla, Open MPI and Slurm say it.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "PJRT_LOCAL_PROCESS_COUNT",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
)


def usable_cores(cgroups: Path = _CGROUPS) -> int:
    """Those that this process may run on, within its container's quota."""
    return max(math.ceil(min(_allowed(), _quota(cgroups))), 1)


def cores_of_a_rank(replicas_here: int = 1, cgroups: Path = _CGROUPS) -> int:
    """A fair part of the host, where each process has so many replicas as threads."""
    found = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    processes = next((int(text) for text in found if text.isdecimal() and int(text)), 1)
    # A launcher that binds each process to its own cores has shared the host out already.
    of_all = min(_allowed() * processes, os.cpu_count() or 1, _quota(cgroups))
    return max(int(min(of_all / processes, _allowed()) / replicas_here), 1)


def _allowed() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _quota(cgroups: Path) -> float:
    """From cgroups of version 2, or else of version 1, as a container sees them."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroups / n).read_text() for n in names).split())
            return quota / period if quota > 0 else math.inf
    return math.inf
