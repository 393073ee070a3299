"""Rewrite shards as even ones with a manifest, fully shuffled if you ask."""

from __future__ import annotations

import argparse
import array
import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ..errors import CountError, printable
from ..storage import Storage, local_path
from ..storage.access import Access
from ..storage.staging import Staging
from .common import add_data_arguments, counted, output_path, print_json
from .interrupts import stoppable_storage

if TYPE_CHECKING:
    from ..index import Catalog, ShardIndex
    from ..index.points import SideFile

_MEGABYTE = 10**6
_LEAST_MEMORY = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="PATTERN", help="such as out/train-%%05d.tfrecord")
    add("--shards", required=True, type=int, metavar="N", help="how many shards to write")
    add("--shuffle", action="store_true", help="put all records in a random order")
    add("--seed", type=int, metavar="S", help="for --shuffle (default: 0)")
    add("--compression", choices=["none", "gzip", "zlib"], help="default: as PATTERN ends")
    add("--manifest", metavar="FILE.json", help="default: PATTERN up to its number, and .json")
    add("--memory", type=int, default=1000, metavar="MB", help="for --shuffle (default: 1000)")
    add("--temp-dir", metavar="FOLDER", help="for --shuffle (default: the output's folder)")


def run(arguments: argparse.Namespace) -> int:
    from ..index import Catalog
    from .shards import warn_of_gap

    _check_numbers(arguments)
    with stoppable_storage(arguments.storage_options) as storage, contextlib.ExitStack() as stack:
        catalog = Catalog.build(storage, arguments.urls)
        warn_of_gap(arguments.urls)
        output = _Output(arguments)
        staging = stack.enter_context(Staging(Access.of_sources(catalog.urls)))
        payloads: Iterable[bytes]
        if arguments.shuffle:
            from .disk_shuffle import DiskShuffle

            spill = stack.enter_context(_hidden_folder(arguments.temp_dir or output.folder))
            # The other half is for Python, a store's client, and gaps between freed records.
            payloads = DiskShuffle(spill, arguments.memory * _MEGABYTE // 2, arguments.seed or 0)
            with _progress("Reading", None) as bar:
                for some in _read(catalog):
                    payloads.add(some)
                    bar.update(len(some))
            total = payloads.count
        else:
            total = int(catalog.count(strict=True).sum())
            payloads = itertools.chain.from_iterable(_read(catalog))
        if total < arguments.shards:
            raise ValueError(f"--shards {arguments.shards} is more than the {total:,} records.")
        output.stage(iter(payloads), total, staging)
        staging.publish()
    if arguments.json:
        print_json({"manifest": output.manifest, "shards": output.paths, "records": total})
    else:
        totals = f"{counted(total, 'record')} in {counted(arguments.shards, 'shard')}"
        print(f"Wrote {totals}, and their manifest {printable(output.manifest)}.")
    return 0


def _check_numbers(arguments: argparse.Namespace) -> None:
    from ..storage.patterns import MAX_SHARDS

    if not 1 <= arguments.shards <= MAX_SHARDS:
        raise ValueError(f"--shards must be from 1 to {MAX_SHARDS:,}.")
    if arguments.memory < _LEAST_MEMORY:
        raise ValueError(f"--memory counts megabytes, and must be at least {_LEAST_MEMORY}.")
    if arguments.seed is not None and not (arguments.shuffle and arguments.seed >= 0):
        raise ValueError("--seed needs --shuffle, and a number from 0 up.")


def _read(catalog: Catalog) -> Iterator[list[bytes]]:
    from ..format import RecordReader

    for place, (url, name) in enumerate(zip(catalog.urls, catalog.names, strict=True)):
        with RecordReader(catalog.storage.open(url), name) as reader:
            while records := reader.read():
                yield list(records)
        if catalog.indexes and reader.number != (expected := catalog.indexes[place].records):
            raise CountError.of(reader.number, expected, name)


class _Output:
    """The files to write. None may exist, so no input is overwritten, whatever its URL."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        from ..index.points import side_file_name
        from ..writers.names import ShardNames
        from ..writers.shard_file import choose_compression

        if (pattern := local_path(arguments.output)) is None:
            raise ValueError("-o takes local files. Write them here, then copy them to the store.")
        names = ShardNames(pattern)
        self.paths = [names[number] for number in range(arguments.shards)]
        wanted = None if arguments.compression == "none" else arguments.compression
        self._compression = choose_compression(pattern, wanted)
        if self._compression and arguments.compression == "none":
            raise ValueError(f"-o {pattern} promises {self._compression}; drop --compression none.")
        folder, start = os.path.split(names.start)
        self.folder = folder or "."
        stem = start.rstrip("-_. ") or "manifest"
        manifest = arguments.manifest or os.path.join(folder, f"{stem}.json")
        wanted_free = [*self.paths, *names.existing(), local_path(manifest) or ""]
        wanted_free += [side_file_name(wanted_free[-1])] if self._compression else []
        if taken := next(filter(os.path.lexists, wanted_free), None):
            raise FileExistsError(
                f"{taken} exists, and reshard replaces nothing and writes beside no older shards. "
                "Delete it, or choose another name with -o or --manifest."
            )
        os.makedirs(self.folder, exist_ok=True)
        self.manifest = output_path(manifest, (".json",), [], option="--manifest")

    def stage(self, payloads: Iterator[bytes], total: int, staging: Staging) -> None:
        """Writes all shards, with counts that differ by at most one, and then their manifest."""
        from ..index.files import manifest_text
        from ..index.points import SideFile

        each, larger = divmod(total, len(self.paths))
        side_file = SideFile(staging, self.manifest)
        with _progress("Writing", total) as bar:
            indexes = [
                self._write(
                    staging, side_file, path, itertools.islice(payloads, each + (n < larger)), bar
                )
                for n, path in enumerate(self.paths)
            ]
        for _ in payloads:  # there are none, unless reading to the end shows a count to be wrong
            pass
        side_file.finish()
        staging.add(self.manifest, manifest_text(self.manifest, self.paths, indexes).encode())

    def _write(
        self, staging: Staging, side_file: SideFile, path: str, payloads: Iterable[bytes], bar: Any
    ) -> ShardIndex:
        import numpy as np

        from ..index import ShardIndex, scan_shard
        from ..index.points import spacing_for
        from ..index.versions import version_of
        from ..writers.shard_file import ShardFile

        shard, offsets = ShardFile(staging, path, self._compression), array.array("q")
        for payload in payloads:
            offsets.append(shard.size)
            shard.write(payload)
            bar.update()
        shard.finish()
        compression, points = self._compression or "none", None
        if self._compression:
            spacing = spacing_for(os.path.getsize(shard.draft_path), len(self.paths))
            points = scan_shard(Storage(), shard.draft_path, spacing=spacing).points
            assert points and isinstance(points.file, bytes)
            points = side_file.add(points, points.file)
        index = ShardIndex.of(
            np.frombuffer(offsets, np.int64), shard.size, compression, len(self.paths), points
        )
        return index._replace(version=version_of(Storage(), shard.draft_path))


def _hidden_folder(parent: str) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=".reshard-", dir=parent)


def _progress(title: str, total: int | None) -> Any:
    from tqdm import tqdm

    return tqdm(
        desc=title, total=total, unit=" records", unit_scale=True, leave=False, disable=None
    )
