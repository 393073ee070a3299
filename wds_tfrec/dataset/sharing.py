"""Applies the plan, and the user's hooks, to one consumer of a pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..plan.order import Order, Visit, size
from ..plan.seeds import derive, permutation
from ..plan.shares import Line, Remainder, ShardLine, share_of_shards, whole_shards
from ..plan.steps import ceil_div
from ..storage.urls import shown
from .randomness import seeded_aside
from .recipe import Hook

if TYPE_CHECKING:
    from .schedule import Schedule


class Lap(NamedTuple):
    """One pass over the data. Each has a plan of its own."""

    path: tuple[tuple[str, int], ...] = ()  # (stage, round) for each stage that went round again
    part: int = 0  # the round of a repeat that only lengthens the line
    borrows: bool = False  # the consumer's own share gave nothing, so it reads all the data

    def again(self, stage: str, number: int) -> Lap:
        return self._replace(path=(*self.path, (stage, number))) if number else self


class Sharing:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._recipe = schedule, schedule.recipe
        self._layout, self._position = schedule.layout, schedule.position

    def seed(self, lap: Lap, *purpose: object) -> int:
        return derive(self._recipe.seed, self._position.epoch, lap.path, *purpose)

    def order(self, lap: Lap) -> Order:
        layout, counts = self._layout, self._schedule.counts
        if lap.borrows:
            shards = self._shards(lap, layout.rank, layout.worker, among=self._recipe.selected)
            visits = whole_shards(shards.tolist(), counts)
        elif self._recipe.by_records and counts is not None:
            # Each record stands `times` in a row on the line, once for each round.
            times, span = self._schedule.times, self._schedule.cut.span(layout.rank, layout.worker)
            visits = self.line(lap).between(*(ceil_div(end - lap.part, times) for end in span))
        elif self._recipe.has_hook:
            visits = whole_shards(self._by_hooks(lap), counts)
        else:
            visits = share_of_shards(self._shards(lap).tolist(), counts, layout)
        return self._order(lap, len(self._position.earlier), visits, layout.rank, layout.worker)

    def line(self, lap: Lap) -> Line:
        """The records that this layout has to share out."""
        schedule = self._schedule
        assert schedule.counts is not None
        rotation = self.seed(lap, "rotation") if schedule.rotates else 0
        line: Line = ShardLine(self._shards(lap), schedule.counts, rotation)
        for number, (ranks, workers, steps) in enumerate(self._position.earlier):
            cut = schedule.cut_of(line.records, ranks, workers)
            line = Remainder(line, cut, steps, partial(self._order, lap, number))
        return line

    def size_by_shards(self, worker: int) -> int:
        layout = replace(self._layout, worker=worker)
        return size(share_of_shards(self._shards(Lap()).tolist(), self._schedule.counts, layout))

    def _order(self, lap: Lap, stint: int, visits: list[Visit], rank: int, worker: int) -> Order:
        recipe, window = self._recipe, self._recipe.window
        seed = self.seed(lap, "window", window and window.seed, stint, rank, worker)
        return Order(visits, recipe.lanes, window.size if window else 1, seed)

    def _shards(self, lap: Lap, *salt: int, among: Sequence[int] | None = None) -> np.ndarray:
        shards = (
            np.arange(len(self._recipe.catalog.urls)) if among is None else np.array(among, int)
        )
        if self._recipe.shuffles_shards:
            return shards[permutation(self.seed(lap, "shards", *salt), len(shards))]
        return shards

    def _by_hooks(self, lap: Lap) -> list[int]:
        recipe, layout, urls = self._recipe, self._layout, self._recipe.catalog.urls
        shards = self._shards(lap, among=recipe.selected).tolist()
        if recipe.selected is None:
            shards = shards[layout.rank :: layout.ranks]
        own = shards[layout.worker :: layout.workers]
        if (hook := recipe.shard_shuffle) is None:
            return own

        def ask() -> list[int]:
            with seeded_aside(self.seed(lap, "hook", layout.rank, layout.worker)):
                return places_chosen(hook, urls, shards)

        chosen = ask()
        if any(self._position.received) and any(ask() != chosen for _ in range(8)):
            raise ValueError(
                "Can't resume within an epoch: shard_shuffle gives another result each time. "
                "Seed it, use workers (which seed it), or use shardshuffle=True in its place."
            )
        # Each worker has its own permutation, so only the input order can be split safely.
        is_own = set(own).__contains__
        return list(filter(is_own, chosen)) if sorted(chosen) == sorted(shards) else chosen


class _Url(str):
    """Knows its place in the shard list, in which a URL may stand twice."""

    place = 0


def places_chosen(hook: Hook, urls: Sequence[str], offered: Sequence[int]) -> list[int]:
    given = [_Url(urls[place]) for place in offered]
    for each, place in zip(given, offered, strict=True):
        each.place = place
    by_text: dict[str, _Url] = {url: url for url in given}
    if (chosen := hook(list(given))) is None:
        raise TypeError("A shard hook must return a list of URLs, and this one returned None.")
    places = []
    for url in chosen:
        if url not in by_text:
            raise ValueError(f"A shard hook returned {shown(str(url))}, which it was not given.")
        places.append((url if isinstance(url, _Url) else by_text[url]).place)
    return places
