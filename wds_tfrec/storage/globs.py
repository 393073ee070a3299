"""One walk for the globs of disks and stores, which finds each file once or raises.

Python's glob and fsspec's pass over a folder that they can't list, and so would lose shards.
"""

from __future__ import annotations

import errno
import fnmatch
import heapq
import os
import re
import stat
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol
from urllib.parse import quote

from ..errors import printable
from .urls import is_http, shown, split_query

_WILDCARD = re.compile(r"[*?[]")
_MOST_PREFIXES = 16  # that are listed one by one in a folder


class Child(NamedTuple):
    """A name in a folder. In a bucket, an object and a folder may share one."""

    name: str
    is_folder: bool
    is_link: bool = False


class Tree(Protocol):
    def children(self, folder: str, parts: Sequence[str]) -> Iterable[Child]:
        """At least those that one of these parts of a glob matches."""

    def join(self, folder: str, child: Child) -> str: ...

    def identity(self, folder: str) -> Hashable:
        """The same for all names of one folder."""


class Match(NamedTuple):
    url: str
    folder: str
    name: str


def walk(tree: Tree, root: str, parts: Sequence[str]) -> Iterator[Match]:
    """A folder with several names is taken under the one that crosses the fewest links."""
    seen: set[tuple[Hashable, int]] = set()
    due = [(0, root, _reachable(parts, {0}))]  # links crossed, folder, places in `parts`
    is_spelled_out = True
    while due:
        links, folder, places = heapq.heappop(due)
        try:
            identity = tree.identity(folder)
            places = [place for place in places if (identity, place) not in seen]
            children = list(tree.children(folder, [parts[p] for p in places])) if places else []
        except FileNotFoundError:
            if folder == root:  # no match, which the caller reports
                return
            raise FileNotFoundError(
                f"{shown(folder)} is in its folder's listing but can't be listed itself, so shards "
                "could be missing. Mend it, or narrow the pattern."
            ) from None
        seen.update((identity, place) for place in places)
        # As long as the glob spells out names that exist, they are meant literally.
        literal = len(places) == 1 and is_spelled_out and _named(children, parts, places[0])
        is_spelled_out = bool(literal)
        for child in literal or children:
            fitting = [place for place in places if literal or fits(child.name, parts[place])]
            if not child.is_folder:
                if len(parts) - 1 in fitting:
                    yield Match(tree.join(folder, child), folder, child.name)
                continue
            onward = _reachable(parts, {place + (parts[place] != "**") for place in fitting})
            if onward:
                heapq.heappush(due, (links + child.is_link, tree.join(folder, child), onward))


def fits(name: str, part: str) -> bool:
    is_hidden = name.startswith(".") and not part.startswith(".")
    return not is_hidden and fnmatch.fnmatchcase(name, part)


def split_parts(pattern: str) -> list[str]:
    *folders, name = pattern.split("/")
    folders = [folder for folder in folders if folder not in ("", ".")]
    return [*folders, *(["**", "*"] if name == "**" else [name])]


def local_matches(folder: str, pattern: str) -> list[str]:
    """The paths under `folder`, which is taken literally."""
    return [match.url for match in walk(Disk(), folder, split_parts(pattern))]


def _named(children: list[Child], parts: Sequence[str], place: int) -> list[Child]:
    is_folder = place < len(parts) - 1
    return [c for c in children if c.name == parts[place] and c.is_folder == is_folder]


def _reachable(parts: Sequence[str], places: set[int]) -> list[int]:
    """Adds the place after each `**`, which may stand for no folder at all."""
    for place, part in enumerate(parts):
        if part == "**" and place in places:
            places.add(place + 1)
    return sorted(places - {len(parts)})


class Disk:
    def children(self, folder: str, parts: Sequence[str]) -> Iterator[Child]:
        try:
            if any(map(_WILDCARD.search, parts)):
                with os.scandir(folder or ".") as entries:
                    for entry in entries:
                        if any(fits(entry.name, part) for part in parts):
                            yield from _local_child(folder, entry)
                if ".." in parts:  # which is in no listing
                    yield Child("..", is_folder=True)
            else:  # needs no right to list the folder
                for name in set(parts):
                    yield from _looked_up(folder, name)
        except PermissionError:
            raise PermissionError(
                f"{printable(folder or '.')} may not be listed, so shards could be missing. Get "
                "access to it, or narrow the pattern."
            ) from None

    def join(self, folder: str, child: Child) -> str:
        return os.path.join(folder, child.name)

    def identity(self, folder: str) -> Hashable:
        os.stat(folder or ".")  # a link may lead nowhere
        return os.path.realpath(folder)  # not the inode, which mounted buckets make up


def _local_child(folder: str, entry: os.DirEntry[str]) -> list[Child]:
    if entry.is_symlink():
        return _looked_up(folder, entry.name)
    return [Child(entry.name, entry.is_dir())]


def _looked_up(folder: str, name: str) -> list[Child]:
    path = os.path.join(folder, name)
    is_link = os.path.islink(path)
    try:
        return [Child(name, stat.S_ISDIR(os.stat(path).st_mode), is_link)]
    except OSError as error:
        if is_link:  # It could stand for a shard or for a folder. Using it as either will fail.
            return [Child(name, False, True), Child(name, True, True)]
        if error.errno not in (errno.ENOENT, errno.ENAMETOOLONG):
            raise
        return []


Listing = Callable[[str, str], tuple[str, list[Child]]]
"""From a folder and a prefix, to the prefix that the store applied and the children with it."""


class Store:
    """Asks only for names that start as the glob does, and keeps the answers."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._known: dict[str, dict[str, list[Child]]] = {}

    def children(self, folder: str, parts: Sequence[str]) -> list[Child]:
        prefix = _shared_start([_WILDCARD.split(part)[0] for part in parts])
        known = self._known.setdefault(folder, {})
        for start, children in known.items():
            if prefix.startswith(start):
                return children
        if len(known) >= _MOST_PREFIXES:  # braces have made many globs, and more may follow
            prefix = _shared_start([prefix, *known])
        prefix, children = self._listing(folder, prefix)
        known[prefix] = children
        return children

    def join(self, folder: str, child: Child) -> str:
        """A folder's URL ends in a slash, since in a bucket its name may be empty."""
        address, query = split_query(folder)
        name = quote(child.name) if is_http(folder) else child.name
        return f"{address}{name}{'/' * child.is_folder}{query}"

    def identity(self, folder: str) -> Hashable:
        return folder


def _shared_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071, since these are no paths
