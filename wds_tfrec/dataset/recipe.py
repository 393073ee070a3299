"""Everything that describes a pipeline, and what follows from its stages alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from ..features import Parser
from ..manifest import Catalog
from ..stages.verbs import (
    Batch,
    Compose,
    EachItem,
    Epoch,
    Handler,
    Repeat,
    Shuffle,
    Stage,
    Unbatch,
    is_strict,
)

Hook = Callable[[list[str]], list[str]]
S = TypeVar("S")

_VERBS: dict[type, str] = {
    Shuffle: "shuffle",
    Batch: "batched",
    Unbatch: "unbatched",
    Compose: "compose",
    Epoch: "with_epoch",
    Repeat: "repeat",
}


@dataclass(frozen=True)
class Recipe:
    catalog: Catalog
    parser: Parser
    parser_is_user_code: bool
    shardshuffle: bool | None
    seed: int
    handler: Handler
    split_by: str
    equal_steps: bool
    interleave: int | None
    verify: bool
    max_record_size: int
    max_skips: int
    length: int | None = None
    selected: tuple[int, ...] | None = None  # what shard_selection chose
    shard_shuffle: Hook | None = None
    window: Shuffle | None = None  # the shuffle of encoded records
    stages: tuple[Stage, ...] = ()

    def then(self, stage: Stage) -> Recipe:
        # A shuffle commutes with our own one-to-one stages, and is cheapest before them.
        if isinstance(stage, Shuffle) and not self.window and all(map(_commutes, self.stages)):
            return replace(self, window=replace(stage, initial=None))
        # The stream is the same, but each round gets its own seeds, and is seen if it is empty.
        if isinstance(stage, EachItem) and self.stages and isinstance(self.stages[-1], Repeat):
            return replace(self, stages=(*self.stages[:-1], stage, self.stages[-1]))
        if isinstance(stage, Shuffle) and stage.max_bytes:
            raise ValueError(
                "max_bytes limits encoded records: put this shuffle first in the chain."
            )
        if isinstance(stage, (Epoch, Repeat)) and self.has(type(stage)):
            raise ValueError("A chain can have one with_epoch and one repeat.")
        return replace(self, stages=(*self.stages, stage))

    def first(self, kind: type[S]) -> S | None:
        return next((stage for stage in self.stages if isinstance(stage, kind)), None)

    def has(self, kind: type) -> bool:
        return self.place(kind) is not None

    def place(self, kind: type) -> int | None:
        return next((i for i, stage in enumerate(self.stages) if isinstance(stage, kind)), None)

    def label(self, place: int) -> str:
        """Names a stage for seeds, so that adding a stage of another kind changes no order."""
        names = [*map(name_of, self.stages), "end"]
        return f"{names[place]} {names[:place].count(names[place])}"

    @property
    def shuffles_shards(self) -> bool:
        if self.shardshuffle is None:
            return bool(self.window or self.has(Shuffle))
        return self.shardshuffle

    @property
    def lanes(self) -> int:
        """How many shards a consumer reads at once."""
        if self.interleave or not self.shuffles_shards:
            return self.interleave or 1
        # A large buffer holds whole shards, and only more lanes mix it further. Remote lanes are
        # dear, since each reads megabytes ahead.
        size = self.window.size if self.window and not self.window.max_bytes else 0
        return min(max(size // 16, 8), 64 if self.catalog.is_local else 8)

    @property
    def has_hook(self) -> bool:
        return self.selected is not None or self.shard_shuffle is not None

    @property
    def can_count(self) -> bool:
        return self.catalog.has_counts or (self.catalog.is_local and not self.has_hook)

    @property
    def by_records(self) -> bool:
        return self.split_by != "shards" and self.can_count and not self.has_hook

    @property
    def is_endless(self) -> bool:
        repeat, epoch = self.first(Repeat), self.place(Epoch)
        if repeat is None or repeat.times is not None:
            return False
        return epoch is None or epoch < self.stages.index(repeat)

    @property
    def batcher_place(self) -> int | None:
        """The stage whose batches are the steps: the first that no `unbatched` undoes."""
        still_open: list[int] = []
        for place, stage in enumerate(self.stages):
            if isinstance(stage, Batch):
                still_open.append(place)
            elif isinstance(stage, Unbatch) and still_open:
                still_open.pop()
        return still_open[0] if still_open else None

    @property
    def batcher(self) -> Batch | None:
        stage = None if (place := self.batcher_place) is None else self.stages[place]
        return stage if isinstance(stage, Batch) else None

    @property
    def may_drop(self) -> bool:
        """Whether losing samples is part of the design; a `map` that returns None is not."""
        return not is_strict(self.handler) or any(
            isinstance(stage, EachItem) and stage.may_drop for stage in self.stages
        )

    @property
    def ends_in_tensors(self) -> bool:
        """Whether the items hold no NumPy values, because our own collation made them."""
        return bool(self.batcher and self.batcher.collate) and not self.runs_user_code

    @property
    def ends_in_padded_batches(self) -> bool:
        after = self.stages[(self.batcher_place or 0) + 1 :]
        return bool(self.batcher and self.batcher.pad) and not any(map(_runs_user_code, after))

    @property
    def runs_user_code(self) -> bool:
        return self.parser_is_user_code or any(map(_runs_user_code, self.stages))

    def describe_order(self) -> str:
        """All that decides which samples come when. Saved states hold it, and compare it."""
        words = [
            "records" if self.by_records else "shards",
            "shardshuffle" if self.shuffles_shards else "",
            f"interleave({self.lanes})",
            "" if self.equal_steps else "unequal",
            "" if self.selected is None else "shard_selection",
            "shard_shuffle" if self.shard_shuffle else "",
            *map(_describe, filter(None, (self.window, *self.stages))),
        ]
        return " ".join(filter(None, words))


def name_of(stage: Stage) -> str:
    return stage.name if isinstance(stage, EachItem) else _VERBS[type(stage)]


def _runs_user_code(stage: Stage) -> bool:
    return isinstance(stage, Compose) or getattr(stage, "user_code", False)


def _commutes(stage: Stage) -> bool:
    return isinstance(stage, Repeat) or (isinstance(stage, EachItem) and not stage.user_code)


def _describe(stage: Stage) -> str:
    match stage:
        case Shuffle():
            options = {"initial": stage.initial, "seed": stage.seed, "max_bytes": stage.max_bytes}
            given = "".join(f", {key}={n}" for key, n in options.items() if n is not None)
            return f"shuffle({stage.size}{given})"
        case Batch():
            tail = ", pad=True" if stage.pad else "" if stage.partial else ", partial=False"
            return f"batched({stage.size}{tail})"
        case Epoch():
            return f"with_epoch({stage.items})"
        case Repeat():
            return f"repeat({stage.times or ''})"
        case EachItem():
            return stage.name if stage.filters else ""
    return name_of(stage)
