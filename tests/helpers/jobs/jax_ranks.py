"""One of two processes under jax.distributed, which prints what it saw. Usage: URLS ADDRESS RANK"""

import json
import sys

import jax
import torch
from shards import ID, flat, steps
from torch.utils.data import DataLoader

import wds_tfrec as wt

if __name__ == "__main__":
    urls, address, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    batches = wt.TFRecordDataset(urls, features=ID).shuffle(20).batched(4)  # ahead of the ranks
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    loaders = {"ours": wt.Loader(batches)}
    for start in "fork", "spawn":
        options = {"num_workers": 1, "multiprocessing_context": start}
        loaders[start] = DataLoader(batches, batch_size=None, **options)
    seen = {name: flat(steps(loader)) for name, loader in loaders.items()}
    seen["started the backends"] = jax._src.xla_bridge.backends_are_initialized()
    seen["gathered"] = wt.gather(torch.tensor(seen["ours"])).tolist()
    print(json.dumps(seen))
