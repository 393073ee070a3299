"""Runs under SPMD on 8 of XLA's CPU devices, and prints what it saw as JSON."""

import json
import sys

import numpy as np
import torch_xla
import torch_xla.distributed.spmd as xs
from shards import flat

import wds_tfrec as wt

torch_xla.runtime.use_spmd()
features = {"id": wt.Feature("int64", (1,)), "name": wt.Feature("str")}
dataset = wt.TFRecordDataset(sys.argv[1], features=features)
assert not torch_xla._XLAC._xla_runtime_is_initialized()

mesh = xs.Mesh(np.arange(8), (8,), ("data",))
rows = xs.ShardingSpec(mesh, ("data", None), minibatch=True)
by_key = {"id": rows, "__mask__": xs.ShardingSpec(mesh, ("data",), minibatch=True)}
result = {}
for name, sharding in {"one": rows, "dict": by_key}.items():
    batches = list(
        wt.Loader(
            dataset.batched(128, pad=True), device=torch_xla.device(), input_sharding=sharding
        )
    )
    result[name] = {
        "ids": flat([b["id"].cpu()[b["__mask__"].cpu()].tolist() for b in batches]),
        "name": batches[0]["name"][5],
        "sharding": torch_xla._XLAC._get_xla_sharding_spec(batches[0]["id"]),
    }
arrived = 0
try:
    for _ in wt.Loader(dataset.batched(128), device=torch_xla.device(), input_sharding=rows):
        arrived += 1
except ValueError as error:
    result["uneven"] = arrived, str(error)
print(json.dumps(result))
