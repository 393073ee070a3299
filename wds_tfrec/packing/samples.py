"""The arrays that `pack` takes from samples, off the fast path."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..errors import ParseError
from ..features import paths
from .dtypes import held, is_packable, name_of


class DocumentReader:
    """Holds each key to the dtype and the trailing dimensions of its first value with tokens."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = list(keys)
        self._empties: dict[str, np.ndarray] = {}  # of that dtype and shape

    def read(self, sample: Any) -> list[np.ndarray]:
        """An array for each key, or a ParseError."""
        if not isinstance(sample, Mapping):
            raise ParseError(
                f"pack needs dict samples and got a {type(sample).__name__}, so put it before "
                "to_tuple and batched"
            )
        arrays = {key: _as_array(key, _find(sample, key)) for key in self._keys}
        for key, array in arrays.items():
            if key not in self._empties:
                continue
            if len(array):
                _check_alike(key, array, self._empties[key])
            else:
                arrays[key] = self._empties[key]
        for key, array in arrays.items():  # only now, so that a bad sample sets no rule
            if len(array) and key not in self._empties:
                self._empties[key] = array[:0].copy()
        return list(arrays.values())


def _find(sample: Mapping[str, Any], key: str) -> Any:
    if not (path := paths.find(sample, key)):
        raise ParseError(f"pack: there is no {key!r}; the sample has {list(sample)}")
    return paths.value_at(sample, path)


def _as_array(key: str, value: Any) -> np.ndarray:
    """A copy, since a user's function may write to the same array again."""
    if isinstance(value, (list, tuple)) and not value:
        return np.empty(0, np.int64)
    try:
        array = held(value)
    except (ValueError, TypeError) as error:
        raise ParseError(f"pack can't make one NumPy array of {key!r}: {error}") from None
    if not is_packable(array) or not array.ndim or 0 in array.shape[1:]:
        raise ParseError(
            f"pack takes sequences of numbers or of words, but {key!r} is a "
            f"{type(value).__name__} that gives {array.dtype} of shape {array.shape}. Tokenise "
            "text in a map before pack, and declare stored tokens with the shape (-1,)"
        )
    return array


def _check_alike(key: str, array: np.ndarray, earlier: np.ndarray) -> None:
    if array.shape[1:] != earlier.shape[1:]:
        raise ParseError(
            f"{key!r} has shape {array.shape}, but earlier samples had {(-1, *earlier.shape[1:])}. "
            "pack joins along the first axis, so remove any batch axis that a tokenizer added"
        )
    if array.dtype != earlier.dtype:
        raise ParseError(
            f"{key!r} is {name_of(array)}, but was {name_of(earlier)} in earlier samples; "
            "give it one dtype before pack"
        )
