"""What reaches the training loop: a batch, and a note about it."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Note:
    worker: int
    has_batch: bool = False
    origin: Any = None
    counts: dict[str, int] = field(default_factory=dict)  # the worker's totals so far
    seconds: dict[str, float] = field(default_factory=dict)
    closed_up: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()
    error: BaseException | None = None
    nbytes: int = 0  # of the batch, where it is queued
    # Set in the training process: the notes with no batch that came before the next batch.
    following: tuple[Note, ...] = ()
    is_last: bool = False


Parcel = tuple[Any, Note]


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
                held[1].following += (parcel[1],)
                if parcel[1].error:
                    break
        else:
            held[1].is_last = True
    except Exception as error:  # such as a worker's death
        held[1].following += (Note(0, error=error),)
    del parcels  # ends the workers now, and not when the consumer next asks
    yield held
