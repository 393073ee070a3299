"""How the program ends, for writers that were never closed."""

from __future__ import annotations

import atexit
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable

from ..errors import printable


def uncaught_error() -> BaseException | None:
    """The last exception that nothing caught. At a prompt, none ends the program."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


class ExitWatch:
    """Calls `settle` as a process ends, with the exception that is still under way, if any."""

    def __init__(self, settle: Callable[[BaseException | None], None]) -> None:
        self._settle = settle
        self._watched = self._failed = 0  # process IDs, since a fork copies this object
        atexit.register(self._at_exit)

    def cover_this_process(self) -> None:
        """A child of multiprocessing skips `atexit`, but runs that module's own finalizers."""
        if self._watched != os.getpid() and multiprocessing.parent_process():
            self._watched = os.getpid()
            multiprocessing.util.Finalize(None, self._at_exit_of_child, exitpriority=-100)

    def fail(self, reason: str) -> None:
        """Says why now, and turns the exit status to 1. No warning, as those can be silenced."""
        self._failed = os.getpid()
        print(f"wds_tfrec: error: {printable(reason)}", file=sys.stderr, flush=True)

    def _at_exit(self) -> None:
        self._settle(None)
        if self._failed == os.getpid():
            # Python has chosen its status by now. C's exit handlers run after all of Python's own
            # cleaning up, which os._exit would skip, and with it the flushing of other files.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)

    def _at_exit_of_child(self) -> None:
        error = sys.exc_info()[1]
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        self._settle(None if is_clean else error)
        if is_clean and self._failed == os.getpid():
            sys.stdout.flush()
            os._exit(1)
