"""Check every checksum of every shard, and any known counts; the status is 1 if any is wrong."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import DataError, printable
from ..storage import Storage, redact
from .common import add_data_arguments, counted, print_json
from .interrupts import stoppable_storage

if TYPE_CHECKING:
    from ..index import ShardIndex

_CURE = "write it anew with `wds-tfrec index` if the shard is right"
_TFDS_CURE = "download or prepare the dataset again"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from concurrent.futures import ThreadPoolExecutor

    from tqdm import tqdm

    from .shards import locate

    records = empty = 0
    with stoppable_storage(arguments.storage_options) as storage:
        catalog, damage, counted_by = locate(storage, arguments.urls)
        damaged, present = len(damage), len(catalog.urls)
        shards = damaged + present
        if damage and not arguments.json:
            print("\n".join(map(str, damage)))
        with tqdm(unit="B", unit_scale=True, leave=False, disable=None) as bar:

            def check(place: int) -> tuple[int, list[DataError]]:
                index = catalog.indexes[place] if catalog.indexes else None
                return _check_shard(storage, catalog.urls[place], index, counted_by, bar.update)

            bar.set_description_str(f"Verified 0 of {present:,} shards")
            pool = ThreadPoolExecutor()
            try:
                for done, (sound, errors) in enumerate(pool.map(check, range(present)), 1):
                    records += sound
                    damaged += bool(errors)
                    empty += not (sound or errors)
                    damage += errors
                    bar.set_description_str(f"Verified {done:,} of {present:,} shards", False)
                    if errors and not arguments.json:
                        bar.write("\n".join(printable(str(e)) for e in errors), sys.stdout)
            finally:
                pool.shutdown(cancel_futures=True)
    if arguments.json:
        found = [vars(error) for error in damage]
        counts = {"shards": shards, "damaged_shards": damaged, "empty_shards": empty}
        print_json({**counts, "records": records, "damage": found})
    else:
        verdict = f"{counted(len(damage), 'fault')} in {damaged:,} of" if damage else "No damage in"
        empties = f" ({empty:,} empty)" if empty else ""
        print(f"{verdict} {counted(shards, 'shard')}{empties}; {counted(records, 'sound record')}.")
    return 1 if damage else 0


def _check_shard(
    storage: Storage,
    url: str,
    index: ShardIndex | None,
    counted_by: str,
    advance: Callable[[int], object],
) -> tuple[int, list[DataError]]:
    """The number of sound records, and the faults."""
    from ..format import RecordReader
    from ..tfds.info import INFO

    name, sound, has_moved = redact(url), 0, False
    errors: list[DataError] = []
    try:
        with RecordReader(storage.open(url), name) as reader:
            while True:
                try:
                    if not (records := reader.read()):
                        break
                except DataError as error:
                    errors.append(DataError(*error.args))  # its traceback would keep the buffers
                    continue
                sound += len(records)
                advance(records.nbytes)
                has_moved = has_moved or bool(index and _has_moved(records.places(), index))
    except OSError as error:
        reason = error.strerror or str(error).removeprefix(f"{printable(name)}: ")
        return sound, [*errors, DataError(f"can't be read: {reason}", name)]
    if index and reader.number != index.records:
        found = f"has {counted(reader.number, 'record')}, but {counted_by} says {index.records:,}"
        errors.append(DataError(f"{found}; {_TFDS_CURE if counted_by == INFO else _CURE}", name))
    elif has_moved:
        errors.append(DataError(f"its records are not where the manifest says; {_CURE}", name))
    return sound, errors


def _has_moved(places: Any, index: ShardIndex) -> bool:
    marked = places[places[:, 1] % index.stride == 0].tolist()
    return any(
        number // index.stride < len(index.offsets)
        and index.offsets[number // index.stride] != offset
        for _, number, offset, _ in marked
    )
