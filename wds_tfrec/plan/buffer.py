"""The shuffle of a stream whose length is not known."""

from __future__ import annotations

import random
from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def through_buffer(items: Iterator[T], size: int, initial: int, seed: int) -> Iterator[T]:
    """Gives a random item for each one that it takes, once it holds `initial`.

    Until it holds `size`, it takes two for each.
    """
    draws, held = random.Random(seed), list[T]()

    def take_any() -> T:
        place = draws.randrange(len(held))
        held[place], held[-1] = held[-1], held[place]
        return held.pop()

    for item in items:
        held.append(item)
        if len(held) < size:
            held.extend(islice(items, 1))
        if len(held) >= min(initial, size):
            yield take_any()
    while held:
        yield take_any()
