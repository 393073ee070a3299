"""Turns Trainer's arguments about data into a Loader's, and refuses those that it can't honour."""

from __future__ import annotations

from typing import Any

from ..compile.compiler import compile_recipe
from ..compile.recipe import Recipe
from ..dataset import TFRecordDataset


def loader_options(trainer: Any, dataset: TFRecordDataset) -> dict[str, Any]:
    args = trainer.args
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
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
    if args.accelerator_config.split_batches:
        _refuse("split_batches=True", "Give the batch size of one rank")
    if args.accelerator_config.dispatch_batches:
        _refuse("dispatch_batches=True", "Leave it out, since each rank reads its own share")
    if not args.dataloader_in_order:
        _refuse("dataloader_in_order=False", "Leave it out, since a resume needs the order")
    return {
        # A Loader pins what it sends to a GPU. Without a device, Trainer moves the batches.
        "device": args.device if args.dataloader_pin_memory or args.device.type == "xla" else None,
        "num_workers": args.dataloader_num_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "persistent_workers": args.dataloader_persistent_workers,
        "multiprocessing_context": args.dataloader_multiprocessing_context,
    }


def check_for_training(args: Any, dataset: TFRecordDataset) -> None:
    if args.data_seed is not None:
        _refuse(f"data_seed={args.data_seed}", "Give seed= to the dataset in its place")
    strategy = args.train_sampling_strategy
    if strategy not in ("random", "sequential"):
        _refuse(f"train_sampling_strategy={strategy!r}", "Use the dataset's bucketed or pack")
    if strategy == "sequential" and has_verb(dataset, "shuffle"):
        _refuse("train_sampling_strategy='sequential'", "Leave the dataset's shuffle out")


def check_for_evaluation(args: Any) -> None:
    if args.batch_eval_metrics:
        _refuse("batch_eval_metrics", "To save memory, use preprocess_logits_for_metrics")


def has_verb(dataset: TFRecordDataset, name: str) -> bool:
    def is_in(recipe: Recipe) -> bool:
        sources = (source for _, source in recipe.members)
        return any(verb.name == name for verb in recipe.verbs) or any(map(is_in, sources))

    return is_in(dataset._recipe)


def _refuse(argument: str, cure: str) -> None:
    raise ValueError(f"{argument} does not work with this TFRecordDataset. {cure}.")
