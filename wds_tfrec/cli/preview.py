"""Draw a contact sheet of the pictures in shards, with their labels."""

from __future__ import annotations

import argparse
import io
import warnings

from ..errors import printable
from ..storage.access import Access
from ..storage.staging import replace_file
from .common import add_data_arguments, counted, output_path, print_json

_MOST_PICTURES, _TILE_SIZES = 400, range(32, 513)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("-o", "--output", required=True, metavar="SHEET.png", help="a PNG or JPEG")
    parser.add_argument("--image", metavar="KEY", help="the feature to draw (default: a guess)")
    parser.add_argument(
        "--label",
        action="append",
        metavar="KEY",
        help="a feature to write under each picture; may be repeated (default: a guess)",
    )
    parser.add_argument("-n", "--count", type=int, default=24, help="pictures (default: 24)")
    parser.add_argument("--size", type=int, default=160, help="of a tile, in pixels (default: 160)")


def run(arguments: argparse.Namespace) -> int:
    from .sampling import find_shards
    from .sheet import draw_sheet, pick_tiles

    if not 1 <= arguments.count <= _MOST_PICTURES:
        raise ValueError(f"--count must be from 1 to {_MOST_PICTURES}.")
    if arguments.size not in _TILE_SIZES:
        raise ValueError(f"--size must be from {_TILE_SIZES[0]} to {_TILE_SIZES[-1]}.")
    catalog = find_shards(arguments.urls, arguments.storage_options)
    path = output_path(arguments.output, (".png", ".jpg", ".jpeg"), catalog.urls)
    image, labels, tiles, damage = pick_tiles(
        catalog, arguments.image, arguments.label, arguments.count, arguments.size
    )
    sheet = io.BytesIO()
    draw_sheet(tiles, arguments.size).save(sheet, "PNG" if path[-4:].lower() == ".png" else "JPEG")
    replace_file(path, sheet.getvalue(), access=Access.of_sources(catalog.urls))
    problems = [str(error) for error in (*damage, *(tile.error for tile in tiles)) if error]
    for problem in problems:
        warnings.warn(problem, stacklevel=1)
    if arguments.json:
        shown = [{"key": tile.key, "labels": tile.labels} for tile in tiles]
        print_json({"output": path, "image": image, "tiles": shown, "problems": problems})
    else:
        captions = f"labelled by {', '.join(map(repr, labels))}" if labels else "with no labels"
        print(
            printable(f"Wrote {path}: {counted(len(tiles), 'picture')} of {image!r}, {captions}.")
        )
    return 1 if problems else 0
