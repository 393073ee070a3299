"""A prepared folder's `dataset_info.json`, and the shards that it lists."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from typing import Any

from ..errors import printable
from ..index.files import file_name
from ..storage import Storage, local_path, parent, redact, resolve
from ..storage.numbered_sets import listed
from ..storage.urls import shown
from .schema import integer, snake_keys

INFO, FEATURES = "dataset_info.json", "features.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def find_folder(storage: Storage, folder: str) -> tuple[str, dict[str, Any]]:
    if redact(folder).endswith((INFO, FEATURES)):
        folder = parent(folder)
    with contextlib.suppress(FileNotFoundError):
        return folder, read_info(storage, folder)
    names = storage.list_folder(folder)
    versions = [name for name in names if re.fullmatch(r"\d+\.\d+\.\d+", name)]
    if len(versions) > 1:
        raise ValueError(f"{shown(folder)} holds the versions {versions}: add one to the path.")
    if not versions:
        raise FileNotFoundError(
            f"{shown(folder)} holds neither {INFO} nor a version such as 1.0.0, but "
            f"{names[:20]}. Give the folder of one prepared dataset and config."
        )
    folder = resolve(folder, versions[0])
    return folder, read_info(storage, folder)


def read_info(storage: Storage, folder: str) -> dict[str, Any]:
    url = resolve(folder, INFO)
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


def shard_url(folder: str, info: dict[str, Any], split: str, number: int) -> str:
    if "://" in (name := _shard_name(info, split, number)):
        raise ValueError(f"{INFO} names the shard {shown(name)}, which is outside its folder.")
    return resolve(folder, name)


def missing_shards(storage: Storage, folder: str, urls: Iterable[str]) -> list[str]:
    """Those that are known to be absent. A remote folder costs one listing."""
    if local_path(folder) is not None:
        return [url for url in dict.fromkeys(urls) if not storage.exists(url)]
    try:
        names = storage.list_folder(folder)
    except OSError:  # reading may be allowed and listing not
        return []
    if INFO not in names:  # such as a web server's own index page
        return []
    home, present = parent(resolve(folder, INFO)), {resolve(folder, name) for name in names}
    return [url for url in dict.fromkeys(urls) if parent(url) == home and url not in present]


def describe_gap(folder: str, missing: list[str]) -> str:
    names = listed([file_name(url) for url in missing])
    return f"{shown(folder)} lacks {len(missing):,} of the shards that its {INFO} lists: {names}."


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
            raise ValueError(f"{INFO} gives no value for {match[0]!r} in the name {template!r}.")
        return str(values[match[1]])

    return re.sub(r"\{(.*?)\}", fill, template)
