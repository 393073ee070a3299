"""The public loader."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Literal

import torch
import webdataset as wds
from torch.utils.data import IterableDataset

from ..backends import delivery
from ..backends.callers import Wrapping, wrapping
from ..backends.cores import cores_of_a_rank
from ..backends.ranks import Rank, RankFinder, replica_thread, xla_replica, xla_replicas_here
from ..compile.recipe import Recipe
from ..dataset import TFRecordDataset
from ..dataset.chain import at_least
from ..dataset.common_facts import common_facts
from ..dataset.places import LOOK_BATCHES, places_of
from ..dataset.promises import check_repeats, check_shapes, check_steps, length_of, why_no_batch
from ..dataset.run import budget_of
from ..dataset.schedule import Schedule, schedule_of
from ..engine.budget import DEFAULT_BYTES, Budget
from ..plan.state import State
from ..plan.steps import Layout, ceil_div, in_turn
from ..stages.collation import collate
from ..state.loading import load
from ..state.saving import obstacle_to_resuming, save
from . import lightning
from .arguments import check_arguments, check_arrays, checked_bytes
from .in_process import InProcess
from .making import Maker, Settings
from .parcels import Note, Parcel
from .progress import Progress
from .workers import Workers
from .wrappers import Wrappers

_NO_BATCH = "This epoch has no batch."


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
        prefetch_bytes: float | None = None,
        pin_memory: bool = False,
        arrays: Literal["torch", "numpy"] = "torch",
        **options: Any,
    ) -> None:
        self._arrays, self._pin = arrays, pin_memory
        self._deliver_to(device, {k: options.pop(k) for k in delivery.XLA_OPTIONS if k in options})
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
        self._threads = None if num_threads is None else at_least(0, num_threads, "num_threads")
        self._depth = at_least(
            1, 2 if prefetch_factor is None else prefetch_factor, "prefetch_factor"
        )
        self._prefetch_bytes, self._options = checked_bytes(prefetch_bytes), options
        self._replica = xla_replica()  # only this thread can tell
        self._places, self._thread = places_of(dataset), replica_thread()
        place, self._told = self._places.get(self._thread)
        tell_chain = partial(self._places.put, self._thread)
        self._progress = Progress(place, max(num_workers, 1), tell_chain)
        self._workers: Workers | None = None  # if they are persistent
        self._pass: Callable[[], Generator[Parcel, None, None] | None] = lambda: None
        self._in_process = InProcess()
        self._passes = 0
        self._under_way: Schedule | None = None
        self._warned: set[str] = set()
        self._wrappers = Wrappers(self._progress)
        is_ours = isinstance(dataset, TFRecordDataset)
        self._agreement = dataset._agreement.for_a_loader() if is_ours else None
        self.sampler = lightning.Sampler(self, self._progress)

    def _deliver_to(self, device: Any, xla_options: dict[str, Any]) -> None:
        check_arrays(self._arrays, device, self._pin)
        self.device = None if device is None else delivery.own_device(device)
        self._is_xla = self.device is not None and self.device.type == "xla"
        self._xla_options = xla_options
        if self._is_xla:
            delivery.mark_as_mp_device_loader(self)

    @property
    def epoch(self) -> int:
        """The epoch in progress or about to start. It advances with its last batch."""
        return self._progress.start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. The present one keeps a loaded position."""
        self._end_pass()
        self._progress.set_epoch(at_least(0, epoch, "the epoch"))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch received, as a small dict that JSON can hold."""
        self._wrappers.check_position_is_known()
        recipe, (position, for_lightning) = self._recipe(), self.sampler.position_to_save()
        if obstacle := obstacle_to_resuming(recipe, position):
            self._warn(f"This state can't be resumed: {obstacle}. Save at the end of an epoch.")
        return save(recipe, self._layout(), position) | for_lightning

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next pass continue exactly, or raises ValueError with the reason."""
        position = load(self._recipe(), self._layout(), state_dict)
        self._end_pass()
        _, self._told = self._places.get(self._thread)  # the state overrules its set_epoch
        self._progress.move_to(position)

    def skip(self, steps: int) -> None:
        """Moves on as if so many batches had been received, across epochs too."""
        steps = at_least(0, steps, "the steps to skip")
        self._follow_dataset()
        if self._pass() is None and self._progress.was_a_look:
            self._progress.move_to(self._progress.start)
        while steps:
            self._end_pass()
            self._progress.move_to(self._progress.position)
            steps -= self._seek(steps) or self._discard(steps)
        self._end_pass()
        self._progress.move_to(self._progress.position)

    def _seek(self, steps: int) -> int:
        """How many of these steps it has passed over without making them."""
        recipe, state = self._recipe(), self._progress.start
        if not (recipe and (schedule := self._schedule(recipe, state)).can_seek):
            return 0
        workers, done = schedule.layout.workers, sum(state.received)
        length = sum(schedule.steps_of(worker) or 0 for worker in range(workers))
        if schedule.program.is_endless or done + steps < length:
            self._progress.move_to(replace(state, received=in_turn(done + steps, workers), last=()))
            return steps
        epochs = 1 if state.is_within_epoch or not length else steps // length
        if length:
            self._progress.move_to(state.at_epoch(state.epoch + epochs))
        return epochs * length - done

    def _steps_done(self) -> int | None:
        """How many of `len` the next pass leaves out, if that is known."""
        recipe, state = self._recipe(), self._progress.start
        if not (recipe and recipe.length is None):
            return None
        try:
            left = length_of(self._schedule(recipe, state)) - sum(state.received)
        except TypeError:
            return None
        return len(self) - left

    def _discard(self, steps: int) -> int:
        was_begun = self._progress.start.is_within_epoch
        made = sum(1 for _ in islice(self._parcels(), steps))
        if not (made or was_begun):
            raise ValueError("Can't skip any steps: an epoch of this dataset has no batch.")
        return made

    def stats(self) -> dict[str, Any]:
        """This rank's counters and times, for the pass in progress or the last one."""
        stats = self._progress.stats()
        if (recipe := self._recipe()) and recipe.members:
            passes = self._schedule(recipe, self._progress.last_pass).passes_reached()
            stats["sources"] = {
                name: {"items": self._progress.total(f"source {source}"), "passes": passes[source]}
                for source, (name, _) in enumerate(recipe.members)
            }
        return stats

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        is_trusted = lightning.join_training() is not None
        if (recipe := self._recipe()) and recipe.length is None:
            start = self._progress.start if self._pass() else self._progress.next_start
            length = length_of(self._schedule(recipe, State(start.epoch, start.restarts)))
            self._progress.is_len_trusted |= is_trusted
            return length
        items, size = len(self.dataset), self._batch_size or 1
        return items // size if self._drop_last else ceil_div(items, size)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        begin = self._agreed_parcels
        return self.sampler.batches(begin) or self._wrappers.batches(self, begin)

    def _agreed_parcels(self) -> Iterator[Parcel]:
        """Begins a pass that fails unless all ranks make the same one."""
        parcels = self._parcels()
        if not (self._agreement and (recipe := self._recipe())):
            return parcels
        return self._agreement.watched(
            parcels,
            self._rank(),
            lambda: common_facts(self._schedule(recipe, self._progress.start)),
            LOOK_BATCHES,
            Wrapping(ahead=wrapping().ahead),
        )

    def _parcels(self) -> Iterator[Parcel]:
        """Begins a pass."""
        self._end_pass()
        self._follow_dataset()
        self._progress.begin_pass(self._wrappers.unseen(self))
        arriving = self._arriving()
        self._pass = weakref.ref(arriving)
        return self._received(arriving, self._passes)

    def _received(self, arriving: Generator[Parcel, None, None], number: int) -> Iterator[Parcel]:
        progress, is_finished = self._progress, False
        with closing(arriving):
            for parcel in arriving:
                note = parcel[1]
                start = progress.start if note.is_last else None
                progress.receive(note)
                is_finished = note.is_last
                if note.warnings or note.following:
                    self._relay_warnings(note)
                if self._under_way and note.counts.get("repeats"):
                    self._warn(check_repeats(self._under_way, progress.total, progress.batches))
                if start and not (progress.batches or start.is_within_epoch):
                    schedule, records = self._under_way, progress.total("records")
                    self._warn(why_no_batch(schedule, records) if schedule else _NO_BATCH)
                if note.has_batch:
                    yield parcel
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
        layout = self._layout()
        if recipe := self._recipe():
            schedule = self._under_way = self._schedule(recipe, self._progress.start)
            schedule.count_changed_filter()
            check_steps(schedule)
            check_shapes(recipe, layout.ranks)
            _ = schedule.orders, schedule.is_counted and schedule.total  # not in every worker
            for source in schedule.sources:
                source.recipe.catalog.storage.preload(source.recipe.catalog.urls[0])
        budget = self._budget(recipe)
        if self.device and self._is_xla:  # whose queues hold finished batches too
            budget = budget._replace(batches=budget.batches / 2)
        with closing(self._made(layout, budget)) as parcels:
            waited = self._progress.add_wait
            if self.device and self._is_xla:
                yield from delivery.to_xla_device(
                    parcels, self.device, self._xla_options, layout.ranks, budget.batches, waited
                )
            else:
                yield from delivery.to_torch_device(parcels, self.device, waited)

    def _budget(self, recipe: Recipe | None) -> Budget:
        """Of the whole rank."""
        if not (recipe and self._under_way):
            return Budget.of(self._prefetch_bytes or DEFAULT_BYTES)
        return budget_of(self._under_way, self._prefetch_bytes).part(max(self.num_workers, 1))

    def _made(self, layout: Layout, budget: Budget) -> Generator[Parcel, None, None]:
        rank, state = Rank(layout.rank, layout.ranks), self._progress.start
        pin = None if self._is_xla else delivery.pinner(self.device, self._pin)
        if not self.num_workers:
            return self._in_process.parcels(self._maker, self._recipe(), rank, state, budget, pin)
        workers = self._workers
        if not (workers and workers.can_go_on):
            workers = self._workers = None  # which ends those that are left
            workers = Workers(self._maker(), self.num_workers, rank, self._options)
        if workers.is_persistent:
            self._workers = workers
        return workers.parcels(rank, state, budget.batches, pin)

    def _maker(self) -> Maker:
        threads = self._threads
        if threads is None:  # only now, since Lightning starts its ranks after the Loader is built
            threads = 1 if self.num_workers else cores_of_a_rank(xla_replicas_here())
        settings = Settings(threads, self._depth, self._prefetch_bytes, self._arrays)
        dataset = self._batched(self.dataset) if self._recipe() else self.dataset
        return Maker(dataset, self._batched, settings)

    def _relay_warnings(self, note: Note) -> None:
        for each in (note, *note.following):
            for message in each.warnings:
                self._warn(message)

    def _warn(self, message: str) -> None:
        if message and message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _end_pass(self) -> None:
        with self._wrappers.ending_pass():
            self._passes += 1
            self.sampler.feed.pass_ended()
            if arriving := self._pass():
                arriving.close()

    def _follow_dataset(self) -> None:
        """Its `set_epoch` counts as the loader's."""
        if self._told != (told := self._places.get(self._thread)[1]):
            self._told = told
            self.set_epoch(told[0])

    def _schedule(self, recipe: Recipe, state: State) -> Schedule:
        return schedule_of(recipe, self._layout(), state)

    def _recipe(self) -> Recipe | None:
        if not isinstance(self.dataset, TFRecordDataset):
            return None
        return (self._batched(self.dataset) if self._batch_size else self.dataset)._recipe

    def _rank(self) -> Rank:
        finder = self.dataset._ranks if isinstance(self.dataset, TFRecordDataset) else RankFinder()
        return finder.find(self._replica)

    def _layout(self) -> Layout:
        return Layout(*self._rank(), 0, max(self.num_workers, 1))
