"""Patterns to URLs, and URLs to byte streams and ranges.

A remote read goes down through these, each of which adds one thing:

  remote            takes a whole cached copy, if `freshness` allows
  remote_streams    keeps ranges requested ahead of a reader (for `open` only)
  cached_downloads  takes and adds pieces of a partial copy
  downloads         takes a place in the queue of `traffic`, retries, and checks size and version
  links             makes one request, or two for one of the `stragglers`
  clients, web      speak to each kind of store
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import io
import itertools
import json
import os
import re
import stat
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from . import patterns
from .cache import Cache, Entry
from .globs import Child, Store
from .pipes import PipeStream
from .resumed_streams import ResumedStream
from .streams import AHEAD_BYTES, Ends, FileStream, RangesUnsupportedError, Stream, open_copy
from .urls import is_http, is_remote, local_path, origin, parent, redact, resolve, shown
from .versions import Versions, hold_file

if TYPE_CHECKING:
    from .remote import Remote

__all__ = ["RangesUnsupportedError", "Storage", "local_path", "parent", "redact", "resolve"]

MAX_JSON_BYTES = 128 << 20
MAX_JSON_DEPTH = 100
MAX_REMOTES = 20_000  # URLs of which a process remembers how to reach them


class Storage:
    """How shards are reached. It can be pickled, forked and shared."""

    def __init__(
        self,
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: float | None = None,
        timeout: float = 15.0,
        retries: int = 8,
    ) -> None:
        if not timeout > 0 or retries < 0:
            raise ValueError(f"Need timeout > 0 and retries >= 0, not {timeout} and {retries}.")
        if cache_dir is None and cache_size is not None:
            raise ValueError("cache_size has no effect without cache_dir.")
        self._options = dict(storage_options or {})
        self._cache = None if cache_dir is None else Cache(cache_dir, cache_size)
        self._timeout, self._retries = timeout, retries
        self._versions: Versions | None = None
        self.identity = uuid.uuid4().int  # which its views and its copies in workers share
        self._remotes: dict[tuple[int, str], Remote] = {}  # by process and URL
        # Origins that the user gave, and those that files pointed to.
        self._named: set[str] = set()
        self._heard_of: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_remotes": {}}  # they hold clients and signatures

    def held_to(self, versions: Versions) -> Storage:
        """A view whose `open` and `fetch` raise StaleError for a shard that is not as noted.

        A shard is noted in `versions` when it is first seen. Commands and named pipes are not.
        """
        view = copy.copy(self)
        view._versions, view._remotes = versions, self._remotes
        return view

    def local_version(self, url: str) -> tuple[int, int]:
        """The `st_size` and `st_mtime_ns` to which a local file is held."""
        versions = {} if self._versions is None else self._versions
        if url not in versions:
            hold_file(versions, url, os.stat(local_path(url) or url))
        return versions[url]

    def check_file(self, url: str, file: io.FileIO) -> None:
        """For a local file that was read without `open`. Call it after the read."""
        if self._versions is not None:
            hold_file(self._versions, url, os.fstat(file.fileno()))

    def expand(self, urls: patterns.Urls) -> list[str]:
        """The shards that patterns name, in the order given; each glob is sorted."""
        shards = patterns.expand(urls, Store(self._listing))
        self.trust(*{"/".join(url.split("/", 3)[:3]) for url in shards})
        return shards

    def trust(self, *urls: str) -> None:
        """Notes that the user has named these origins, which may then get the user's headers."""
        self._named.update(origin(url) for url in urls if is_remote(url))
        if self._heard_of:
            self._remotes.clear()  # they know which options they may send

    def follow(self, folder: str, name: str) -> str:
        """The URL of a name in a file. Where it leads to another origin, no credentials go."""
        url = resolve(folder, name)
        if url == name and is_remote(url) and origin(url) != origin(folder):
            self._heard_of.add(origin(url))
            self._remotes.clear()
        return url

    def preload(self, url: str) -> None:
        """Imports a remote URL's client, so that forked workers don't each do so in every epoch."""
        if is_remote(url):
            with contextlib.suppress(OSError):  # reading will report it
                self._remote(url).link.client()

    def open(
        self, url: str, offset: int = 0, *, stop: int | None = None, ahead: int = AHEAD_BYTES
    ) -> Stream:
        """The bytes of `url`, which is taken literally, from `offset` on.

        A remote stream starts at once to keep `ahead` bytes requested or held beyond its position,
        and raises its errors when it is read. `stop` is the offset up to which the caller expects
        to read: nothing beyond it is requested unless the caller does read on. Any thread may close
        a stream, even during a read.
        """
        if (path := local_path(url)) is not None:

            def open_at(position: int, ahead: int) -> Stream:
                return FileStream(io.FileIO(path), position, url, self._versions)

            if self._versions is None:
                return open_at(offset, ahead)
            return ResumedStream(url, open_at, offset, ahead, is_held=True)
        if not url.startswith("pipe:"):
            return self._remote(url).open(offset, stop, ahead, self._versions)
        # A command can't be asked for its version, short of running it.
        entry = self._command_entry(url)
        return (entry and open_copy(entry, url, offset, None)) or PipeStream(url, offset, entry)

    def fetch(self, url: str, start: int, stop: int) -> Future[list[Any]]:
        """A range of a remote URL's content, as bytes and memoryviews. Only its end cuts it short.

        Errors are set on the future, and cancelling that abandons the request. After a
        RangesUnsupportedError, use `open`. Only a process's first call blocks, to make the client.
        """
        return self._remote(url).fetch(start, stop, self._versions)

    def serves_ranges(self, url: str) -> bool:
        """Whether a read can start inside the content without passing all that comes before."""
        if (path := local_path(url)) is not None:
            return stat.S_ISREG(os.stat(path).st_mode)
        return not url.startswith("pipe:") and self._remote(url).serves_ranges()

    def ends(self, url: str, count: int) -> Ends | None:
        """The size and `count` bytes of each end, or None where there are no ranges.

        It retries once at most, and adds nothing to the cache.
        """
        if is_remote(url):
            return self._remote(url).ends(count)
        if not self.serves_ranges(url):
            return None
        with FileStream(io.FileIO(local_path(url) or url), 0) as file:
            return file.ends(count)

    def forget(self, url: str) -> None:
        """Removes all that the cache holds of `url`."""
        if is_remote(url):
            for each in self._remote(url).entries:
                each.remove()
        elif url.startswith("pipe:") and (entry := self._command_entry(url)):
            entry.remove()

    def open_uncached(self, url: str) -> Stream:
        """For metadata, which may change under its name."""
        if (path := local_path(url)) is not None:
            return FileStream(io.FileIO(path), 0)
        if url.startswith("pipe:"):
            return PipeStream(url, 0, None)
        return self._remote(url).open_uncached()

    def read_bytes(self, url: str, *, limit: int) -> bytes:
        """A whole file, never from the cache, or ValueError as soon as it passes `limit` bytes."""
        content = io.BytesIO()
        with self.open_uncached(url) as stream:
            while chunk := stream.read(1 << 18):
                content.write(chunk)
                if content.tell() > limit:
                    raise ValueError(f"{shown(url)} is larger than the limit of {limit:,} bytes.")
        return content.getvalue()

    def read_json(
        self, url: str, object_hook: Callable[[dict[str, Any]], Any] | None = None
    ) -> Any:
        content = self.read_bytes(url, limit=MAX_JSON_BYTES)
        try:
            _check_nesting(content)
            text = content.decode("utf-8-sig")
            del content  # it may be large
            return json.loads(text, object_hook=object_hook)
        except ValueError as error:
            raise ValueError(f"{shown(url)} can't be read as JSON: {error}") from None

    def check_writable(self, url: str) -> None:
        """A bucket is tried, with an empty hidden object beside `url`."""
        if is_http(url) or url.startswith("pipe:"):
            raise FileNotFoundError(
                f"There is no {shown(url)}, and none can be written there. Write it to a local "
                "path, and copy that."
            )
        if is_remote(url):
            from .retries import as_os_error

            files, trial = self._writer(url), resolve(parent(url), f".{uuid.uuid4().hex}.trial")
            try:
                files.pipe_file(trial, b"")
            except Exception as error:
                raise as_os_error(error, url, "can't be written: ") from None
            with contextlib.suppress(Exception):  # writing may be allowed and removing not
                files.rm_file(trial)

    def write_bytes(self, url: str, content: bytes) -> None:
        """To a bucket, where an object appears whole or not at all."""
        self._writer(url).pipe_file(url, content)

    def exists(self, url: str) -> bool:
        """Whether a file or folder is there. A command is neither."""
        if (path := local_path(url)) is not None:
            return os.path.exists(path)
        return not url.startswith("pipe:") and self._remote(url).exists()

    def version(self, url: str) -> tuple[str, list[Any]] | None:
        """Where a shard is, and what changes when it does; None if there is no telling."""
        if (path := local_path(url)) is not None:
            found = os.stat(path)
            stamp = [found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino]
            return os.path.abspath(path), stamp
        if url.startswith("pipe:") or not (reply := self._remote(url).probe()).version:
            return None
        location = hashlib.sha256(self._remote(url).location(url).encode()).hexdigest()
        return f"{redact(parent(url))}/{location}", [reply.size, reply.version]

    def list_folder(self, url: str) -> list[str]:
        """The sorted names of the files and folders in a folder."""
        if url.startswith("pipe:"):
            raise NotADirectoryError(f"{shown(url)} is a command, not a folder.")
        if (path := local_path(url)) is not None:
            return sorted(os.listdir(path))
        return sorted({child.name for child in self._remote(url).list()})

    def _writer(self, url: str) -> Any:
        files = self._remote(url).link.client().fs
        return type(files)(**self._options)  # ours serves the I/O thread alone

    def _listing(self, folder: str, prefix: str) -> tuple[str, list[Child]]:
        self.trust(folder)
        remote = self._remote(folder)
        prefix = prefix if remote.link.client().lists_by_prefix else ""
        return prefix, remote.list(prefix)

    def _command_entry(self, url: str) -> Entry | None:
        location = repr((os.path.expandvars(url), os.getcwd()))
        return self._cache.entry(location) if self._cache else None

    def _remote(self, url: str) -> Remote:
        key = os.getpid(), url
        if known := self._remotes.get(key):
            return known
        # fsspec and aiohttp are slow to import.
        from .clients import without_credentials
        from .links import Link
        from .remote import Remote

        options = self._options
        if self._heard_of and origin(url) in self._heard_of and origin(url) not in self._named:
            options = without_credentials(url, options)
        link = Link(url, options, self._timeout, self._retries)
        try:
            remote = Remote(link, self._cache)
        except OSError:  # no client can be made, which reading will say
            return Remote(link, None)
        if len(self._remotes) >= MAX_REMOTES:
            self._remotes.clear()
        return self._remotes.setdefault(key, remote)


def _check_nesting(content: bytes) -> None:
    """Refuses what would overflow the stack of the parser, or of code that walks the result."""
    without_escapes = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    others = bytes(set(range(256)) - set(b'[]{}"'))
    marks = without_escapes.translate(None, others).replace(b'""', b"")
    brackets = re.sub(rb'"[^"]*"|"', b"", marks)
    depths = itertools.accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if max(depths, default=0) > MAX_JSON_DEPTH:
        raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} deep, which is the limit")
