"""A training loop with an all-reduce in each step, for torchrun.

Usage: URLS FOLDER [STEP]. It logs the ids of each step, checkpoints rank 0's state at step 5,
and is killed at STEP.
"""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from shards import ID, ids

import wds_tfrec as wt

urls, folder, fatal_step = sys.argv[1], Path(sys.argv[2]), int((*sys.argv, 0)[3])
# Built before the process group is, as a script's globals often are.
loader = wt.Loader(
    wt.TFRecordDataset(urls, features=ID).shuffle(40).batched(8, pad=True), num_workers=2
)
dist.init_process_group("gloo")
rank, ranks, checkpoint = dist.get_rank(), dist.get_world_size(), folder / "state.json"
if checkpoint.exists():
    loader.load_state_dict(json.loads(checkpoint.read_text()))
with (folder / f"ranks-{ranks}-rank-{rank}.log").open("w") as log:
    for step, batch in enumerate(loader, 1):
        print(json.dumps(ids(batch)), file=log, flush=True)
        if fatal_step and step == 5 and rank == 0:
            checkpoint.write_text(json.dumps(loader.state_dict()))
        dist.all_reduce(torch.ones(1))
        if step == fatal_step:
            for process in (*multiprocessing.active_children(), multiprocessing.current_process()):
                os.kill(process.pid, signal.SIGKILL)
joined = wt.gather([f"rank {rank}"] * rank)
if rank == 0:
    print(json.dumps({"len": len(loader), "gathered": joined}))
dist.destroy_process_group()
