"""A board on which ranks leave notes for each other, and where none waits for another.

It lies in the process group's key-value store or, for XLA's threads, in this process.
"""

from __future__ import annotations

import json
import os
import socket
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from .ranks import Rank, process_group, xla_replicas_here

_CONNECTING = timedelta(seconds=2)  # the store's host may have finished its work, and gone
_TRIES = 8


class Address(NamedTuple):
    """How a worker reaches the store of its parent's process group."""

    name: str  # of the board: other jobs, and earlier tries of this one, may use the same store
    rank: Rank
    owner: int  # the one process that may use the group's own connection
    server: tuple[str, int] | None
    file: str | None


_addresses = weakref.WeakKeyDictionary[Any, Address | None]()  # by process group
_gone = set[str]()  # the boards that are not tried again, since torch logs each failure at length


class Board:
    """It never fails. Once the store can't be reached, it keeps nothing and has nothing to show."""

    def __init__(self, name: str, store: Callable[[], Any]) -> None:
        self._name, self._store = name, store

    def read(self, key: str) -> Any:
        return self.update(key, lambda note: note)

    def update(self, key: str, change: Callable[[Any], Any]) -> Any:
        """Replaces the note, which is None at first, by `change(note)`, and returns the new one."""
        key = f"wds_tfrec/{self._name}/{key}"
        try:
            if self._name in _gone or (store := self._store()) is None:
                return None
            text = store.get(key).decode() if store.check([key]) else ""  # `get` alone would wait
            for _ in range(_TRIES):
                note = json.loads(text or "null")
                if (changed := change(note)) == note:
                    return note
                text = store.compare_set(key, text, wanted := json.dumps(changed)).decode()
                if text == wanted:
                    return changed
        except (RuntimeError, OSError):
            _gone.add(self._name)
        return None


def board_of(rank: Rank, parents: Address | None) -> Board | None:
    """The board of all who share a dataset with this rank, if they can be reached.

    `parents` is what `address` gave in the process that spawned this one.
    """
    if rank.ranks == 1:
        return None
    found = address() or (parents if get_worker_info() else None)
    if found and found.rank == rank and found.owner != os.getpid():
        return Board(found.name, cache(lambda: _connected(found)))
    if found and found.rank == rank:
        # Not held, since it must close when its group is destroyed.
        return Board(found.name, lambda: _unwrapped(_group_store()) if address() is found else None)
    if get_worker_info() or xla_replicas_here() == 1:
        return None
    from torch_xla import runtime

    is_among_all = rank.ranks == runtime.global_device_count()
    return Board("threads", lambda: _THREADS_STORE) if is_among_all else None


def address() -> Address | None:
    """Of the default process group. Only the first call for a group asks the store."""
    if not (rank := process_group()):
        return None
    group = dist.group.WORLD
    if group not in _addresses and not get_worker_info():
        _addresses[group] = None
        # Some groups, such as those of MPI, have a store that does nothing.
        with suppress(RuntimeError, ValueError, TypeError):
            _addresses[group] = _looked_up(rank)
    return _addresses.get(group)


def _looked_up(rank: Rank) -> Address:
    store, restarts = _group_store(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    # The group's prefix can't be read, so a name that is agreed on under it stands in for it.
    name = store.compare_set(f"wds_tfrec/{rank.ranks}/{restarts}", "", uuid.uuid4().hex).decode()
    store = _unwrapped(store)
    server = (store.host, store.port) if isinstance(store, dist.TCPStore) else None
    file = os.path.abspath(store.path) if hasattr(store, "path") else None  # of a FileStore
    return Address(name, rank, os.getpid(), server, file)


def _group_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _unwrapped(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _connected(parents: Address) -> Any:
    """Two processes on one connection would read each other's answers."""
    if parents.server:
        # If it has gone, torch would try again for seconds, and log each try.
        socket.create_connection(parents.server, _CONNECTING.total_seconds()).close()
        return dist.TCPStore(*parents.server, timeout=_CONNECTING, wait_for_workers=False)
    return (
        dist.FileStore(parents.file, -1) if parents.file and os.path.exists(parents.file) else None
    )


_THREADS_STORE = dist.HashStore() if dist.is_available() else None
# A stock DataLoader runs no code of ours before it forks, and afterwards it is too late to ask.
os.register_at_fork(before=address)
