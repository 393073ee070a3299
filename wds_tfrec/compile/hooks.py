"""Calls the user's `shard_selection` and `shard_shuffle`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..stages.randomness import seeded_aside
from ..storage.urls import shown

Hook = Callable[[list[str]], list[str]]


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


def shuffled_by(
    hook: Hook, urls: Sequence[str], is_resume: bool, shards: list[int], own: list[int], seed: int
) -> list[int]:
    """A worker's shards: the hook's choice of the rank's `shards`, or `own` in the hook's order."""

    def ask() -> list[int]:
        with seeded_aside(seed):
            return places_chosen(hook, urls, shards)

    chosen = ask()
    if is_resume and any(ask() != chosen for _ in range(8)):
        raise ValueError(
            "Can't resume within an epoch: shard_shuffle gives another result each time. "
            "Seed it, use workers (which seed it), or use shardshuffle=True in its place."
        )
    # Each worker has its own permutation, so only the input order can be split safely.
    is_own = set(own).__contains__
    return list(filter(is_own, chosen)) if sorted(chosen) == sorted(shards) else chosen
