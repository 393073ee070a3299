"""What `.pad_to` does to a sample, and for "longest" to the rows of a batch."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import ParseError
from . import dtypes, paths
from .ragged import Ragged

LENGTH_SUFFIX = "/length"
LONGEST = "longest"


class Blank(np.ndarray):
    """Made of an empty list, which has no dtype or shape. In a batch it takes those of the rest."""


class Padding:
    """Pads one axis of each named value, and adds how much of the result is real."""

    def __init__(
        self,
        lengths: Mapping[str, int | str],
        value: Any = 0,
        overflow: str = "error",
        *,
        axis: int = 0,
        multiple_of: int = 1,
    ) -> None:
        if not isinstance(lengths, Mapping):
            raise TypeError(f'pad_to takes a dict such as {{"tokens": 512}}; got {lengths!r}')
        for key, length in lengths.items():
            if not (isinstance(key, str) and (_is_count(length) or str(length) == LONGEST)):
                raise ValueError(
                    f'pad_to needs names with lengths over 0, or "longest"; got {key!r}: {length!r}'
                )
        values = value if isinstance(value, Mapping) else dict.fromkeys(lengths, value)
        for key, each in values.items():
            if key not in lengths:
                raise ValueError(f"pad_to's value names {key!r}, but it pads {list(lengths)}")
            if not isinstance(each, (numbers.Real, np.bool_, bytes, str)):
                raise TypeError(
                    f"pad_to's value must be a number, bytes, str or a dict of them; got {each!r}"
                )
        if overflow not in ("error", "truncate"):
            raise ValueError(f'overflow must be "error" or "truncate"; got {overflow!r}')
        if not hasattr(axis, "__index__"):
            raise TypeError(f"pad_to's axis must be a whole number; got {axis!r}")
        if not _is_count(multiple_of):
            raise ValueError(f"pad_to's multiple_of must be a number over 0; got {multiple_of!r}")
        # None stands for the longest of the batch.
        self.lengths = {key: int(n) if _is_count(n) else None for key, n in lengths.items()}
        self._values = {key: values.get(key, 0) for key in lengths}
        self.overflow, self._axis = overflow, operator.index(axis)
        self._multiple = operator.index(multiple_of)

    @property
    def suits_parser(self) -> bool:
        """The compiled one pads the first axis, up to the length that it also allows."""
        fixed = filter(None, self.lengths.values())
        return self._axis == 0 and all(length % self._multiple == 0 for length in fixed)

    def pads_like(self, other: Padding, key: str, other_key: str) -> bool:
        def settings(padding: Padding, key: str) -> str:
            return repr((padding._values[key], padding._axis, padding._multiple))

        return settings(self, key) == settings(other, other_key)

    def apply(self, sample: Any, empties: dict[str, Any] | None = None) -> dict[str, Any]:
        """`empties` learns from each sample what an empty list under a key should become."""
        if not isinstance(sample, Mapping):
            raise ParseError("pad_to needs dict samples, so put it before to_tuple and batched")
        padded, empties = dict(sample), {} if empties is None else empties
        for key in self.lengths:
            if not (path := paths.find(padded, key)):
                raise ParseError(f"pad_to: there is no {key!r}; the sample has {list(sample)}")
            holder, name = paths.own_holder(padded, path), path[-1]
            if key + LENGTH_SUFFIX in sample:
                raise ParseError(f"pad_to would overwrite {key + LENGTH_SUFFIX!r}; rename it first")
            values = self._as_sequence(key, holder[name])
            if isinstance(values, Blank):
                values = empties.get(key, values)
            elif isinstance(holder[name], (list, tuple, range)):
                empties[key] = self._first(values, 0)
            holder[name], padded[key + LENGTH_SUFFIX] = self.pad(key, values)
        return padded

    def pad(self, key: str, values: Any) -> tuple[Any, np.int64]:
        """The values and their length. Those that wait for the longest stay as they are."""
        count, limit = self._length_of(values), self.lengths[key]
        if limit is None:
            return values, np.int64(count)
        if count > limit and self.overflow == "error":
            raise ParseError(self._too_long(key, count))
        kept = values if count <= limit else self._first(values, limit)
        return self._filled_up(key, kept, self._rounded(limit)), np.int64(min(count, limit))

    def pad_rows(self, key: str, rows: Ragged) -> tuple[np.ndarray, np.ndarray]:
        """`pad` for a whole column, to a fixed length."""
        limit = self.lengths[key] or 0
        if rows.lengths.max() > limit:
            if self.overflow == "error":
                row = int((rows.lengths > limit).argmax())
                raise ParseError(self._too_long(key, rows.lengths[row]), row)
            rows = rows.truncated(limit)
        filler = self.filler(key, rows.values.dtype.name)
        return rows.padded(self._rounded(limit), filler), rows.lengths

    def to_longest(self, key: str, rows: Ragged | Sequence[Any]) -> np.ndarray | list[Any]:
        """The rows of a batch, with one length."""
        if isinstance(rows, Ragged):
            filler = self.filler(key, rows.values.dtype.name)
            return rows.padded(self._rounded(int(rows.lengths.max())), filler)
        rows = [self._as_sequence(key, row) for row in rows]
        length = self._rounded(max(map(self._length_of, rows)))
        return [self._filled_up(key, row, length) for row in rows]

    def filler(self, key: str, dtype: str) -> np.ndarray:
        value = self._values[key]
        if dtype in dtypes.NAMES and not isinstance(value, (bytes, str)):
            try:
                return dtypes.cast(np.array(value), dtype)
            except (ParseError, OverflowError, TypeError):
                pass
        raise ParseError(f"pad_to's value {value!r} does not fit {key!r}, which is {dtype}")

    def _too_long(self, key: str, count: int) -> str:
        return (
            f"feature {key!r} has length {count}, but pad_to allows {self.lengths[key]}; "
            'raise that length, or pass overflow="truncate"'
        )

    def _rounded(self, length: int) -> int:
        return length + -length % self._multiple

    def _axis_of(self, values: Any) -> int:
        return 0 if isinstance(values, (list, Blank)) else self._axis % values.ndim

    def _length_of(self, values: Any) -> int:
        return len(values) if isinstance(values, list) else values.shape[self._axis_of(values)]

    def _first(self, values: Any, count: int) -> Any:
        return values[self._front(values, count)]

    def _front(self, values: Any, count: int) -> Any:
        axis = self._axis_of(values)
        return (*[slice(None)] * axis, slice(count)) if axis else slice(count)

    def _filled_up(self, key: str, values: Any, length: int) -> Any:
        if isinstance(values, list):
            return values + [self._values[key]] * (length - len(values))
        shape = list(values.shape)
        count, shape[self._axis_of(values)] = self._length_of(values), length
        filler = self.filler(key, str(values.dtype).removeprefix("torch."))
        if isinstance(values, np.ndarray):
            padded = np.full(shape, filler, values.dtype)
        else:
            is_float = values.is_floating_point()
            padded = values.new_full(shape, self._values[key] if is_float else filler.item())
        padded[self._front(values, count)] = values
        return padded.view(Blank) if isinstance(values, Blank) else padded

    def _as_sequence(self, key: str, given: Any) -> Any:
        """An array or a tensor that has the axis, or a list of text."""
        value = self._values[key]
        values = _from_list(given, value) if isinstance(given, (list, tuple, range)) else given
        axes = 1 if isinstance(values, list) else getattr(values, "ndim", 0)
        if not axes:
            raise ParseError(
                f"pad_to can't pad {key!r}, a {type(given).__name__}, with {value!r}. It pads "
                'arrays, lists of numbers or of equal steps, and lists of text given value="" or '
                'b"". For a feature that is stored so, declare the shape (-1,)'
            )
        if not (-axes <= self._axis < axes or isinstance(values, Blank)):
            raise ParseError(f"pad_to's axis is {self._axis}, but {key!r} has {axes} of them")
        return values


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and int(value) > 0


def _from_list(items: Sequence[Any], value: Any) -> Any:
    """An array, a list of text like `value`, or None if it is neither."""
    if isinstance(value, (bytes, str)):
        return list(items) if all(isinstance(item, type(value)) for item in items) else None
    if not items:
        return np.empty(0, np.array(value).dtype).view(Blank)
    try:
        array = dtypes.exact_array(list(items))
    except ParseError:
        raise
    except (ValueError, TypeError):
        return None
    return array if array.dtype.kind in "biufc" else None
