"""What one consumer has done so far, and what it has to say."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, TypeVar

from ..errors import DataError
from ..stages.verbs import Handler

T = TypeVar("T")

COUNTERS = ("records", "bytes", "skips", "lost", "filtered", "repeats", "padded", "dropped")


class Tally:
    def __init__(self, warn: Callable[[str], None], max_skips: int) -> None:
        self.counts: Counter[str] = Counter()
        self.seconds: dict[str, float] = {}
        self._warn, self._warned = warn, set[str]()
        self._max_skips = max_skips
        self._timed = 0.0
        self.skips_in_lap = 0

    def forget_replay(self) -> None:
        """What a resume passed over is not this pass's work, but a loss there shifts all after."""
        losses = self.counts["skips"] + self.counts["filtered"]
        self.counts.clear()
        self.counts["lost_in_replay"] = losses

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)

    def handle(self, handler: Handler, error: Exception) -> bool:
        """Asks the handler whether to go on without whatever caused the error."""
        goes_on = handler(error)
        self.counts["skips"] += 1
        self.skips_in_lap += 1
        if self.skips_in_lap > self._max_skips:
            raise DataError(
                f"One worker skipped more than {self._max_skips} times in one pass; raise "
                f"max_skips= if that is expected. The last error was: {error}"
            ) from error
        return goes_on

    def timed(self, name: str, items: Iterator[T]) -> Iterator[T]:
        """Adds up the time that `items` takes, less that of the timed stages before it."""
        seconds, end = self.seconds, object()
        while True:
            start, upstream = perf_counter(), self._timed
            item: Any = next(items, end)
            own = perf_counter() - start - (self._timed - upstream)
            self._timed += own
            seconds[name] = seconds.get(name, 0.0) + own
            if item is end:
                return
            yield item
