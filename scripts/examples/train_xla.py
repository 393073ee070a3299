"""Trains on every core of a TPU, or on 8 of XLA's CPU devices.

PJRT_DEVICE=TPU python train_xla.py DATA OUT [--resume OUT/step-30.pt]
PJRT_DEVICE=CPU CPU_NUM_DEVICES=8 XLA_THREAD_POOL_SIZE=18 python train_xla.py DATA OUT
"""

from argparse import Namespace

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import toy
from torch.nn.functional import cross_entropy

import wds_tfrec as wt


def main(index: int, arguments: Namespace) -> None:
    device, rank = torch_xla.device(), torch_xla.runtime.global_ordinal()
    train = wt.TFRecordDataset(f"{arguments.data}/train-*", features=toy.FEATURES)
    loader = wt.Loader(train.shuffle(200).batched(4, partial=False), device=device)
    model = toy.make_model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    step = 0
    if arguments.resume:
        checkpoint = torch.load(arguments.resume)
        step = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    for _ in range(loader.epoch, 3):
        for batch in loader:
            optimizer.zero_grad()
            cross_entropy(model(batch["x"]), batch["label"]).backward()
            if torch_xla.runtime.device_type() == "CPU":
                average_gradients_on_cpu(model)
                optimizer.step()
            else:
                xm.optimizer_step(optimizer)
            toy.log_ids(arguments.out, rank, batch["id"])
            step += 1
            if step % 10 == 0:
                torch_xla.sync()
                checkpoint = {name: part.state_dict() for name, part in parts.items()}
                # Every core calls this, and one per host writes. Its loader state serves all.
                xm.save({**checkpoint, "step": step}, arguments.out / f"step-{step}.pt")
    toy.count_records(arguments.out, rank)

    test = wt.TFRecordDataset(f"{arguments.data}/test-*", features=toy.FEATURES)
    rows = []
    with torch.no_grad():
        for batch in wt.Loader(test.batched(16, pad=True), device=device):
            rows += toy.real_rows(batch["id"], batch["label"], model(batch["x"]), batch["__mask__"])
    rows = wt.gather(rows)
    if rank == 0:
        toy.write_predictions(arguments.out, rows)


def average_gradients_on_cpu(model: torch.nn.Module) -> None:
    """Stands in for all_reduce, which aborts on several CPU devices. A TPU needs none of this."""
    torch_xla.sync()
    every = wt.gather([[parameter.grad.cpu() for parameter in model.parameters()]])
    for parameter, *gradients in zip(model.parameters(), *every, strict=True):
        parameter.grad = torch.stack(gradients).mean(0).to(parameter.device)


if __name__ == "__main__":
    torch_xla.launch(main, (toy.parse_arguments(),))
