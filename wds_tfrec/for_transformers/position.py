"""Keeps the loader's position in Trainer's checkpoints."""

from __future__ import annotations

import math
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from ..loader import Loader

_START_EPOCH_AGAIN = "With ignore_data_skip=True, the run goes on from the start of an epoch."


class TrainingLoader(Loader):
    """Trainer takes all batches of a step before it trains on them, and may save meanwhile."""

    _step_under_way: int | None = None
    _state_before_it: dict[str, Any] | Exception

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        super().set_epoch(0)  # Trainer names the epochs, wherever another run has left the chain

    def __len__(self) -> int:
        length = super().__len__()
        self._progress.is_len_trusted = True
        return length

    def set_epoch(self, epoch: int) -> None:
        # Where the length is unknown, Trainer counts its epochs from 0 again after a resume.
        if epoch > self.epoch:
            super().set_epoch(epoch)

    def begin_step(self, steps_done: int) -> None:
        self._step_under_way = steps_done
        try:
            self._state_before_it = self.state_dict()
        except (ValueError, RuntimeError) as error:  # it matters only if someone saves now
            self._state_before_it = error

    def state_after(self, steps_done: int) -> dict[str, Any]:
        if steps_done != self._step_under_way:
            return self.state_dict()
        if isinstance(self._state_before_it, Exception):
            raise self._state_before_it
        return self._state_before_it


class TFRecordPosition(transformers.TrainerCallback, ExportableState):
    """Keeps the loader's state in trainer_state.json, under the name of this class."""

    loader: Any = None
    trainer_state: Any = None

    def state(self) -> dict[str, Any]:
        saved = self.loader and self.loader.state_after(self.trainer_state.global_step)
        return {"args": {}, "attributes": {}, "loader": saved}

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        loader, self.trainer_state = others["train_dataloader"], state
        self.loader = loader if isinstance(loader, TrainingLoader) else None
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("loader")
        if not self.loader or not state.global_step or args.ignore_data_skip:
            return
        if not saved:
            raise ValueError(f"The checkpoint holds no position in the data. {_START_EPOCH_AGAIN}")
        self.loader.load_state_dict(saved)
        if has_length(self.loader) and not self._agrees_with(args, state):
            raise ValueError(
                "Trainer finds its place by dividing the step by an epoch's steps, and would not "
                "find the checkpoint's. The ranks, the batch size or gradient_accumulation_steps "
                "have changed. " + _START_EPOCH_AGAIN
            )

    def _agrees_with(self, args: Any, state: Any) -> bool:
        batches, accumulated = len(self.loader), args.gradient_accumulation_steps
        epoch, step = divmod(state.global_step, math.ceil(batches / accumulated))
        place = epoch + step * accumulated / batches
        return epoch == self.loader.epoch and math.isclose(place, state.epoch)
