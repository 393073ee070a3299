"""Trains with Lightning, on 2 processes.

python train_lightning.py DATA OUT [--resume OUT/step-30.ckpt]
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

import lightning
import torch
import toy
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import cross_entropy

import wds_tfrec as wt


class Classifier(lightning.LightningModule):
    def __init__(self, data: Path, out: Path) -> None:
        super().__init__()
        self.data, self.out = data, out
        self.model = toy.make_model()
        self.rows: list[toy.Row] = []

    def samples(self, split: str) -> wt.TFRecordDataset:
        return wt.TFRecordDataset(f"{self.data}/{split}-*", features=toy.FEATURES)

    def train_dataloader(self) -> wt.Loader:
        train = self.samples("train").shuffle(200).to_tuple("id", "x", "label")
        return wt.Loader(train.batched(16), device=self.device)

    def val_dataloader(self) -> wt.Loader:
        test = self.samples("test").to_tuple("id", "x", "label")
        return wt.Loader(test.batched(16, pad=True), device=self.device)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    def training_step(self, batch: Any) -> torch.Tensor:
        ids, x, labels = batch
        toy.log_ids(self.out, self.global_rank, ids)
        return cross_entropy(self.model(x), labels)

    def on_train_end(self) -> None:
        toy.count_records(self.out, self.global_rank)

    def validation_step(self, batch: Any) -> None:
        ids, x, labels, mask = batch
        self.rows += toy.real_rows(ids, labels, self.model(x), mask)

    def on_validation_epoch_end(self) -> None:
        rows, self.rows = wt.gather(self.rows), []
        if self.trainer.is_global_zero and not self.trainer.sanity_checking:
            toy.write_predictions(self.out, rows)


def main(arguments: Namespace) -> None:
    checkpoints = ModelCheckpoint(
        arguments.out,
        filename="step-{step}",
        auto_insert_metric_name=False,
        every_n_train_steps=10,
        save_top_k=-1,
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        callbacks=[checkpoints],
        logger=False,
    )
    trainer.fit(Classifier(arguments.data, arguments.out), ckpt_path=arguments.resume)


if __name__ == "__main__":
    main(toy.parse_arguments())
