"""Forked processes for work that holds the GIL. None outlives the process that started it."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import TypeVar

T = TypeVar("T")

_WATCH_SECONDS = 0.1


class _InOtherProcessError(Exception):
    """Shows the traceback of an error that came from a fork."""


@contextlib.contextmanager
def forked(
    work: Callable[[int], T], number: int, prepare: Callable[[], None]
) -> Iterator[Callable[[int], T]]:
    """Gives a twin of `work` that so many threads may call at once. An error kills the forks."""
    context, idle = multiprocessing.get_context("fork"), queue.SimpleQueue[Connection]()
    processes, connections = [], []

    def call(task: int) -> T:
        connection = idle.get()
        try:
            connection.send(task)
            result, error, trace = connection.recv()
        except (EOFError, OSError):
            raise RuntimeError(
                "A process died while it was counting, perhaps for lack of memory. What is "
                "finished has been kept."
            ) from None
        finally:
            idle.put(connection)
        if error is not None:
            raise error from _InOtherProcessError(trace)
        return result

    try:
        for _ in range(number):
            ours, theirs = context.Pipe()
            with theirs:
                process = context.Process(target=_serve, args=(work, prepare, theirs, os.getpid()))
                process.start()
            processes.append(process)
            connections.append(ours)
            idle.put(ours)
        yield call
        for connection in connections:  # so that they flush what they have printed
            with contextlib.suppress(OSError):
                connection.send(None)
        for process in processes:
            process.join(timeout=1)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _serve(
    work: Callable[[int], object], prepare: Callable[[], None], connection: Connection, parent: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this
    threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
    prepare()
    while (task := connection.recv()) is not None:
        try:
            connection.send((work(task), None, ""))
        except BaseException as error:
            connection.send((None, _portable(error), traceback.format_exc()))


def _exit_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:  # a user's class may refuse in any way
        return RuntimeError(f"{type(error).__name__}: {error}")
