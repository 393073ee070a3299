"""What all commands share."""

from __future__ import annotations

import argparse
import json
from typing import Any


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


def _json_object(text: str) -> dict[str, Any]:
    # The text may hold a secret, so no message repeats it.
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""must be a JSON object, such as '{"anon": true}'""")
    return value
