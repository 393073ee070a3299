"""The shards that a command is given, and those that their TFDS folder should have."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from typing import NamedTuple

from ..errors import DataError
from ..index import Catalog, ShardIndex
from ..storage import Storage, parent, redact, resolve
from ..storage.globs import Disk, Match
from ..storage.numbered_sets import numbered_sets
from ..tfds.info import INFO, describe_gap, missing_shards, read_info, shard_url

_TFDS_SHARD = re.compile(r"-(\w+)\.tfrecord-\d+-of-\d+$")
_VERSION_FOLDER = re.compile(r".*://.*/\d+\.\d+\.\d+")


class Shards(NamedTuple):
    catalog: Catalog
    missing: list[DataError]  # one for each shard that a TFDS folder lists and lacks
    counted_by: str = "the manifest"


def locate(storage: Storage, urls: list[str]) -> Shards:
    """Also takes a TFDS folder, or the one above it for its last version."""
    # Nothing but its name tells a remote folder from an object.
    if len(urls) == 1 and _VERSION_FOLDER.fullmatch(redact(urls[0])):
        with contextlib.suppress(OSError):
            if storage.exists(resolve(urls[0], INFO)):
                return _of_folder(storage, urls[0])
    try:
        catalog = Catalog.build(storage, urls)
    except IsADirectoryError:
        if len(urls) == 1 and (folder := _find_folder(storage, urls[0])):
            return _of_folder(storage, folder)
        raise
    warn_of_gap(urls)
    return Shards(catalog, [])


def warn_of_gap(urls: list[str]) -> None:
    """A glob that the shell has expanded looks like a list, which may be a chosen part."""
    files = [Match(url, *os.path.split(url)) for url in urls if os.path.isfile(url)]
    for _, found in numbered_sets(files) if len(files) > 1 else ():
        folder = found.members[0].match.folder
        absent = found.absent(Disk())
        if missing := [name for name in absent if not os.path.exists(os.path.join(folder, name))]:
            warnings.warn(f"The list {found.describe_gap(missing)}", stacklevel=1)
            return


def tfds_splits(catalog: Catalog) -> list[str]:
    """The splits that the shards belong to, if they lie in a TFDS folder."""
    first = catalog.urls[0]
    with contextlib.suppress(OSError, ValueError):
        if _TFDS_SHARD.search(redact(first)) and catalog.storage.exists(
            resolve(parent(first), INFO)
        ):
            return sorted({found[1] for found in map(_TFDS_SHARD.search, catalog.names) if found})
    return []


def _find_folder(storage: Storage, url: str) -> str | None:
    with contextlib.suppress(OSError):
        if storage.exists(resolve(url, INFO)):
            return url
        folders = map(parent, storage.expand(f"{url.rstrip('/')}/*/{INFO}"))
        return max(folders, key=lambda name: (list(map(int, re.findall(r"\d+", name))), name))
    return None


def _of_folder(storage: Storage, folder: str) -> Shards:
    try:
        listed = _listed(storage, folder)
    except ValueError as error:
        warnings.warn(f"{error} The shards are found by name, with no counts.", stacklevel=1)
        return Shards(Catalog.build(storage, f"{folder.rstrip('/')}/*.tfrecord-*"), [])
    missing = missing_shards(storage, folder, listed)
    for url in missing:
        del listed[url]
    if not listed:
        raise FileNotFoundError(
            describe_gap(folder, missing) if missing else f"{redact(folder)} has no splits."
        )
    catalog = Catalog(storage, list(listed), [ShardIndex(count) for count in listed.values()])
    reason = f"{INFO} lists this shard, but it is missing"
    return Shards(catalog, [DataError(reason, redact(url)) for url in missing], INFO)


def _listed(storage: Storage, folder: str) -> dict[str, int]:
    """The record count of each shard, by its URL."""
    info = read_info(storage, folder)
    return {
        shard_url(folder, info, split, number): count
        for split, facts in sorted(info["splits"].items())
        for number, count in enumerate(facts["shard_lengths"])
    }
