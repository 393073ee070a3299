"""Trains with DistributedDataParallel.

torchrun --standalone --nproc-per-node 2 train_ddp.py DATA OUT [--resume OUT/step-30.pt]
"""

from argparse import Namespace

import torch
import torch.distributed as dist
import toy
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import wds_tfrec as wt


def main(arguments: Namespace) -> None:
    rank = dist.get_rank()
    train = wt.TFRecordDataset(f"{arguments.data}/train-*", features=toy.FEATURES)
    loader = wt.Loader(train.shuffle(200).batched(16), num_workers=2)
    model = toy.make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    step = 0
    if arguments.resume:
        checkpoint = torch.load(arguments.resume)
        step = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    replicated = DistributedDataParallel(model)
    for _ in range(loader.epoch, 3):
        for batch in loader:
            optimizer.zero_grad()
            cross_entropy(replicated(batch["x"]), batch["label"]).backward()
            optimizer.step()
            toy.log_ids(arguments.out, rank, batch["id"])
            step += 1
            if step % 10 == 0 and rank == 0:  # rank 0's loader state serves all ranks
                checkpoint = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**checkpoint, "step": step}, arguments.out / f"step-{step}.pt")
    toy.count_records(arguments.out, rank)

    test = wt.TFRecordDataset(f"{arguments.data}/test-*", features=toy.FEATURES)
    rows = []
    with torch.no_grad():
        for batch in wt.Loader(test.batched(16, pad=True)):
            rows += toy.real_rows(batch["id"], batch["label"], model(batch["x"]), batch["__mask__"])
    rows = wt.gather(rows)
    if rank == 0:
        toy.write_predictions(arguments.out, rows)


if __name__ == "__main__":
    arguments = toy.parse_arguments()
    dist.init_process_group("gloo")
    main(arguments)
    dist.destroy_process_group()
