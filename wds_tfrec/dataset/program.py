"""A compiled chain."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..features import Parser
from ..stages.tally import is_strict
from ..verbs.base import Consumer, Node, Stream, Verb
from ..verbs.batched import Batched
from ..verbs.counted import Counted
from ..verbs.repeat import Repeat
from ..verbs.shuffle import Shuffle
from ..verbs.with_epoch import WithEpoch
from .recipe import Recipe


class Step(NamedTuple):
    verb: Verb
    label: str  # names it for seeds, so that adding a verb of another kind changes no order
    gives_columns: bool = False
    carries_mask: bool = False


class FastPath(NamedTuple):
    parser: Parser  # with any `pad_to` built in
    batch: int


def with_nodes(stream: Stream, steps: Iterable[Step], consumer: Consumer) -> Stream:
    for verb, label, gives_columns, carries_mask in steps:
        stream = Node(verb, label, stream, consumer, gives_columns, carries_mask)
    return stream


class Head(NamedTuple):
    """The steps up to `counted`. They run on one block of records at a time."""

    steps: tuple[Step, ...]
    fast: FastPath | str
    mark: Counted
    made_by: str  # its verbs, for the file of counts
    gives_columns: bool
    least_items: int  # that a block must give
    runs_user_code: bool
    drops: bool
    follows_shuffle: bool  # whether the window's size was written for records


class Member(NamedTuple):
    name: str | int
    program: Program


@dataclass(frozen=True)
class Program:
    """The steps that will run, and all that others need to know of them, for any layout."""

    recipe: Recipe
    head: Head | None
    members: tuple[Member, ...]  # the sources of a mix
    shared_parser: Parser | None  # if they are mixed while encoded, and then parsed together
    window: Shuffle | None  # the shuffle that the source does
    buffer: Shuffle | None  # that one, or else a later one that the source should feed well
    steps: tuple[Step, ...]
    described: tuple[str, ...]  # each verb after the window, for saved states
    shuffles_shards: bool
    fast: FastPath | str  # or else the reason against it
    # The verbs that count items, with their places in `steps`, or -1.
    batcher: Batched | None  # the first that no `unbatched` undoes: its batches are the steps
    batcher_place: int
    epoch: WithEpoch | None
    epoch_place: int
    repeat: Repeat | None
    repeat_place: int
    pads_to_epoch: bool  # whether `with_epoch` counts the batcher's own padded batches
    keeps_order: bool  # whether the rows of the steps are the source's, in its order
    collates_last: bool  # whether each item is a batch of our collation, with tensors alone
    obstacle_to_resuming: str
    obstacle_to_fast_path: str
    can_continue: bool  # whether an epoch takes a known number of the source's items
    makes_uncounted_items: bool
    batches_all_keys: bool  # whether no step ahead of the batcher changes an item's keys
    batches_as_stored: bool  # or at least, none changes a value
    row_tokens: int  # the slots of each row, if the items are those of `pack`

    def for_the_rest(self, steps_taken: int, was_begun: bool, continues: bool) -> Program:
        """For what earlier layouts have left of an epoch, which the plan gives as one lap."""
        steps, repeat, epoch = list(self.steps), self.repeat, self.epoch
        if repeat and (continues or (was_begun and repeat.times)):
            repeat = replace(repeat, times=1)
            steps[self.repeat_place] = steps[self.repeat_place]._replace(verb=repeat)
        if epoch:
            each = self.batch if self.epoch_place < self.batcher_place else 1
            epoch = replace(epoch, quota=epoch.quota - steps_taken * each)
            steps[self.epoch_place] = steps[self.epoch_place]._replace(verb=epoch)
        return replace(self, steps=tuple(steps), repeat=repeat, epoch=epoch)

    @property
    def epoch_rows(self) -> int:
        """The rows that `with_epoch` asks of a rank."""
        assert self.epoch
        return self.epoch.quota * (self.batch if self.batcher_place < self.epoch_place else 1)

    @property
    def times(self) -> int | None:
        """How often it goes over the data, or None for ever."""
        return self.repeat.times if self.repeat else 1

    @property
    def repeat_label(self) -> str:
        return self.steps[self.repeat_place].label if self.repeat else ""

    @property
    def batch(self) -> int:
        return self.batcher.size if self.batcher else 1

    @property
    def lanes(self) -> int:
        """How many shards a consumer reads at once."""
        if self.recipe.interleave or not self.shuffles_shards:
            return self.recipe.interleave or 1
        # A large buffer holds whole shards, and only more lanes mix it further. Remote lanes are
        # dear, since each reads megabytes ahead.
        size = self.window.size if self.window and not self.window.max_bytes else 0
        is_cheap = self.members or self.recipe.catalog.is_local  # a source has its own limit too
        return min(max(size // 16, 8), 64 if is_cheap else 8)

    @property
    def is_endless(self) -> bool:
        is_cut = self.epoch_place > self.repeat_place
        return self.repeat is not None and self.repeat.times is None and not is_cut

    @property
    def rounds(self) -> int:
        """The times of a `repeat` that only makes the line longer, as nothing before it counts."""
        if self.repeat is None or self.repeat.times is None:
            return 1
        counting = [place for place in (self.batcher_place, self.epoch_place) if place >= 0]
        return self.repeat.times if all(self.repeat_place < place for place in counting) else 1

    @property
    def may_drop(self) -> bool:
        """Whether losing samples is part of the design; a `map` that returns None is not."""
        drops = any(step.verb.traits.drops for step in self.steps)
        if self.members:
            return drops or any(member.program.may_drop for member in self.members)
        return drops or not is_strict(self.recipe.handler)

    @property
    def runs_user_code(self) -> bool:
        """Outside a counted head, which has seeds of its own."""
        in_verbs = any(step.verb.traits.runs_user_code for step in self.steps)
        in_members = any(member.program.runs_user_code for member in self.members)
        return in_verbs or in_members or (self.recipe.parser_is_user_code and not self.head)

    @property
    def calls_the_user(self) -> bool:
        """Whether it runs a function or handler of the user's, which keep to their thread."""
        recipe = self.recipe
        handlers = [
            recipe.handler,
            *(getattr(verb, "handler", recipe.handler) for verb in recipe.verbs),
        ]
        return (
            self.runs_user_code
            or bool(recipe.shard_shuffle or (self.head and self.head.runs_user_code))
            or any(
                getattr(each, "__module__", "").split(".")[0] != "webdataset" for each in handlers
            )
            or any(member.program.calls_the_user for member in self.members)
        )

    @property
    def takes_whole_batches(self) -> bool:
        """Whether each step takes a batch's worth of the source's items."""
        return self.keeps_order and not any(step.verb.traits.drops for step in self.steps)

    @property
    def reorders(self) -> bool:
        return any(step.verb.traits.reorders for step in self.steps)

    def describe_order(self, version: int) -> str:
        """All that decides which samples come when, as a state of this version says it."""
        recipe = self.recipe
        words = [
            "records" if recipe.by_records else "shards",
            "shardshuffle" if self.shuffles_shards else "",
            f"interleave({self.lanes})",
            "" if recipe.equal_steps else "unequal",
            "" if recipe.selected is None else "shard_selection",
            "shard_shuffle" if recipe.shard_shuffle else "",
            "mix" if self.members else "",
            f"counted({self.head.made_by})" if self.head else "",
            self.window.describe() if self.window else "",
            "parse" if version > 1 else "",
            *self.described,
        ]
        return " ".join(filter(None, words))
