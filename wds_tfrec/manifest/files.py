"""Counts that are stored in files: our manifests, and the `.idx` files of DALI and `tfrecord`."""

from __future__ import annotations

import json
import os
import posixpath
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from ..errors import printable
from ..storage import MAX_JSON_BYTES, Storage, local_path, parent, redact, resolve
from ..storage.urls import is_http, shown, split_query
from .counting import Extent, replace_file
from .queries import Query, plain_query, with_query

FORMAT, VERSION = "wds_tfrec manifest", 1
MAX_IDX_BYTES = 1 << 30


def write_manifest(
    path: str | os.PathLike[str],
    urls: Sequence[str],
    extents: Sequence[Extent],
    *,
    queries: Sequence[Query] = (),
) -> None:
    queries = queries or [Query(plain_query(url)) for url in urls]
    paths = [local_path(url) for url in urls]
    places = [os.path.abspath(p) if p else redact(u) for p, u in zip(paths, urls, strict=True)]
    shared = os.path.commonprefix(places)  # noqa: RUF071, since commonpath mangles URLs
    folder = "" if shared.startswith("pipe:") else shared[: shared.rfind("/") + 1]
    if folder.endswith("//"):  # only the scheme is shared
        folder = ""
    head = {"format": FORMAT, "version": VERSION, "folder": folder}
    if all(paths):
        head["relative_folder"] = os.path.relpath(folder, os.path.dirname(os.path.abspath(path)))
    shards = [
        json.dumps(_entry(_unescaped(place[len(folder) :], folder), extent, query))
        for place, extent, query in zip(places, extents, queries, strict=True)
    ]
    # One line a shard, so that people can read it and diff it.
    text = json.dumps(head)[:-1] + ', "shards": [\n' + ",\n".join(shards) + "\n]}\n"
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(
            f"The manifest would have {len(text):,} bytes, and none over {MAX_JSON_BYTES:,} is "
            "read. Write several, each for some of the shards, and pass them all as urls."
        )
    replace_file(Path(path), text)


def _entry(name: str, extent: Extent, query: Query) -> dict[str, Any]:
    entry = {"name": name, **extent._asdict(), "offsets": list(extent.offsets)}
    if query.kept or query.needs_more:
        entry.update(query=query.kept, needs_more_query=query.needs_more)
    return entry


