"""Which values a batch does not simply stack, followed through the verbs of a chain.

This is known when the chain is written, so a batch's form never depends on the rows that it holds.
A function of the user's keeps what is known of each key. `rename` and `to_tuple` move it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..features import Feature, Padding
from ..features.feature import OFFSETS_SUFFIX

Place = Any  # a key of a dict, or a position in a tuple


@dataclass(frozen=True)
class EndToEnd:
    """A ragged value. In a tuple with no place for its offsets, it is a pair with them."""

    offsets: Place | None
    declared: Feature = field(compare=False)


@dataclass(frozen=True, eq=False)
class ToLongest:
    padding: Padding
    key: str  # as `pad_to` knew it

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ToLongest) and self.padding.pads_like(
            other.padding, self.key, other.key
        )


Join = EndToEnd | ToLongest


@dataclass(frozen=True)
class Joins:
    by_place: Mapping[Place, Join] = field(default_factory=dict)
    depth: int = 0  # how often the items have been batched since they were joined, that included

    @staticmethod
    def of_ragged(features: Mapping[str, Feature]) -> Joins:
        return Joins({key: EndToEnd(key + OFFSETS_SUFFIX, each) for key, each in features.items()})

    @staticmethod
    def of_mix(sources: Iterable[Joins]) -> Joins:
        by_place: dict[Place, Join] = {}
        for source in sources:
            for place, join in source.by_place.items():
                if by_place.setdefault(place, join) != join:
                    raise ValueError(
                        f"The sources would batch {place!r} in different ways. Declare it alike in "
                        'all of them, and put pad_to({key: "longest"}) after the mix.'
                    )
        return Joins(by_place)

    @property
    def ragged(self) -> dict[Place, EndToEnd]:
        return {at: join for at, join in self.by_place.items() if isinstance(join, EndToEnd)}

    @property
    def padded(self) -> dict[Place, ToLongest]:
        return {at: join for at, join in self.by_place.items() if isinstance(join, ToLongest)}

    def holding(self, by_place: Mapping[Place, Join]) -> Joins:
        return replace(self, by_place=by_place)

    def only(self, places: Iterable[Place]) -> Joins:
        return self.holding({at: self.by_place[at] for at in places if at in self.by_place})

    def after_function(self) -> Joins:
        """It may reorder a tuple, so only names last."""
        return self.only(place for place in self.by_place if isinstance(place, str))

    def first_of(self, keys: Iterable[Place]) -> Join | None:
        return next((self.by_place[key] for key in keys if key in self.by_place), None)


NO_JOINS = Joins()
