"""Runs on 8 of XLA's CPU devices, and prints what each scenario saw as JSON."""

import io
import json
import multiprocessing
import sys
import threading
import warnings
from functools import partial
from itertools import islice

import numpy as np
import PIL.Image
import torch_xla
import torchvision.transforms as transforms
import webdataset as wds
from outcomes import error_of
from shards import ID, assert_resumes_everywhere, flat, steps
from torch.utils.data import DataLoader, get_worker_info
from torch_xla.distributed.parallel_loader import MpDeviceLoader

import wds_tfrec as wt
from wds_tfrec.backends.agreement import unwatched

TO_TENSOR = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
TURN = threading.Lock()
# A Loader can't be pickled, so the cores' process builds these as it imports this file.
CHAIN = wt.TFRecordDataset(f"{sys.argv[1]}/uneven/*", features=ID).shuffle(50).batched(16, pad=True)
LOADER = wt.Loader(CHAIN.map(dict))


def workers(count):
    # Unlike spawn, it imports torch once; like spawn, it pickles the pipeline.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "torch_xla", "torchvision", "wds_tfrec.loader"])
    return {"num_workers": count, "multiprocessing_context": context} if count else {}


def hand_split(folder, core, device):
    def by_core(urls):
        return urls[core::8]

    def by_worker(urls):
        worker = get_worker_info()
        return urls[worker.id :: worker.num_workers]

    dataset = (
        wt.TFRecordDataset(f"pipe:cat {folder}/images-{{00..15}}", length=4, equal_steps=False)
        .decode("pil")
        .to_tuple("image", "id")
        .map_tuple(TO_TENSOR, lambda value: value[0])
        .batched(5)
    )
    dataset.shard_selection, dataset.shard_shuffle = by_core, by_worker
    loader = MpDeviceLoader(DataLoader(dataset, batch_size=None, **workers(2)), device)
    batches = list(islice(loader, 4))
    assert {(tuple(x.shape), x.device) for x, _ in batches} == {((5, 3, 16, 16), device)}
    return [number for _, numbers in batches for number in numbers.tolist()]


def stock_form(folder, core, device):
    dataset = (
        wt.TFRecordDataset(f"{folder}/uneven/*", features=ID).shuffle(50).batched(32, pad=True)
    )
    loader = MpDeviceLoader(DataLoader(dataset, batch_size=None, **workers(int(core == 5))), device)
    return [n for batch in loader for n in batch["id"].cpu()[batch["__mask__"].cpu()].tolist()]


def padded_with_a_collective(outside, device):
    loader, names = wt.Loader(outside, device=device), []
    for batch in loader:
        assert type(batch) is tuple and batch[0].device == device
        _, name, key, mask = batch
        assert sum(wt.gather([1])) == 8
        names += [[*row] for *row, real in zip(name, key, mask.tolist(), strict=True) if real]
    return names


def bare_loader_on_an_outside_dataset(outside, device):
    try:
        list(MpDeviceLoader(DataLoader(outside, batch_size=None), device))
    except RuntimeError as error:
        return str(error)


def outside_loader(loader, device):
    uses = [partial(list, loader), partial(loader.set_epoch, 1)]
    return [error_of(use) for use in [*uses, lambda: list(MpDeviceLoader(loader, device))]]


def outside_chain(chain, core):
    if core % 2:
        next(iter(chain))
    with TURN:  # so that one core is done before the next begins
        epochs = [flat(steps(chain)), flat(steps(wt.Loader(chain)))]
        chain.set_epoch(5)
        return [*epochs, flat(steps(chain))]


def set_epoch_behind_the_wrapper(folder, core, device):
    def first_batch(wrap):
        chain = wt.TFRecordDataset(f"{folder}/uneven/*", features=ID).shuffle(50).batched(32)
        chain.set_epoch(3)
        return next(iter(wrap(chain)))["id"].tolist()

    behind = first_batch(lambda chain: MpDeviceLoader(DataLoader(chain, batch_size=None), device))
    return behind, first_batch(wt.Loader)


def tar_shards(folder, core, device):
    dataset = wds.WebDataset(
        f"{folder}/tar-{{0..7}}", nodesplitter=wt.split_by_core(), shardshuffle=False
    )
    loader = MpDeviceLoader(DataLoader(dataset.to_tuple("__key__"), batch_size=None), device)
    return [key for (key,) in loader]


