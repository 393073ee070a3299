"""Hugging Face's Trainer for a TFRecordDataset, which it must not split among the ranks again."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import recursively_apply
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from .backends import gather
from .dataset import TFRecordDataset
from .dataset.compiler import compile_recipe
from .loader import Loader

__all__ = ["Trainer"]

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError(
        f"wds_tfrec's Trainer needs transformers 5.25 or later, not {transformers.__version__}."
    )

_START_EPOCH_AGAIN = "With ignore_data_skip=True, the run goes on from the start of an epoch."


class Trainer(transformers.Trainer):
    """Takes a TFRecordDataset of samples wherever `transformers.Trainer` takes a dataset.

    It trains on each record once an epoch, scores each once, and keeps the position in its
    checkpoints. Any other dataset is handled as usual.
    """

    gather_function: Callable[[Any], Any]

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, TFRecordDataset):
            return super().get_train_dataloader()
        if not any(isinstance(each, TFRecordPosition) for each in self.callback_handler.callbacks):
            self.add_callback(TFRecordPosition())
        return _TrainingLoader(
            self.train_dataset,
            batch_size=self._train_batch_size,
            collate_fn=self._get_collator_with_removed_columns(self.data_collator, "training"),
            drop_last=self.args.dataloader_drop_last,
            **self._loader_options(self.train_dataset),
        )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _TrainingLoader):
            return dataloader  # its state has been loaded, so there is nothing to skip
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if isinstance(dataset, TFRecordDataset):
            return self._evaluation(dataset)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, TFRecordDataset):
            return self._evaluation(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        """For our loaders it is an estimate, which Trainer only logs."""
        if isinstance(dataloader, _TrainingLoader):
            return len(dataloader) * self._train_batch_size * self.args.world_size
        if isinstance(dataloader, _Evaluation):
            return len(dataloader) * self.args.eval_batch_size * self.args.world_size
        return super().num_examples(dataloader)

    def evaluation_loop(
        self, dataloader: Any, description: str, *arguments: Any, **options: Any
    ) -> Any:
        if not isinstance(dataloader, _Evaluation):
            return super().evaluation_loop(dataloader, description, *arguments, **options)
        before = self.gather_function, self.args.average_tokens_across_devices
        # A rank's loss counts by its real rows, so it must be the mean over those alone.
        self.gather_function = dataloader.gather_real_rows
        self.args.average_tokens_across_devices = False
        try:
            output = super().evaluation_loop(dataloader, description, *arguments, **options)
        finally:
            self.gather_function, self.args.average_tokens_across_devices = before
        output = output._replace(num_samples=dataloader.rows)
        if description != "Prediction" or output.predictions is None:
            return output
        predictions, labels = dataloader.in_stored_order((output.predictions, output.label_ids))
        return output._replace(predictions=predictions, label_ids=labels)

    def _evaluation(self, dataset: TFRecordDataset) -> _Evaluation:
        if self.args.batch_eval_metrics:
            raise ValueError("batch_eval_metrics does not work with a TFRecordDataset.")
        collate = self._get_collator_with_removed_columns(self.data_collator, "evaluation")
        batches = dataset.batched(self.args.eval_batch_size, _as_samples, pad=True)
        batches = batches.map(partial(_collate_real_rows, collate))
        return _Evaluation(Loader(batches, **self._loader_options(dataset)), self.accelerator)

    def _loader_options(self, dataset: TFRecordDataset) -> dict[str, Any]:
        args = self.args
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise ValueError(
                "Under tensor, context or sequence parallelism, several ranks need the same batch. "
                "Use transformers.Trainer, with rank=0, world_size=1 on the dataset."
            )
        if (ranks := dataset._ranks.find().ranks) != args.world_size:
            raise ValueError(
                f"Trainer has a world size of {args.world_size}, and the dataset has one of "
                f"{ranks}. Leave rank= and world_size= out."
            )
        if compile_recipe(dataset._recipe).batcher:
            raise ValueError(
                "Trainer makes the batches, by its batch size and data_collator. Leave "
                ".batched(...) out."
            )
        return {
            "device": args.device,
            "num_workers": args.dataloader_num_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "persistent_workers": args.dataloader_persistent_workers,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
        }


class _TrainingLoader(Loader):
    def set_epoch(self, epoch: int) -> None:
        # Where the length is unknown, Trainer counts its epochs from 0 again after a resume.
        if epoch > self.epoch:
            super().set_epoch(epoch)


class TFRecordPosition(transformers.TrainerCallback, ExportableState):
    """Keeps the loader's state in trainer_state.json, under the name of this class."""

    loader: Any = None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {}, "loader": self.loader and self.loader.state_dict()}

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        loader = others["train_dataloader"]
        self.loader = loader if isinstance(loader, _TrainingLoader) else None
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("loader")
        if not self.loader or not state.global_step or args.ignore_data_skip:
            return
        if not saved:
            raise ValueError(f"The checkpoint holds no position in the data. {_START_EPOCH_AGAIN}")
        self.loader.load_state_dict(saved)
        if has_length(self.loader) and not self._agrees_with(args, state):
            raise ValueError(
                "Trainer finds its place by dividing the step by an epoch's steps, and would not "
                "find the checkpoint's. Either the ranks or gradient_accumulation_steps have "
                "changed, or a filter has cut epochs short, which with_epoch prevents. "
                + _START_EPOCH_AGAIN
            )

    def _agrees_with(self, args: Any, state: Any) -> bool:
        batches, accumulated = len(self.loader), args.gradient_accumulation_steps
        epoch, step = divmod(state.global_step, math.ceil(batches / accumulated))
        place = epoch + step * accumulated / batches
        return epoch == self.loader.epoch and math.isclose(place, state.epoch)


