"""Runs on one of XLA's CPU devices, and prints what each scenario saw as JSON. Usage: FOLDER"""

import json
import sys
import time
from functools import partial
from itertools import count, islice
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
from lightning.pytorch.accelerators import XLAAccelerator
from lightning.pytorch.strategies import XLAStrategy
from lightning_runs import fit
from outcomes import error_of, with_our_warnings
from own_to import Objects, described
from process_groups import simulated_ranks
from processes import eventually
from shards import ID
from torch.utils.data import DataLoader
from torch_xla.distributed.parallel_loader import MpDeviceLoader

import wds_tfrec as wt

UNSIGNED = "uint8", "uint16", "uint32", "uint64"
folder = Path(sys.argv[1])
records = wt.TFRecordDataset(f"{folder}/uneven/*", features={**ID, "name": wt.Feature("str")})
damaged = wt.TFRecordDataset(f"{folder}/damaged").map(lambda sample: {"id": 0}).batched(1)


def transfer_threads():
    transfers, send = count(), xm.send_cpu_data_to_device

    def some_slow(*arguments):
        time.sleep(0.05 * (next(transfers) % 3 == 0))
        return send(*arguments)

    def pairs(threads):
        options = {"host_to_device_transfer_threads": threads, "device_prefetch_size": 4}
        loader = wt.Loader(records.batched(8), device="xla", **options)
        return [pair for b in loader for pair in zip(b["name"], b["id"].tolist(), strict=True)]

    with mock.patch.object(xm, "send_cpu_data_to_device", some_slow):
        return {threads: pairs(threads) for threads in (2, 4)}


def failed_transfer():
    batches = [torch.tensor(number) for number in range(200)]
    batches[9] = torch.ones(2).to_sparse()  # which XLA has no form for
    options = {"host_to_device_transfer_threads": 2, "device_prefetch_size": 1}
    loader, arrived = wt.Loader(batches, device="xla", **options), []
    return error_of(lambda: [arrived.append(batch.item()) for batch in loader]), arrived


def made_ahead():
    """Batches of 1 MB, while the loop holds the first."""

    def ahead(**options):
        made = []
        batches = (
            made.append(n) or torch.full((250_000,), n, dtype=torch.int32) for n in range(50)
        )
        arriving = iter(wt.Loader(batches, device="xla", **options))
        first = next(arriving)
        time.sleep(1)
        return len(made), [batch[0].item() for batch in (first, *arriving)] == list(range(50))

    return ahead(prefetch_bytes=32e6), ahead(prefetch_bytes=32e6, loader_prefetch_size=20)


class Pairs:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        batches = iter(self.loader)
        yield from zip(batches, batches, strict=False)


def wrapped_by_hand():
    def state_after(taken, wrap=lambda loader: loader, **options):
        inner, other = (wt.Loader(records.batched(100)) for _ in range(2))
        list(islice(MpDeviceLoader(wrap(inner), torch_xla.device(), **options), taken))
        other.load_state_dict(inner.state_dict())
        return other.epoch, next(iter(other))["id"][0].item()

    failing = MpDeviceLoader(wt.Loader(damaged), torch_xla.device())
    return {
        "states": [state_after(taken) for taken in (1, 10, 11)],
        "threads": error_of(partial(state_after, 1, host_to_device_transfer_threads=2)),
        "code between": error_of(partial(state_after, 1, Pairs)),
        "damaged": error_of(lambda: list(failing)),
    }


def passes_left_early():
    """For each form and length of an epoch: the first batch of a pass, after one of n batches."""

    def first_after(taken, make, size):
        chain = records.to_tuple("id").shuffle(100).batched(size)
        wrapper = MpDeviceLoader(make(chain), torch_xla.device())
        if taken:
            list(islice(wrapper, taken))
            wait_until_read_ahead(wrapper._parallel_loader)
        return next(iter(wrapper))[0].tolist()

    stock = partial(DataLoader, batch_size=None)
    forms = {
        "Loader": wt.Loader,
        "chain": lambda chain: chain,
        "DataLoader": stock,
        "workers": partial(stock, num_workers=2),
        "persistent": partial(stock, num_workers=2, persistent_workers=True),
    }
    return {
        f"{name}, {size}": [first_after(taken, make, size) for taken in (0, 3, 4, 20, 2000)]
        for name, make in forms.items()
        for size in (8, 40)
    }


