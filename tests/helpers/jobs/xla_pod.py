"""One of two hosts under SPMD, which prints what it saw as JSON. Usage: FOLDER HOST

XLA's CPU devices can't span processes. So each host has all 8, and is told that it owns 4. The
transfer is replaced by one that does what torch_xla's source says of a pod: each device gets an
equal part of its host's tensor, and the result has the parts of all, by the devices' numbers.
"""

import json
import os
import pickle
import re
import sys
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from conftest import ROOT
from outcomes import error_of
from processes import eventually
from shards import ID
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader
from torch_xla.distributed.parallel_loader import MpDeviceLoader

import wds_tfrec as wt
from wds_tfrec.cli import main

DEVICES = [0, 1, 4, 5], [2, 3, 6, 7]  # a host's devices need not be neighbours
folder, host = Path(sys.argv[1]), int(sys.argv[2])
records = wt.TFRecordDataset(f"{folder}/records/*", features={**ID, "name": wt.Feature("str")})
transfers, send = Counter(), xm.send_cpu_data_to_device


def of_both_hosts(value):
    is_main = threading.current_thread() is threading.main_thread()
    transfers[is_main] += 1
    paths = [folder / f"sent-{is_main}-{transfers[is_main]}-{each}" for each in (0, 1)]
    paths[host].with_suffix(".new").write_bytes(pickle.dumps(value))
    paths[host].with_suffix(".new").rename(paths[host])
    eventually(paths[1 - host].exists, seconds=200)
    return [pickle.loads(path.read_bytes()) for path in paths]


def send_on_a_pod(tensors, device, spec=None):
    if spec is None or not spec.minibatch:
        return send(tensors, device, spec)
    joined = []
    for pair in zip(*of_both_hosts(tensors), strict=True):
        parts = dict(zip(DEVICES[0] + DEVICES[1], torch.cat(pair).chunk(8), strict=True))
        joined.append(torch.cat([parts[number] for number in range(8)]))
    return send(joined, device, xs.ShardingSpec(spec.mesh, spec.partition_spec))


def readme():
    evaluate = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    names = {"wt": wt, "device": "xla", "features": {"label": wt.Feature("int64")}}
    names["predict"] = lambda images: images[:, 0, 0, 0].long()
    exec(evaluate, names)
    return names["correct"]


def text_beside_tensors():
    pairs = []
    for batch in wt.Loader(records.batched(8, pad=True), device="xla"):
        gather = partial(wt.gather, mask=batch["__mask__"])
        pairs += zip(gather(batch["name"]), gather(2 * batch["id"]).tolist(), strict=True)
    return pairs


def copies():
    (batch,) = wt.Loader(records.batched(32, pad=True), device="xla")
    rows = batch["id"].cpu()[batch["__mask__"].cpu()]
    return [error_of(partial(wt.gather, each)) for each in (rows, rows.tolist())]


def stock_loaders():
    def through(batches, workers):
        stock = DataLoader(batches, batch_size=None, num_workers=workers)
        return error_of(lambda: list(MpDeviceLoader(stock, torch_xla.device())))

    whole = wt.TFRecordDataset(f"{folder}/records/*", features=ID, rank=0, world_size=1)
    split, whole = (each.to_tuple("id").batched(8) for each in (records, whole))
    return through(split, 0), through(split, 1), through(whole, 0)


def unshardable():
    loader = wt.Loader([pack_sequence([torch.ones(4)])], device="xla")
    return error_of(partial(list, loader))


def checks():
    command = ["check", f"{folder}/records/*", "--spmd", "--num-workers=0", "--batch-size=8"]
    flags = [], ["--id-feature=name"], ["--no-split-per-core"]
    return [main([*command, *each]) for each in flags]


def check_by_a_tensor():
    loader = wt.Loader(records.batched(8, pad=True), device="xla")
    return wt.check_uniqueness(loader, id_fn=lambda batch: batch["id"]).to_dict()


if __name__ == "__main__":
    os.chdir(folder)
    torch_xla.runtime.use_spmd()
    assert torch_xla.runtime.process_count() == 1  # which starts the runtime, as a pod's would
    torch_xla.runtime.process_count = lambda: 2
    torch_xla.runtime.process_index = lambda: host
    torch_xla.runtime.addressable_runtime_device_count = lambda: 4
    torch_xla._XLAC._xla_get_runtime_devices = lambda: [f"CPU:{n}" for n in DEVICES[host]]
    xm.send_cpu_data_to_device = send_on_a_pod
    seen = {"lists": wt.gather([f"host {host}"] * (1 + 3000 * host))}
    jobs = readme, text_beside_tensors, copies, stock_loaders, unshardable, checks
    print(json.dumps(seen | {job.__name__: job() for job in (*jobs, check_by_a_tensor)}))
