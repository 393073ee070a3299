"""A prepared TFDS folder as a dataset."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from typing import Any

from ..dataset import TFRecordDataset
from ..index import Catalog
from ..stages.tally import is_strict
from ..storage import Storage, resolve
from ..storage.urls import shown
from .info import FEATURES, INFO, describe_gap, find_folder, missing_shards, shard_url
from .parser import StepForm, TfdsParser, declared_within, read_class_names, read_tree
from .splits import select

_STORAGE_OPTIONS = ("storage_options", "cache_dir", "cache_size", "timeout", "retries")


class TfdsDataset(TFRecordDataset):
    class_names: dict[str, list[str]]


def from_tfds(
    path: str | os.PathLike[str],
    split: str,
    *,
    only: str | Iterable[str] | None = None,
    decode_images: bool = True,
    steps: StepForm = "rows",
    index: str | os.PathLike[str] | None = None,
    **options: Any,
) -> TfdsDataset:
    """A split of a prepared TFDS dataset, with its label names in `class_names`.

    Args:
        path: The folder with `dataset_info.json`, or its parent if that holds one version.
        split: As in TFDS: "train", "train[:10%]", "train+test".
        only: The features to read, with "/" for nested ones: ["image", "objects/label"].
        decode_images: False leaves images as bytes, for a later `.decode`.
        steps: An RLDS episode's steps as "rows", a list with a dict for each step, or as
            "columns", one dict of arrays and lists with time first.
        index: A manifest of the folder's shards, which serves every split.
        options: For `TFRecordDataset`. `features=` or `parse=` replaces `features.json`.
    """
    if options.get("counts") is not None:
        raise ValueError(f"from_tfds takes the counts from {INFO}: drop counts=.")
    is_declared = options.get("features") is not None or "parse" in options
    if is_declared and (only is not None or not decode_images or steps != "rows"):
        raise ValueError(
            "only=, decode_images= and steps= can't be combined with features= or parse=."
        )
    storage = Storage(**{key: options.pop(key) for key in _STORAGE_OPTIONS if key in options})
    folder, info = find_folder(storage, os.fspath(path))
    parts = _parts(folder, info, split)
    may_skip = "handler" in options and not is_strict(options["handler"])
    _check_present(storage, folder, [url for url, _, _ in parts], may_skip)
    url = resolve(folder, FEATURES)
    try:
        tree = read_tree(info.get("features") or storage.read_json(url), url)
    except FileNotFoundError:
        if not is_declared:
            raise FileNotFoundError(
                f"There is no {shown(url)}, which TFDS writes since version 4. Pass features=, "
                'or parse="example" for the features as they are stored.'
            ) from None
        tree = {}
    class_names = read_class_names(storage, folder, tree)
    if not is_declared:
        options["features"] = TfdsParser(tree, only, decode_images, class_names, steps)
    elif "features" in options:
        options["features"] = declared_within(tree, options["features"])
    catalog = Catalog.of_parts(storage, parts, index)
    catalog.is_shuffled = not info.get("disable_shuffling")
    dataset = TfdsDataset(catalog, **options)
    dataset.class_names = class_names
    return dataset


def _parts(folder: str, info: dict[str, Any], split: str) -> list[tuple[str, int, range]]:
    shards = {name: facts["shard_lengths"] for name, facts in info["splits"].items()}
    parts = [
        (shard_url(folder, info, name, number), shards[name][number], records)
        for name, number, records in select(split, shards)
    ]
    if not parts:
        sizes = {name: sum(lengths) for name, lengths in shards.items()}
        raise ValueError(f"The split {split!r} selects no records; the splits have {sizes}.")
    return parts


def _check_present(storage: Storage, folder: str, urls: list[str], may_skip: bool) -> None:
    """A gap would otherwise end a job hours in, or cost it records without a word."""
    if not (missing := missing_shards(storage, folder, urls)):
        return
    gap = describe_gap(folder, missing)
    if not may_skip:
        raise FileNotFoundError(
            f"{gap} Finish the download, or choose shards that are there, as in 'train[:3shard]'."
        )
    warnings.warn(f"{gap} The handler will be asked to skip them.", stacklevel=3)
