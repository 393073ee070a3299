"""How many cores one rank may keep busy."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import Path

import torch

from .ranks import process_group

_CGROUPS = Path("/sys/fs/cgroup")


def cores_of_a_rank(replicas_here: int = 1, cgroups: Path = _CGROUPS) -> int:
    """A fair part of the job's cores on this host. A process may have replicas as threads."""
    processes, cores = _job_on_this_host(cgroups)
    return max(int(min(min(cores, _quota(cgroups)) / processes, _allowed()) / replicas_here), 1)


def _job_on_this_host(cgroups: Path) -> tuple[int, float]:
    """Its processes, and the cores that they have together. The innermost launcher counts."""
    if processes := _number("LOCAL_WORLD_SIZE"):  # torchrun, which may bind each to a socket
        return processes, max(_allowed(), _allowed(os.getppid()))
    if processes := _number("PJRT_LOCAL_PROCESS_COUNT"):
        return processes, _allowed()
    # These two often bind each process to cores of its own.
    cores = min(_cpuset(cgroups), _number("SLURM_CPUS_ON_NODE") or math.inf)
    if (processes := _number("OMPI_COMM_WORLD_LOCAL_SIZE") or _tasks_of_srun()) > 1:
        return processes, cores
    if "LOCAL_RANK" in os.environ:  # Lightning, which starts a process for each device
        ranks = group.ranks if (group := process_group()) else _number("WORLD_SIZE")
        processes = min(ranks, torch.cuda.device_count() or ranks)
        return max(processes, _number("LOCAL_RANK") + 1), _allowed()
    return 1, _allowed()


def _tasks_of_srun() -> int:
    """From a list such as "4(x2),3". SLURM_NTASKS_PER_NODE is also set where srun is not used."""
    node = _number("SLURM_NODEID")
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        if (node := node - int(nodes or 1)) < 0:
            return int(tasks)
    return 0


def _number(variable: str) -> int:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else 0


def _allowed(process: int = 0) -> int:
    with contextlib.suppress(AttributeError, OSError):  # macOS has no affinity
        return len(os.sched_getaffinity(process))
    return os.cpu_count() or 1


def _cpuset(cgroups: Path) -> int:
    """The cores of the container, from a list such as "0-3,8", or else of the host."""
    for name in ("cpuset.cpus.effective", "cpuset/cpuset.effective_cpus"):
        with contextlib.suppress(OSError, ValueError):
            spans = [part.split("-") for part in (cgroups / name).read_text().split(",")]
            return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
    return os.cpu_count() or 1


def _quota(cgroups: Path) -> float:
    """From cgroups of version 2, or else of version 1, as a container sees them."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroups / n).read_text() for n in names).split())
            return quota / period if quota > 0 else math.inf
    return math.inf
