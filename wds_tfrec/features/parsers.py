"""What every parser offers, and those that `parse=` selects."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from ..errors import ParseError, printable
from ..format import Records
from .feature import Feature
from .padding import Padding

# The one column of records that are too unlike to be laid out: a list of their samples. No feature
# can have this name, which is not valid UTF-8.
WHOLE_SAMPLES = "\ud800samples"


class Parser:
    """Turns payloads into samples. A parser can be pickled, and shared by threads."""

    picture_seeds: frozenset[int] = frozenset()  # the `seed=` of each `Image` that draws
    heavy = False  # whether `sample` decodes images and runs no user code, so is worth a thread
    batchable = False  # whether there is `columns`
    ragged_features: Mapping[str, Feature] = {}  # those declared with ragged=True

    @property
    def random(self) -> bool:
        """Whether seeds matter."""
        return bool(self.picture_seeds)

    def sample(self, payload: bytes, seed: int) -> dict[str, Any]:
        raise NotImplementedError

    def columns(self, records: Records, seeds: np.ndarray | None) -> dict[str, Any]:
        """Row i of each column equals `sample(records[i], seeds[i])`.

        Fixed shapes are stacked, and all else is a list or a `Ragged`. A ParseError has the `row`
        at fault.
        """
        raise NotImplementedError

    def parses_like(self, other: Parser) -> bool:
        """Whether it is sure to give the same columns, so that it can stand in for the other."""
        return False

    def padded(self, padding: Padding) -> Parser | None:
        """A parser that also applies `padding`, if there is one."""
        return None

    def declared_shape(self, key: str) -> tuple[int, ...] | None:
        """Of a sample's value, with -1 for any length, if a `Feature` states it."""
        return None

    def without_images(self) -> Parser:
        """A parser that leaves pictures as bytes: this one, if it does so already."""
        return self

    def ragged(self, keys: Collection[str]) -> Parser | None:
        """A parser whose columns are just these, each as a `Ragged`, if there is one."""
        return None


class RawParser(Parser):
    def sample(self, payload: bytes, seed: int) -> dict[str, Any]:
        return {"record": payload}


class MessageParser(Parser):
    def __init__(self, message_class: Any) -> None:
        self._class = message_class

    def sample(self, payload: bytes, seed: int) -> dict[str, Any]:
        from google.protobuf.message import DecodeError

        try:
            return {"record": self._class.FromString(payload)}
        except (DecodeError, UnicodeDecodeError) as error:
            name = self._class.DESCRIPTOR.full_name
            raise ParseError(f"the record is not a {name} ({error}); check parse=") from None


class FunctionParser(Parser):
    def __init__(self, function: Callable[[bytes], Any]) -> None:
        self._function = function

    def sample(self, payload: bytes, seed: int) -> dict[str, Any]:
        try:
            sample = self._function(payload)
        except Exception as error:
            reason = printable(f"{type(error).__name__}: {error}")
            raise ParseError(f"the parse= function raised {reason}") from error
        if not isinstance(sample, Mapping):
            raise ParseError(f"the parse= function must return a dict, not {type(sample).__name__}")
        return dict(sample)
