"""Remote objects as streams that read ahead."""

from __future__ import annotations

import io
import os
import threading
import weakref
from collections import deque
from concurrent.futures import CancelledError, Future
from typing import Any

from isal import igzip, isal_zlib

from ..errors import StaleError
from .cache import Entry
from .cached_downloads import new_download
from .downloads import UNKNOWN_SIZE, Download
from .links import Link
from .pieces import PAGE
from .streams import Chunk, SourceStream
from .traffic import Traffic
from .urls import shown
from .versions import Versions

REQUEST_BYTES = 2 << 20

_GZIP_ERRORS: Any = (EOFError, igzip.BadGzipFile, isal_zlib.error)


class RemoteStream(SourceStream):
    """An object's content. If it is stored with `Content-Encoding: gzip`, that is undone."""

    def __init__(
        self,
        link: Link,
        offset: int,
        stop: int | None,
        ahead: int,
        versions: Versions | None = None,
        entry: Entry | None = None,
    ) -> None:
        super().__init__(link.url, entry)
        self._link, self._versions, self._entry = link, versions, entry
        self._offset, self._stop, self._ahead = offset, stop, ahead
        self._stored: _StoredBytes | None = None
        self._content: Any = None
        self._error: Exception | None = None
        try:
            link.client()
            self._download()
        except OSError as error:
            self._error = error

    @property
    def size(self) -> int | None:
        download = self._stored and self._stored.download
        return download.size if download and download.has_size and download.is_plain else None

    def _download(self) -> _StoredBytes:
        link, offset, stop = self._link, self._offset, self._stop
        download = new_download(link, self._versions, self._entry, offset, stop)
        self._stored = _StoredBytes(link.traffic, download, offset, stop, self._ahead)
        self._check_open()
        return self._stored

    def _read(self, buffer: Any) -> int:
        try:
            if self._error:
                raise self._error
            if self._content is None:
                self._find_content()
            return self._receive(buffer)
        except CancelledError:
            self._error = OSError(f"{shown(self._url)}: the stream was closed")
        except _GZIP_ERRORS as error:
            name = shown(self._url)
            self._error = OSError(f"{name}: its Content-Encoding: gzip is damaged: {error}")
        except (OSError, StaleError) as error:
            self._error = error
        self._wake()
        raise self._error

    def _ahead_changed(self) -> None:
        if self._stored:
            self._stored.ahead = self._ahead
            self._stored.top_up()

    def _wake(self) -> None:
        if self._stored:
            self._stored.close()

    def _receive(self, buffer: Any) -> int:
        count = self._content.readinto(buffer)
        if self._copy:
            assert self._stored
            # A reader that knows its count never asks for the end.
            if self._content is self._stored:
                is_last = self._stored.position >= self._stored.download.size
            else:
                is_last = not self._content.peek(1)
            data = memoryview(buffer).cast("B")[:count]
            self._copy.add(data, is_last=is_last, version=self._stored.download.tag)
        return count

    def _find_content(self) -> None:
        stored = self._stored
        assert stored
        stored.next_range()
        if stored.download.encoding not in ("gzip", "x-gzip"):
            if self._offset or stored.download.keeps_pieces:
                self._copy = None
            self._content = stored
            return
        unwanted = self._offset
        if unwanted:
            stored.close()
            self._offset, self._stop = 0, None
            stored = self._download()
        self._content = igzip.IGzipFile(fileobj=stored, mode="rb")
        while unwanted and (count := self._receive(bytearray(min(unwanted, REQUEST_BYTES)))):
            unwanted -= count


class _StoredBytes(io.RawIOBase):
    """Keeps `ahead` bytes requested or held, and gives them in order."""

    def __init__(
        self, traffic: Traffic, download: Download, offset: int, stop: int | None, ahead: int
    ) -> None:
        self.download, self._traffic = download, traffic
        self.position = self._requested = offset
        self._stop, self.ahead = UNKNOWN_SIZE if stop is None else stop, ahead
        self._ranges: deque[Future[list[Chunk]]] = deque()
        self._chunks: deque[memoryview] = deque()
        self._requesting = threading.Lock()  # the reader does, and at first the I/O thread too
        self._cancel = weakref.finalize(self, _cancel, self._ranges, download, traffic, os.getpid())
        top_up = weakref.WeakMethod(self.top_up)  # a stream that is dropped must end
        download.on_known = lambda: (method := top_up()) and method()
        self.top_up()

    def readinto(self, buffer: Any) -> int:
        while not self._chunks and self.position < self.download.size:
            self.next_range()
        target, count = memoryview(buffer).cast("B"), 0
        while self._chunks and count < len(target):
            chunk = self._chunks.popleft()
            size = min(len(chunk), len(target) - count)
            target[count : count + size] = chunk[:size]
            count += size
            if size < len(chunk):
                self._chunks.appendleft(chunk[size:])
        self.position += count
        self.top_up()
        return count

    def close(self) -> None:
        super().close()
        self._cancel()

    def next_range(self) -> None:
        if self.position >= self._stop:  # the caller reads on
            self._stop = UNKNOWN_SIZE
        self.top_up()
        try:
            chunks = self._ranges[0].result()  # stays in line, so that close() can cancel it
            self._ranges.popleft()
        except IndexError:
            raise CancelledError from None
        self._chunks.extend(map(memoryview, chunks))

    def top_up(self) -> None:
        with self._requesting:
            end, ahead = min(self._stop, self.download.size), max(self.ahead, 1)
            while (start := self._requested) < end and not self.closed:
                if start > self.position and self.download.encoding is None:
                    break  # the first reply tells the size, and whether there are ranges
                size = REQUEST_BYTES
                if self.download.encoding is None and end - start <= 3 * REQUEST_BYTES:
                    size = end - start  # that is done as soon as a second round would be
                stop = min(start + size, self.position + ahead, end)
                if stop < end and stop - start < min(REQUEST_BYTES, (ahead + 1) // 2):
                    break  # not worth a request yet
                if stop < end and stop - start > PAGE:
                    stop -= stop % PAGE  # a cache fetches whole pages
                self._requested = stop
                self._ranges.append(asked := self._traffic.start(self.download.fetch(start, stop)))
                if self.closed:  # by another thread, just now
                    asked.cancel()


def _cancel(
    ranges: deque[Future[list[Chunk]]], download: Download, traffic: Traffic, owner: int
) -> None:
    if os.getpid() == owner:
        for asked in list(ranges):
            asked.cancel()
        ranges.clear()
        traffic.loop.call_soon_threadsafe(download.close)
