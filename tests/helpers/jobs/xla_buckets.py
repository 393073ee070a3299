"""Usage: xla_buckets.py PATTERN. Prints what each of XLA's CPU devices saw in a bucketed epoch."""

import json
import os
import sys
import threading

import torch
import torch_xla
from bucket_data import FEATURES, LIMITS, SIZES
from torch_xla import runtime

import wds_tfrec as wt

ALL_CORES = threading.Barrier(int(os.environ["CPU_NUM_DEVICES"]))  # threads, with one cache


def replica(core):
    device = torch_xla.device()
    samples = wt.TFRecordDataset(sys.argv[1], features=FEATURES).bucketed("x", LIMITS).shuffle(100)
    loader = wt.Loader(samples.pad_to({"x": LIMITS}).batched(SIZES, pad=True), device=device)
    # A scalar 0 would be a constant, and give the first step a program of its own.
    total, widths = torch.zeros(1, dtype=torch.int64).to(device), []
    for batch in loader:
        total += (batch["x"] * batch["__mask__"][:, None]).sum()
        widths.append(batch["x"].shape[1])
    torch_xla.sync()
    total = int(total.cpu())
    ALL_CORES.wait()
    compiled = runtime.get_num_cached_compilation_graph()
    ALL_CORES.wait()  # since gather compiles too
    seen = wt.gather([{"widths": widths, "total": total, "compiled": compiled}])
    if core == 0:
        print(json.dumps(seen))


if __name__ == "__main__":
    torch_xla.launch(replica)
