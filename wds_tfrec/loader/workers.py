"""The dataset as a Loader's workers run it: any pass, with every outcome sent as a parcel."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Generator, Iterator
from typing import Any

import cloudpickle
from torch.utils.data import DataLoader, IterableDataset

from ..backends.ranks import Rank, assumed
from ..dataset import TFRecordDataset
from ..dataset.chain import current_layout
from ..dataset.run import Run
from ..plan.state import State
from ..stages.surroundings import Surroundings, inner_epoch
from .parcels import Note, Packer, Parcel, shared_bytes

_MAILBOX_BYTES = 16 << 20  # for a state, whose pages are only touched as needed


class WorkerDataset(IterableDataset[Any]):
    """Runs whichever pass `prepare` has named, in a worker or in the training process."""

    def __init__(
        self, dataset: Any, batched: Callable[[Any], Any], threads: int, depth: int
    ) -> None:
        self._dataset, self._batched, self._threads, self._depth = dataset, batched, threads, depth
        self._mailbox = shared_bytes(_MAILBOX_BYTES)  # which also reaches persistent workers
        self._run: Run | None = None

    def interrupt(self) -> None:
        """Another thread may call it, to end a read that waits."""
        if self._run:
            self._run.close_sources()

    def prepare(self, rank: Rank, state: State) -> None:
        """Says what the next pass is."""
        message = pickle.dumps((rank, state))
        self._mailbox.numpy().data[: len(message)] = message

    def __iter__(self) -> Iterator[Any]:
        return map(Packer().pack, self.parcels())

    def parcels(self) -> Generator[Parcel, None, None]:
        rank, state = pickle.loads(self._mailbox.numpy().data)
        layout, warnings = current_layout(rank), list[str]()
        run = None

        def note(has_batch: bool = False, origin: Any = None, error: Any = None) -> Note:
            said, warnings[:] = warnings[:], []
            if not run:
                return Note(layout.worker, has_batch, origin, warnings=said, error=error)
            tally = run.tally
            so_far = dict(tally.counts), tally.seconds.copy(), tally.closed_up
            return Note(layout.worker, has_batch, origin, *so_far, said, error)

        # DataLoader asks worker 0 first, so those ahead of the one that is due pass their turn.
        if state.is_ahead(layout.worker):
            yield None, note()
        try:
            if isinstance(self._dataset, TFRecordDataset):
                options = {"threads": self._threads, "depth": self._depth, "warn": warnings.append}
                run = self._run = self._dataset._run(layout, state, **options)
            for origin, batch in run or self._foreign(rank, state):
                yield batch, note(has_batch=True, origin=origin)
        except Exception as error:
            last = note(error=error)
        else:
            last = note()
        yield None, last

    def _foreign(self, rank: Rank, state: State) -> Iterator[tuple[None, Any]]:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(state.epoch)
        items = Surroundings(inner_epoch(state)).iterate(lambda: self._batched(self._dataset))
        while True:
            with assumed(rank):
                item = next(items, self)
            if item is self:
                return
            yield None, item

    def __getstate__(self) -> dict[str, Any]:
        # Lambdas and local functions must survive spawn; our dataset sees to its own.
        state = {**vars(self), "_batched": cloudpickle.dumps(self._batched)}
        if not isinstance(self._dataset, TFRecordDataset):
            state["_dataset"] = cloudpickle.dumps(self._dataset)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, cloudpickle.loads(value) if isinstance(value, bytes) else value)


def has_lost_a_worker(loader: DataLoader[Any]) -> bool:
    """Persistent workers may die during a training step, where torch raises past us."""
    workers = getattr(loader._iterator, "_workers", ())
    return not all(worker.is_alive() for worker in workers)


def with_last_marked(parcels: Iterator[Parcel]) -> Generator[Parcel, None, None]:
    """Looks one batch ahead, so that the last batch of a pass is known to be that.

    Notes with no batch ride on the batch before them, or on an empty parcel at the start.
    """
    held: Parcel = None, Note(0)
    try:
        for parcel in parcels:
            if parcel[1].has_batch:
                if held[1].has_batch or held[1].following:
                    yield held
                held = parcel
            else:
                held[1].following.append(parcel[1])
                if parcel[1].error:
                    break
        else:
            held[1].is_last = True
    except Exception as error:  # such as a worker's death
        held[1].following.append(Note(0, error=error))
    del parcels  # ends the workers now, and not when the consumer next asks
    yield held
