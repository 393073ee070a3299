"""The two writers: what gets a name when, and what is kept after a failure."""

from __future__ import annotations

import os
import weakref
from typing import Any, NoReturn, TypeVar

from ..features.serialize import serialize
from ..format import frames
from ..storage.access import Access
from ..storage.staging import Staging
from .exits import ExitWatch, uncaught_error
from .names import ShardNames, writable_path
from .shard_file import ShardFile, choose_compression

W = TypeVar("W", bound="_Writer")


class _Writer:
    _is_open = False  # also where the arguments were refused

    def __init__(self, name: str, replaced: list[str]) -> None:
        self._name, self._is_replacing = name, bool(replaced)
        self._staging = Staging(Access.of_replaced(replaced))
        self._shard: ShardFile | None = None
        self._loss: str | None = None
        self._owner, self._earlier_error = os.getpid(), uncaught_error()
        self._is_open = True
        _writers.add(self)
        _exit_watch.cover_this_process()

    def write(self, record: Any) -> None:
        """Takes a dict of features, the bytes of a record, or a protobuf message."""
        if self._loss or not self._is_open:
            raise ValueError(self._loss or f"the writer of {self._name!r} is closed")
        if os.getpid() != self._owner:
            raise ValueError(
                f"the writer of {self._name!r} was made in another process; give each its own"
            )
        payload = serialize(record)
        try:
            self._store(payload)
        except BaseException as error:
            self._lose(error)  # half a frame would damage all that follows
            raise

    def close(self) -> None:
        was_open, self._is_open = self._is_open, False
        if self._loss:  # the caller may have taken the first error for that of one record
            raise OSError(self._loss)
        if was_open and os.getpid() == self._owner:
            try:
                self._finish()
            except BaseException as error:
                self._lose(error)
                raise

    def __enter__(self: W) -> W:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type:
            self._discard()
        else:
            self.close()

    def __del__(self) -> None:
        self._settle(None)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A writer can't be copied or sent to another process. Make one there.")

    def _store(self, payload: bytes) -> None:
        raise NotImplementedError

    def _finish(self) -> None:
        raise NotImplementedError

    def _discard(self) -> None:
        self._is_open = False
        if os.getpid() == self._owner:
            self._staging.discard()

    def _lose(self, error: BaseException) -> None:
        self._staging.discard()
        name, count = (self._shard.path, self._shard.count) if self._shard else (self._name, 0)
        self._loss = f"the writer of {name!r} is closed after {error!r}. " + (
            "Nothing was replaced, and all its records must be written again"
            if self._is_replacing
            else f"That shard was not stored, and the {count:,} records in it must be written again"
        )

    def _settle(self, error: BaseException | None) -> None:
        """Ends a writer that was never closed."""
        if not self._is_open or os.getpid() != self._owner:
            return
        if error or uncaught_error() is not self._earlier_error:
            self._discard()
        elif self._is_replacing and not self._loss:
            # Nothing says that the new data is complete, and the old could not be brought back.
            self._discard()
            _exit_watch.fail(
                f"the writer of {self._name!r} was never closed, so it replaced nothing: the old "
                "data is kept, and the new is dropped. Use `with`, or call close()."
            )
        else:
            try:
                self.close()
            except OSError as failure:
                _exit_watch.fail(str(failure))


class TFRecordWriter(_Writer):
    """Writes one local shard, which appears under `path` only once it is closed.

    `compression` is "gzip", "zlib", or None to follow the name, which is plain unless it has an
    ending such as ".gz". An exception in a `with` block discards the shard. So does a failure to
    store it, after which `write` and `close` raise.
    """

    def __init__(self, path: str | os.PathLike[str], *, compression: str | None = None) -> None:
        self.path = writable_path(path)
        self.compression = choose_compression(self.path, compression)
        self._target = os.path.realpath(self.path)
        exists = os.path.exists(self._target)
        if exists and not os.path.isfile(self._target):
            raise ValueError(f"{self.path!r} is a folder or a device; give the name of a file")
        super().__init__(self.path, [self._target] if exists else [])
        try:
            self._file = self._shard = ShardFile(self._staging, self._target, self.compression)
        except BaseException:
            self._discard()
            raise

    def _store(self, payload: bytes) -> None:
        self._file.write(payload)

    def _finish(self) -> None:
        self._file.finish()
        self._staging.publish(replacing=[self._target])


class ShardWriter(_Writer):
    """Writes shards named `pattern % 0`, `pattern % 1` and so on, such as "train-%05d.tfrecord".

    A shard has at most `maxcount` records, and at most `maxsize` bytes before compression unless
    one record is larger. `paths` lists the shards that have their names. Once a shard can't be
    stored, `write` and `close` raise.

    A pattern that names existing shards is refused. With `overwrite=True`, closing the writer
    replaces all of them at once, and until then they stay as they are.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        maxcount: int = 100_000,
        maxsize: float = 3e9,
        compression: str | None = None,
        overwrite: bool = False,
    ) -> None:
        self._given = ShardNames(pattern := writable_path(pattern))
        # After a change of the working directory, the pattern would name somebody else's shards.
        self._names = ShardNames(os.path.join(os.getcwd().replace("%", "%%"), pattern))
        self._compression = choose_compression(pattern, compression)
        if maxcount < 1 or maxsize < 1:
            raise ValueError(f"maxcount and maxsize must be at least 1; got {maxcount}, {maxsize}")
        self._maxcount, self._maxsize = maxcount, maxsize
        self.paths: list[str] = []
        self._finished = 0
        if (old := self._old_shards()) and not overwrite:
            raise FileExistsError(
                f"{pattern!r} names {len(old):,} existing shards, such as {old[0]!r}. Pass "
                "overwrite=True to replace them all, or choose another name."
            )
        super().__init__(pattern, old)

    def _old_shards(self) -> list[str]:
        old = self._names.existing()
        if stranger := next((path for path in old if not self._names.gives(path)), None):
            raise FileExistsError(
                f"{stranger!r} is not a name that {self._names.pattern!r} gives, so it is never "
                "replaced, but a glob would read it with the new shards. Move or delete it."
            )
        return old

    def _store(self, payload: bytes) -> None:
        if self._shard and self._shard.size + len(payload) + frames.OVERHEAD > self._maxsize:
            self._finish_shard()
        if self._shard is None:
            path = self._names[self._finished]
            self._shard = ShardFile(self._staging, path, self._compression)
        self._shard.write(payload)
        if self._shard.count >= self._maxcount:
            self._finish_shard()

    def _finish_shard(self) -> None:
        if self._shard:
            self._shard.finish()
            self._finished += 1
            if not self._is_replacing:
                self._publish([])
        self._shard = None

    def _finish(self) -> None:
        self._finish_shard()
        if self._is_replacing:
            if not self._finished:
                raise ValueError(
                    f"the writer of {self._name!r} got no records, so the old shards are kept"
                )
            self._publish(self._old_shards())

    def _publish(self, old: list[str]) -> None:
        self._staging.publish(replacing=old)
        self.paths += [self._given[number] for number in range(len(self.paths), self._finished)]


def _settle_all(error: BaseException | None) -> None:
    for writer in list(_writers):
        writer._settle(error)


_writers: weakref.WeakSet[_Writer] = weakref.WeakSet()
_exit_watch = ExitWatch(_settle_all)