def _as_samples(samples: list[Any]) -> dict[str, Any]:
    return {"samples": samples}


def _collate_real_rows(collate: Callable[..., Any], batch: dict[str, Any]) -> tuple[Any, list[Any]]:
    """The model's inputs, and the key of each real row. With no real row, it gets a stand-in."""
    real = batch["samples"][: int(batch["__mask__"].sum())]
    keys = [sample.get("__key__") if isinstance(sample, dict) else None for sample in real]
    return collate(real or batch["samples"][:1]), keys


class _Evaluation:
    """A pass in which all ranks take the same steps, and only real rows are gathered."""

    def __init__(self, loader: Loader, accelerator: Any) -> None:
        self._loader, self._accelerator = loader, accelerator
        self._keys: list[list[Any]] = []  # of this rank's rows, for each step
        self._counts: list[int] = []  # of each rank's rows in the present step
        self.rows = 0  # of all ranks

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._keys, self.rows = [], 0
        for inputs, keys in self._loader:
            count = torch.tensor([len(keys)], device=self._accelerator.device)
            self._counts = self._accelerator.gather(count).tolist()
            self._keys.append(keys)
            self.rows += sum(self._counts)
            yield inputs

    def gather_real_rows(self, values: Any) -> Any:
        def real_rows(tensor: torch.Tensor) -> torch.Tensor:
            parts = zip(tensor.chunk(len(self._counts)), self._counts, strict=True)
            return torch.cat([part[:count] for part, count in parts])

        values = self._accelerator.pad_across_processes(values, dim=0)
        return recursively_apply(real_rows, self._accelerator.gather(values))

    def in_stored_order(self, values: Any) -> Any:
        """Sorts the gathered arrays, whose rows came by step, by rank and by worker."""
        steps = zip(*gather([self._keys]), strict=True)
        keys = [key for step in steps for keys in step for key in keys]
        has_all_rows = len(values[0]) == len(keys) or isinstance(values[0], (tuple, dict))
        places = {key for key in keys if re.fullmatch(r"\d+:\d+", str(key))}
        if not has_all_rows or len(places) < len(keys):
            warnings.warn(
                "The predictions are in the order of arrival, which on several ranks or workers "
                'is not that of the shards. To sort them, each sample needs its own "__key__".',
                stacklevel=2,
            )
            return values
        order = np.lexsort(np.array([key.split(":") for key in keys], np.int64).T[::-1])
        return recursively_apply(
            lambda array: array[order],
            values,
            test_type=lambda value: isinstance(value, np.ndarray) and len(value) == len(order),
        )
