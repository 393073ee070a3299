"""A prepared TFDS folder as a dataset."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from typing import Any

from ..dataset import TFRecordDataset
from ..errors import printable
from ..manifest import Catalog
from ..storage import Storage, parent, redact, resolve
from ..storage.urls import shown
from .parser import TfdsParser, read_class_names, read_tree
from .schema import integer, snake_keys
from .splits import select

_INFO, _FEATURES = "dataset_info.json", "features.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_STORAGE_OPTIONS = ("storage_options", "cache_dir", "cache_size", "timeout", "retries")


class TfdsDataset(TFRecordDataset):
    class_names: dict[str, list[str]]


def from_tfds(
    path: str | os.PathLike[str],
    split: str,
    *,
    only: str | Iterable[str] | None = None,
    decode_images: bool = True,
    **options: Any,
) -> TfdsDataset:
    """A split of a prepared TFDS dataset, with its label names in `class_names`.

    Args:
        path: The folder with `dataset_info.json`, or its parent if that holds one version.
        split: As in TFDS: "train", "train[:10%]", "train+test".
        only: The features to read, with "/" for nested ones: ["image", "objects/label"].
        decode_images: False leaves images as bytes, for a later `.decode`.
        options: For `TFRecordDataset`. `features=` or `parse=` replaces `features.json`.
    """
    if options.get("counts") is not None or options.get("index") is not None:
        raise ValueError(f"from_tfds takes the counts from {_INFO}: drop counts= and index=.")
    is_declared = options.get("features") is not None or "parse" in options
    if is_declared and (only is not None or not decode_images):
        raise ValueError("only= and decode_images= can't be combined with features= or parse=.")
    storage = Storage(**{key: options.pop(key) for key in _STORAGE_OPTIONS if key in options})
    folder, info = _find(storage, os.fspath(path))
    parts = _parts(folder, info, split)
    url = resolve(folder, _FEATURES)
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
        options["features"] = TfdsParser(tree, only, decode_images, class_names)
    dataset = TfdsDataset(Catalog.of_parts(storage, parts), **options)
    dataset.class_names = class_names
    return dataset


def _find(storage: Storage, folder: str) -> tuple[str, dict[str, Any]]:
    if redact(folder).endswith((_INFO, _FEATURES)):
        folder = parent(folder)
    with contextlib.suppress(FileNotFoundError):
        return folder, _read_info(storage, folder)
    names = storage.list_folder(folder)
    versions = [name for name in names if re.fullmatch(r"\d+\.\d+\.\d+", name)]
    if len(versions) > 1:
        raise ValueError(f"{shown(folder)} holds the versions {versions}: add one to the path.")
    if not versions:
        raise FileNotFoundError(
            f"{shown(folder)} holds neither {_INFO} nor a version such as 1.0.0, but "
            f"{names[:20]}. Give the folder of one prepared dataset and config."
        )
    folder = resolve(folder, versions[0])
    return folder, _read_info(storage, folder)


def _read_info(storage: Storage, folder: str) -> dict[str, Any]:
    url = resolve(folder, _INFO)
    content = storage.read_json(url)
    try:
        info = snake_keys(content)
        info["splits"] = {split["name"]: snake_keys(split) for split in info["splits"]}
        for name, split in info["splits"].items():
            lengths = split["shard_lengths"] = list(map(integer, split.get("shard_lengths", ())))
            if min(lengths, default=0) < 0 or sum(lengths) >> 62:
                raise ValueError(f"the split {name!r} has an impossible shard length")
            if not lengths and integer(split.get("num_shards", 0)):
                raise KeyError("shardLengths")
        formats = [info.get("file_format") or "tfrecord", *info.get("alternative_file_formats", ())]
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"{shown(url)} does not describe a prepared dataset: {printable(reason)}. "
            "TFRecordDataset can read the shards without it."
        ) from error
    if "tfrecord" not in (str(name).lower() for name in formats):
        raise ValueError(
            f"{shown(folder)} is stored as {formats[0]!r}, and only TFRecord can be read. Prepare "
            'it with file_format="tfrecord", or run `tfds convert_format`.'
        )
    return info


def _parts(folder: str, info: dict[str, Any], split: str) -> list[tuple[str, int, range]]:
    shards = {name: facts["shard_lengths"] for name, facts in info["splits"].items()}
    parts = [
        (resolve(folder, _shard_name(info, name, number)), shards[name][number], records)
        for name, number, records in select(split, shards)
    ]
    if not parts:
        sizes = {name: sum(lengths) for name, lengths in shards.items()}
        raise ValueError(f"The split {split!r} selects no records; the splits have {sizes}.")
    return parts


def _shard_name(info: dict[str, Any], split: str, number: int) -> str:
    facts = info["splits"][split]
    count = f"{len(facts['shard_lengths']):05d}"
    index = f"{number:0{len(count)}d}"
    values = {
        "DATASET": info.get("name"),
        "SPLIT": split,
        "FILEFORMAT": "tfrecord",
        "SHARD_INDEX": index,
        "NUM_SHARDS": count,
        "SHARD_X_OF_Y": f"{index}-of-{count}",
    }
    template = str(facts.get("filepath_template") or _TEMPLATE)

    def fill(match: re.Match[str]) -> str:  # str.format would obey more than names
        if values.get(match[1]) is None:
            raise ValueError(f"{_INFO} gives no value for {match[0]!r} in the name {template!r}.")
        return str(values[match[1]])

    return re.sub(r"\{(.*?)\}", fill, template)
