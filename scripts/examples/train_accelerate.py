"""Trains with Accelerate.

torchrun --standalone --nproc-per-node 2 train_accelerate.py DATA OUT [--resume OUT/step-30]
"""

from argparse import Namespace

import torch
import toy
from accelerate import Accelerator
from torch.nn.functional import cross_entropy

import wds_tfrec as wt


def main(arguments: Namespace) -> None:
    accelerator = Accelerator(cpu=True)  # leave `cpu` out to use GPUs
    model = toy.make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    model, optimizer = accelerator.prepare(model, optimizer)

    # The stream is split among the ranks already, so it takes no DataLoader and no prepare().
    train = wt.TFRecordDataset(f"{arguments.data}/train-*", features=toy.FEATURES)
    loader = wt.Loader(train.shuffle(200).batched(16), device=accelerator.device)
    accelerator.register_for_checkpointing(loader)
    step = 0
    if arguments.resume:
        accelerator.load_state(arguments.resume)
        step = int(arguments.resume.name.removeprefix("step-"))

    for _ in range(loader.epoch, 3):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(batch["x"]), batch["label"]))
            optimizer.step()
            toy.log_ids(arguments.out, accelerator.process_index, batch["id"])
            step += 1
            if step % 10 == 0:
                accelerator.save_state(arguments.out / f"step-{step}")
    toy.count_records(arguments.out, accelerator.process_index)

    test = wt.TFRecordDataset(f"{arguments.data}/test-*", features=toy.FEATURES)
    rows = []
    with torch.no_grad():
        for batch in wt.Loader(test.batched(16, pad=True), device=accelerator.device):
            rows += toy.real_rows(batch["id"], batch["label"], model(batch["x"]), batch["__mask__"])
    rows = wt.gather(rows)
    if accelerator.is_main_process:
        toy.write_predictions(arguments.out, rows)
    accelerator.end_training()


if __name__ == "__main__":
    main(toy.parse_arguments())
