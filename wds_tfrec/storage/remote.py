"""Remote objects as streams that read ahead."""

from __future__ import annotations

import asyncio
import io
import os
import weakref
from collections import deque
from collections.abc import Mapping
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from typing import Any

from fsspec.asyn import get_loop
from isal import igzip, isal_zlib

from . import downloads
from .cache import Entry
from .cached_downloads import CachedDownload
from .clients import Client, client_for
from .globs import Child
from .retries import Retries, as_os_error
from .streams import MAX_RUN_BYTES, SourceStream
from .urls import shown
from .web import Targets

# Read-ahead starts small at an offset, where reads are often short, and grows as bytes are used.
FIRST_BYTES = 4 << 20
FIRST_BYTES_AT_OFFSET = 128 << 10
MAX_AHEAD_BYTES = 12 << 20
BLOCK_BYTES = 2 << 20

_GZIP_ERRORS: Any = (EOFError, igzip.BadGzipFile, isal_zlib.error)


@dataclass
class Remote:
    """A URL, and the settings with which to reach it."""

    url: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    timeout: float
    retries: int
    targets: Targets = field(repr=False)

    def client(self) -> Client:
        try:
            return client_for(self.url, self.options, self.timeout)
        except Exception as error:
            # Such as a missing file of credentials, which must not pass for a missing object.
            cause = RuntimeError(f"{type(error).__name__}: {error}")
        raise as_os_error(cause, self.url, "can't make a client: ")

    def open(self, offset: int, stop: int | None, entry: Entry | None) -> RemoteStream:
        return RemoteStream(self, offset, stop, entry)

    def download(
        self, entry: Entry | None = None, offset: int = 0, stop: int | None = None
    ) -> downloads.Download:
        settings = self.client(), self.url, self.retries, self.timeout, self.targets
        if entry is None:
            return downloads.Download(*settings)
        return CachedDownload(*settings, entry=entry, offset=offset, stop=stop)

    def list(self, prefix: str = "") -> list[Child]:
        client = self.client()
        limit = 0 if client.retries_listings else self.retries
        retries = Retries(self.url, limit, self.timeout)
        listing = downloads.list_folder(client, self.url, prefix, retries)
        return asyncio.run_coroutine_threadsafe(listing, get_loop()).result()

    def probe(self) -> downloads.Download:
        download = self.download()
        asyncio.run_coroutine_threadsafe(download.fetch(0, 1), get_loop()).result()
        get_loop().call_soon_threadsafe(download.close)
        return download

    def exists(self) -> bool:
        try:
            self.probe()
            return True
        except FileNotFoundError:
            pass
        try:
            return bool(self.list())
        except (FileNotFoundError, PermissionError):  # reading may be allowed and listing not
            return False


class RemoteStream(SourceStream):
    """An object's content. If it is stored with `Content-Encoding: gzip`, that is undone."""

    def __init__(self, remote: Remote, offset: int, stop: int | None, entry: Entry | None) -> None:
        super().__init__(remote.url, entry)
        self._remote, self._offset = remote, offset
        self._stored: _StoredBytes | None = None
        self._content: Any = None
        self._error: OSError | None = None
        try:
            self._stored = _StoredBytes(remote.download(entry, offset, stop), offset, stop)
        except OSError as error:
            self._error = error

    def _read(self, buffer: Any) -> int:
        name = self._remote.url
        try:
            if self._error:
                raise self._error
            if self._content is None:
                self._find_content()
            return self._receive(buffer)
        except CancelledError:
            self._error = OSError(f"{shown(name)}: the stream was closed")
        except _GZIP_ERRORS as error:
            self._error = OSError(f"{shown(name)}: its Content-Encoding: gzip is damaged: {error}")
        except OSError as error:
            self._error = error
        self._wake()
        raise self._error

    def _wake(self) -> None:
        if self._stored:
            self._stored.close()

    def _receive(self, buffer: Any) -> int:
        count = self._content.readinto(buffer)
        if self._copy:
            # A reader that knows its count never asks for the end.
            if isinstance(self._content, _StoredBytes):
                is_last = self._content.position >= self._content.size
            else:
                is_last = not self._content.peek(1)
            assert self._stored
            data, version = memoryview(buffer).cast("B")[:count], self._stored.download.version
            self._copy.add(data, is_last=is_last, version=version)
        return count

    def _find_content(self) -> None:
        assert self._stored
        encoding = self._stored.wait_for_encoding()
        if encoding is None and self._offset:
            # The offset lies past the stored bytes, but perhaps not past the inflated ones.
            encoding = self._remote.probe().encoding
        if encoding not in ("gzip", "x-gzip"):
            if self._offset or self._stored.download.keeps_pieces:
                self._copy = None
            self._content = self._stored
            return
        if self._offset:
            self._stored.close()
            self._stored = _StoredBytes(self._remote.download(), 0, None)
            self._check_open()
        self._content = igzip.IGzipFile(fileobj=self._stored, mode="rb")
        unwanted = self._offset
        while unwanted and (count := self._receive(bytearray(min(unwanted, BLOCK_BYTES)))):
            unwanted -= count


