"""Which numbers of a value are one row of its statistics."""

from __future__ import annotations

import math
from functools import cache, partial

import numpy as np

from ..compile.recipe import Recipe
from ..features import Parser
from ..stages.meanings import Meaning, Meanings, Span, either
from ..stages.origins import Origin, parts_of, rows_in


def meanings_of(recipe: Recipe) -> Meanings:
    """Of the values at a chain's end."""
    sources = [meanings_of(source) for _, source in recipe.members]

    def at_the_start(key: str) -> Meaning:
        return either(each(key) for each in sources) if sources else _declared(recipe.parser, key)

    meanings: Meanings = at_the_start
    for verb in recipe.verbs:
        meanings = cache(partial(verb.meaning_of, before=meanings))
    return meanings


def _declared(parser: Parser, key: str) -> Meaning:
    shape = parser.declared_shape(key) or ()
    if shape[:1] == (-1,):
        return Meaning(Span.STEPS)
    return Meaning(Span.VECTOR if len(shape) == 1 else Span.UNKNOWN)


class RowCutter:
    """Cuts the values of one key into rows, or refuses where it would have to guess."""

    def __init__(self, key: str, meaning: Meaning) -> None:
        if verb := meaning.padded_by:
            raise ValueError(
                f"{verb} pads or repeats values that {key!r} may hold, which would distort its "
                f"statistics. Give statistics the dataset as it is before {verb}."
            )
        self._key, self._span = key, meaning.span
        self._vectors = 0  # that were taken for steps, with nothing to say that they are
        self._lengths: set[int] = set()

    def rows(self, value: np.ndarray, origin: Origin) -> np.ndarray:
        """The value, with one first axis that counts its rows."""
        axes, span = _levels_of(origin), self._span
        if math.prod(value.shape[:axes]) != rows_in(origin) or value.ndim < axes:
            axes, span = 0, Span.UNKNOWN  # a function has regrouped the batch
        of_sample = value.shape[axes:]
        if span is Span.UNKNOWN and len(of_sample) == 1 and axes:
            span = Span.VECTOR  # the batch's own axis is the first
        elif span is Span.UNKNOWN and len(of_sample) == 1:
            self._vectors += 1
            self._lengths.add(len(value))
        if of_sample and span in (Span.STEPS, Span.UNKNOWN):
            axes += 1
        return value.reshape(math.prod(value.shape[:axes]), *value.shape[axes:])

    def check_guesses(self) -> None:
        """Vectors of several lengths can only be steps. Those of one may as well be rows."""
        if self._vectors > 1 and len(self._lengths) == 1 and (length := max(self._lengths)) > 1:
            key = self._key
            raise ValueError(
                f"{key!r} has {length} numbers in every item, and nothing says whether these are "
                f"one row or {length} steps. For one row, and so {length} means, end the chain in "
                f".batched(1). For steps, and one mean, end it in .frames({{{key!r}: 0}})."
            )


def _levels_of(origin: Origin) -> int:
    """How often the item has been batched."""
    if isinstance(origin, list):
        return 0
    return 1 + max(map(_levels_of, parts_of(origin)[:1]), default=0)
