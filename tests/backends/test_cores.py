"""The default number of threads, under each launcher, on a host of 96 cores."""

import os

import pytest
import torch

import wds_tfrec as wt
from wds_tfrec.backends import cores

TORCHRUN = {"LOCAL_WORLD_SIZE": "8", "LOCAL_RANK": "1", "WORLD_SIZE": "64"}
LIGHTNING = {"LOCAL_RANK": "0", "NODE_RANK": "0", "WORLD_SIZE": "8"}
MPI = {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}
SBATCH = {"SLURM_NTASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "16"}
SRUN = {**SBATCH, "SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "1"}
VERSION_1 = {"cpu/cpu.cfs_period_us": "100000"}

# The threads, the variables, and what else differs from a process that may use the whole host.
LAUNCHES = {
    "alone": (96, {}, {}),
    "alone under taskset": (3, {}, {"allowed": 3, "parent": 96}),
    "no quota": (12, TORCHRUN, {"files": {"cpu.max": "max 100000"}}),
    "Kubernetes quota": (2, TORCHRUN, {"files": {"cpu.max": "1600000 100000"}}),
    "old quota": (1, {}, {"files": {**VERSION_1, "cpu/cpu.cfs_quota_us": "50000"}}),
    "no old quota": (96, {}, {"files": {**VERSION_1, "cpu/cpu.cfs_quota_us": "-1"}}),
    "a pod for each rank": (8, {"RANK": "3", "WORLD_SIZE": "64"}, {"allowed": 8}),
    "torchrun on some cores": (2, TORCHRUN, {"allowed": 16}),
    "torchrun binds to sockets": (12, TORCHRUN, {"allowed": 48, "parent": 96}),
    "torchrun under srun": (2, {**SRUN, **TORCHRUN}, {"allowed": 16}),
    "XLA's threads": (12, {"PJRT_LOCAL_PROCESS_COUNT": "4"}, {"replicas": 2}),
    "MPI binds": (12, MPI, {"allowed": 12}),
    "MPI in a cpuset": (2, MPI, {"allowed": 16, "files": {"cpuset.cpus.effective": "0-14,20"}}),
    "sbatch without srun": (16, SBATCH, {"allowed": 16}),
    "srun binds": (4, SRUN, {"allowed": 4}),
    "srun does not bind": (4, SRUN, {"allowed": 16}),
    "srun's last node": (8, {**SRUN, "SLURM_NODEID": "2"}, {"allowed": 16}),
    "Lightning on CPUs": (12, LIGHTNING, {}),
    "Lightning on two hosts": (24, LIGHTNING, {"gpus": 4}),
    "Lightning leaves GPUs": (48, {**LIGHTNING, "WORLD_SIZE": "2"}, {"gpus": 8}),
    "Lightning under srun": (4, {**SRUN, **LIGHTNING}, {"allowed": 4, "gpus": 4}),
}


@pytest.fixture
def launch(tmp_path, monkeypatch):
    def launch(variables, allowed=96, parent=None, gpus=0, files=(), replicas=1):
        for name in {name for _, each, _ in LAUNCHES.values() for name in each}:
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(os, "cpu_count", lambda: 96)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range((pid and parent) or allowed))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        (tmp_path / "cpu").mkdir(exist_ok=True)
        for name, text in dict(files).items():
            (tmp_path / name).write_text(text + "\n")
        return cores.cores_of_a_rank(replicas, tmp_path)

    return launch


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_rank_has_its_part_of_the_cores(launch, name):
    threads, variables, host = LAUNCHES[name]
    assert launch(variables, **host) == threads


def test_a_loader_that_was_built_before_lightning_started_its_ranks_sees_them(launch, monkeypatch):
    monkeypatch.setattr(cores, "_quota", lambda _: 96)
    launch({})
    loader = wt.Loader([])
    launch(LIGHTNING)
    assert loader._maker().settings.threads == 12
