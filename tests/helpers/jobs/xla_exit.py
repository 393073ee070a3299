"""Ends with a pass still open, and MpDeviceLoader's thread at work. Usage: busy|stalled"""

import sys
import threading

import torch
import torch_xla

import wds_tfrec as wt

has_received, is_at_work = threading.Event(), threading.Event()


def batches():
    yield from torch.ones(3, 1)
    has_received.wait()
    is_at_work.set()
    if sys.argv[1] == "stalled":
        threading.Event().wait()
    while True:
        for _ in range(100):
            product = torch.ones(300, 300) @ torch.ones(300, 300)
        yield product


arriving = iter(wt.Loader(batches(), device=torch_xla.device(), device_prefetch_size=1))
print(next(arriving).item())
has_received.set()
is_at_work.wait()