class _StoredBytes(io.RawIOBase):
    """Keeps requests for the next ranges under way, and gives their bytes in order."""

    def __init__(self, download: downloads.Download, offset: int, stop: int | None) -> None:
        self.download, self._loop = download, get_loop()
        self.position = self._requested = offset
        self._blocks: deque[Future[list[bytes]]] = deque()
        self._chunks: deque[memoryview] = deque()
        self._cancel = weakref.finalize(
            self, _cancel, self._blocks, download, self._loop, os.getpid()
        )
        if stop is None or stop > offset:
            self._begin(stop)

    @property
    def size(self) -> int:
        return self.download.size

    def wait_for_encoding(self) -> str | None:
        self._next_block()
        return self.download.encoding

    def readinto(self, buffer: Any) -> int:
        while not self._chunks and self.position < self.size:
            self._next_block()
        target, count = memoryview(buffer).cast("B"), 0
        while self._chunks and count < len(target):
            chunk = self._chunks.popleft()
            size = min(len(chunk), len(target) - count)
            target[count : count + size] = chunk[:size]
            count += size
            if size < len(chunk):
                self._chunks.appendleft(chunk[size:])
        self.position += count
        ahead = min(self._first_bytes + 2 * (self.position - self._start), MAX_AHEAD_BYTES)
        block, stop = min(ahead // 2, BLOCK_BYTES), min(self._stop, self.size)
        while self._requested < stop and self._requested + block <= self.position + ahead:
            self._request(min(block, stop - self._requested))
        return count

    def close(self) -> None:
        super().close()
        self._cancel()

    def _begin(self, stop: int | None) -> None:
        """Makes the first request of a run of bytes, which starts where the reader is."""
        self._start, self._stop = self.position, stop or downloads.UNKNOWN_SIZE
        if self._stop - self._start <= MAX_RUN_BYTES:
            self._first_bytes = self._stop - self._start
        elif self._start and stop is None:
            self._first_bytes = FIRST_BYTES_AT_OFFSET
        else:
            self._first_bytes = FIRST_BYTES
        self._request(self._first_bytes)

    def _request(self, size: int) -> None:
        start, stop = self._requested, self._requested + size
        self._requested = stop + -stop % self.download.alignment
        fetch = self.download.fetch(start, self._requested)
        self._blocks.append(block := asyncio.run_coroutine_threadsafe(fetch, self._loop))
        if self.closed:  # by another thread, just now
            block.cancel()

    def _next_block(self) -> None:
        if self.closed:
            raise CancelledError
        if not self._blocks:  # the caller reads on past its stop
            self._begin(None)
        try:
            chunks = self._blocks[0].result()  # stays in line, so that close() can cancel it
            self._blocks.popleft()
        except IndexError:
            raise CancelledError from None
        self._chunks.extend(map(memoryview, chunks))


def _cancel(
    blocks: deque[Future[list[bytes]]],
    download: downloads.Download,
    loop: asyncio.AbstractEventLoop,
    owner: int,
) -> None:
    if os.getpid() == owner:
        for block in list(blocks):
            block.cancel()
        blocks.clear()
        loop.call_soon_threadsafe(download.close)
