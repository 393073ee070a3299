"""Static shapes: what `.pad_to` does to a sample."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import ParseError
from . import dtypes, paths

LENGTH_SUFFIX = "/length"


class Padding:
    """Pads the first axis of each named value, and adds how much of the result is real."""

    def __init__(self, lengths: Mapping[str, int], value: Any = 0, overflow: str = "error") -> None:
        if not isinstance(lengths, Mapping):
            raise TypeError(f'pad_to takes a dict such as {{"tokens": 512}}; got {lengths!r}')
        for key, length in lengths.items():
            if not (isinstance(key, str) and isinstance(length, numbers.Integral) and length > 0):
                raise ValueError(f"pad_to needs names with lengths over 0; got {key!r}: {length!r}")
        if not isinstance(value, (numbers.Real, np.bool_, bytes, str)):
            raise TypeError(f"pad_to's value must be a number, bytes or str; got {value!r}")
        if overflow not in ("error", "truncate"):
            raise ValueError(f'overflow must be "error" or "truncate"; got {overflow!r}')
        self.lengths = {key: int(length) for key, length in lengths.items()}
        self.value, self.overflow = value, overflow

    def __repr__(self) -> str:
        return f"Padding({self.lengths!r}, {self.value!r}, {self.overflow!r})"

    def apply(self, sample: Any) -> dict[str, Any]:
        if not isinstance(sample, Mapping):
            raise ParseError("pad_to needs dict samples, so put it before to_tuple and batched")
        padded = dict(sample)
        for key in self.lengths:
            if not (path := paths.find(padded, key)):
                raise ParseError(f"pad_to: there is no {key!r}; the sample has {list(sample)}")
            holder, name = paths.own_holder(padded, path), path[-1]
            if key + LENGTH_SUFFIX in sample:
                raise ParseError(f"pad_to would overwrite {key + LENGTH_SUFFIX!r}; rename it first")
            holder[name], padded[key + LENGTH_SUFFIX] = self.pad(key, holder[name])
        return padded

    def pad(self, key: str, values: Any) -> tuple[Any, np.int64]:
        length = self.lengths[key]
        values = self._as_sequence(key, values)
        if len(values) > length and self.overflow == "error":
            raise ParseError(
                f"feature {key!r} has length {len(values)}, but pad_to allows {length}; "
                'raise that length, or pass overflow="truncate"'
            )
        count = min(len(values), length)
        if isinstance(values, list):
            return values[:count] + [self.value] * (length - count), np.int64(count)
        shape = (length, *values.shape[1:])
        filler = self.filler(key, str(values.dtype).removeprefix("torch."))
        if isinstance(values, np.ndarray):
            padded = np.full(shape, filler, values.dtype)
        else:
            padded = values.new_full(
                shape, self.value if values.is_floating_point() else filler.item()
            )
        padded[:count] = values[:count]
        return padded, np.int64(count)

    def filler(self, key: str, dtype: str) -> np.ndarray:
        if dtype in dtypes.NAMES and not isinstance(self.value, (bytes, str)):
            try:
                return dtypes.cast(np.array(self.value), dtype)
            except (ParseError, OverflowError, TypeError):
                pass
        raise ParseError(f"pad_to's value {self.value!r} does not fit {key!r}, which is {dtype}")

    def _as_sequence(self, key: str, values: Any) -> Any:
        if getattr(values, "ndim", 0) > 0:
            return values
        if isinstance(values, list):
            if isinstance(self.value, (bytes, str)):
                if all(isinstance(value, type(self.value)) for value in values):
                    return values
            elif all(isinstance(value, (numbers.Real, np.ndarray)) for value in values):
                shapes = {np.shape(value) for value in values}
                if len(shapes) == 1:
                    return np.array(values)
        raise ParseError(
            f"pad_to can't pad {key!r}, a {type(values).__name__}, with {self.value!r}. It pads "
            'arrays, lists of equal steps, and lists of text given value="" or b""; '
            "declare the feature with the shape (-1,) so that it always has one type"
        )
