"""Runs under SPMD on 8 of XLA's CPU devices, and prints what it saw as JSON.

There is one host. For a pod, the runtime is made to say that this is the second of four.
"""

import json
import sys
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
from outcomes import error_of
from shards import flat
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from transformers import BatchEncoding

import wds_tfrec as wt


def as_pod():
    return mock.patch.multiple(torch_xla.runtime, process_count=lambda: 4, process_index=lambda: 1)


def with_picture(sample):
    return {**sample, "picture": np.full((3, 2, 2), sample["id"][0], np.float32)}


def load(sharding, batches=None):
    batches = batches or dataset.map(with_picture).batched(128, pad=True)
    return list(wt.Loader(batches, device="xla", input_sharding=sharding))


def describe(sharding):
    batches = load(sharding)
    tensors = {key: batches[0][key] for key in ("id", "picture", "__mask__")}
    pictures = [(batch["picture"] + batch["id"][..., None, None]).cpu() for batch in batches]
    ids = [batch["id"].cpu() for batch in batches]
    return {
        "ids": flat([b["id"].cpu()[b["__mask__"].cpu()].tolist() for b in batches]),
        "rows line up": torch.equal(torch.cat(pictures)[:, 2, 1, :1], 2.0 * torch.cat(ids)),
        "text lines up": flat([list(batch["name"]) for batch in batches])
        == [f"n{number}" for number in torch.cat(ids).flatten().tolist()],
        "shardings": {k: torch_xla._XLAC._get_xla_sharding_spec(t) for k, t in tensors.items()},
    }


def step_with_a_model_axis():
    """The rows are spread over all devices, and the weights over the model axis."""
    weights = torch.arange(48.0).reshape(12, 4)
    sharded = xs.mark_sharding(weights.to("xla"), grid, (None, "model"))
    pictures = load(None)[0]["picture"].flatten(1)
    return torch.equal((pictures @ sharded.global_tensor).cpu(), pictures.cpu() @ weights)


def first_of_a_forked_worker():
    return next(iter(DataLoader(dataset, num_workers=1)))


def sharded_with_their_types():
    boxes = tv_tensors.BoundingBoxes(torch.ones(8, 4), format="XYWH", canvas_size=(9, 9))
    (batch,) = load(rows, [BatchEncoding({"depth": np.full(8, 40_000, np.uint16), "boxes": boxes})])
    return {
        "shardings": [torch_xla._XLAC._get_xla_sharding_spec(t)[:14] for t in batch.values()],
        "types": [type(batch).__name__, str(batch["depth"].dtype), batch["boxes"].format.name],
        "halves": (batch["depth"] / 2).cpu().tolist(),
    }


torch_xla.runtime.use_spmd()
features = {"id": wt.Feature("int64", (1,)), "name": wt.Feature("str")}
dataset = wt.TFRecordDataset(sys.argv[1], features=features)
early = wt.Loader(dataset.batched(8), device="xla")
result = {"forked early": error_of(first_of_a_forked_worker)}
assert not torch_xla._XLAC._xla_runtime_is_initialized()
with as_pod():
    result["lengths"] = [len(early), len(dataset.batched(8))]
    line = xs.Mesh(np.arange(8), (8,), ("data",))
    result["lengths"] += [len(early), len(dataset.batched(8))]

grid = xs.Mesh(np.arange(8), (4, 2), ("data", "model"))
spec = partial(xs.ShardingSpec, minibatch=True)
rows = spec(line, ("data", None))
sound = {
    "one": rows,
    "dict": {"id": rows, "picture": rows, "__mask__": spec(line, ("data",))},
    "another order": spec(grid, (("model", "data"),)),
    "data axis alone": spec(grid, ("data", None)),
    "another axis": spec(line, (None, "data")),
    "no axis": spec(line, (None, None)),
}
result["host"] = {name: describe(sharding) for name, sharding in sound.items()}
result["host, not minibatch"] = describe(xs.ShardingSpec(grid, ("data", None)))
result["host, types"] = sharded_with_their_types()
result["host, scalar"] = load(rows, [{"step": torch.tensor(7)}])[0]["step"].item()
result["host, missing key"] = error_of(partial(load, {"id": rows}))
arrived = []
uneven = wt.Loader(dataset.batched(128), device="xla", input_sharding=rows)
result["uneven"] = error_of(lambda: [arrived.append(1) for _ in uneven]), len(arrived)

with as_pod():
    sound |= {"none": None, "dict with gaps": {"id": rows, "picture": None}}
    result["pod"] = {name: describe(sharding) for name, sharding in sound.items()}
    result["pod, model axis"] = step_with_a_model_axis()
    unsound = {
        "not minibatch": partial(load, xs.ShardingSpec(line, ("data", None))),
        "scalar": partial(load, None, [{"step": torch.tensor(7)}]),
        "uneven": partial(load, None, dataset.batched(12, partial=False)),
    }
    result["pod refuses"] = {name: error_of(attempt) for name, attempt in unsound.items()}
    whole = wt.TFRecordDataset(sys.argv[1], features=features, rank=0, world_size=1).batched(2000)
    (batch,) = load(xs.ShardingSpec(grid, ("data", None)), whole)
    result["pod, whole batch"] = batch["id"].cpu().flatten().tolist()
print(json.dumps(result))
