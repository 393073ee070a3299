"""`rename`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..features import paths
from ..features.feature import OFFSETS_SUFFIX
from ..features.parsers import WHOLE_SAMPLES
from ..plan.passes import Pass
from ..stages.columns import Columns
from ..stages.joins import EndToEnd, Join, Joins
from ..stages.meanings import Meaning, Meanings, either, is_within
from ..stages.tally import Handler
from .base import ColumnPath, Node, OneToOne, Step, Verb
from .each_item import Draws, EachItem, alternatives, first_found
from .streams import Opened


@dataclass(frozen=True)
class Rename(EachItem):
    """Moves values to new keys. It treats a batch like a sample, so it suits the fast path."""

    name = "rename"
    keeps_values = True
    runs_user_code = False
    names: Mapping[str, Any]  # for each new key, the old ones to try
    keeps_others: bool
    stale: tuple[Any, ...] = ()  # the offsets of ragged values that it overwrites

    @staticmethod
    def after(joins: Joins, handler: Handler, names: Mapping[str, Any], keep: bool) -> Rename:
        """In a batch, the offsets of a ragged value move with it, unless they are named too."""
        names, named = dict(names), {key for old in names.values() for key in alternatives(old)}
        for new, old in list(names.items()) if joins.depth else ():
            join = joins.first_of(alternatives(old))
            if isinstance(join, EndToEnd) and join.offsets not in named:
                names.setdefault(new + OFFSETS_SUFFIX, [join.offsets])
        overwritten = [join for key, join in joins.ragged.items() if key in names.keys() - named]
        return Rename(handler, names, keep, tuple(j.offsets for j in overwritten if joins.depth))

    def take_columns(self, path: ColumnPath, step: Step) -> bool:
        path.renamings.append(self)
        return not self.traits.drops

    def on_columns(self) -> Verb | None:
        """Columns have no key or URL to rename."""
        keys = [*self.names, *(key for old in self.names.values() for key in alternatives(old))]
        return None if any(str(key).startswith("__") for key in keys) else _RenameColumns(self)

    def meaning_of(self, key: str, before: Meanings) -> Meaning:
        found = []
        for new, old in self.names.items():
            if is_within(key, new) or is_within(new, key):
                found += [before(f"{each}{key[len(new) :]}") for each in alternatives(old)]
        if key in self.names or not self.keeps_others:
            return either(found)
        stayed = before(key)  # a flat key such as "a/b" stays, also if a value is moved to "a"
        return either(found or [stayed])._replace(padded_by=either([*found, stayed]).padded_by)

    def joins_after(self, joins: Joins) -> Joins:
        by_place = dict[Any, Join]()
        for key, join in joins.by_place.items():
            if isinstance(join, EndToEnd):
                offsets = self._keys_of(join.offsets) if joins.depth else []
                for new in self._keys_of(key):
                    own = new + OFFSETS_SUFFIX
                    by_place[new] = replace(
                        join, offsets=own if own in offsets or not offsets else offsets[0]
                    )
            else:  # its key may be a path into a dict that moves
                inner = [new + key[len(old) :] for old, new in self._moves if is_within(key, old)]
                by_place |= dict.fromkeys([*self._keys_of(key), *inner], join)
        return joins.holding(by_place)

    @property
    def _moves(self) -> list[tuple[str, str]]:
        return [(old, new) for new, olds in self.names.items() for old in alternatives(olds)]

    def _keys_of(self, key: Any) -> list[str]:
        """Those under which a value ends up."""
        stays = self.keeps_others and key not in self.names
        return [new for old, new in self._moves if old == key] or [key] * stays

    def apply(self, value: Any, draws: Draws) -> Any:
        moved = {new: first_found(value, old) for new, old in self.names.items()}
        if not self.keeps_others:
            return moved
        others = {key: each for key, each in value.items() if key not in self.stale}
        for old in self.names.values():
            for key in alternatives(old):
                if path := paths.find(others, key):
                    del paths.own_holder(others, path)[path[-1]]
        return others | moved


@dataclass(frozen=True)
class _RenameColumns(OneToOne):
    """Renames each block of `Columns` as if it were one sample."""

    name = "rename"
    is_one_by_one = True
    rename: Rename

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        skipped, blocks = node.inputs.open(pass_, skip)
        return skipped, self._renamed(node, pass_, blocks)

    def _renamed(self, node: Node, pass_: Pass, blocks: Iterator[Columns]) -> Iterator[Columns]:
        for block in blocks:
            values = block.values.get(WHOLE_SAMPLES) or [block.values]
            items = zip(block.origins[: len(values)].tolist(), values, strict=True)
            values = [value for _, value in self.rename.outputs(node, pass_, items)]
            yield Columns({WHOLE_SAMPLES: values} if block.is_uneven else values[0], block.origins)
