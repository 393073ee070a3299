"""Count the records of shards, and write a manifest that can be passed as `urls`."""

from __future__ import annotations

import argparse
import os
import warnings
from typing import TYPE_CHECKING

from ..errors import DataError, printable
from ..storage import Storage, local_path
from .common import add_data_arguments, counted, output_path, print_json
from .interrupts import stoppable_storage

if TYPE_CHECKING:
    from ..index import ShardIndex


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
    from ..index import Catalog, count_shards, write_manifest
    from ..index.counting import in_parallel
    from ..index.queries import Query
    from .shards import warn_of_gap

    with stoppable_storage(arguments.storage_options) as storage:
        urls = Catalog.build(storage, arguments.urls).urls
        warn_of_gap(arguments.urls)
        path = output_path(arguments.output, (".json",), urls)
        _check_files(path, urls)
        try:
            if arguments.skip_damaged or arguments.every_record:
                extents, damage = _scan(storage, urls, arguments)
            else:
                extents, damage = count_shards(storage, urls, strict=True, same_offsets=True), []
        except DataError as error:
            raise ValueError(f"{error}. --skip-damaged counts past damage.") from None
        queries = list(in_parallel(lambda url: Query.of(storage, url), urls))
    write_manifest(path, urls, extents, queries=queries)
    if any(query.needs_more for query in queries):
        warnings.warn(
            "The shards' URLs need a part of their query that may be a secret, and so is not in "
            "the manifest. Pass the URLs as urls, and the manifest as index=.",
            stacklevel=1,
        )
    for problem in damage:
        warnings.warn(f"{problem} (counted as one record)", stacklevel=1)
    records = sum(extent.records for extent in extents)
    if arguments.json:
        print_json({"output": path, "shards": len(urls), "records": records, "damage": damage})
    else:
        totals = f"{counted(records, 'record')} in {counted(len(urls), 'shard')}"
        print(f"Wrote {printable(path)}: {totals}.")
    return 0


def _check_files(output: str, urls: list[str]) -> None:
    from ..index.files import FORMAT

    if os.path.exists(output):
        with open(output, "rb") as file:
            head = file.read(4096)
        # Such as the dataset_info.json beside the shards, which completion offers.
        if head and not (f'"{FORMAT}"'.encode() in head and b"\0" not in head):
            raise ValueError(f"-o {output} exists and is not a manifest. Choose another name.")
    for path in filter(None, map(local_path, urls)):
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError(f"{path} is not a regular file, so a manifest can't refer to it.")


def _scan(
    storage: Storage, urls: list[str], arguments: argparse.Namespace
) -> tuple[list[ShardIndex], list[str]]:
    from ..index import ShardIndex, scan_shard
    from ..index.counting import in_parallel

    def count(url: str) -> tuple[ShardIndex, list[str]]:
        scan = scan_shard(storage, url)
        for error in scan.damage:
            # An OSError may pass, and would leave a wrong count for good.
            if isinstance(error, OSError) or not arguments.skip_damaged:
                raise error
        extent = ShardIndex.of(scan.offsets, scan.end, scan.compression, len(urls))
        if arguments.every_record and scan.compression == "none":
            extent = extent._replace(stride=1, offsets=scan.offsets.tolist())
        return extent, list(map(str, scan.damage))

    results = list(in_parallel(count, urls))
    return [extent for extent, _ in results], [line for _, lines in results for line in lines]
