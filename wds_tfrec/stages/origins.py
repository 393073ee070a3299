"""Where each item came from. An origin travels beside its value, through every stage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..format import Records
from ..format.core import loops
from ..plan.passes import STAND_IN, Pass
from ..plan.seeds import derive, record_seeds

# For a sample, a list with these columns. For a batch, an array with a row for each real sample.
# PASS is the pass over the data, and a packed row's SIZE is its number of real tokens.
# DRAW seeds the record's pictures, so that they get one crop wherever each is decoded.
# GROUP is 0 until a verb sorts the items into groups.
Origin = Any
SHARD, NUMBER, OFFSET, SIZE, ITEM, PASS, IS_REPEAT, DRAW, GROUP = range(WIDTH := 9)
Item = tuple[Origin, Any]

SOURCE = "__source__"  # the key under which an item of a mix has its source's name
UNKNOWN = -1  # as the shard or the offset, after a stage that we can't see into
NO_ITEM = -1  # the sample is a whole record
NO_ROWS = np.empty((0, WIDTH), np.int64)


def origins_of(records: Records, pass_: Pass, seed: int) -> np.ndarray:
    """`seed` is the pass's for pictures. An epoch may hold a record in many passes over the data,
    so DRAW differs between those too.
    """
    first_repeat = 0 if pass_.is_spare else STAND_IN
    return loops.origins(records.table, first_repeat, pass_.number, seed).reshape(-1, WIDTH)


def as_rows(origin: Origin) -> np.ndarray:
    return (
        origin
        if type(origin) is np.ndarray and origin.ndim == 2
        else np.reshape(origin, (-1, WIDTH))
    )


def rows_in(origin: Origin) -> int:
    return len(origin) if isinstance(origin, np.ndarray) else 1


def repeats_in(origin: Origin) -> int:
    if isinstance(origin, np.ndarray):
        return int(np.count_nonzero(origin[:, IS_REPEAT]))
    return origin[IS_REPEAT]


class _Nested(np.ndarray):
    """The origin of a list or batch of batches, which keeps theirs for when it is taken apart."""

    parts: Sequence[Origin] = ()


def joined(origins: Sequence[Origin]) -> np.ndarray:
    if set(map(type, origins)) <= {list}:
        return np.array(origins, np.int64).reshape(-1, WIDTH)
    rows = np.vstack(origins).view(_Nested)
    rows.parts = origins
    return rows


def parts_of(origin: Origin) -> Sequence[Origin]:
    """What `joined` made it of. A sample has no parts."""
    return [] if isinstance(origin, list) else getattr(origin, "parts", ()) or origin.tolist()


def located(origin: Origin, names: list[str]) -> tuple[str | None, int | None, int | None]:
    """A sample's URL, record number and byte offset, as far as they are known."""
    if not isinstance(origin, list) or not 0 <= origin[SHARD] < len(names):
        return None, None, None
    offset = origin[OFFSET]
    return names[origin[SHARD]], origin[NUMBER], None if offset == UNKNOWN else offset


def identity(origin: Origin) -> list[Any]:
    """What seeds and digests are made from. For whole records, stored states fix its form."""
    rows = np.asarray(origin)
    return rows[..., : ITEM if (rows[..., ITEM] == NO_ITEM).all() else IS_REPEAT].tolist()


def digest(origin: Origin) -> int:
    """Saved states hold it."""
    return derive(identity(origin)) >> 32


def seeds_of(seed: int | np.ndarray, origins: np.ndarray) -> np.ndarray:
    """A seed for each row, which differs between records, their items and passes."""
    seeds = record_seeds(seed, origins[:, SHARD], origins[:, NUMBER])
    for column in (SIZE, ITEM, PASS):  # after `compose`, SIZE holds a serial number
        seeds = record_seeds(0, seeds, origins[:, column])
    return seeds


def picture_seeds(origins: np.ndarray, *, by_record: bool = False) -> np.ndarray:
    """A seed for each row, from its origin alone. Items have their own, unless `by_record`."""
    seeds = record_seeds(origins[:, DRAW], origins[:, SHARD], origins[:, NUMBER])
    if by_record:
        return seeds
    return np.where(origins[:, ITEM] == NO_ITEM, seeds, record_seeds(0, seeds, origins[:, ITEM]))


def recovered(value: Any, serial: int, source: Origin) -> Origin:
    """The origin as far as a sample's key still tells it. `serial` keeps its seed apart.

    `source` is the origin of the input that it was made from, or of the latest one.
    """
    rows = as_rows(source)
    marks = rows[-1, PASS:].tolist() if len(rows) else [0] * (WIDTH - PASS)
    key = value.get("__key__") if isinstance(value, dict) else None
    shard, _, number = key.partition(":") if isinstance(key, str) else ("", "", "")
    if shard.isdecimal() and number.isdecimal() and len(key or "") < 19:
        return [int(shard), int(number), UNKNOWN, serial, NO_ITEM, *marks]
    return [UNKNOWN, UNKNOWN, UNKNOWN, serial, NO_ITEM, *marks]