def wait_until_read_ahead(wrapper):
    (queues,) = wrapper._queues.values()
    ahead = queues.cpu_loader_queue
    eventually(lambda: ahead._close_write or len(ahead._items) == ahead.max_size())


def own_to():
    loaders = [wt.Loader(Objects(), device="xla", num_workers=workers) for workers in (0, 1)]
    return [described(batch) for loader in loaders for batch in loader]


def unsigned():
    batch = {name: np.array([1, np.iinfo(name).max], name) for name in UNSIGNED}
    (batch,) = wt.Loader([batch], device="xla")
    return {k: [str(v.dtype), v.cpu().tolist(), (v / 2).cpu().tolist()] for k, v in batch.items()}


def unsigned_from_a_stock_loader():
    depths = records.slice(2).map(lambda sample: (np.uint16(40_000), sample["name"])).batched(2)
    loader = MpDeviceLoader(DataLoader(depths, batch_size=None, num_workers=1), torch_xla.device())
    ((depth, names),) = loader
    return depth.device.type, str(depth.dtype), (depth / 2).cpu().tolist(), names


def errors_of_a_stock_loader():
    def epochs(dataset, count=1, **options):
        loader = MpDeviceLoader(DataLoader(dataset, **options), torch_xla.device())
        return [error_of(partial(list, loader)) for _ in range(count)]

    uneven = records.map(lambda sample: np.ones(1 + (sample["id"] == 9)))
    batches = {"batch_size": None, "num_workers": 1}
    return {
        "persistent": epochs(damaged, 2, persistent_workers=True, **batches),
        "spawned": epochs(damaged, multiprocessing_context="spawn", **batches),
        "collation": epochs(uneven, batch_size=4) + epochs(uneven, batch_size=4, num_workers=1),
        "sound": epochs(records.to_tuple("id").batched(500), **batches),
    }


class CpuDevice(XLAAccelerator):
    """Lightning's own takes TPUs only."""

    is_available = staticmethod(lambda: True)
    parse_devices = staticmethod(lambda devices: devices)
    get_parallel_devices = staticmethod(lambda devices: [torch.device("xla", 0)])


class OneCore(XLAStrategy):
    """Lightning's own needs several, and its collectives abort on CPU devices."""

    def setup_distributed(self):
        self.set_world_ranks()


def lightning():
    def run(out, dataset, form, checkpoint=None):
        def make_loader(module):
            loader = wt.Loader(dataset, device=module.device if form == "device" else None)
            return MpDeviceLoader(loader, module.device) if form == "by hand" else loader

        options = {"accelerator": CpuDevice(), "strategy": OneCore(sync_module_states=False)}
        options |= {"devices": 1, "max_epochs": 2, "saves": [] if checkpoint else ["step"]}
        return fit(make_loader, folder / out, checkpoint, **options).trained

    def outcomes(form):
        batches = records.shuffle(100).batched(256, partial=False)
        return {
            "whole": with_our_warnings(partial(run, form, batches, form)),
            "resumed": run("resumed", batches, form, folder / form / "step-4.ckpt"),
            "damaged": error_of(partial(run, "no", damaged, form)),
        }

    return {form: outcomes(form) for form in ("device", "no device", "by hand")}


def backend_for_one_device():
    with simulated_ranks(3, "xla", lambda row, rank: row) as rounds:
        return wt.gather(["row"]), sorted({row.device.type for row in rounds})


if __name__ == "__main__":
    # First, since it shows that no earlier use of a dataset is needed.
    jobs = [errors_of_a_stock_loader, backend_for_one_device, transfer_threads, failed_transfer]
    jobs += [wrapped_by_hand, passes_left_early, lightning, own_to, unsigned]
    jobs += [unsigned_from_a_stock_loader, made_ahead]
    print(json.dumps({job.__name__: job() for job in jobs}))
