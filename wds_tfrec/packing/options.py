"""The arguments of `pack`, checked, and the rules that follow from them."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import ParseError
from ..features import dtypes
from .dtypes import name_of

SEGMENTS, POSITIONS = "/segments", "/positions"

# These decide the rows, so a change to them changes what stored counts and states mean.
LEAST_ROWS, _MOST_ROWS = 128, 512
_CHUNK_TOKENS = 1 << 22


class Packing:
    """Its methods take the lengths of documents, with a column for each key."""

    def __init__(self, lengths: Mapping[str, int], split: bool, value: Any, overflow: str) -> None:
        _check_lengths(lengths)
        if not isinstance(split, (bool, np.bool_)):
            raise TypeError(f"split must be True or False; got {split!r}")
        if overflow not in ("error", "truncate", "drop"):
            raise ValueError(f'overflow must be "error", "truncate" or "drop"; got {overflow!r}')
        if split and len(set(lengths.values())) > 1:
            raise ValueError(
                f"split=True cuts all keys at the same places, so they need one length; got "
                f"{dict(lengths)}. Pack sequences of different lengths with split=False."
            )
        self.lengths = {key: int(length) for key, length in lengths.items()}
        self.capacities = np.array(list(self.lengths.values()), np.int64)
        self.split = bool(split)
        self.overflow = "error" if split else overflow  # a document that is split always fits
        self._values = _padding_values(value, list(lengths))
        rows = np.clip(_CHUNK_TOKENS // self.capacities.max(), LEAST_ROWS, _MOST_ROWS)
        self.chunk_tokens = rows * self.capacities  # a chunk ends once a key has so many

    def __repr__(self) -> str:
        """Without the padding, which decides nothing, and whatever the order of the keys."""
        mode = "" if self.overflow == "error" else f", overflow={self.overflow!r}"
        mode += ", split=True" if self.split else ""
        return f"pack({dict(sorted(self.lengths.items()))}{mode})"

    def padding(self, key: str, values: np.ndarray) -> np.ndarray:
        """The value that fills rows of these values. For text, 0 stands for the empty word."""
        value, dtype = self._values[key], name_of(values)
        if dtype in dtypes.TEXT:
            kind = bytes if dtype == "bytes" else str
            if isinstance(value, kind) or value == 0:
                return np.array(value or kind(), object)
        elif not isinstance(value, (str, bytes)):
            with contextlib.suppress(ParseError, OverflowError, TypeError):
                return dtypes.cast(np.array(value), dtype).view(values.dtype)
        raise ValueError(
            f"pack's value {value!r} does not fit {key!r}, which is {dtype}. Use a wider dtype, or "
            'give each key its own value, as in value={"labels": -100}.'
        )

    def are_unfit(self, lengths: np.ndarray) -> np.ndarray:
        if self.split:
            return lengths.min(axis=1) != lengths.max(axis=1)
        return (lengths - self.capacities).max(axis=1) > 0

    def why_unfit(self, lengths: np.ndarray) -> str:
        """For one document."""
        found = dict(zip(self.lengths, lengths.tolist(), strict=True))
        if self.split:
            return (
                "split=True cuts all keys at the same places, so a sample's keys need one length, "
                f"but these have {found}. Pack sequences of different lengths with split=False."
            )
        key = next(key for key in found if found[key] > self.lengths[key])
        return (
            f"{key!r} has length {found[key]}, but pack's rows hold {self.lengths[key]}; "
            'raise that length, or pass split=True, overflow="truncate" or overflow="drop"'
        )


def _check_lengths(lengths: Any) -> None:
    if not isinstance(lengths, Mapping) or not lengths:
        raise TypeError(f'pack takes a dict such as {{"input_ids": 2048}}; got {lengths!r}')
    for key, length in lengths.items():
        is_integer = isinstance(length, numbers.Integral) and not isinstance(length, bool)
        if not (isinstance(key, str) and is_integer and 0 < length < 2**31):
            raise ValueError(
                f"pack needs names with whole lengths from 1 to 2**31 - 1; got {key!r}: {length!r}"
            )
        if key in ("__key__", "__url__", "__mask__"):
            raise ValueError(f"the name {key!r} is reserved, so it can't be packed")
        for added in key + SEGMENTS, key + POSITIONS:
            if added in lengths:
                raise ValueError(f"pack would overwrite {added!r}; rename it first")


def _padding_values(value: Any, keys: list[str]) -> dict[str, Any]:
    values = value if isinstance(value, Mapping) else dict.fromkeys(keys, value)
    for key, each in values.items():
        if key not in keys:
            raise ValueError(f"pack's value names {key!r}, but the packed keys are {keys}")
        if not isinstance(each, (numbers.Real, np.bool_, str, bytes)):
            raise TypeError(
                f"pack's value must be a number or a word, or a dict of them; got {each!r}"
            )
    return {key: values.get(key, 0) for key in keys}