def damaged(folder, core, device):
    dataset = wt.TFRecordDataset(f"{folder}/damaged", rank=0, world_size=1).to_tuple("__key__")
    keys = []
    try:
        for (key,) in wt.Loader(dataset, device=device, **workers(int(core == 3))):
            keys.append(key)
    except wt.DataError as error:
        return keys, error.record


def resume(folder, core, device):
    dataset = wt.TFRecordDataset(f"{folder}/uneven/*", features=ID).shuffle(20).batched(32)
    options = {**workers(2), "persistent_workers": True} if core == 1 else {}
    with unwatched():  # to save time only one core has workers, which ranks would refuse
        return len(assert_resumes_everywhere(lambda: wt.Loader(dataset, device=device, **options)))


def device_by_name(folder, core, device):
    batches = wt.TFRecordDataset(f"{folder}/uneven/*", features=ID).batched(64, pad=True)
    batch, _ = wt.Loader(batches, device="xla")
    other = f"xla:{(core + 1) % 8}"
    return str(batch["id"].device), error_of(lambda: wt.Loader(batches, device=other))


def packed_mix(folder, core, device):
    tokens = {"tokens": wt.Feature("int32", (-1,))}
    documents = [wt.TFRecordDataset(f"{folder}/text-{n}", features=tokens) for n in (0, 1)]
    rows = wt.mix([each.pack({"tokens": 16}) for each in documents]).shuffle(50)
    batches = list(wt.Loader(rows.batched(4, pad=True), device=device))
    keys = "tokens", "tokens/segments", "tokens/positions"
    assert {(tuple(b[k].shape), b[k].device) for b in batches for k in keys} == {((4, 16), device)}
    real = [b["tokens"].cpu()[b["__mask__"].cpu()] for b in batches]
    return len(batches), [token for each in real for token in each[each > 0].tolist()]


def damaged_behind_the_wrapper(folder, core, device):
    dataset = wt.TFRecordDataset(f"{folder}/damaged", rank=0, world_size=1).to_tuple("__key__")
    return error_of(lambda: list(MpDeviceLoader(DataLoader(dataset, batch_size=None), device)))


def public_images(url, key, device):
    dataset = wt.TFRecordDataset(url).shuffle(10).decode("pil").to_tuple(key, "label")
    batches = list(
        wt.Loader(dataset.map_tuple(TO_TENSOR, np.squeeze).batched(2, pad=True), device=device)
    )
    assert {(tuple(x.shape), x.device) for x, _, _ in batches} == {((2, 3, 16, 16), device)}
    return sum(int(mask.cpu().sum()) for _, _, mask in batches)


def replica(core, folder, outside, public):
    warnings.simplefilter("ignore")
    device = torch_xla.device()
    jobs = [hand_split, tar_shards, damaged, resume, stock_form, device_by_name, packed_mix]
    jobs += [damaged_behind_the_wrapper, set_epoch_behind_the_wrapper]
    results = {job.__name__: job(folder, core, device) for job in jobs}
    for job in (padded_with_a_collective, bare_loader_on_an_outside_dataset):
        results[job.__name__] = job(outside, device)
    results["outside_loader"] = outside_loader(LOADER, device)
    results["outside_chain"] = outside_chain(CHAIN, core)
    for name, (url, key) in public.items():
        results[name] = public_images(url, key, device)
    everyone = wt.gather([results])
    if core == 0:
        print(json.dumps({name: [each[name] for each in everyone] for name in results}))


def write_data(folder):
    jpeg = io.BytesIO()
    PIL.Image.new("RGB", (40, 30), "red").save(jpeg, "JPEG")
    with wt.ShardWriter(f"{folder}/images-%02d", maxcount=12) as writer:
        for number in range(16 * 12):
            writer.write({"image": jpeg.getvalue(), "id": number})
    with wt.ShardWriter(f"{folder}/text-%d", maxcount=100) as writer:
        for tokens in np.array_split(np.arange(1, 1101), 200):
            writer.write({"tokens": tokens})
    with wds.ShardWriter(f"{folder}/tar-%d", maxcount=4, verbose=0) as writer:
        for number in range(32):
            writer.write({"__key__": f"k{number}", "txt": "text"})


if __name__ == "__main__":
    folder, public = sys.argv[1], json.loads(sys.argv[2])
    write_data(folder)
    features = {**ID, "name": wt.Feature("str")}
    outside = wt.TFRecordDataset(f"{folder}/uneven/*", features=features).shuffle(50)
    outside = outside.to_tuple("id", "name", "__key__").batched(16, pad=True)
    torch_xla.launch(replica, (folder, outside, public))
