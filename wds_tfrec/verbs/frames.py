"""`frames`."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ..errors import ParseError
from ..features.dtypes import exact_array
from ..features.paths import flattened, required, value_at
from ..plan.passes import Pass
from ..stages.columns import tensor_rows
from ..stages.joins import Joins
from ..stages.meanings import Meaning, Meanings, Span, either, is_within
from ..stages.origins import Item
from ..stages.tally import Handler, is_strict
from .base import Node, Traits
from .makes_items import MakesItems, items_of_each

STEP, MASK_SUFFIX = "__step__", "/mask"

_INHERITED = ("__url__", "__source__")
_LARGE_STEP_BYTES = 64 << 10  # more than any vector, and less than most decoded pictures

Series = np.ndarray | torch.Tensor  # with time first; bytes and the like are in an object array


@dataclass(frozen=True)
class Frames(MakesItems):
    """Gives an item for each step of an episode, with each key's values at that key's offsets.

    A frame has its own numbers. Bytes are shared, so an encoded picture is held only once.
    """

    name = "frames"
    handler: Handler
    offsets: Mapping[str, Any]  # each becomes an array, or None for a value of the whole episode
    keep: str | None

    def __post_init__(self) -> None:
        if not isinstance(self.offsets, Mapping) or not self.offsets:
            raise TypeError(
                f'frames takes a dict such as {{"image": [-1, 0], "action": range(8)}}; '
                f"got {self.offsets!r}"
            )
        if not isinstance(self.keep, str | None):
            raise TypeError(f"keep is the name of a bool for each step; got {self.keep!r}")
        offsets = {key: _checked_offsets(key, each) for key, each in self.offsets.items()}
        if self.keep is None and all(each is None for each in offsets.values()):
            raise ValueError("frames needs a key whose offsets are not None, to count the steps.")
        object.__setattr__(self, "offsets", offsets)

    @property
    def traits(self) -> Traits:
        return Traits(drops=not is_strict(self.handler), reorders=True, runs_user_code=False)

    def describe(self) -> str:
        return "frames" if self.keep is None else f"frames(keep={self.keep!r})"

    def meaning_of(self, key: str, before: Meanings) -> Meaning:
        windows = [name for name, offsets in self.offsets.items() if np.any(offsets)]
        if any(is_within(key, name) or is_within(name, key) for name in windows):
            return Meaning(Span.FRAME, self.name)
        # Steps that pad one value become whole frames.
        return either(map(before, self.offsets))._replace(span=Span.FRAME)

    def joins_after(self, joins: Joins) -> Joins:
        return joins.only(key for key, offsets in self.offsets.items() if offsets is None)

    def outputs(self, node: Node, pass_: Pass, inputs: Iterator[Any]) -> Iterator[Any]:
        cut = partial(self._frames, warn=node.consumer.tally.warn)
        return items_of_each(cut, map(_checked_episode, inputs), node, self.handler)

    def _frames(self, episode: Mapping[str, Any], warn: Callable[[str], None]) -> list[Any]:
        named = [
            (key, value, offsets)
            for path, offsets in self.offsets.items()
            for key, value in flattened(value_at(episode, required(episode, path)), path)
        ]
        series = {key: _series(key, value) for key, value, offsets in named if offsets is not None}
        steps = self._steps(episode, series)
        columns: list[tuple[str, Any]] = []
        for key, value, offsets in named:
            if offsets is None:
                columns.append((key, _for_all_steps(value, len(steps))))
                continue
            wanted = np.add.outer(steps, offsets)
            places = wanted.clip(0, len(series[key]) - 1)
            columns += (key, _windows(series[key], places)), (key + MASK_SUFFIX, places == wanted)
            if offsets.size > 1 and series[key][:1].nbytes >= _LARGE_STEP_BYTES:
                warn(
                    f"frames copies each step of {key!r} {offsets.size} times, and these are "
                    "large. Bytes are shared instead: leave pictures encoded "
                    "(decode_images=False), and decode them after frames."
                )
        columns.append((STEP, steps))
        columns += [(key, [episode[key]] * len(steps)) for key in _INHERITED if key in episode]
        if episode.get("__key__") is not None:
            columns.append(("__key__", [f"{episode['__key__']}:{step}" for step in steps.tolist()]))
        keys, values = zip(*columns, strict=True)
        if twice := sorted({key for key in keys if keys.count(key) > 1}):
            raise ParseError(f"frames would give {twice} twice; name each value once, or rename it")
        return [dict(zip(keys, row, strict=True)) for row in zip(*values, strict=True)]

    def _steps(self, episode: Mapping[str, Any], series: dict[str, Series]) -> np.ndarray:
        """The steps that become frames."""
        if self.keep is not None:
            flags = value_at(episode, required(episode, self.keep))
            series = {**series, self.keep: _series(self.keep, flags)}
        lengths = {key: len(values) for key, values in series.items()}
        if len(set(lengths.values())) != 1:
            raise ParseError(
                f"frames needs values with the same number of steps, and these have {lengths}. "
                "Give None as the offsets of a value of the whole episode, and declare the shape "
                "(-1, n) for steps of n numbers"
            )
        if self.keep is None:
            return np.arange(max(lengths.values()), dtype=np.int64)
        return np.flatnonzero(_flags(self.keep, series[self.keep])).astype(np.int64)


def _checked_offsets(key: Any, offsets: Any) -> np.ndarray | None:
    if not isinstance(key, str):
        raise TypeError(f"the keys of frames must be str; got {key!r}")
    if offsets is None:
        return None
    array = np.array(offsets, object)
    if not array.size or not all(
        isinstance(n, numbers.Integral) and not isinstance(n, bool) and abs(int(n)) < 2**62
        for n in array.flat
    ):
        raise ValueError(
            f"The offsets of {key!r} must be an integer, an array of integers such as [-1, 0] or "
            f"range(8), or None for a value of the whole episode; got {offsets!r}"
        )
    return array.astype(np.int64)


def _checked_episode(item: Item) -> Item:
    origin, episode = item
    if isinstance(origin, np.ndarray) or not isinstance(episode, Mapping):
        raise ValueError("frames takes each episode as a dict: put it before batched and to_tuple.")
    return item


def _series(key: str, value: Any) -> Series:
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim:
        return value
    if not isinstance(value, list | tuple):
        raise ParseError(
            f"{key!r} is a single {type(value).__name__}, and frames needs one for each step. Give "
            "None as its offsets if it is of the whole episode, or else declare the shape (-1,)"
        )
    is_numeric = all(isinstance(step, numbers.Number | np.bool_ | np.ndarray) for step in value)
    if is_numeric and len(set(map(np.shape, value))) == 1:
        return exact_array(value)  # as in a feature list that was not declared
    steps = np.empty(len(value), object)
    for number, step in enumerate(value):
        steps[number] = _read_only(step)
    return steps


def _flags(key: str, values: Series) -> np.ndarray:
    flags = np.asarray(values)
    is_boolean = flags.dtype.kind in "biu" and ((flags == 0) | (flags == 1)).all()
    if len(flags) and not (is_boolean and flags.size == len(flags)):
        raise ParseError(
            f"keep={key!r} must be true or false for each step, and is {flags.dtype} of shape "
            f"{flags.shape}"
        )
    return flags


def _windows(values: Series, places: np.ndarray) -> Any:
    """A window for each row of `places`."""
    if isinstance(values, torch.Tensor):
        return tensor_rows(values, places)
    return values[places].tolist() if values.dtype == object else values[places]


def _for_all_steps(value: Any, steps: int) -> list[Any]:
    if isinstance(value, torch.Tensor):  # which can't be made read-only
        return [value.clone() for _ in range(steps)]
    if isinstance(value, list):
        parts = list(map(_read_only, value))
        return [parts.copy() for _ in range(steps)]
    return [_read_only(value)] * steps


def _read_only(value: Any) -> Any:
    """Frames share this value, so a change to one of them in place must fail."""
    if isinstance(value, np.ndarray):
        value = value.copy()  # a view would keep all that it was cut from alive
        value.flags.writeable = False
    return value