class Manifest(NamedTuple):
    url: str
    folders: list[str]  # where the shards may be, as seen from the manifest
    names: list[str]
    extents: list[Extent]
    origin: str  # the folder in which the shards were counted
    queries: dict[int, Query]  # by the shard's place; they hold only in that folder

    @classmethod
    def read(cls, storage: Storage, url: str) -> Manifest:
        content, name = storage.read_json(url, _compacted), shown(url)
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ValueError(
                f"{name} is not a manifest. `wds-tfrec index` writes one; for a TFDS folder, "
                "use from_tfds."
            )
        if content.get("version") != VERSION:
            raise ValueError(
                f"{name} has format version {content.get('version')!r}, and this release reads "
                f"version {VERSION}. Upgrade wds_tfrec, or run `wds-tfrec index` again."
            )
        shards = content.get("shards")
        if not isinstance(shards, list) or not shards:
            raise ValueError(f"{name} lists no shards.")
        for place, shard in enumerate(shards):
            if not isinstance(shard, _Entry):
                raise ValueError(
                    f"{name}, shard {place}: needs a 'name', and whole numbers for 'records', "
                    "'stride' and 'offsets'."
                )
        names, extents = [shard.name for shard in shards], [shard.extent for shard in shards]
        queries = {place: shard.query for place, shard in enumerate(shards) if shard.query}
        places = [content.get("relative_folder"), content.get("folder"), "."]
        folders = [folder for folder in places if folder and isinstance(folder, str)]
        return cls(url, folders, names, extents, str(content.get("folder") or "."), queries)

    def locate(self, storage: Storage) -> list[str]:
        """The shards' URLs, whether they moved with the manifest, stayed, or now lie beside it."""
        if any(name.startswith("pipe:") for name in self.names):
            raise ValueError(
                f"{shown(self.url)} names commands, and a manifest never runs one. "
                "Pass the pipe: URLs as urls, and the manifest as index=."
            )
        home = parent(self.url)
        folders = list(dict.fromkeys(resolve(home, folder) for folder in self.folders))
        for folder in folders:
            ends = (self._shard_url(folder, place) for place in (0, len(self.names) - 1))
            if any(url and storage.exists(url) for url in ends):
                urls = [self._shard_url(folder, place) for place in range(len(self.names))]
                if all(urls):
                    return urls
        if any(query.needs_more for query in self.queries.values()):
            raise ValueError(
                f"{shown(self.url)} lists shards whose URLs need a signature or another query "
                "field that a manifest never holds. Pass those as urls, and the manifest as index=."
            )
        tried = printable(", ".join(map(redact, folders)))
        raise FileNotFoundError(
            f"{shown(self.url)} lists {self.names[0]!r}, which is in none of: {tried}. "
            "If the shards are elsewhere, pass them as urls, and the manifest as index=."
        )

    def extents_for(self, urls: Sequence[str]) -> list[Extent]:
        """Matches by file name, or by position where names repeat or are commands."""
        own = [file_name(name) for name in self.names]
        wanted = [file_name(url) for url in urls]
        by_name = dict(zip(own, self.extents, strict=True))
        if len(by_name) == len(own) and all(name in by_name for name in wanted):
            return [by_name[name] for name in wanted]
        has_commands = any(url.startswith("pipe:") for url in (urls[0], self.names[0]))
        if own == wanted or (has_commands and len(own) == len(wanted)):
            return self.extents
        stranger = next((name for name in wanted if name not in by_name), wanted[0])
        raise ValueError(
            f"{shown(self.url)} has no single entry for {stranger!r} among its "
            f"{len(own)} shards. Write it anew with `wds-tfrec index`."
        )

    def _shard_url(self, folder: str, place: int) -> str:
        """Empty if the URL would lack a part of its query, and so might name other bytes."""
        name = self.names[place]
        url, query = resolve(folder, name), self.queries.get(place)
        if not query or local_path(url) or redact(url) != redact(resolve(self.origin, name)):
            return url
        # A token in the manifest's own URL is passed on to the shards beside it.
        if query.needs_more and not split_query(url)[1]:
            return ""
        return with_query(url, query.kept)


def file_name(url: str) -> str:
    return _unescaped(posixpath.basename(redact(url)), url)


def _unescaped(name: str, folder: str) -> str:
    """Names are kept as they are on a disk, and `resolve` escapes them for a web server."""
    return unquote(name) if "%" in name and is_http(folder) else name


class _Entry(NamedTuple):
    name: str
    extent: Extent
    query: Query | None


def _compacted(shard: dict[str, Any]) -> _Entry | dict[str, Any]:
    """A shard's entry, as soon as it is parsed: millions of offsets would be large as a list.

    Any other object stays as it is, and so does a faulty entry.
    """
    name, records = shard.get("name"), shard.get("records")
    stride, offsets = shard.get("stride", 1), shard.get("offsets", [])
    if shard.get("format") == FORMAT or not (isinstance(name, str) and isinstance(offsets, list)):
        return shard
    numbers: list[Any] = [records, stride, *offsets]
    if set(map(type, numbers)) != {int} or min(numbers) < 0 or max(numbers) >> 56 or not stride:
        return shard
    extent = Extent(numbers[0], shard.get("compression"), stride, array("q", offsets))
    if "query" not in shard:
        return _Entry(name, extent, None)
    return _Entry(name, extent, Query(str(shard["query"]), bool(shard.get("needs_more_query"))))


def read_idx(storage: Storage, url: str) -> tuple[np.ndarray, int]:
    """The offsets of all records and the end of the last, from lines of "offset length"."""
    text = storage.read_bytes(url, limit=MAX_IDX_BYTES).decode("utf-8-sig", "replace")
    offsets, end = [], 0
    for number, line in enumerate(text.splitlines(), 1):
        if not (fields := line.split()):
            continue
        is_pair = len(fields) == 2 and all(f.isdecimal() and len(f) < 17 for f in fields)
        if not is_pair or int(fields[0]) != end or int(fields[1]) < 16:
            raise ValueError(
                f"{shown(url)}, line {number}: expected the offset {end} and a "
                f"record's length, found {line[:60]!r}."
            )
        offsets.append(end)
        end += int(fields[1])
    return np.array(offsets, np.int64), end
