"""What one consumer has done so far, and what it has to say."""

from __future__ import annotations

import errno
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, TypeVar

import webdataset as wds

from ..errors import DataError
from .origins import Origin, repeats_in, rows_in

T = TypeVar("T")
Handler = Callable[[Exception], bool]

COUNTERS = ("records", "bytes", "skips", "lost", "filtered", "repeats", "padded", "dropped")
PACK_COUNTERS = ("empty_documents", "dropped_documents", "truncated_documents", "truncated_tokens")
_LOSSES = ("skips", *PACK_COUNTERS)  # what the items of a counted block no longer show
_NO_DESCRIPTORS = (
    "That is no fault of the data, so no handler skips it. Raise the limit with `ulimit -n`. Each "
    "pipe: command that is being read takes two, and a mix reads one or more for each source."
)


def is_strict(handler: Handler) -> bool:
    return handler in (wds.reraise_exception, wds.filters.reraise_exception)


def may_stop(handler: Handler) -> bool:
    return handler in (wds.ignore_and_stop, wds.warn_and_stop)


class Tally:
    """Counters, times and warnings, the stages that have shifted rows, and the cap on skips."""

    def __init__(self, warn: Callable[[str], None], max_skips: int) -> None:
        self.counts: Counter[str] = Counter()
        self.seconds: dict[str, float] = {}
        self._warn, self._warned = warn, set[str]()
        self._max_skips = max_skips
        self._timed = 0.0
        self._last_error: Exception | None = None
        self._is_aside = False
        self.skips_in_pass = 0
        self.closed_up: frozenset[str] = frozenset()

    def close_up(self, stage: str) -> None:
        """It has lost an item and left no row for it, so a resume can't seek through it."""
        if stage not in self.closed_up and not self._is_aside:
            self.closed_up |= {stage}

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For reading what is not this consumer's to count or to report."""
        before = self.counts.copy(), self.skips_in_pass, self._is_aside
        self._is_aside = True
        try:
            yield
        finally:
            counts, self.skips_in_pass, self._is_aside = before
            self.counts.clear()
            self.counts.update(counts)

    def remove(self, reason: str, origin: Origin) -> None:
        """Counts an item that goes no further. Repeats in it were never part of the epoch."""
        self.counts[reason] += rows_in(origin) - repeats_in(origin)

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)

    def handle(self, handler: Handler, error: Exception) -> bool:
        """Asks the handler whether to go on without whatever caused the error."""
        # By its text, which is all that a store's client passes on.
        if isinstance(error, OSError) and os.strerror(errno.EMFILE) in str(error):
            raise OSError(f"{error}. {_NO_DESCRIPTORS}") from error
        if self._is_aside and not is_strict(handler):
            return True
        goes_on = handler(error)
        self.counts["skips"] += 1
        self.skips_in_pass += 1
        self._check_skips(error)
        return goes_on

    @property
    def losses(self) -> Counter[str]:
        return +Counter({name: self.counts[name] for name in _LOSSES})

    @losses.setter
    def losses(self, losses: Counter[str]) -> None:
        for name in _LOSSES:
            self.counts[name] = losses[name]
        self.skips_in_pass = min(self.skips_in_pass, losses["skips"])

    def add_block(self, block: Tally) -> None:
        """What a counted block left out is in its count already, and shifts nothing."""
        self.counts.update(records=block.counts["records"], bytes=block.counts["bytes"])
        for name, count in block.losses.items():
            self.counts["counted_skips" if name == "skips" else name] += count
        for message in sorted(block._warned):
            self.warn(message)
        if block._last_error:
            self.skips_in_pass += block.skips_in_pass
            self._check_skips(block._last_error)

    def add_seconds(self, block: Tally) -> None:
        """The stages of a counted block have run within the stage that is being timed."""
        for name, seconds in block.seconds.items():
            self.seconds[name] = self.seconds.get(name, 0.0) + seconds
        self._timed += block._timed

    def _check_skips(self, error: Exception) -> None:
        self._last_error = error
        if self.skips_in_pass > self._max_skips:
            raise DataError(
                f"One worker skipped more than {self._max_skips} times in one pass; raise "
                f"max_skips= if that is expected. The last error was: {error}"
            ) from error

    def timed(self, name: str, items: Iterator[T]) -> Iterator[T]:
        """Adds up the time that `items` takes, less that of the timed stages before it."""
        seconds, end = self.seconds, object()
        while True:
            start, upstream = perf_counter(), self._timed
            item: list[Any] = [next(items, end)]
            own = perf_counter() - start - (self._timed - upstream)
            self._timed += own
            seconds[name] = seconds.get(name, 0.0) + own
            if item[0] is end:
                return
            yield item.pop()  # and not kept, since it may be a whole window
