"""What `wds-tfrec check` does on each rank."""

from __future__ import annotations

import hashlib
import importlib
import inspect
import multiprocessing
import os
import sys
import traceback
from argparse import Namespace
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ..dataset import TFRecordDataset
from ..dataset.run import Run
from ..errors import ParseError
from ..loader import Loader
from ..plan.state import State
from ..plan.steps import Layout
from .compare import check_uniqueness, on_every_rank
from .observe import IdFunction
from .report import Report


def check_on_rank(arguments: Namespace, device: torch.device) -> Report | str:
    """The report, or the message of an error."""
    build = _users_loader if arguments.pipeline else _standard_loader
    try:
        loader, id_fn = on_every_rank(lambda: build(arguments, device))
        return check_uniqueness(loader, id_fn=id_fn, num_iters=arguments.num_iters)
    except (ValueError, OSError) as error:
        return str(error)
    except Exception:  # most likely in the user's own code, so it helps to see where
        return traceback.format_exc()


def _standard_loader(arguments: Namespace, device: torch.device) -> tuple[Any, IdFunction | None]:
    options: dict[str, Any] = {"rank": 0, "world_size": 1} if arguments.no_split_per_core else {}
    kind = _NotSplitPerWorker if arguments.no_split_per_worker else TFRecordDataset
    dataset = kind(
        arguments.urls,
        parse="example" if arguments.id_feature else "raw",
        storage_options=arguments.storage_options,
        **options,
    )
    # Without counts, steps can't be equal. That is reported, and hangs nothing here.
    if not arguments.spmd:  # where reading a batch back takes all hosts
        dataset._recipe = replace(dataset._recipe, equal_steps=dataset._recipe.can_count)
    dataset = dataset.shuffle(64).map(
        partial(_identify, arguments.id_feature, arguments.by_content)
    )
    loader = _loader(dataset.batched(arguments.batch_size, pad=True), arguments, device)
    return loader, itemgetter("id") if arguments.id_feature or arguments.by_content else None


def _users_loader(arguments: Namespace, device: torch.device) -> tuple[Any, IdFunction | None]:
    module, _, name = arguments.pipeline.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        function = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"--pipeline {arguments.pipeline}: {error}") from error
    urls = [arguments.urls] if arguments.urls else []
    try:
        inspect.signature(function).bind(*urls)
    except TypeError as error:
        raise ValueError(
            f"--pipeline's function gets the URLS, if there are any: {error}"
        ) from None
    loader = function(*urls)
    if isinstance(loader, IterableDataset):
        loader = _loader(loader, arguments, device)
    return loader, partial(_feature, arguments.id_feature) if arguments.id_feature else None


def _loader(dataset: Any, arguments: Namespace, device: torch.device) -> Loader:
    context = None
    if device.type == "xla" and arguments.num_workers:
        # As safe as spawn, but torch is imported once and not by every worker.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
    return Loader(
        dataset, num_workers=arguments.num_workers, device=device, multiprocessing_context=context
    )


def _identify(feature: str | None, by_content: bool, sample: dict[str, Any]) -> dict[str, Any]:
    """Only the id travels, with a number so that each batch has something to put on the device."""
    name = ""
    if by_content:
        name = "sha256 " + hashlib.sha256(sample["record"]).hexdigest()
    elif feature:
        name = repr(_listed(_feature(feature, sample)))
        if len(name) > 100:
            name = f"{name[:30]}... sha256 {hashlib.sha256(name.encode()).hexdigest()}"
    return {"id": name, "size": len(sample.get("record", ())) if not feature else 0}


def _listed(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.item() if value.size == 1 else value.tolist()
    return [_listed(each) for each in value] if isinstance(value, list) else value


def _feature(name: str, sample: Any) -> Any:
    if not isinstance(sample, dict):
        raise ParseError(f"--id-feature needs dicts, and the loader gives {type(sample).__name__}")
    if name not in sample:
        present = sorted(key for key in sample if not key.startswith("__"))
        raise ParseError(f"there is no feature {name!r}, only {present}")
    return sample[name]


class _NotSplitPerWorker(TFRecordDataset):
    """Broken on purpose, to show that the check can fail."""

    def _run(self, layout: Layout, state: State, **options: Any) -> Run:
        return super()._run(Layout(layout.rank, layout.ranks), State(state.epoch), **options)
