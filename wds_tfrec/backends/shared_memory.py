"""Memory that a process shares with its workers."""

from __future__ import annotations

import mmap
from multiprocessing import context
from typing import Any

import numpy as np
import torch

from ..forking import cached_property


def shared_bytes(size: int) -> torch.Tensor:
    # As torch's own collation does. `share_memory_()` would copy, on OpenMP threads that leave a
    # forked child hanging.
    try:
        storage = torch.UntypedStorage._new_shared(size)
    except RuntimeError as error:
        raise OSError(
            f"Workers need shared memory, and {size:,} bytes of it were refused: {error}. If "
            "/dev/shm is full, make it larger (docker run --shm-size), or use num_workers=0."
        ) from None
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


class SharedNumbers:
    """Whole numbers that running workers see change. Only a spawned one needs /dev/shm for that."""

    def __init__(self, *values: int) -> None:
        self._copies = [np.frombuffer(mmap.mmap(-1, 8 * len(values)), np.int64)]  # for forks
        self.set(*values)

    def get(self) -> list[int]:
        return list(self._copies[0].tolist())

    def set(self, *values: int) -> None:
        for copy in self._copies:
            copy[:] = values

    @cached_property
    def _for_spawned(self) -> torch.Tensor:
        """XLA's threads spawn workers at the same time, and all must get the same."""
        return shared_bytes(self._copies[0].nbytes)

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None:  # a copy goes its own way
            return SharedNumbers, tuple(self.get())
        self._copies[1:] = [self._for_spawned.numpy().view(np.int64)]
        self.set(*self.get())
        return object.__new__, (SharedNumbers,), self._for_spawned

    def __setstate__(self, memory: torch.Tensor) -> None:
        self._for_spawned, self._copies = memory, [memory.numpy().view(np.int64)]
