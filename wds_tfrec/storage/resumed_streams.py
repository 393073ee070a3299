"""Streams that open their source only when they need it, so that open files are bounded."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from .streams import FileStream, Stream

MAX_OPEN_FILES = 128  # further streams open theirs anew for each read

_keeping_files: weakref.WeakSet[Stream] = weakref.WeakSet()


class ResumedStream(Stream):
    """Reads what `open_at(position, ahead)` gives, which is first called once `ready` is done.

    It is called again only if `is_held` to one version, since a file may be replaced meanwhile.
    """

    def __init__(
        self,
        url: str,
        open_at: Callable[[int, int], Stream],
        offset: int,
        ahead: int,
        *,
        is_held: bool,
        ready: Future[Any] | None = None,
    ) -> None:
        super().__init__(url, ahead)
        self._open_at, self._position, self._is_held, self._ready = open_at, offset, is_held, ready
        self._owner = os.getpid()
        self._source: Stream | None = None
        if not ready:
            self._let_go(self._opened())

    @property
    def size(self) -> int | None:
        return self._source.size if self._source else None

    def seekable(self) -> bool:
        return bool(self._source and self._source.seekable())

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        def move() -> int:
            self._position = (source := self._opened()).seek(offset, whence)
            self._let_go(source)
            return self._position

        return self._guarded(move)

    def _read(self, buffer: Any) -> int:
        count = (source := self._opened()).readinto(buffer)
        self._position += count
        self._let_go(source)
        return count

    def _opened(self) -> Stream:
        if self._source is None or self._source.closed:
            try:
                if self._ready:
                    self._ready.result()
            except CancelledError:
                self._check_open()
            self._source = self._open_at(self._position, self.ahead)
            self._check_open()
        return self._source

    def _let_go(self, source: Stream) -> None:
        if self._is_held and isinstance(source, FileStream) and source.size is not None:
            if len(_keeping_files) < MAX_OPEN_FILES:
                _keeping_files.add(self)
            if self not in _keeping_files:
                source.close()

    def _ahead_changed(self) -> None:
        if self._source:
            self._source.ahead = self.ahead

    def _wake(self) -> None:
        if self._ready and os.getpid() == self._owner:
            self._ready.cancel()
        self._release()

    def _release(self) -> None:
        _keeping_files.discard(self)
        if self._source:
            self._source.close()
