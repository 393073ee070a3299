"""Which records a split such as "train[:10%]+test" names, by TFDS's rules."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

_BOUND = r"(?:(-?[\d_.]+)(%|shard)?)?"
_TERM = re.compile(rf"([\w-]+)(?:\[{_BOUND}(:)?{_BOUND}\])?")
_FORMS = '"train", "train[:10%]", "train[100:-100]", "train[:2shard]", "train+test" or "all"'


def select(split: str, shards: Mapping[str, list[int]]) -> Iterator[tuple[str, int, range]]:
    """(split name, shard number, its records to use), given the shard lengths of each split."""
    if not isinstance(split, str):
        raise TypeError(f"split must be one string, such as {_FORMS}; got {split!r}.")
    for term in "".join(split.split()).split("+"):
        if term == "all":
            wanted = {name: range(sum(lengths)) for name, lengths in shards.items()}
        else:
            wanted = _slice(term, shards)
        for name, records in wanted.items():
            first = 0
            for number, length in enumerate(shards[name]):
                if part := range(max(records.start - first, 0), min(records.stop - first, length)):
                    yield name, number, part
                first += length


def _slice(term: str, shards: Mapping[str, list[int]]) -> dict[str, range]:
    malformed = ValueError(f"The split {term!r} is not of a form such as {_FORMS}.")
    if not (match := _TERM.fullmatch(term)):
        raise malformed
    name, low, low_unit, colon, high, high_unit = match.groups()
    if name == "all":
        raise ValueError('"all" takes no slice; slice each split, as in "train[:5%]+test[:5%]".')
    if name not in shards:
        raise ValueError(f"There is no split {name!r}; the dataset has {list(shards)}.")
    lengths, total, unit = shards[name], sum(shards[name]), low_unit or high_unit
    if term != name and not colon and (low_unit != "shard" or high):
        raise malformed
    try:
        number: Any = float if unit == "%" else int
        start, stop = (None if bound is None else number(bound) for bound in (low, high))
    except ValueError:
        raise malformed from None
    if unit == "shard":
        if colon and stop == 0:
            raise ValueError(
                f"The split {term!r} ends before the first shard, which TFDS takes for the end of "
                f"{name!r}. To read to the end, leave that bound out."
            )
        first = int(start or 0)
        last = int(stop or 0) if colon else first + 1
        # An end of 0 is open or follows shard -1, and so counts from the back.
        start, stop = (
            sum(lengths[:first]),
            sum(lengths[: last if last > 0 else len(lengths) + last]),
        )
    if any(abs(bound or 0) > (100 if unit == "%" else total) for bound in (start, stop)):
        raise ValueError(f"The split {term!r} reaches past the {total:,} records of {name!r}.")
    records = _percent_slice(term, start, stop, total) if unit == "%" else range(total)[start:stop]
    if records.stop < records.start:
        raise ValueError(f"The split {term!r} ends before it starts.")
    return {name: records}


def _percent_slice(term: str, low: float | None, high: float | None, total: int) -> range:
    start, stop = (None if bound is None else round(bound * total / 100) for bound in (low, high))
    for percent, bound in (low, start), (high, stop):
        if percent and percent < 0 and bound == 0:
            raise ValueError(
                f"In the split {term!r}, {percent:g}% of {total:,} records rounds to none. TFDS "
                "then counts from the start, so a held-out slice would be the training data. "
                "Slice by numbers of records, as in 'train[:-1]' and 'train[-1:]'."
            )
    return range(total)[start:stop]
