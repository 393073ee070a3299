"""Manifests: files that list shards, with their counts and some offsets."""

from __future__ import annotations

import hashlib
import json
import os
import posixpath
import sys
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..errors import printable
from ..storage import MAX_JSON_BYTES, Storage, local_path, parent, redact, resolve
from ..storage.access import Access
from ..storage.staging import Staging, replace_file
from ..storage.urls import identity, is_http, shown, split_query
from .compressed import CompressedShard
from .points import Points, SideFile, side_file_name
from .queries import Query, plain_query, with_query
from .shard import ShardIndex

FORMAT = "wds_tfrec manifest"
# A reader of the first would take the offsets of a compressed shard for those of stored bytes.
_VERSION, _VERSION_WITH_POINTS = 1, 2


def write_manifest(
    path: str | os.PathLike[str],
    urls: Sequence[str],
    indexes: Sequence[ShardIndex],
    *,
    queries: Sequence[Query] = (),
) -> None:
    """And its side file, if the shards have restart points."""
    indexes = list(indexes)
    with Staging(Access.of_sources(urls)) as staging:
        side_file = SideFile(staging, os.fspath(path))
        for shard, known in enumerate(indexes):
            if known.points:
                section = CompressedShard(Storage(), urls[shard], known).section()
                points = side_file.add(known.points, section)
                indexes[shard] = known._replace(points=points)
        side_file.finish()
        text = manifest_text(path, urls, indexes, queries=queries)
        if any(known.points and known.points.size for known in indexes):
            staging.publish(replacing=[side_file.path])
    replace_file(path, text)


def manifest_text(
    path: str | os.PathLike[str],
    urls: Sequence[str],
    indexes: Sequence[ShardIndex],
    *,
    queries: Sequence[Query] = (),
) -> str:
    """For a manifest that will lie at `path`."""
    home = os.path.dirname(os.path.abspath(path))
    queries = queries or [Query(plain_query(url)) for url in urls]
    paths = [local_path(url) for url in urls]
    places = [os.path.abspath(p) if p else redact(u) for p, u in zip(paths, urls, strict=True)]
    shared = os.path.commonprefix(places)  # noqa: RUF071, since commonpath mangles URLs
    folder = "" if shared.startswith("pipe:") else shared[: shared.rfind("/") + 1]
    if folder.endswith("//"):  # only the scheme is shared
        folder = ""
    version = _VERSION_WITH_POINTS if any(known.points for known in indexes) else _VERSION
    head = {"format": FORMAT, "version": version, "folder": folder}
    if all(paths):
        head["relative_folder"] = os.path.relpath(folder, home)
    names = [_unescaped(place[len(folder) :], folder) for place in places]
    is_shadowed = any(os.path.exists(os.path.join(home, name)) for name in (names[0], names[-1]))
    if is_shadowed and folder and head.get("relative_folder") != ".":
        head["not_beside_in"] = os.path.realpath(home)
    shards = [json.dumps(_entry(*each)) for each in zip(names, indexes, queries, strict=True)]
    # One line a shard, so that people can read it and diff it.
    text = json.dumps(head)[:-1] + ', "shards": [\n' + ",\n".join(shards) + "\n]}\n"
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(
            f"The manifest would have {len(text):,} bytes, and none over {MAX_JSON_BYTES:,} is "
            "read. Write several, each for some of the shards, and pass them all as urls."
        )
    return text


def _entry(name: str, known: ShardIndex, query: Query) -> dict[str, Any]:
    entry = {"name": name, **known._asdict(), "offsets": list(known.offsets)}
    entry["points"] = known.points and known.points.to_json()
    entry = {field: value for field, value in entry.items() if value is not None}
    if query.kept or query.needs_more:
        entry.update(query=query.kept, needs_more_query=query.needs_more)
    return entry


