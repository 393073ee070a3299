"""Local files that get their names all together, or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import threading
import uuid
from collections.abc import Iterator, Sequence

from ..errors import name_file
from .access import Access

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Draft:
    """A hidden file beside `path`. It has no buffer, which a forked child could flush again."""

    def __init__(self, path: str) -> None:
        self.path, self.target = path, os.path.abspath(path)
        self.hidden = _hidden_beside(self.target, "partial")
        self._file: int | None = None

    def open(self, access: Access | None) -> None:
        with _named(self.path):
            self._file = self._create(0o666)
            if access:
                # That one showed the usual mode. Whoever opened it meanwhile gets nothing.
                usual_mode = os.fstat(self._file).st_mode
                self.remove()
                self._file = self._create(0o600)
                access.give_to(self._file, usual_mode)

    def write(self, data: bytes | bytearray) -> None:
        assert self._file is not None
        written = 0
        with _named(self.path), memoryview(data) as view:
            while written < len(view):
                written += os.write(self._file, view[written:])

    def finish(self) -> None:
        assert self._file is not None
        with _named(self.path):
            os.fsync(self._file)
            self._close()

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._close()
        with contextlib.suppress(OSError):
            os.remove(self.hidden)

    def _create(self, mode: int) -> int:
        return os.open(self.hidden, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)


class Staging:
    """Drafts that wait for their names. Leaving a `with` block removes those that got none."""

    def __init__(self, access: Access | None = None) -> None:
        self._access = access
        self._drafts: list[Draft] = []

    def start(self, path: str) -> Draft:
        """The caller writes and finishes it."""
        self._drafts.append(draft := Draft(path))  # first, so that an interrupt can't strand it
        draft.open(self._access)
        return draft

    def add(self, path: str, content: bytes) -> None:
        draft = self.start(path)
        draft.write(content)
        draft.finish()

    def publish(self, *, replacing: Sequence[str] = ()) -> None:
        """Names the drafts, and removes the files that they are `replacing`. No other is lost."""
        with _stops_held_back():
            targets = [draft.target for draft in self._drafts]
            if len(targets) == 1 and list(map(os.path.abspath, replacing)) == targets:
                with _named(self._drafts[0].path):  # in one step, so the name never fails
                    os.replace(self._drafts[0].hidden, targets[0])
            else:
                self._exchange(replacing)
            self._drafts = []

    def discard(self) -> None:
        with _stops_held_back():
            while self._drafts:
                self._drafts.pop().remove()

    def __enter__(self) -> Staging:
        return self

    def __exit__(self, *error: object) -> None:
        self.discard()

    def _exchange(self, old_paths: Sequence[str]) -> None:
        """All old files leave before a new one comes, so not even SIGKILL can mix the two."""
        asides = {path: _hidden_beside(path, "old") for path in old_paths if os.path.lexists(path)}
        with contextlib.ExitStack() as undo:
            for path, aside in asides.items():
                with _named(path):
                    os.rename(path, aside)
                undo.callback(os.rename, aside, path)
            for draft in self._drafts:
                with _named(draft.path):
                    if os.path.lexists(draft.target):
                        raise FileExistsError(errno.EEXIST, "Another program has written")
                    os.rename(draft.hidden, draft.target)
                undo.callback(os.rename, draft.target, draft.hidden)
            undo.pop_all()
        for aside in asides.values():
            os.remove(aside)


def replace_file(
    path: str | os.PathLike[str], content: str | bytes, *, access: Access | None = None
) -> None:
    """Readers see the old file or the new one, which is no more readable than the old."""
    path = os.fspath(path)
    old = Access.of_replaced([path])
    with _stops_held_back(), Staging(access.within(old) if access else old) as staging:
        staging.add(path, content.encode() if isinstance(content, str) else content)
        staging.publish(replacing=[path])


def _hidden_beside(path: str, ending: str) -> str:
    """It has nothing of the final name, so that no pattern for the shards finds it."""
    return os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.{ending}")


@contextlib.contextmanager
def _named(path: str) -> Iterator[None]:
    """Errors name the file that the user asked for, and not the hidden one."""
    try:
        yield
    except OSError as error:
        named = type(error)(error.errno, error.strerror) if error.errno else error
        name_file(named, path)
        raise named from None


@contextlib.contextmanager
def _stops_held_back() -> Iterator[None]:
    """A signal to stop takes effect after the block. Only the main thread can arrange that."""
    is_main = threading.current_thread() is threading.main_thread()
    received: list[int] = []

    def deliver() -> None:
        for number in received:
            signal.raise_signal(number)

    with contextlib.ExitStack() as stack:
        stack.callback(deliver)
        for number in STOP_SIGNALS if is_main else ():
            # None is a handler that was set from C, which Python could not put back.
            if (handler := signal.getsignal(number)) is not None:
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: received.append(number))
        yield
