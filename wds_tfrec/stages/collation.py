"""Samples to batches, and back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from ..backends.tensors import as_tensor, map_tensors
from ..errors import ParseError
from ..features import paths
from ..features.dtypes import FLOATS, TEXT, exact_array
from ..features.feature import Feature, given_dtype
from ..features.padding import Blank
from ..features.ragged import Ragged
from .joins import Joins, Place, ToLongest
from .restored_keys import RestoredKey

_SCALARS = (np.number, np.bool_, int, float)


class CollationError(ValueError):
    """The samples are too unlike to be batched."""


def collate(samples: Sequence[Any], name: str = "") -> Any:
    """Numbers become tensors, and so do lists of them. Mappings become dicts, tuples keep their
    form, and all else becomes a list.
    """
    first = samples[0]
    if _has_parts(first, name):
        columns = _transposed(samples, name)
        return _like(first, {at: collate(c, f"{name}[{at!r}]") for at, c in columns.items()})
    types = set(map(type, samples))
    if types <= {bytes, str}:
        return list(samples)
    if types <= {str, RestoredKey}:
        return list(map(str, samples))
    if Blank in types:
        first = (samples := _without_blanks(samples))[0]
    if isinstance(first, torch.Tensor):
        if any(getattr(sample, "shape", None) != first.shape for sample in samples):
            raise _uneven(samples, name)
        # One source of a mix may give tensors, and another arrays.
        return torch.stack([s if torch.is_tensor(s) else as_tensor(np.asarray(s)) for s in samples])
    # An empty list does not tell what it holds in other samples.
    if any(map(_holds_numbers, samples if isinstance(first, list) else [first])):
        return _collate_numbers(samples, name)
    return _listed(samples)


def batch_of_samples(samples: Sequence[Any], joins: Joins) -> Any:
    """`collate`, for samples that have been through `padded_to_longest`."""
    if joins.depth or not (joins.ragged and isinstance(samples[0], (Mapping, tuple))):
        return collate(samples)
    columns = _like(samples[0], _transposed(samples, ""))
    return batch_of_columns(columns, joins.only(joins.ragged))


def batch_of_columns(columns: Any, joins: Joins) -> Any:
    """From a dict or tuple of columns. Arrays and tensors are already as in a batch."""
    parts, batch = _parts(columns), dict[Place, Any]()
    for place, column in parts.items():
        join, name = joins.by_place.get(place), f"[{place!r}]"
        if isinstance(join, ToLongest):
            column = _to_longest(column, join, name)
            column = torch.from_numpy(column) if type(column) is np.ndarray else column
        elif join and (pair := _end_to_end(column, join.declared, name)):
            if isinstance(join.offsets, str) and join.offsets in parts:
                raise CollationError(f"The offsets of sample{name} would replace {join.offsets!r}.")
            is_pair = join.offsets is None
            batch |= {place: pair} if is_pair else {place: pair[0], join.offsets: pair[1]}
        if place not in batch:
            batch[place] = collate(list(column), name) if type(column) in (list, Ragged) else column
    return _like(columns, batch)


def padded_to_longest(samples: list[Any], joins: Joins) -> list[Any]:
    for place, join in () if joins.depth else joins.padded.items():
        found = [_path_to(place, sample) for sample in samples]
        if all(found):
            column = list(map(paths.value_at, samples, found))
            samples = list(
                map(_replaced, samples, found, _to_longest(column, join, f"[{place!r}]"))
            )
    return samples


def _path_to(place: Place, sample: Any) -> paths.Path:
    if isinstance(sample, Mapping):
        return paths.find(sample, place) or ()
    return (place,) if isinstance(sample, tuple) and isinstance(place, int) else ()


def _replaced(holder: Any, path: paths.Path, value: Any) -> Any:
    inner = _replaced(holder[path[0]], path[1:], value) if path[1:] else value
    return _like(holder, {**_parts(holder), path[0]: inner})


def _to_longest(column: Any, join: ToLongest, name: str) -> Any:
    try:
        return join.padding.to_longest(join.key, column)
    except ParseError as error:
        raise CollationError(f"Can't batch sample{name}: {error}.") from None


def _end_to_end(column: Any, declared: Feature, name: str) -> tuple[Any, torch.Tensor] | None:
    """The values and their offsets, or None if a function has made single values of the rows."""
    if isinstance(column, Ragged):
        values, offsets = column.flat()
        return torch.from_numpy(values), torch.from_numpy(offsets)
    have_items = [isinstance(row, (list, tuple)) or getattr(row, "ndim", 0) > 0 for row in column]
    if not any(have_items):
        return None
    if not all(have_items):
        raise CollationError(f"Can't batch sample{name}: it is ragged, but some rows are no lists.")
    offsets = np.cumsum([0, *map(len, column)], dtype=np.int64)
    # Empty rows have no say in the dtype and the shape, unless all are empty.
    rows = [row for row in column if len(row)] or [column[0]]
    if isinstance(rows[0], (list, tuple)) and not offsets[-1]:
        return _no_items(declared, name), torch.from_numpy(offsets)
    return _concatenated(rows, name), torch.from_numpy(offsets)


def _no_items(declared: Feature, name: str) -> Any:
    """Empty lists show no type. These take the one that lists of the declared values would get."""
    if (dtype := given_dtype(declared)) in TEXT:
        return []
    shape = (1, *(declared.shape or ())[1:])
    one_item = np.zeros(shape, float if dtype in FLOATS else dtype)
    return collate(one_item.tolist(), name)[:0]


def _concatenated(rows: list[Any], name: str) -> Any:
    if all(isinstance(row, (list, tuple)) for row in rows):
        return collate(list(chain.from_iterable(rows)), name)
    if len(shapes := {tuple(np.shape(row))[1:] for row in rows}) > 1:
        raise CollationError(
            f"Can't batch sample{name}: only the first axis of a ragged value may vary, and the "
            f"others go from {min(shapes)} to {max(shapes)}."
        )
    if any(map(torch.is_tensor, rows)):
        return torch.cat([r if torch.is_tensor(r) else as_tensor(np.asarray(r)) for r in rows])
    array = np.concatenate(rows)
    if array.dtype == np.float64 and len({np.asarray(row).dtype for row in rows}) > 1:
        return _collate_numbers(list(chain.from_iterable(rows)), name)  # which won't round
    return as_tensor(array) if array.dtype.kind in "biufc" else array.tolist()


def _has_parts(sample: Any, name: str) -> bool:
    """A whole sample that is a list counts as a tuple, as in webdataset."""
    return isinstance(sample, (dict, tuple, Mapping)) or (isinstance(sample, list) and not name)


def _parts(holder: Any) -> Mapping[Place, Any]:
    return holder if isinstance(holder, Mapping) else dict(enumerate(holder))


def _like(holder: Any, parts: dict[Place, Any]) -> Any:
    """These parts, in a dict or a tuple as the holder has its own."""
    if isinstance(holder, Mapping):
        return parts
    values = [parts[place] for place in range(len(parts))]
    return type(holder)(*values) if hasattr(holder, "_fields") else tuple(values)


def _transposed(samples: Sequence[Any], name: str) -> dict[Place, list[Any]]:
    if not isinstance(samples[0], Mapping):
        if len(set(map(len, samples))) > 1:
            raise CollationError(f"Can't batch {name or 'samples'}: the tuples differ in length.")
        return dict(enumerate(map(list, zip(*samples, strict=True))))
    keys = samples[0].keys()
    for sample in samples:
        if sample.keys() != keys:
            raise CollationError(
                f"Can't batch samples of which only some have {sorted({*sample} ^ {*keys})}. "
                "Declare the features that you need, with Feature(..., default=...) for these."
            )
    return {key: [sample[key] for sample in samples] for key in keys}


def _holds_numbers(value: Any) -> bool:
    """Whether it is a number, an array, or nested lists of numbers. Lists of arrays stay lists."""
    if not isinstance(value, list):
        return isinstance(value, (np.ndarray, *_SCALARS))
    while isinstance(value, list):
        value = next((item for item in value if not isinstance(item, list) or item), None)
    return isinstance(value, _SCALARS)


def _without_blanks(samples: Sequence[Any]) -> list[Any]:
    like = next((sample for sample in samples if not isinstance(sample, Blank)), None)

    def fitted(blank: Blank) -> Any:
        # A function may have written to it since.
        if like is None or not hasattr(like, "shape") or len(values := np.unique(blank)) > 1:
            return np.asarray(blank)
        value = values.item() if len(values) else 0
        return (torch if torch.is_tensor(like) else np).full_like(like, value)

    return [fitted(sample) if isinstance(sample, Blank) else sample for sample in samples]


def _listed(samples: Sequence[Any]) -> list[Any]:
    """Arrays within, such as the steps of a feature list, become tensors too.

    They are copied, as stacking would, since padding repeats a row that may be changed in place.
    """
    if set(map(type, samples)) == {list} and set(map(type, chain(*samples))) <= {bytes, str}:
        return list(map(list, samples))
    return map_tensors(list(samples), torch.clone)


def _collate_numbers(samples: Sequence[Any], name: str) -> Any:
    try:
        array = exact_array(samples)
    except ParseError as error:
        raise CollationError(f"Can't batch sample{name}: {error}.") from None
    except ValueError:
        raise _uneven(samples, name) from None
    return as_tensor(array) if array.dtype.kind in "biufc" else _listed(samples)


def _uneven(samples: Sequence[Any], name: str) -> CollationError:
    try:
        shapes = sorted({tuple(getattr(s, "shape", None) or np.shape(s)) for s in samples})
    except ValueError:
        return CollationError(
            f"Can't batch sample{name}: the lists within it differ in length. Make an array of "
            "each, which keeps them in a list, or keep the samples apart with .listed(n)."
        )
    return CollationError(
        f"Can't batch sample{name}: its shapes differ, from {shapes[0]} to {shapes[-1]}. Put "
        '.pad_to({key: length}) or .pad_to({key: "longest"}) before .batched, declare it with '
        "Feature(..., ragged=True) and move it only by rename or to_tuple, or keep the samples "
        "apart with .listed(n). Declare a value that is sometimes empty with its full shape and a "
        "default=, and an image with Image(size)."
    )


def rows_of(batch: Any, joins: Joins) -> Iterator[Any]:
    batch = tuple(batch) if isinstance(batch, list) else batch
    if joins.depth == 1 and joins.ragged and isinstance(batch, (Mapping, tuple)):
        batch = _with_ragged_rows(batch, joins)
    if len(lengths := column_lengths(batch)) != 1:
        raise ValueError(f"unbatched needs columns of one length, and these have {sorted(lengths)}")
    return (_row(batch, number) for number in range(lengths.pop()))


def _with_ragged_rows(batch: Any, joins: Joins) -> Any:
    """The batch with a list of rows for each ragged value that still has its offsets."""
    parts = dict(_parts(batch))
    for place, join in joins.ragged.items():
        if join.offsets is None and isinstance(parts.get(place), tuple):
            values, offsets = parts[place]
        elif place in parts and join.offsets in parts:
            values, offsets = parts[place], parts.pop(join.offsets)
        else:
            continue
        if len(values) != offsets[-1]:
            raise ValueError(
                f"unbatched can't cut the {len(values)} values of {place!r} into rows, since its "
                f"offsets end at {int(offsets[-1])}. Change both, or neither."
            )
        parts[place] = [values[start:stop] for start, stop in pairwise(offsets.tolist())]
        if isinstance(join.offsets, int):
            parts[join.offsets] = list(map(offsets_of_one, parts[place]))
    return _like(batch, parts)


def offsets_of_one(row: Any) -> np.ndarray:
    """What keeps their place in the tuple of a sample."""
    return np.array([0, len(row)], np.int64)


def column_lengths(column: Any) -> set[int]:
    if isinstance(column, (Mapping, tuple)):
        return set().union(*map(column_lengths, _parts(column).values()))
    # webdataset's `map` puts a `__key__` of None into a dict that had none.
    return set() if column is None else {len(column)}


def _row(column: Any, number: int) -> Any:
    if isinstance(column, (dict, Mapping)):
        return {key: _row(inner, number) for key, inner in column.items()}
    if isinstance(column, tuple):
        return tuple(_row(inner, number) for inner in column)
    return None if column is None else column[number]
