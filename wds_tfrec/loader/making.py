"""Runs any pass of a dataset, in a worker or not, and gives every outcome as a parcel."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from threading import Event
from typing import Any, NamedTuple

import cloudpickle

from ..backends.pickling import pickled
from ..backends.ranks import Rank, assumed
from ..dataset import TFRecordDataset
from ..dataset.chain import current_layout
from ..dataset.run import Run
from ..plan.state import State
from ..stages.surroundings import Surroundings, inner_epoch
from .parcels import Note, Parcel


class Settings(NamedTuple):
    """The options of `Run`."""

    threads: int
    depth: int
    prefetch_bytes: float | None
    arrays: str


class Maker:
    def __init__(self, dataset: Any, batched: Callable[[Any], Any], settings: Settings) -> None:
        self._dataset, self._batched, self.settings = dataset, batched, settings
        self.is_ours = isinstance(dataset, TFRecordDataset)
        self._run: Run | None = None

    def interrupt(self) -> None:
        """Another thread may call it, to end a read that waits."""
        if self._run:
            self._run.close_sources()

    def parcels(
        self, rank: Rank, state: State, is_urgent: Event | None = None
    ) -> Generator[Parcel, None, None]:
        layout, warnings = current_layout(rank), list[str]()
        run = None

        def note(has_batch: bool = False, origin: Any = None, error: Any = None) -> Note:
            said = tuple(warnings)
            del warnings[: len(said)]
            if not run:
                return Note(layout.worker, has_batch, origin, warnings=said, error=error)
            tally = run.tally
            counts, seconds = dict(tally.counts), tally.seconds.copy()
            return Note(
                layout.worker, has_batch, origin, counts, seconds, tally.closed_up, said, error
            )

        # DataLoader asks worker 0 first, so those ahead of the one that is due pass their turn.
        if state.is_ahead(layout.worker):
            yield None, note()
        try:
            if self.is_ours:
                options = {**self.settings._asdict(), "is_urgent": is_urgent}
                run = self._run = self._dataset._run(layout, state, warn=warnings.append, **options)
            for origin, batch in run or self._foreign(rank, state):
                yield batch, note(True, origin)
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
        state = {**vars(self), "_batched": pickled(self._batched)}
        if not self.is_ours:
            state["_dataset"] = pickled(self._dataset)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, cloudpickle.loads(value) if isinstance(value, bytes) else value)
