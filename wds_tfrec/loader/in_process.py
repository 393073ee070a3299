"""The passes of a Loader that has no workers."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import torch

from ..backends.ranks import Rank
from ..backends.tensors import map_tensors
from ..compile.compiler import compile_recipe
from ..compile.program import Program
from ..compile.recipe import Recipe
from ..plan.state import State
from ..storage import local_path
from .background import Background
from .parcels import Parcel
from .workers import WorkerDataset


class InProcess:
    """A chain with no code of the user's runs on its own thread, and may start its next epoch."""

    def __init__(self, threads: int, depth: int) -> None:
        self._threads, self._depth = threads, depth
        self._early: dict[str, Any] = {}  # the pass that was started early, and what it is
        weakref.finalize(self, _give_up, self._early)

    def __reduce__(self) -> tuple[Any, ...]:
        return InProcess, (self._threads, self._depth)  # a copy has no pass under way

    def parcels(
        self,
        served: Callable[[], WorkerDataset],
        recipe: Recipe | None,
        rank: Rank,
        state: State,
        pins: bool,
    ) -> Iterator[Parcel]:
        program = compile_recipe(recipe) if recipe else None
        if recipe and program and self._threads > 1 and not program.calls_the_user:
            return self._in_background(served, recipe, rank, state, pins)
        (dataset := served()).prepare(rank, state)
        return _with_tensors(dataset.parcels(), program)

    def _in_background(
        self,
        served: Callable[[], WorkerDataset],
        recipe: Recipe,
        rank: Rank,
        state: State,
        pins: bool,
    ) -> Iterator[Parcel]:
        def start(state: State) -> Background:
            (dataset := served()).prepare(rank, state)
            parcels = _with_tensors(dataset.parcels(), compile_recipe(recipe))
            if pins:
                parcels = _pinned(parcels, _cuda_device())
            return Background(parcels, dataset.interrupt, self._depth)

        def identity(state: State) -> tuple[Any, ...]:
            fresh = state if any(state.received) else replace(state, received=(), last=())
            return recipe, rank, fresh, os.getpid(), _versions(recipe)

        if self._early and self._early["identity"] != identity(state):
            _give_up(self._early)
        background = self._early.pop("background", None) or start(state)
        self._early.clear()
        may_start_next = _can_read_early(recipe)
        has_failed = False
        with closing(background):
            for batch, note in background:
                has_failed |= note.error is not None
                if may_start_next and background.has_ended:
                    may_start_next = False
                    if background.has_time_to_spare and not has_failed:
                        following = state.at_epoch(state.epoch + 1)
                        following = replace(following, keeps_len=state.keeps_len)
                        self._early.update(
                            identity=identity(following), background=start(following)
                        )
                yield batch, note


def _with_tensors(
    parcels: Generator[Parcel, None, None], program: Program | None
) -> Generator[Parcel, None, None]:
    """NumPy numbers become tensors, as they do on their way from a worker."""
    with closing(parcels):
        if program and program.collates_last:
            yield from parcels
            return
        # A user's code may fill the same memory again while the loader looks ahead.
        own = torch.clone if not program or program.runs_user_code else lambda tensor: tensor
        for batch, note in parcels:
            yield map_tensors(batch, own), note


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


def _cuda_device() -> int:
    return torch.cuda.current_device() if torch.cuda.is_available() else -1


def _pinned(parcels: Iterator[Parcel], device: int) -> Generator[Parcel, None, None]:
    """On another thread's own device, pinning would make a context on GPU 0."""
    with torch.cuda.device(device):
        for batch, note in parcels:
            yield map_tensors(batch, torch.Tensor.pin_memory), note
