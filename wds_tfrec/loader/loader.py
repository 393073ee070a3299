"""The public loader."""

from __future__ import annotations

import inspect
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import torch
import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset

from ..backends import delivery
from ..backends.cores import cores_of_a_rank
from ..backends.ranks import Rank, RankFinder, xla_replica, xla_replicas_here
from ..dataset import TFRecordDataset
from ..dataset.chain import at_least
from ..dataset.recipe import Recipe
from ..dataset.schedule import Schedule
from ..plan.steps import Layout, ceil_div
from ..stages.collation import collate
from . import lightning, state
from .arguments import check_arguments
from .in_process import InProcess
from .parcels import Note, Parcel, Unpacker
from .progress import Progress
from .workers import WorkerDataset, has_lost_a_worker, with_last_marked
from .wrappers import Wrappers

_MAP_DROPPED = (
    "A map dropped a sample by returning None. Other ranks can't know of that, so to resume "
    "exactly this rank needs its own state. Drop with .select(...), and rank 0's is enough."
)


class Loader:
    """Delivers a dataset's batches to a device, epoch after epoch, and can resume anywhere.

    `options` are those of `DataLoader` and, on XLA, of `MpDeviceLoader`; see docs/api.md.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        num_workers: int = 0,
        num_threads: int | None = None,
        device: str | int | torch.device | None = None,
        batch_size: int | None = None,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        prefetch_factor: int | None = None,
        pin_memory: bool = False,
        **options: Any,
    ) -> None:
        self.device = None if device is None else delivery.own_device(device)
        self._is_xla = self.device is not None and self.device.type == "xla"
        if self._is_xla:
            delivery.mark_as_mp_device_loader(self)
        self._xla_options = {k: options.pop(k) for k in delivery.XLA_OPTIONS if k in options}
        check_arguments(dataset, options, {} if self._is_xla else self._xla_options)
        if num_workers and not isinstance(dataset, IterableDataset):
            raise TypeError(
                f"Each worker would repeat all of this {type(dataset).__name__}: use num_workers=0."
            )
        if batch_size is None and (drop_last or collate_fn):
            raise ValueError(
                "drop_last and collate_fn need batch_size; or use dataset.batched(...)."
            )

        def batched(items: Any) -> Any:
            if batch_size is None:
                return items
            arguments = (batch_size, collate_fn or collate, not drop_last)
            is_ours = isinstance(items, TFRecordDataset)
            return items.batched(*arguments) if is_ours else wds.batched(*arguments)(items)

        self.dataset, self.num_workers = dataset, at_least(0, num_workers, "num_workers")
        self._batched, self._batch_size, self._drop_last = batched, batch_size, drop_last
        if num_threads is None:
            num_threads = 1 if num_workers else cores_of_a_rank(xla_replicas_here())
        self._threads = at_least(0, num_threads, "num_threads")
        self._depth = at_least(
            1, 2 if prefetch_factor is None else prefetch_factor, "prefetch_factor"
        )
        self._pin, self._options = pin_memory, options
        self._replica = xla_replica()  # only this thread can tell
        self._progress = Progress(
            dataset._epochs.epoch if self._recipe() else 0, max(num_workers, 1)
        )
        self._seen_set_epoch_calls = self._set_epoch_calls()
        self._workers: tuple[WorkerDataset, DataLoader[Any]] | None = None
        self._pass: Callable[[], Generator[Parcel, None, None] | None] = lambda: None
        self._in_process = InProcess(self._threads, self._depth)
        self._passes = 0
        self._warned: set[str] = set()
        self._wrappers = Wrappers(self._progress)

    @property
    def epoch(self) -> int:
        """The epoch in progress or about to start. It advances with its last batch."""
        return self._progress.start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. The present one keeps a loaded position."""
        self._end_pass()
        self._progress.set_epoch(at_least(0, epoch, "the epoch"))

    @property
    def sampler(self) -> Any:
        """Stands in for a DistributedSampler, whose `set_epoch` Lightning calls."""
        return SimpleNamespace(
            set_epoch=lambda epoch: self._move_on(self._wrappers.epoch_when_told(epoch))
        )

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch received, as a small dict that JSON can hold."""
        recipe, position = self._recipe(), self._wrappers.position_of_the_loop()
        if obstacle := state.obstacle_to_resuming(recipe, position):
            self._warn(f"This state can't be resumed: {obstacle}. Save at the end of an epoch.")
        return state.save(recipe, self._layout(), position)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next pass continue exactly, or raises ValueError with the reason."""
        position = state.load(self._recipe(), self._layout(), state_dict, self._warn)
        self._end_pass()
        self._seen_set_epoch_calls = self._set_epoch_calls()  # the state overrules them
        self._progress.move_to(position)
        self._wrappers.state_was_loaded()

    def stats(self) -> dict[str, Any]:
        """This rank's counters and times, for the pass in progress or the last one."""
        stats = self._progress.stats()
        if (recipe := self._recipe()) and recipe.members:
            passes = state.passes_reached(recipe, self._layout(), self._progress.last_pass)
            stats["sources"] = {
                name: {"items": self._progress.total(f"source {source}"), "passes": passes[source]}
                for source, (name, _) in enumerate(recipe.members)
            }
        return stats

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        if lightning.hides_state():  # this is the one call that gets through its wrapper
            self._warn(lightning.HIDDEN_STATE)
        if (recipe := self._recipe()) and recipe.length is None:
            position = self._progress.start.at_epoch(self.epoch)
            return Schedule(recipe, self._layout(), position).length()
        items, size = len(self.dataset), self._batch_size or 1
        return items // size if self._drop_last else ceil_div(items, size)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return self._wrappers.batches(self._parcels, self._move_on, self._warn)

    def _move_on(self, epoch: int) -> None:
        """Like `set_epoch`, but it keeps a pass that has yet to start."""
        if epoch == self.epoch:
            return
        arriving = self._pass()
        if arriving and inspect.getgeneratorstate(arriving) == inspect.GEN_CREATED:
            self._progress.set_epoch(epoch)
        else:
            self.set_epoch(epoch)

    def _parcels(self) -> Iterator[Parcel]:
        """Begins a pass."""
        self._end_pass()
        if self._seen_set_epoch_calls != self._set_epoch_calls():
            self._seen_set_epoch_calls = self._set_epoch_calls()
            self.set_epoch(self.dataset._epochs.epoch)
        if self._progress.begin_pass() > 1 and not self._wrappers.choose_epochs:
            self._warn(
                "The last pass was left before its end, so this one starts the same epoch again. "
                "Call loader.set_epoch(n) to move on, or use with_epoch(steps) for shorter epochs."
            )
        arriving = self._arriving()
        self._pass = weakref.ref(arriving)
        return self._received(arriving, self._passes)

    def _received(self, arriving: Generator[Parcel, None, None], number: int) -> Iterator[Parcel]:
        is_finished = False
        with closing(arriving):
            for batch, note in arriving:
                self._progress.receive(note)
                is_finished = note.is_last
                self._relay_warnings(note)
                if note.has_batch:
                    yield batch, note
                for later in note.following:
                    if later.error:
                        self._workers = None  # persistent ones may have died
                        raise later.error
        if not is_finished and number != self._passes:
            raise RuntimeError(
                "This pass was ended by a newer one, or by set_epoch or load_state_dict. A Loader "
                "runs one pass at a time: use a second Loader for the other."
            )

    def _arriving(self) -> Generator[Parcel, None, None]:
        layout, position = self._layout(), self._progress.start
        if recipe := self._recipe():
            schedule = Schedule(recipe, layout, position)
            schedule.check()
            for stock in schedule.stocks:  # once here, and not in every worker
                _ = schedule.is_counted and stock.counts, stock.blocks
                stock.recipe.catalog.storage.preload(stock.recipe.catalog.urls[0])
        with closing(with_last_marked(self._from_workers(layout))) as parcels:
            if self.device and self._is_xla:
                options = self._xla_options
                yield from delivery.to_xla_device(
                    parcels, self.device, options, layout.ranks, self._progress.add_wait
                )
            else:
                yield from delivery.to_torch_device(
                    parcels, self.device, self._pin, self._progress.add_wait
                )

    def _from_workers(self, layout: Layout) -> Iterator[Parcel]:
        if not self.num_workers:
            pins = not self._is_xla and delivery.pins(self.device, self._pin)
            position, rank = self._progress.start, Rank(layout.rank, layout.ranks)
            return self._in_process.parcels(self._served, self._recipe(), rank, position, pins)
        if self._workers and has_lost_a_worker(self._workers[1]):
            self._workers = None
        if self._workers:
            served, workers = self._workers
        else:
            served = self._served()
        served.prepare(Rank(layout.rank, layout.ranks), self._progress.start)
        if not self._workers:
            workers = DataLoader(
                served,
                batch_size=None,
                num_workers=self.num_workers,
                collate_fn=tuple,  # which leaves a packed parcel as it is
                prefetch_factor=self._depth,
                # A private one, so that starting a pass draws nothing from the training process's.
                generator=torch.Generator().manual_seed(torch.initial_seed() // 2 + layout.rank),
                **self._options,
            )
            if workers.persistent_workers:
                self._workers = served, workers
        return map(Unpacker().unpack, workers)

    def _served(self) -> WorkerDataset:
        dataset = self._batched(self.dataset) if self._recipe() else self.dataset
        return WorkerDataset(dataset, self._batched, self._threads, self._depth)

    def _relay_warnings(self, note: Note) -> None:
        for each in (note, *note.following):
            for message in each.warnings:
                self._warn(message)
        if (
            self._progress.map_dropped
            and _MAP_DROPPED not in self._warned
            and self._rank().ranks > 1
        ):
            self._warn(_MAP_DROPPED)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _end_pass(self) -> None:
        self._passes += 1
        self._wrappers.pass_ended()
        if arriving := self._pass():
            arriving.close()

    def _set_epoch_calls(self) -> int:
        return self.dataset._epochs.calls if isinstance(self.dataset, TFRecordDataset) else 0

    def _recipe(self) -> Recipe | None:
        if not isinstance(self.dataset, TFRecordDataset):
            return None
        return (self._batched(self.dataset) if self._batch_size else self.dataset)._recipe

    def _rank(self) -> Rank:
        finder = self.dataset._ranks if isinstance(self.dataset, TFRecordDataset) else RankFinder()
        return finder.find(self._replica)

    def _layout(self) -> Layout:
        return Layout(*self._rank(), 0, max(self.num_workers, 1))
