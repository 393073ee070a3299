"""What all commands share."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Sequence
from typing import Any

from ..storage import local_path


def add_data_arguments(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument(
        "urls",
        nargs="+" if required else "*",
        metavar="URLS",
        help="shards: paths, URLs, quoted patterns such as 'train-*', or a manifest",
    )
    parser.add_argument(
        "--storage-options",
        type=_json_object,
        metavar="JSON",
        help="""options for a remote store, such as '{"anon": true}'""",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def output_path(
    name: str, suffixes: tuple[str, ...], shards: Sequence[str], *, option: str = "-o"
) -> str:
    """The path of a file to write, checked before the work so that none is wasted."""
    path = local_path(name)
    if path is None:
        raise ValueError(f"{option} takes a local file. Write it here, then copy it to the store.")
    if not path.lower().endswith(suffixes):
        raise ValueError(f"{option} {name}: the name must end in {' or '.join(suffixes)}.")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise FileNotFoundError(f"{option} {name}: there is no folder {folder}.")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{option} {name}: the folder {folder} is read-only. Choose another.")
    if os.path.exists(path):
        if not os.path.isfile(path):
            raise ValueError(f"{option} {name} is a folder or a device. Give the name of a file.")
        inputs = filter(os.path.exists, filter(None, map(local_path, shards)))
        if any(os.path.samefile(path, shard) for shard in inputs):
            raise ValueError(f"{option} {name} is one of the shards. Choose another name.")
    return path


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _json_object(text: str) -> dict[str, Any]:
    # The text may hold a secret, so no message repeats it.
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""must be a JSON object, such as '{"anon": true}'""")
    return value
