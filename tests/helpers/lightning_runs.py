"""Short Lightning runs that save a checkpoint wherever Lightning can."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer


class _Recorder(LightningModule):
    def __init__(self, make_loader, log):
        super().__init__()
        self.make_loader, self.log_file = make_loader, log
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def train_dataloader(self):
        return self.make_loader(self)

    def training_step(self, batch):
        with self.log_file.open("a") as file:
            print(*batch["id"].tolist(), file=file)
        return self.weight * batch["id"].sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


class _Validating(_Recorder):
    def val_dataloader(self):
        return self.make_loader(self)

    def validation_step(self, batch):
        pass


class _SaveEverywhere(Callback):
    def __init__(self, out):
        self.out = out

    def save(self, trainer, moment):
        trainer.save_checkpoint(self.out / f"{moment}-{trainer.global_step}.ckpt")

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "batch")

    def on_validation_end(self, trainer, _):
        if not trainer.sanity_checking:
            self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, _):
        self.save(trainer, "epoch")


def fit(make_loader, out, checkpoint=None, validates=False, saves=False, **options):
    """The ids of each training batch. The checkpoints are `out/MOMENT-STEP.ckpt`."""
    out.mkdir(exist_ok=True)
    log = out / "ids.txt"
    log.write_text("")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(
        callbacks=[_SaveEverywhere(out)] if saves or not checkpoint else [],
        enable_checkpointing=False,
        **{"accelerator": "cpu", **quiet, **options},
    )
    trainer.fit((_Validating if validates else _Recorder)(make_loader, log), ckpt_path=checkpoint)
    return [list(map(int, line.split())) for line in log.read_text().splitlines()]
