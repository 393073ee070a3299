"""Samples to batches, and back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..backends.tensors import as_tensor, map_tensors

_NUMBERS = (np.ndarray, np.number, np.bool_, int, float)


class CollationError(ValueError):
    """The samples are too unlike to be batched."""


def collate(samples: Sequence[Any], name: str = "") -> Any:
    """Numbers become tensors, dicts and tuples keep their form, and all else becomes a list."""
    first = samples[0]
    if isinstance(first, dict):
        return _collate_dicts(samples, name)
    if isinstance(first, tuple) or (isinstance(first, list) and not name):
        if len(set(map(len, samples))) > 1:
            raise CollationError(f"Can't batch {name or 'samples'}: the tuples differ in length.")
        columns = [collate(c, f"{name}[{i}]") for i, c in enumerate(zip(*samples, strict=True))]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    if isinstance(first, torch.Tensor):
        if any(getattr(sample, "shape", None) != first.shape for sample in samples):
            raise _ragged(samples, name)
        # One source of a mix may give tensors, and another arrays.
        return torch.stack([s if torch.is_tensor(s) else as_tensor(np.asarray(s)) for s in samples])
    # An empty list is a feature with no kind, which may hold numbers in other records.
    if any(isinstance(s, _NUMBERS) for s in (samples if isinstance(first, list) else [first])):
        return _collate_numbers(samples, name)
    return _listed(samples)


def _listed(samples: Sequence[Any]) -> list[Any]:
    """Arrays within, such as the steps of a feature list, become tensors too.

    They are copied, as stacking would, since padding repeats a row that may be changed in place.
    """
    if set(map(type, samples)) <= {bytes, str}:
        return list(samples)
    return map_tensors(list(samples), torch.clone)


def _collate_dicts(samples: Sequence[dict[Any, Any]], name: str) -> dict[Any, Any]:
    keys = samples[0].keys()
    for sample in samples:
        if sample.keys() != keys:
            raise CollationError(
                f"Can't batch samples of which only some have {sorted(sample.keys() ^ keys)}. "
                "Declare the features that you need, with Feature(..., default=...) for these."
            )
    return {key: collate([s[key] for s in samples], f"{name}[{key!r}]") for key in keys}


def _collate_numbers(samples: Sequence[Any], name: str) -> Any:
    try:
        array = np.array(samples)
    except ValueError:
        raise _ragged(samples, name) from None
    return as_tensor(array) if array.dtype.kind in "biufc" else _listed(samples)


def _ragged(samples: Sequence[Any], name: str) -> CollationError:
    shapes = sorted({tuple(getattr(s, "shape", None) or np.shape(s)) for s in samples})
    return CollationError(
        f"Can't batch sample{name}: its shapes differ, from {shapes[0]} to {shapes[-1]}. Add "
        ".pad_to({key: length}) before .batched, declare a value that is sometimes empty with "
        "Feature(..., default=...) or an image with Image(size), or keep the samples apart with "
        ".listed(n)."
    )


def rows_of(batch: Any) -> Iterator[Any]:
    batch = tuple(batch) if isinstance(batch, list) else batch
    if len(lengths := column_lengths(batch)) != 1:
        raise ValueError(f"unbatched needs columns of one length, and these have {sorted(lengths)}")
    return (_row(batch, number) for number in range(lengths.pop()))


def column_lengths(column: Any) -> set[int]:
    if isinstance(column, (dict, tuple)):
        return set().union(
            *map(column_lengths, column.values() if isinstance(column, dict) else column)
        )
    # webdataset's `map` puts a `__key__` of None into a dict that had none.
    return set() if column is None else {len(column)}


def _row(column: Any, number: int) -> Any:
    if isinstance(column, dict):
        return {key: _row(inner, number) for key, inner in column.items()}
    if isinstance(column, tuple):
        return tuple(_row(inner, number) for inner in column)
    return None if column is None else column[number]
