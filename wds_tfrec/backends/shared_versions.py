"""Holds a process and its workers to one version of each shard.

Each may read only a part of a shard, and workers come and go with the epochs. So none need see both
versions itself, and they note what they see in a table that they share.
"""

from __future__ import annotations

import mmap
from collections import UserDict
from multiprocessing import context
from typing import Any

import numpy as np
import torch

from ..forking import cached_property
from ..plan.seeds import derive
from ..storage.versions import Version, Versions, replaced
from .shared_memory import shared_bytes

_SLOTS = 1 << 18
_VALUE_BITS = 16


class _Table:
    """A slot has a digest of its key and one of its value, in a word that is written at once.

    Of two keys with one slot, the later stays. That may hide a change, and never feigns one.
    """

    def __init__(self) -> None:
        self._slots = np.frombuffer(mmap.mmap(-1, 8 * _SLOTS), np.int64)  # for forks

    def agrees(self, key: object, value: object) -> bool:
        """Notes the value, unless the key has another."""
        name, slot = divmod(derive(key), _SLOTS)
        ours, theirs = name << _VALUE_BITS | derive(value) % (1 << _VALUE_BITS), self._slots[slot]
        if theirs >> _VALUE_BITS == name:
            return bool(theirs == ours)
        self._slots[slot] = ours
        return True

    def move_to(self, memory: torch.Tensor) -> None:
        self._for_spawned, self._slots = memory, memory.numpy().view(np.int64)

    @cached_property
    def _for_spawned(self) -> torch.Tensor:
        memory = shared_bytes(self._slots.nbytes)
        memory.numpy().view(np.int64)[:] = self._slots
        return memory

    def __reduce__(self) -> str | tuple[Any, ...]:
        if context.get_spawning_popen() is None:
            return "TABLE"
        self.move_to(self._for_spawned)
        return _table_of_parent, (self._for_spawned,)


TABLE = _Table()  # a dataset takes it along to a worker that is spawned


def _table_of_parent(memory: torch.Tensor) -> _Table:
    if memory.is_shared():  # and not a copy, as cloudpickle makes
        TABLE.move_to(memory)
    return TABLE


class SharedVersions(UserDict[str, Version]):
    """Refuses to note a version if another process has noted another under the same `name`."""

    def __init__(self, name: object, noted: Versions | None = None) -> None:
        super().__init__()
        self._name = name
        if noted is not None:
            self.data = noted  # type: ignore[assignment]

    def __setitem__(self, url: str, version: Version) -> None:
        for place, fact in enumerate(version):
            if fact is not None and not TABLE.agrees((self._name, url, place), fact):
                raise replaced(url)
        self.data[url] = version

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedVersions, (self._name,)  # on another host, the same files have other times
