"""Patterns to shard lists."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from braceexpand import braceexpand

from .commands import Command
from .globs import Disk, Store, Tree, split_parts, walk
from .numbered_sets import check_sets
from .urls import is_http, is_plain_remote, local_path, path_as_url, scheme, shown, split_query

MAX_SHARDS = 5_000_000
MAX_BRACE_DEPTH = 32

Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SEPARATOR = re.compile(r"::(?![0-9A-Fa-f:.]*\])")  # not inside an IPv6 address
_BRACE_TOKEN = re.compile(
    r"\{(?:(-?\d+)\.\.(-?\d+)|([A-Za-z])\.\.([A-Za-z]))(?:\.\.-?(\d+))?\}|[{},]"
)
_SHARDED_NAME = re.compile(r"(.+)@(\d+)(\.[A-Za-z][^/]*)?")
_REMOTE_FOLDER = re.compile(r".*/|(gc?s|s3a?|https?)://[^/]*")
_REMOTE_GLOB = re.compile(r"([^/]+//[^/]*/(?:[^*?[]*/)?)([^/]*[*?[].*)")  # folder, wild rest


def expand(urls: Urls, store: Store) -> list[str]:
    shards: list[str] = []
    single = isinstance(urls, (str, bytes)) or not isinstance(urls, Iterable)
    for item in [urls] if single else urls:  # type: ignore[union-attr]
        pattern = _as_text(item)
        if is_plain_remote(pattern) or _is_local_file(pattern):
            shards.append(pattern)
            continue
        parts = _SEPARATOR.split(pattern)
        counts = (_count_names(part, pattern) for part in parts if _has_braces(part))
        _check_count(len(shards) + sum(counts), pattern)
        command = None
        for part in parts:
            with _hidden_after(command):
                # Backslashes are left alone, for the shell of a pipe: command.
                for name in braceexpand(part, escape=False) if _has_braces(part) else [part]:
                    shards += _expand_name(name, part, len(shards), store)
            command = part if part.startswith("pipe:") else command
    if not shards:
        raise FileNotFoundError("The list of shards is empty. If a glob made it, check its folder.")
    return shards


@contextlib.contextmanager
def _hidden_after(command: str | None) -> Iterator[None]:
    """What follows a command's "::" may have been meant as a part of its arguments."""
    try:
        yield
    except (OSError, ValueError):
        if command is None:
            raise
        raise FileNotFoundError(
            f"What follows '::' after {shown(command)} names no shards. '::' separates patterns, "
            "so write it as :'': inside a command."
        ) from None


def _as_text(item: object) -> str:
    if isinstance(item, os.PathLike):
        path = os.fsdecode(item)
        return path_as_url(path) if scheme(path) else path
    if not isinstance(item, str):
        raise TypeError(
            f"Shards are given as a str, a Path or a list of those, not as {type(item).__name__}."
        )
    return item


def _is_local_file(url: str) -> bool:
    path = local_path(url)
    try:
        return path is not None and not stat.S_ISDIR(os.stat(path).st_mode)
    except PermissionError:
        raise
    except OSError:
        return False


def _check_count(count: int, pattern: str) -> None:
    if count > MAX_SHARDS:
        raise ValueError(
            f"{shown(pattern)} names more than {MAX_SHARDS:,} shards, which is the limit. "
            "Check its numbers."
        )


def _count_names(part: str, pattern: str) -> int:
    """How many names the braces make. braceexpand builds every range before its first name."""
    unbalanced = ValueError(f"The braces in {shown(pattern)} are not balanced.")
    outer: list[tuple[int, int]] = []
    earlier, current = 0, 1  # names from the finished alternatives of a group, and from this one
    for token in _BRACE_TOKEN.finditer(part):
        if token[0] == "{":
            outer.append((earlier, current))
            earlier, current = 0, 1
            if len(outer) > MAX_BRACE_DEPTH:
                raise ValueError(f"{shown(pattern)} nests braces more than {MAX_BRACE_DEPTH} deep.")
        elif token[0] == "," and outer:
            earlier, current = earlier + current, 1
        elif token[0] == "}":
            if not outer:
                raise unbalanced
            group = earlier + current
            earlier, current = outer.pop()
            current *= group
        elif len(token[0]) > 1:
            span = int(token[2]) - int(token[1]) if token[1] else ord(token[4]) - ord(token[3])
            current *= abs(span) // (int(token[5] or 1) or 1) + 1
        _check_count(current, pattern)
    if outer:
        raise unbalanced
    return current


def _has_braces(pattern: str) -> bool:
    return "{" in pattern and not _is_local_file(pattern)


def _expand_name(name: str, pattern: str, found: int, store: Store) -> list[str]:
    if name.startswith("pipe:"):
        return [Command.numbered(name, found)]
    if _is_local_file(name):
        return [name]
    path = local_path(name)
    address, query = split_query(name) if path is None else (name, "")
    if _REMOTE_FOLDER.fullmatch(address) if path is None else os.path.isdir(path):
        wildcard = address.rstrip("/") + "/*.tfrecord*"
        raise IsADirectoryError(
            f"{shown(name)} is a folder. Name the shards in it, as in '{shown(wildcard)}'; or, "
            "if TFDS prepared it, use from_tfds."
        )
    if (sharded := _SHARDED_NAME.fullmatch(address)) and (count := int(sharded[2])):
        _check_count(found + count, pattern)
        names = (f"{sharded[1]}-{i:05}-of-{count:05}{sharded[3] or ''}" for i in range(count))
        return [url for n in names for url in _expand_name(n + query, pattern, found, store)]
    tree: Tree
    if path is not None:
        tree, (root, rest) = Disk(), _split_at_folder(path)
    elif wild := _REMOTE_GLOB.fullmatch(address):
        if query.startswith("?versionId="):
            raise ValueError(
                f"{shown(name)}: a versionId is one object's, so a glob can't have one."
            )
        tree, root, rest = store, wild[1] + query, unquote(wild[2]) if is_http(name) else wild[2]
    else:
        return [name]
    parts = split_parts(rest)
    matches = sorted(walk(tree, root, parts))
    if not matches:
        origin = "" if name == pattern else f" (from the pattern {shown(pattern)})"
        raise FileNotFoundError(f"No file matches '{shown(name)}'{origin}.")
    check_sets(tree, matches, name, parts[-1])
    return sorted(match.url if path is None else path_as_url(match.url) for match in matches)


def _split_at_folder(path: str) -> tuple[str, str]:
    """A folder that exists is meant literally, even if it is called "run[1]"."""
    folder = os.path.dirname(path)
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder, path[len(folder) :].lstrip("/")
