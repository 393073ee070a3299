"""The passes of a Loader that has no workers."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

import numpy as np
import torch

from ..backends.ranks import Rank
from ..backends.tensors import as_arrays, map_tensors
from ..compile.compiler import compile_recipe
from ..compile.program import Program
from ..compile.recipe import Recipe
from ..engine.budget import Budget, growing
from ..plan.state import State
from ..stages.columns import Names
from ..stages.sizes import nbytes_of
from ..storage import local_path
from .background import Background
from .making import Maker
from .parcels import Note, Parcel, with_last_marked

Pin = Callable[[Any], Any]

_MOST_BATCHES = 32  # the engine looks ahead too, and more would only leave the processor's cache
_PATIENCE_SECONDS = 0.1, 2.0  # before a thread's sources are closed under it, and after
_MOST_FETCHED_EARLY = 0.1  # of the next epoch, from a store


class InProcess:
    """A chain with no code of the user's runs on its own thread, and may start its next epoch."""

    def __init__(self) -> None:
        self._early: dict[str, Any] = {}  # the pass that was started early, and what it is
        weakref.finalize(self, _give_up, self._early)

    def __reduce__(self) -> tuple[Any, ...]:
        return InProcess, ()  # a copy has no pass under way

    def parcels(
        self,
        new_maker: Callable[[], Maker],
        recipe: Recipe | None,
        rank: Rank,
        state: State,
        budget: Budget,
        pin: Pin | None,
    ) -> Generator[Parcel, None, None]:
        maker, program = new_maker(), compile_recipe(recipe) if recipe else None
        settings = maker.settings
        if not (recipe and program and (settings.threads > 1 or pin)) or program.calls_the_user:
            parcels = _converted(maker.parcels(rank, state), program, settings.arrays)
            return _pinned_aside(parcels, pin) if pin else with_last_marked(parcels)

        def start(state: State) -> Background:
            maker, is_urgent = new_maker(), Event()
            parcels = _converted(maker.parcels(rank, state, is_urgent), program, settings.arrays)
            marked, hurry = with_last_marked(_finished(parcels, pin)), partial(_hurry, maker)
            most_batches = max(_MOST_BATCHES, settings.depth)
            return Background(marked, hurry, budget.batches, most_batches, is_urgent)

        return self._in_background(start, recipe, rank, state, budget)

    def _in_background(
        self,
        start: Callable[[State], Background],
        recipe: Recipe,
        rank: Rank,
        state: State,
        budget: Budget,
    ) -> Generator[Parcel, None, None]:
        def identity(state: State) -> tuple[Any, ...]:
            fresh = state if any(state.received) else replace(state, received=(), last=())
            return recipe, rank, fresh, os.getpid(), _versions(recipe)

        if self._early and self._early["identity"] != identity(state):
            _give_up(self._early)
        background = self._early.pop("background", None) or start(state)
        self._early.clear()
        may_start_next, first = _can_read_early(recipe), None
        with closing(background.parcels()) as parcels:
            for parcel in parcels:
                first = first or parcel[1]
                if may_start_next and (last := background.last_note):
                    may_start_next = False
                    is_cheap = recipe.catalog.is_local or _fetches_little(first, last, budget)
                    if is_cheap and background.has_time_to_spare:
                        following = state.at_epoch(state.epoch + 1)
                        following = replace(following, keeps_len=state.keeps_len)
                        self._early.update(
                            identity=identity(following), background=start(following)
                        )
                yield parcel


def _converted(
    parcels: Generator[Parcel, None, None], program: Program | None, arrays: str
) -> Generator[Parcel, None, None]:
    """All numbers become tensors, or all arrays, as they do on their way from a worker."""
    # A user's code may fill the same memory again while the loader looks ahead.
    copies = not program or program.runs_user_code
    if program and program.collates_last:
        return _changed(parcels, _without_tensors) if arrays == "numpy" else parcels
    if arrays == "numpy":
        return _changed(parcels, partial(as_arrays, change=np.copy if copies else np.asarray))
    return _changed(parcels, partial(map_tensors, change=torch.clone if copies else lambda t: t))


def _without_tensors(batch: Any) -> Any:
    """A batch of the fast path has none, and a look at its types is all that it should cost."""
    is_done = type(batch) is dict and set(map(type, batch.values())) <= {np.ndarray, Names}
    return batch if is_done else as_arrays(batch)


def _changed(
    parcels: Generator[Parcel, None, None], change: Callable[[Any], Any]
) -> Generator[Parcel, None, None]:
    with closing(parcels):
        for batch, note in parcels:
            yield change(batch), note


def _finished(parcels: Generator[Parcel, None, None], pin: Pin | None) -> Iterator[Parcel]:
    with closing(parcels):
        for batch, note in parcels:
            note.nbytes = nbytes_of(batch)
            yield pin(batch) if pin else batch, note


def _pinned_aside(
    parcels: Generator[Parcel, None, None], pin: Pin
) -> Generator[Parcel, None, None]:
    """For batches that the asking thread must make. Each is pinned during the step before it."""
    thread = ThreadPoolExecutor(1, "wds_tfrec_pinning")
    try:
        futures = _changed(parcels, lambda batch: thread.submit(pin, batch))
        with closing(with_last_marked(futures)) as marked:
            for future, note in marked:
                yield future and future.result(), note
    finally:
        thread.shutdown(wait=False, cancel_futures=True)


def _hurry(maker: Maker, background: Background) -> None:
    if not background.join(_PATIENCE_SECONDS[0]):
        maker.interrupt()
        background.join(_PATIENCE_SECONDS[1])


def _fetches_little(first: Note, last: Note, budget: Budget) -> bool:
    """Whether a first batch needs only a small part of an epoch's bytes, going by this epoch."""
    used, total = first.counts.get("bytes", 0), last.counts.get("bytes", 0)
    return used + growing(budget.fetched, used) <= _MOST_FETCHED_EARLY * total


def _can_read_early(recipe: Recipe) -> bool:
    """Only if a change to the shards between two epochs would show, or counts rule one out."""
    if recipe.members:
        return all(_can_read_early(source) for _, source in recipe.members)
    catalog = recipe.catalog
    return not catalog.has_pipes and (catalog.is_local or recipe.can_count)


def _versions(recipe: Recipe) -> list[Any]:
    found = []
    for url in filter(local_path, recipe.catalog.urls):
        with suppress(OSError):  # reading will report it
            found.append(recipe.catalog.storage.version(url))
    return found


def _give_up(early: dict[str, Any]) -> None:
    if background := early.pop("background", None):
        background.close()
