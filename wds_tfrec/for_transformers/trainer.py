"""The methods of Trainer that differ for a TFRecordDataset."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import transformers
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import denumpify_detensorize

from ..dataset import TFRecordDataset
from .arguments import check_for_evaluation, check_for_training, loader_options
from .evaluation import Evaluation, Results
from .packed_models import ModelNeeds, check_keeps_documents_apart
from .packed_rows import PackedBatch, PackedCollator
from .position import TFRecordPosition, TrainingLoader

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError(
        f"wds_tfrec's Trainer needs transformers 5.25 or later, not {transformers.__version__}."
    )


class Trainer(transformers.Trainer):
    """Takes a TFRecordDataset of samples wherever `transformers.Trainer` takes a dataset.

    It trains on each record once an epoch, scores each once, and keeps the position in its
    checkpoints. Any other dataset is handled as usual.
    """

    _keeps_documents_apart: Any = None  # the model that has shown it

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, TFRecordDataset):
            return super().get_train_dataloader()
        check_for_training(self.args, self.train_dataset)
        if not any(isinstance(each, TFRecordPosition) for each in self.callback_handler.callbacks):
            self.add_callback(TFRecordPosition())
        return TrainingLoader(
            self.train_dataset,
            batch_size=self._train_batch_size,
            collate_fn=self._collator_for("training"),
            drop_last=self.args.dataloader_drop_last,
            **loader_options(self, self.train_dataset),
        )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, TrainingLoader):
            return dataloader  # its state has been loaded, so there is nothing to skip
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        if isinstance(loader := self.callback_handler.train_dataloader, TrainingLoader):
            loader.begin_step(self.state.global_step)
        return super().get_batch_samples(*arguments, **options)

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
        if isinstance(dataloader, TrainingLoader):
            return len(dataloader) * self._train_batch_size * self.args.world_size
        if isinstance(dataloader, Evaluation):
            return len(dataloader) * self.args.eval_batch_size * self.args.world_size
        return super().num_examples(dataloader)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(*arguments)
        with self._on_this_rank_alone() as others:
            own = super().evaluation_loop(*arguments)
        results = dataloader.results(predictions=own.predictions, label_ids=own.label_ids, **others)
        values = results.values(
            are_joined=self.args.eval_do_concat_batches,
            must_be_in_order=description == "Prediction",
        )
        prefix, found = f"{metric_key_prefix}_", self._metrics_of(results, values)
        metrics = {prefix + name.removeprefix(prefix): value for name, value in found.items()}
        return own._replace(
            predictions=values.get("predictions"),
            label_ids=values.get("label_ids"),
            metrics=own.metrics | metrics,
            num_samples=results.samples,
        )

    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs = super()._prepare_inputs(inputs)
        if isinstance(inputs, PackedBatch) and self._keeps_documents_apart is not self.model:
            # A sharded model can't be run by one rank, and others may get no packed batch now.
            is_sharded = self.is_fsdp_enabled or self.is_fsdp_xla_enabled
            if not (is_sharded or self.is_deepspeed_enabled):
                check_keeps_documents_apart(self.model, inputs)
            self._keeps_documents_apart = self.model
        return inputs

    def _collator_for(self, description: str) -> Callable[[list[Any]], Any]:
        collate = self._get_collator_with_removed_columns(self.data_collator, description)
        return PackedCollator(collate, ModelNeeds.of(self.model), self.args.remove_unused_columns)

    def _evaluation(self, dataset: TFRecordDataset) -> Evaluation:
        check_for_evaluation(self.args)
        options = loader_options(self, dataset)
        collate = self._collator_for("evaluation")
        return Evaluation(dataset, self.args.eval_batch_size, collate, **options)

    @contextmanager
    def _on_this_rank_alone(self) -> Iterator[dict[str, Any]]:
        """Makes the stock loop keep each batch's results, and neither join nor score them.

        Gives those that the loop does not return, which are complete when it has ended.
        """
        others: dict[str, Any] = {"losses": [], "inputs": None}
        step = self.prediction_step

        def prediction_step(*arguments: Any, **options: Any) -> Any:
            loss, logits, labels = step(*arguments, **options)
            others["losses"].append(loss)
            return None, logits, labels

        def compute_metrics(own: Any) -> dict[str, Any]:
            others["inputs"] = own.inputs
            return {}

        def as_it_is(value: Any, **options: Any) -> Any:
            return value

        stand_ins = {"prediction_step": prediction_step, "compute_metrics": compute_metrics}
        with (
            _replaced(self, gather_function=as_it_is, **stand_ins),
            _replaced(self.accelerator, pad_across_processes=as_it_is),
            # A batch's loss counts by its samples, so it must be the mean over those alone.
            _replaced(self.args, eval_do_concat_batches=False, average_tokens_across_devices=False),
        ):
            yield others
        losses = others["losses"]  # they stayed on the device, so that no step waited for it
        others["losses"] = [None if loss is None else nested_numpify(loss) for loss in losses]

    def _metrics_of(self, results: Results, values: dict[str, Any]) -> dict[str, Any]:
        metrics = {}
        if self.compute_metrics and {"predictions", "label_ids"} <= values.keys():
            losses = values.get("losses") if "loss" in self.args.include_for_metrics else None
            scored = transformers.EvalPrediction(**values | {"losses": losses})
            metrics = denumpify_detensorize(self.compute_metrics(scored))
        if by_batch := results.losses():
            losses = np.concatenate(by_batch)
            if self.args.logging_nan_inf_filter and np.isfinite(losses).any():
                losses = losses[np.isfinite(losses)]
            metrics.setdefault("loss", losses.mean().item())
        return metrics


@contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)
