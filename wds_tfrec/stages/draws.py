"""Which draws a late decode must share with the pictures that were decoded before it."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class EarlierDraws:
    """The values of `Image(seed=)` that a chain has drawn crops or flips for, up to some place."""

    for_records: frozenset[int] = frozenset()  # all items of a record must follow these
    for_items: frozenset[int] = frozenset()
    lost: frozenset[int] = frozenset()  # the origins no longer tell what was drawn
    has_items: bool = False  # whether the samples are no longer whole records

    def after_decoding(self, seeds: frozenset[int]) -> EarlierDraws:
        if self.has_items:
            return replace(self, for_items=self.for_items | (seeds - self.for_records))
        return replace(self, for_records=self.for_records | seeds)

    def after_new_items(self) -> EarlierDraws:
        """An item's origin names its record, but not the item that it was made from."""
        return replace(self, lost=self.lost | self.for_items, has_items=True)

    def after_hidden_stage(self) -> EarlierDraws:
        return replace(self.after_new_items(), lost=self.for_records | self.for_items)

    def mixed_with(self, other: EarlierDraws) -> EarlierDraws:
        records, items = self.for_records | other.for_records, self.for_items | other.for_items
        lost = self.lost | other.lost | (records & items)
        return EarlierDraws(records, items, lost, self.has_items or other.has_items)
