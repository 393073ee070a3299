"""Count the records of shards, and write a manifest that can be passed as `urls`."""

from __future__ import annotations

import argparse
import contextlib
import os
import warnings

from ..errors import DataError, printable
from ..storage import local_path
from .common import add_data_arguments, counted, output_path, print_json
from .interrupts import stoppable_storage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE.json", help="the manifest")
    parser.add_argument(
        "--skip-damaged",
        action="store_true",
        help="count each piece of damage as one record, as reading does, and go on",
    )
    parser.add_argument(
        "--every-record",
        action="store_true",
        help="store the offset of every record, which spares IndexedDataset its scan",
    )


def run(arguments: argparse.Namespace) -> int:
    from ..index import Catalog, count_shards, in_parallel, write_manifest
    from ..index.queries import Query
    from .shards import warn_of_gap

    damage: list[str] = []

    def note_damage(error: Exception) -> None:
        if isinstance(error, OSError):  # it may pass, and would leave a wrong count for good
            raise error
        damage.append(str(error))

    with stoppable_storage(arguments.storage_options) as storage:
        urls = Catalog.build(storage, arguments.urls).urls
        warn_of_gap(arguments.urls)
        path = output_path(arguments.output, (".json",), urls)
        _check_files(path, urls)
        try:
            indexes = count_shards(
                storage,
                urls,
                strict=not arguments.skip_damaged,
                same_offsets=True,
                every_record=arguments.every_record,
                note_damage=note_damage,
            )
        except DataError as error:
            raise ValueError(f"{error}. --skip-damaged counts past damage.") from None
        queries = list(in_parallel(lambda url: Query.of(storage, url), urls))
    write_manifest(path, urls, indexes, queries=queries)
    if any(query.needs_more for query in queries):
        warnings.warn(
            "The shards' URLs need a part of their query that may be a secret, and so is not in "
            "the manifest. Pass the URLs as urls, and the manifest as index=.",
            stacklevel=1,
        )
    for problem in damage:
        warnings.warn(f"{problem} (counted as one record)", stacklevel=1)
    records = sum(shard.records for shard in indexes)
    if arguments.json:
        print_json({"output": path, "shards": len(urls), "records": records, "damage": damage})
    else:
        totals = f"{counted(records, 'record')} in {counted(len(urls), 'shard')}"
        print(f"Wrote {printable(path)}: {totals}.")
    return 0


def _check_files(output: str, urls: list[str]) -> None:
    from ..index.files import FORMAT
    from ..index.points import MAGIC, side_file_name

    if os.path.exists(output):
        with open(output, "rb") as file:
            head = file.read(4096)
        # Such as the dataset_info.json beside the shards, which completion offers.
        if head and not (f'"{FORMAT}"'.encode() in head and b"\0" not in head):
            raise ValueError(f"-o {output} exists and is not a manifest. Choose another name.")
    with contextlib.suppress(FileNotFoundError), open(side_file_name(output), "rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ValueError(f"{file.name} exists and holds no restart points. Choose another -o.")
    for path in filter(None, map(local_path, urls)):
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError(f"{path} is not a regular file, so a manifest can't refer to it.")
