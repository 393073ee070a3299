"""What a value is, followed through the verbs of a chain, so that no key's name has to say it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import NamedTuple


class Span(Enum):
    """How many steps one sample's value covers."""

    UNKNOWN = auto()
    STEPS = auto()  # one for each place on its first axis
    VECTOR = auto()  # one, as it was declared
    FRAME = auto()  # one, like all else in its item


class Meaning(NamedTuple):
    span: Span = Span.UNKNOWN
    padded_by: str = ""  # a verb that may have put padding or repeats into it

    def after_function(self) -> Meaning:
        """Of what a function of the user's makes of the value. A frame stays a frame."""
        return self if self.span is Span.FRAME else self._replace(span=Span.UNKNOWN)


# From a key to the meaning of all that is under it. "" names the whole item.
Meanings = Callable[[str], Meaning]
WHOLE_ITEM = ""


def either(meanings: Iterable[Meaning]) -> Meaning:
    """Of a value that may be any of these, or that holds them all."""
    meanings = list(meanings)
    spans = {meaning.span for meaning in meanings}
    if spans == {Span.VECTOR, Span.FRAME}:
        spans = {Span.VECTOR}
    padded_by = next((meaning.padded_by for meaning in meanings if meaning.padded_by), "")
    return Meaning(spans.pop() if len(spans) == 1 else Span.UNKNOWN, padded_by)


def is_within(key: str, outer: str) -> bool:
    """Whether it is that key, or a path into it."""
    return outer == WHOLE_ITEM or f"{key}/".startswith(f"{outer}/")