class Manifest(NamedTuple):
    url: str
    folders: list[str]  # where to look for the shards, in turn, as seen from the manifest
    names: list[str]
    indexes: list[ShardIndex]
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
        if content.get("version") not in (_VERSION, _VERSION_WITH_POINTS):
            raise ValueError(
                f"{name} has format version {content.get('version')!r}, and this release reads "
                "versions 1 and 2. Upgrade wds_tfrec, or run `wds-tfrec index` again."
            )
        shards = content.get("shards")
        if not isinstance(shards, list) or not shards:
            raise ValueError(f"{name} lists no shards.")
        for place, shard in enumerate(shards):
            if not isinstance(shard, _Entry):
                raise ValueError(
                    f"{name}, shard {place}: needs a 'name', and whole numbers for 'records', "
                    "'stride', 'offsets' and any 'points'."
                )
            if fault := shard.known.fault:
                raise ValueError(
                    f"{name} is damaged at {printable(redact(shard.name))}: {fault}. Write it anew "
                    "with `wds-tfrec index`."
                )
        side_file = storage.follow(parent(url), side_file_name(file_name(url)))
        names, indexes = [s.name for s in shards], [_served_by(side_file, s.known) for s in shards]
        queries = {place: shard.query for place, shard in enumerate(shards) if shard.query}
        origin = str(content.get("folder") or ".")
        return cls(url, _folders(url, content), names, indexes, origin, queries)

    def locate(self, storage: Storage) -> list[str]:
        """The shards' URLs, whether they lie beside the manifest, moved with it, or stayed."""
        if any(name.startswith("pipe:") for name in self.names):
            raise ValueError(
                f"{shown(self.url)} names commands, and a manifest never runs one. "
                "Pass the pipe: URLs as urls, and the manifest as index=."
            )
        if local_path(self.url) is not None:
            # Where the shards share no folder, each name has its own.
            storage.trust(*self.names if self.origin == "." else [self.origin])
        home = parent(self.url)
        folders = list(dict.fromkeys(storage.follow(home, folder) for folder in self.folders))
        refusals = []
        for folder in folders:
            try:
                if urls := self._urls_in(storage, folder):
                    return urls
            except PermissionError as error:  # what a store that can't be listed says of a gap
                refusals.append(error)
        if refusals and not any(query.needs_more for query in self.queries.values()):
            raise refusals[-1]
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

    def indexes_for(self, urls: Sequence[str]) -> list[ShardIndex]:
        """Matches by file name, or by position where names repeat or are commands."""
        own = [file_identity(name) for name in self.names]
        wanted = [file_identity(url) for url in urls]
        by_name = dict(zip(own, self.indexes, strict=True))
        if len(by_name) == len(own) and all(name in by_name for name in wanted):
            return [by_name[name] for name in wanted]
        has_commands = any(url.startswith("pipe:") for url in (*urls, *self.names))
        if own == wanted or (has_commands and len(own) == len(wanted)):
            return self.indexes
        stranger = file_name(next((u for u in urls if file_identity(u) not in by_name), urls[0]))
        raise ValueError(
            f"{shown(self.url)} has no single entry for {stranger!r} among its "
            f"{len(own)} shards. Write it anew with `wds-tfrec index`."
        )

    def _urls_in(self, storage: Storage, folder: str) -> list[str]:
        """None at all, unless the first shard or the last is there."""
        ends = (self._shard_url(storage, folder, place) for place in (0, len(self.names) - 1))
        if not any(url and storage.exists(url) for url in ends):
            return []
        urls = [self._shard_url(storage, folder, place) for place in range(len(self.names))]
        if self.queries:  # which may be all that tells the shards apart
            shards = {(name, self.queries.get(place)) for place, name in enumerate(self.names)}
            if not all(urls) or len(set(urls)) < len(shards):
                return []
        return urls

    def _shard_url(self, storage: Storage, folder: str, place: int) -> str:
        """Empty if the URL would lack a part of its query, and so might name other bytes."""
        name = self.names[place]
        url, query = storage.follow(folder, name), self.queries.get(place)
        if not query or local_path(url) or redact(url) != redact(resolve(self.origin, name)):
            return url
        # A token in the manifest's own URL is passed on to the shards beside it.
        if query.needs_more and not split_query(url)[1]:
            return ""
        return with_query(url, query.kept)


def _served_by(side_file: str, known: ShardIndex) -> ShardIndex:
    return known._replace(points=known.points._replace(file=side_file)) if known.points else known


def _folders(url: str, content: dict[str, Any]) -> list[str]:
    """A copy of a manifest reads the copies of the shards that lie beside it, or below."""
    relative, absolute = (
        folder if isinstance(folder := content.get(field), str) else ""
        for field in ("relative_folder", "folder")
    )
    path = local_path(url)
    home = path and os.path.realpath(os.path.dirname(path))
    if home and home == content.get("not_beside_in"):
        # These files were here when the manifest was written, and were not the ones counted.
        order = [relative, absolute, "."]
    elif relative.partition("/")[0] == "..":
        order = [".", relative, absolute]
    else:
        order = [relative, ".", absolute]
    return list(filter(None, order))


def file_name(url: str) -> str:
    return _unescaped(posixpath.basename(redact(url)), url)


def file_identity(url: str) -> str:
    """As `file_name`, but it tells commands apart, and so is never shown or stored."""
    return _unescaped(posixpath.basename(identity(url)), url)


def name_facts(url: str) -> dict[str, str | None]:
    """What a file may store, to know a shard again."""
    if not url.startswith("pipe:"):
        return {"name": file_name(url)}
    digest = hashlib.sha256(os.fsencode(file_identity(url))).hexdigest()
    return {"name": None, "command": digest[:8]}


def _unescaped(name: str, folder: str) -> str:
    """Names are kept as they are on a disk, and `resolve` escapes them for a web server."""
    return unquote(name) if "%" in name and is_http(folder) else name


class _Entry(NamedTuple):
    name: str
    known: ShardIndex
    query: Query | None


def _compacted(shard: dict[str, Any]) -> _Entry | dict[str, Any]:
    """A shard's entry, as soon as it is parsed: millions of offsets would be large as a list.

    Any other object stays as it is, and so does a faulty entry.
    """
    get: Any = shard.get
    name, records, stride, end = get("name"), get("records"), get("stride", 1), get("end", 0)
    compression, version, offsets = get("compression"), get("version"), get("offsets", [])
    kinds = type(name), type(records), type(stride), type(end), type(offsets)
    if kinds != (str, int, int, int, list) or get("format") == FORMAT:
        return shard
    points = Points.from_json(shard["points"]) if "points" in shard else None
    try:
        offsets = array("q", offsets)
        is_too_large = (records | stride | end | (offsets[-1] if offsets else 0)) >> 56
        compression = compression and sys.intern(compression)
    except (TypeError, OverflowError):
        return shard
    if is_too_large or not stride or ("points" in shard and not points):  # so is a negative one
        return shard
    version = version if isinstance(version, str) else None
    known = ShardIndex(records, compression, stride, offsets, get("end"), version, points)
    query = Query(str(shard["query"]), bool(get("needs_more_query"))) if "query" in shard else None
    return _Entry(name, known, query)
