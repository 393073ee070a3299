"""Keeps a forked worker from inheriting a lock that another thread holds."""

from __future__ import annotations

import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

T = TypeVar("T")

_OUR_THREADS = "wds_tfrec", "fsspecIO"
_MOST_SECONDS = 10  # in case the import waits for the thread that forks


class cached_property(Generic[T]):
    """That of functools holds one lock for all instances while it computes, before Python 3.12."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.func, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type) -> cached_property[T]: ...

    @overload
    def __get__(self, instance: object, owner: type) -> T: ...

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        # Two threads may both compute it, and then both get the first result.
        return vars(instance).setdefault(self._name, self.func(instance))


def _is_importing(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    calls = traceback.walk_stack(frame) if frame else ()
    return any("importlib._bootstrap" in call.f_code.co_filename for call, _ in calls)


def _wait_for_imports() -> None:
    """Decoders and clients are imported on first use, and a module is locked meanwhile."""
    deadline, here = time.monotonic() + _MOST_SECONDS, threading.current_thread()
    ours = [t for t in threading.enumerate() if t.name.startswith(_OUR_THREADS) and t is not here]
    while any(map(_is_importing, ours)) and time.monotonic() < deadline:
        time.sleep(0.01)


os.register_at_fork(before=_wait_for_imports)
# A worker must not collect its parent's garbage: to free an XLA tensor takes a lock, which a
# transfer thread may have held at the fork.
os.register_at_fork(after_in_child=gc.freeze)
