"""Trains with Hugging Face's Trainer.

torchrun --standalone --nproc-per-node 2 train_transformers.py DATA OUT [--resume OUT/checkpoint-30]
"""

from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
import toy
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import TrainingArguments, default_data_collator

import wds_tfrec as wt
from wds_tfrec.for_transformers import Trainer


class Classifier(torch.nn.Module):
    def __init__(self, arguments: Namespace) -> None:
        super().__init__()
        self.model, self.out = toy.make_model(), arguments.out

    def forward(self, id: list[str], x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        if self.training:
            toy.log_ids(self.out, dist.get_rank(), id)
        logits = self.model(x)
        return {"loss": cross_entropy(logits, labels), "logits": logits}


def collate_with_ids(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """The default leaves text out."""
    return {**default_data_collator(samples), "id": [sample["id"] for sample in samples]}


def main(arguments: Namespace) -> None:
    train = wt.TFRecordDataset(f"{arguments.data}/train-*", features=toy.FEATURES)
    test = wt.TFRecordDataset(f"{arguments.data}/test-*", features=toy.FEATURES)
    settings = TrainingArguments(
        arguments.out,
        use_cpu=True,  # leave it out to use GPUs
        num_train_epochs=3,
        per_device_train_batch_size=16,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=10,
    )
    trainer = Trainer(
        Classifier(arguments),
        settings,
        data_collator=collate_with_ids,
        train_dataset=train.shuffle(200),
        optimizer_cls_and_kwargs=(torch.optim.SGD, {"lr": 0.05, "momentum": 0.9}),
    )
    trainer.train(resume_from_checkpoint=arguments.resume)
    toy.count_records(arguments.out, settings.process_index)

    logits, labels, _ = trainer.predict(test)  # a row for each record, in the shards' order
    if trainer.is_world_process_zero():
        whole = wt.TFRecordDataset(
            f"{arguments.data}/test-*", features=toy.FEATURES, rank=0, world_size=1
        )
        ids = [sample["id"] for sample in whole]
        rows = toy.real_rows(ids, torch.tensor(labels), torch.tensor(logits), torch.ones(len(ids)))
        toy.write_predictions(arguments.out, rows)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main(toy.parse_arguments())
