"""Finished counts, with a file for each. They are only a saving, so nothing here fails."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..storage.cache import holding_lock


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("WDS_TFREC_CACHE") or home / "wds_tfrec")


def name_for(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


class Entry(NamedTuple):
    """One result, which holds while the stamp does. Its file is also the lock for making it."""

    path: str | None = None  # None keeps nothing
    stamp: str = ""

    def read(self) -> Any:
        """None unless it is there, whole and current."""
        with contextlib.suppress(OSError, ValueError), open(self.path or "", "rb") as file:
            head, _, body = file.read().partition(b"\n")
            if head == self._head(body):
                return json.loads(body)
        return None

    def write(self, value: Any) -> None:
        body = json.dumps(value, separators=(",", ":")).encode()
        with contextlib.suppress(OSError), open(self.path or "", "wb") as file:
            file.write(self._head(body) + b"\n" + body)

    def side_file(self, suffix: str) -> Path | None:
        """A place for what is too large for the entry. Whoever holds the lock may write it."""
        return Path(self.path + suffix) if self.path else None

    @contextlib.contextmanager
    def locked(self, *, waits: bool = False) -> Iterator[bool]:
        """Gives False if another thread or process holds it."""
        with _flock(self.path, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB)) as is_ours:
            yield is_ours

    def _head(self, body: bytes) -> bytes:
        return f"{self.stamp} {zlib.crc32(body):08x}".encode()


class Cache(NamedTuple):
    """The entries of one kind of count."""

    folder: Path | None = None  # None keeps nothing

    @classmethod
    def of_host(cls, *kind: object) -> Cache:
        """`kind` is all that decides a result, but for what the entries' keys and stamps say."""
        return cls(cache_folder() / "index-2" / name_for(*kind))

    def within(self, *kind: object) -> Cache:
        return Cache(self.folder and self.folder / name_for(*kind))

    def entry(self, key: object, stamp: object = None) -> Entry:
        return Entry(f"{self.folder}/{name_for(key)}", name_for(stamp)) if self.folder else Entry()

    @property
    def is_begun(self) -> bool:
        return bool(self.folder and os.path.exists(self.folder))

    def clear(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    @contextlib.contextmanager
    def until_done(self) -> Iterator[None]:
        """The last process to leave removes it. After an error it stays, for the next attempt."""
        users = self.entry("users")
        with _flock(users.path, fcntl.LOCK_SH):
            yield
        with users.locked() as is_last:
            if is_last:
                self.clear()
        if is_last:  # NFS keeps an open file, and so its folder
            self.clear()


@contextlib.contextmanager
def _flock(path: str | None, how: int) -> Iterator[bool]:
    """The system drops it when its process ends. Where nothing can be locked, all may enter."""
    with contextlib.ExitStack() as stack:
        is_ours = True
        try:
            if path:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                file = stack.enter_context(open(path, "a+b"))
                stack.enter_context(holding_lock(file.fileno(), how))
        except OSError as error:
            is_ours = not isinstance(error, BlockingIOError)
        yield is_ours
