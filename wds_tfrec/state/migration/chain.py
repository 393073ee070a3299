"""What the old compiler made of a chain, as far as that decided the order."""

from __future__ import annotations

import re
from dataclasses import replace
from itertools import takewhile
from typing import Any

from ...compile.recipe import Recipe
from ...stages.tally import is_strict
from ...verbs.base import Count
from ...verbs.shuffle import Shuffle

_EACH_ITEM = {"map", "map_dict", "map_tuple", "select", "decode", "rename", "to_tuple", "pad_to"}
_MAKERS = {"flat_map", "pack", "frames"}
_UNBATCHERS = {"unbatched", "unlisted"}


class OldChain:
    """It reads the verbs as they were written, so that no later rewrite can change its answers."""

    def __init__(self, recipe: Recipe, is_version_1: bool, *, is_in_mix: bool = False) -> None:
        self.recipe, self.is_version_1 = recipe, is_version_1
        catalog, has_file = recipe.catalog, any(verb.count_file for verb in recipe.verbs)
        self.can_count = (
            has_file or catalog.has_counts or (catalog.is_local and not recipe.has_hook)
        )
        self.by_records = self.can_count and recipe.split_by != "shards" and not recipe.has_hook
        head, shuffles, verbs = _split_at_counted(recipe)
        self.made_by = None if head is None else " ".join(v.describe() or v.name for v in head)
        if is_in_mix:  # a source's last shuffle stood for all of them
            last = [verb for verb in verbs if verb.name == "shuffle"][-1:]
            verbs = last + [verb for verb in verbs if verb.name != "shuffle"]
        shuffles = [] if _split_off_window(verbs)[0] else shuffles[-1:]
        self.window_holds_records = bool(shuffles) and all(v.name != "pack" for v in head or ())
        self.window, self.verbs = _split_off_window(shuffles + verbs)
        self.shuffles_shards = self._shuffles_shards()
        later = self._first("shuffle")[1] if self.shuffles_shards else None
        self.buffer: Shuffle | None = self.window or later
        self.batcher_place, self.batcher = self._batcher()
        self.epoch_place, self.epoch = self._first("with_epoch")
        self.repeat_place, self.repeat = self._first("repeat")
        self.batch: int = self.batcher.size if self.batcher else 1
        self.times: int | None = self.repeat.times if self.repeat else 1

    @classmethod
    def as_saved(cls, recipe: Recipe, is_version_1: bool, order: str) -> OldChain:
        """With the size of batch that the field "order" names, since a job may change it."""
        sizes = re.findall(r"\bbatched\((\d+)", order)
        places = [place for place, verb in enumerate(recipe.verbs) if verb.name == "batched"]
        if len(sizes) == len(places) == 1:
            verbs: list[Any] = list(recipe.verbs)
            verbs[places[0]] = replace(verbs[places[0]], size=max(int(sizes[0]), 1))
            recipe = replace(recipe, verbs=tuple(verbs))
        return cls(recipe, is_version_1)

    def describe(self, version: int) -> str:
        """As the field "order" of a state of this version says it."""
        recipe, verbs = self.recipe, list(self.verbs)
        if self.repeat:
            verbs.insert(self.repeat_place + len(self.moved_past), verbs.pop(self.repeat_place))
        words = [
            "records" if self.by_records else "shards",
            "shardshuffle" if self.shuffles_shards else "",
            f"interleave({self.lanes})",
            "" if recipe.equal_steps else "unequal",
            "" if recipe.selected is None else "shard_selection",
            "shard_shuffle" if recipe.shard_shuffle else "",
            "mix" if recipe.members else "",
            "" if self.made_by is None else f"counted({self.made_by})",
            self.window.describe() if self.window else "",
            "parse" if version > 1 else "",
            *(verb.describe() for verb in verbs),
        ]
        return " ".join(filter(None, words))

    @property
    def labels(self) -> list[str]:
        """Of the verbs, as their steps have them."""
        names = [verb.name for verb in self.verbs]
        return [f"{name} {names[:place].count(name)}" for place, name in enumerate(names)]

    @property
    def moved_past(self) -> list[str]:
        """The labels of the one-to-one verbs right after `repeat`, which ran ahead of it."""
        later = self.labels[self.repeat_place + 1 :]
        return list(takewhile(lambda label: label.split()[0] in _EACH_ITEM, later))

    @property
    def lanes(self) -> int:
        recipe = self.recipe
        if recipe.interleave or not self.shuffles_shards:
            return recipe.interleave or 1
        size = self.window.size if self.window and not self.window.max_bytes else 0
        return min(max(size // 16, 8), 64 if recipe.members or recipe.catalog.is_local else 8)

    @property
    def epoch_rows(self) -> int:
        """The rows that `with_epoch` asks of a rank."""
        return self.epoch.quota * (self.batch if self.batcher_place < self.epoch_place else 1)

    @property
    def is_endless(self) -> bool:
        return self.times is None and self.epoch_place < self.repeat_place

    @property
    def repeat_only_lengthens(self) -> bool:
        """Whether nothing counts the items before a `repeat` that has an end."""
        counting = [place for place in (self.batcher_place, self.epoch_place) if place >= 0]
        return bool(self.repeat and self.times) and all(self.repeat_place < p for p in counting)

    @property
    def may_drop(self) -> bool:
        drops = any(verb.traits.drops for verb in self.verbs)
        if members := self.recipe.members:
            return drops or any(OldChain(r, False, is_in_mix=True).may_drop for _, r in members)
        return drops or not is_strict(self.recipe.handler)

    @property
    def keeps_order(self) -> bool:
        """Whether the rows of the steps are the source's, in its order."""
        batchers = sum(verb.name == "batched" for verb in self.verbs)
        is_plain = batchers <= 1 and not any(verb.traits.reorders for verb in self.verbs)
        return is_plain and not 0 <= self.epoch_place < self.repeat_place

    @property
    def keeps_count(self) -> bool:
        count = Count(0)
        for verb in self.verbs:
            count = verb.output_count(count)
        return count.items is not None

    @property
    def can_continue(self) -> bool:
        """Whether an epoch took a known number of the source's items."""
        is_weighted = self.recipe.weights is not None
        if not self.epoch:
            return is_weighted and not self.repeat
        hiding = {"select", "compose", *_MAKERS, *_UNBATCHERS}
        if any(verb.name in hiding for verb in self.verbs[: self.epoch_place]):
            return False
        batchers = [verb for verb in self.verbs if verb.name == "batched"]
        masks = any(verb.pad for verb in batchers) and not (self.repeat or is_weighted)
        return len(batchers) <= 1 and not masks and self.repeat_place < self.epoch_place

    def _first(self, name: str) -> tuple[int, Any]:
        return next(((at, v) for at, v in enumerate(self.verbs) if v.name == name), (-1, None))

    def _batcher(self) -> tuple[int, Any]:
        """The first `batched` that no `unbatched` undoes."""
        places = []
        for place, verb in enumerate(self.verbs):
            if verb.name == "batched":
                places.append(place)
            elif verb.name in _UNBATCHERS:
                del places[-1:]
        return (places[0], self.verbs[places[0]]) if places else (-1, None)

    def _shuffles_shards(self) -> bool:
        if self.recipe.shardshuffle is not None:
            return self.recipe.shardshuffle
        for verb in self.verbs:
            if verb.name == "with_epoch" and not self.is_version_1:
                break
            if verb.name == "shuffle":
                return True
        return self.window is not None


def _split_at_counted(recipe: Recipe) -> tuple[list[Any] | None, list[Any], list[Any]]:
    """The verbs that make counted items, if any; the shuffles among those; and all others."""
    marks = [
        place
        for place, verb in enumerate(recipe.verbs)
        if verb.name == "counted" and (verb.count_file or not recipe.has_hook)
    ]
    end = marks[-1] if marks else 0
    before = [verb for verb in recipe.verbs[:end] if verb.name != "counted"]
    after = [verb for verb in recipe.verbs[end:] if verb.name != "counted"]
    head = [verb for verb in before if verb.name not in ("shuffle", "repeat")]
    shuffles = [verb for verb in before if verb.name == "shuffle"]
    repeats = [verb for verb in before if verb.name == "repeat"]
    return head if marks else None, shuffles, repeats + after


def _split_off_window(verbs: list[Any]) -> tuple[Shuffle | None, list[Any]]:
    """The shuffle that the plan did, ahead of our own one-to-one verbs, and all other verbs."""
    for place, verb in enumerate(verbs):
        if verb.name == "shuffle":
            return replace(verb, initial=None), verbs[:place] + verbs[place + 1 :]
        commutes = verb.name in {"repeat", "decode_images", *_EACH_ITEM}
        if not commutes or verb.traits.runs_user_code:
            break
    return None, verbs
