"""Short Lightning runs that save a checkpoint wherever Lightning can."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

BETWEEN_STEPS = "batch", "validation", "epoch"
WITHIN_STEPS = "begin", "fetched", "step", "backward", "validating"


def _ids(batch):
    return [
        n for each in (batch if isinstance(batch, list) else [batch]) for n in each["id"].tolist()
    ]


class Recorder(LightningModule):
    """Its checkpoints hold the batches that have reached its optimizer, and its other events."""

    def __init__(self, make_loader):
        super().__init__()
        self.make_loader, self.save = make_loader, lambda moment: None
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.accumulated, self.epochs, self.validated = [], [], [], []

    def train_dataloader(self):
        return self.make_loader(self)

    def on_before_batch_transfer(self, batch, _):
        if self.trainer.training:
            self.save("fetched")
        return batch

    def training_step(self, batch):
        self.save("step")
        self.accumulated.append(_ids(batch))
        return self.weight * 1

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        self.trained, self.accumulated = self.trained + self.accumulated, []
        self.epochs = [*self.epochs, self.current_epoch]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = self.trained, self.epochs

    def on_load_checkpoint(self, checkpoint):
        self.trained, self.epochs = checkpoint["history"]


class Validating(Recorder):
    def val_dataloader(self):
        return torch.zeros(3)

    def on_validation_start(self):
        self.validated += [] if self.trainer.sanity_checking else [0]

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated[-1] += 1
            if self.validated[-1] == 2:
                self.save("validating")


class _Saver(Callback):
    def __init__(self, out, moments):
        self.out, self.moments = out, moments

    def setup(self, trainer, module, stage):
        def save(moment):
            if moment in self.moments:
                batches = len(module.trained) + len(module.accumulated)
                trainer.save_checkpoint(self.out / f"{moment}-{batches}.ckpt")

        module.save = save

    def on_train_epoch_start(self, _, module):
        module.save("begin")

    def on_after_backward(self, _, module):
        module.save("backward")

    def on_train_batch_end(self, _, module, *others):
        module.save("batch")

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            module.save("validation")

    def on_train_epoch_end(self, _, module):
        module.save("epoch")


def trainer_for(out, saves=(), callbacks=(), **options):
    """Its checkpoints are `out/MOMENT-BATCHES.ckpt`."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(
        callbacks=[_Saver(out, saves), *callbacks],
        default_root_dir=out,
        **{"accelerator": "cpu", "enable_checkpointing": False, **quiet, **options},
    )


def fit(make_loader, out, checkpoint=None, kind=Recorder, **options):
    """The module, after training."""
    module = kind(make_loader)
    trainer_for(out, **options).fit(module, ckpt_path=checkpoint)
    return module
