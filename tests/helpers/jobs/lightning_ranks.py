"""Trains with DDP, workers and accumulation, and saves within each step. Usage: SHARDS FOLDER"""

import json
import sys
from pathlib import Path

from lightning_runs import fit
from shards import ID

import wds_tfrec as wt

if __name__ == "__main__":
    folder = Path(sys.argv[2])
    batches = wt.TFRecordDataset(sys.argv[1], features=ID).shuffle(50).batched(4)
    options = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2, "max_epochs": 1}
    module = fit(lambda _: wt.Loader(batches, num_workers=2), folder, saves=["step"], **options)
    trained = wt.gather([module.trained])
    if module.global_rank == 0:
        (folder / "trained.json").write_text(json.dumps(trained))
