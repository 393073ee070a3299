"""The passes of a Loader that has workers.

The loader's thread takes their batches in turn, as long as its queue has room, so they run ahead
of the training loop. While it waits for one, it unloads what the others send, so they go on too.
"""

from __future__ import annotations

import os
import pickle
import secrets
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from time import monotonic, sleep
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..backends.ranks import Rank
from ..backends.shared_memory import shared_bytes
from ..plan.state import State
from .background import Background
from .making import Maker
from .parcels import Parcel, with_last_marked
from .trays import Packed, Packer, Unpacker

_MAILBOX_BYTES = 16 << 20  # for a state, whose pages are only touched as needed
_MOST_BATCHES = 128  # for each worker: more than the window of a shuffle gives at once
_NAP_SECONDS = 0.0002, 0.02  # the first and the longest, of a worker that waits for a tray
_PATIENCE_SECONDS = 5.0  # for the batch under way when a pass is left, as in DataLoader


class Mailbox:
    """What the training process tells its workers, persistent ones too. Only it writes."""

    def __init__(self, workers: int) -> None:
        self.address = secrets.randbits(64)
        self._memory, self._head = shared_bytes(_MAILBOX_BYTES), 8 * (1 + workers)

    @property
    def ended(self) -> np.ndarray:
        """One number: the passes that have ended."""
        return self._memory.numpy()[:8].view(np.int64)

    @property
    def unloaded(self) -> np.ndarray:
        """For each worker, its parcels of this pass that no longer need their trays."""
        return self._memory.numpy()[8 : self._head].view(np.int64)

    def post(self, *message: Any) -> None:
        self.unloaded[:] = 0
        pickled = pickle.dumps(message)
        self._memory.numpy().data[self._head : self._head + len(pickled)] = pickled

    def read(self) -> Any:
        return pickle.loads(self._memory.numpy().data[self._head :])


class _WorkerDataset(IterableDataset[Any]):
    """Runs whichever pass the mailbox names."""

    def __init__(self, maker: Maker, mailbox: Mailbox) -> None:
        self._maker, self._mailbox, self._passes = maker, mailbox, 0

    def __iter__(self) -> Iterator[Packed]:
        self._passes += 1
        return self._packed(self._passes)

    def _packed(self, number: int) -> Iterator[Packed]:
        worker = get_worker_info()
        assert worker
        ended, unloaded, parent = self._mailbox.ended, self._mailbox.unloaded, os.getppid()

        def wait_for(parcels: int) -> bool:
            """Until so many are unloaded. It polls, since a lock would not survive a death."""
            nap = _NAP_SECONDS[0]
            while ended[0] < number and os.getppid() == parent:
                if unloaded[worker.id] >= parcels:
                    return True
                sleep(nap)
                nap = min(nap * 1.5, _NAP_SECONDS[1])
            return False

        if not wait_for(0):
            return
        (rank, state, room), settings = self._mailbox.read(), self._maker.settings
        packer = Packer(self._mailbox.address, settings.arrays, room, settings.depth, wait_for)
        with closing(self._maker.parcels(rank, state)) as parcels:
            for parcel in parcels:
                if (packed := packer.pack(parcel)) is None:
                    return
                del parcel
                yield packed


class Workers:
    """One set of processes, which serves one pass or, if persistent, many."""

    def __init__(self, maker: Maker, count: int, rank: Rank, options: dict[str, Any]) -> None:
        depth = maker.settings.depth
        # Someone else's dataset may have reasons to stay close to the loop.
        self._most_batches = max(_MOST_BATCHES, depth) * count if maker.is_ours else 1
        self._mailbox = Mailbox(count)
        self._loader = DataLoader(
            _WorkerDataset(maker, self._mailbox),
            batch_size=None,
            num_workers=count,
            collate_fn=_as_it_is,
            prefetch_factor=max(_MOST_BATCHES, depth) if maker.is_ours and count > 1 else depth,
            # A private one, so that starting a pass draws nothing from the training process's.
            generator=torch.Generator().manual_seed(torch.initial_seed() // 2 + rank.rank),
            **options,
        )
        self.is_persistent: bool = self._loader.persistent_workers
        self._passes = 0
        self._background: Background | None = None  # of the last pass that began well

    @property
    def can_go_on(self) -> bool:
        """Persistent workers may die during a training step, where torch raises past us."""
        processes = getattr(self._loader._iterator, "_workers", ())
        return self._background is not None and all(each.is_alive() for each in processes)

    def parcels(
        self, rank: Rank, state: State, room: float, pin: Callable[[Any], Any] | None
    ) -> Generator[Parcel, None, None]:
        """The queue has half of the room. Trays and batches before their turn share the rest."""
        if self._background:
            self._background.join()
        mailbox, self._background = self._mailbox, None
        mailbox.post(rank, state, room / 4 / self._loader.num_workers)
        self._passes += 1
        end = partial(mailbox.ended.fill, self._passes)
        try:
            packed: Any = iter(self._loader)
        except BaseException:
            end()
            raise
        hurry = partial(_hurry, end, [] if self.is_persistent else packed._workers)
        unpacker = Unpacker(mailbox.address, mailbox.unloaded, room / 4)
        marked = with_last_marked(_unpacked(packed, unpacker, pin, end))
        del packed  # the thread alone holds it, and the workers end when it lets go
        self._background = Background(marked, hurry, room / 2, self._most_batches)
        return self._background.parcels()


def _as_it_is(packed: Any) -> Any:
    return packed


def _unpacked(
    packed: Iterator[Packed],
    unpacker: Unpacker,
    pin: Callable[[Any], Any] | None,
    end: Callable[[], None],
) -> Generator[Parcel, None, None]:
    try:
        for batch, note in map(unpacker.unpack, packed):
            yield pin(batch) if pin else batch, note
    finally:
        end()
        unpacker.close()


def _hurry(end: Callable[[], None], processes: list[Any], background: Background) -> None:
    """Only the loader's thread may touch DataLoader's iterator, so this goes by the processes."""
    end()
    deadline = monotonic() + _PATIENCE_SECONDS
    while any(each.is_alive() for each in processes) and not background.join(0.05):
        if monotonic() > deadline or any(each.exitcode for each in processes):
            for process in processes:
                process.terminate()
            return
