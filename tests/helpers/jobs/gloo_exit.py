"""A job for torchrun that ends right after a gather, with gloo's threads as late as can be.

Usage: BACKEND
"""

import os
import sys

import torch
import torch.distributed as dist

import wds_tfrec as wt

dist.init_process_group(sys.argv[1])
group = dist.group.WORLD  # which keeps gloo's threads alive, as torch's own late imports do
rank, cores = dist.get_rank(), sorted(os.sched_getaffinity(0))
for thread in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(thread, {cores[rank % len(cores)]})
    if thread != os.getpid():
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
sys.setswitchinterval(5)
own = torch.tensor([rank])
sent = dist.isend(own, 1) if rank == 0 else None  # under way while the first gather runs
assert wt.gather([bytes([rank]) * 5_000_000]) == [b"\0" * 5_000_000, b"\1" * 5_000_000]
(sent or dist.irecv(own, 0)).wait()
assert wt.gather([own.item(), rank]) == [0, 0, 0, 1]
dist.destroy_process_group()
