"""A compiled chain."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from ..features import Parser
from ..forking import cached_property
from ..plan.steps import Tail
from ..stages.tally import is_strict, may_stop
from ..verbs.base import Count, Draft, Node, Step, Verb
from ..verbs.batched import Batched
from ..verbs.shuffle import Shuffle
from ..verbs.streams import Consumer, Stream
from .recipe import Recipe

_UNSHUFFLED_WINDOW = Shuffle(8192, None, None, max_bytes=32 << 20)  # that groups are sorted in
_PATIENCE = 50_000  # records, besides those that later buffers and batches hold


class FastPath(NamedTuple):
    parser: Parser  # with any `pad_to` built in
    batch: int


def with_nodes(stream: Stream, steps: Iterable[Step], consumer: Consumer) -> Stream:
    for verb, label, gives_columns, carries_mask, keeps_rows in steps:
        gives_columns = stream.gives_columns if verb.passes_on else gives_columns
        stream = Node(verb, label, stream, consumer, gives_columns, carries_mask, keeps_rows)
    return stream


def output_count(steps: Iterable[Step], count: Count) -> Count:
    for step in steps:
        count = step.verb.output_count(count)
    return count


class Head(NamedTuple):
    """The steps up to `counted`. They run on one block of records at a time."""

    steps: tuple[Step, ...]
    fast: FastPath | str
    mark: Any  # the `Counted`, which keeps the counts
    made_by: str  # its verbs, for the file of counts
    gives_columns: bool
    least_items: int  # that a block must give
    runs_user_code: bool
    drops: bool
    follows_shuffle: bool  # whether the buffer's size was written for records
    groups: int  # into which it sorts its items, if it does
    is_filter: bool  # whether each record gives one sample at most
    runs_after_buffer: bool  # if so, the buffer holds the records that it keeps, still encoded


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
    draft: Draft  # the verbs after the head, before the fast path took some of them in
    steps: tuple[Step, ...]
    fast: FastPath | str  # or else the reason against it

    def place(self, label: str | None) -> int:
        """In `steps`, or -1."""
        return next((n for n, step in enumerate(self.steps) if step.label == label), -1)

    def last_place(self, before: int, *, reorders: bool = False) -> int:
        """Of the last step before a place that hides the count, or also `reorders`; or -1."""
        verbs = [step.verb for step in self.steps[:before]]
        places = (n for n, v in enumerate(verbs) if (v.is_replayed if reorders else v.hides_count))
        return max(places, default=-1)

    # The order.

    @property
    def window(self) -> Shuffle | None:
        """The shuffle that the source does."""
        return self.draft.window

    @property
    def buffer(self) -> Shuffle | None:
        """That one, or else a later one that the source should feed well."""
        if self.draft.grouped:
            return self.window or _UNSHUFFLED_WINDOW
        return self.window or (self.draft.late_shuffle if self.shuffles_shards else None)

    @property
    def shuffles_shards(self) -> bool:
        return self.draft.shuffles if self.recipe.shardshuffle is None else self.recipe.shardshuffle

    @property
    def lanes(self) -> int:
        """How many shards a consumer reads at once."""
        if self.recipe.interleave or not self.shuffles_shards:
            return self.recipe.interleave or 1
        # A large buffer holds whole shards, and only more lanes mix it further.
        size = self.window.size if self.window and not self.window.max_bytes else 0
        return min(max(size // 16, 8), 64)

    def describe_order(self) -> str:
        """All that decides which samples come when, but for the size of a batch."""
        recipe = self.recipe
        sizes = str(self.batch_sizes)
        batcher = self.batcher.describe().replace(sizes, "n") if self.batcher else ""
        verbs = (
            batcher if step.label == self.batcher_label else step.verb.describe()
            for step in self.draft.steps
        )
        words = [
            "records" if recipe.by_records else "shards",
            "shardshuffle" if self.shuffles_shards else "",
            f"interleave({recipe.interleave})" if recipe.interleave else "",
            "" if recipe.equal_steps else "unequal",
            "" if recipe.selected is None else "shard_selection",
            "shard_shuffle" if recipe.shard_shuffle else "",
            "mix" if self.members else "",
            f"counted({self.head.made_by})" if self.head else "",
            self.window.describe() if self.window else "",
            "parse",
            *verbs,
        ]
        return " ".join(filter(None, words))

    # The steps of an epoch.

    @property
    def batcher(self) -> Batched | None:
        """The first that no `unbatched` undoes: its batches are the steps."""
        return self.draft.batchers[0][1] if self.draft.batchers else None

    @property
    def batcher_label(self) -> str | None:
        return self.draft.batchers[0][0] if self.draft.batchers else None

    @property
    def batch(self) -> int:
        return self.batcher.size if self.batcher else 1

    @property
    def batch_sizes(self) -> int | list[int]:
        """One for each group, where there are groups. `batch` is then the largest."""
        return self.batcher.batch_sizes if self.batcher else 1

    @property
    def is_masked(self) -> bool:
        return bool(self.batcher and self.batcher.pad)

    @property
    def equal_tail(self) -> Tail:
        """What becomes of a last step that is not full, where the ranks keep in step."""
        if self.is_masked or not self.batcher:
            return "fill"
        return "drop" if self.drops_tail else "short"

    @property
    def drops_tail(self) -> bool:
        return bool(self.batcher and not self.batcher.partial)

    @property
    def quota(self) -> int:
        """What `with_epoch` asks of a rank, or 0."""
        return self.draft.quota

    @property
    def counts_rows(self) -> bool:
        """Whether that is a number of rows, of which batches are made later."""
        return self.place(self.draft.epoch) < self.place(self.batcher_label)

    @property
    def times(self) -> int | None:
        """How often `repeat` goes over the data, or None for ever."""
        return self.draft.times

    @property
    def is_endless(self) -> bool:
        return self.times is None and not self.quota

    @property
    def is_evaluation(self) -> bool:
        """Whether the epoch is whole passes, and `with_epoch` only adds masked rows to them."""
        goes_round = self.times is None or self.recipe.weights
        return bool(self.quota and self.draft.has_padding and not goes_round)

    @cached_property
    def goes_by_passes(self) -> bool:
        """Whether it takes pass after pass, since the plan can't tell how many items it needs."""
        draft, handlers = self.draft, [m.program.recipe.handler for m in self.members]
        if not self.recipe.by_records:
            return True
        if self.times and (self.is_evaluation or not self.quota):
            # A stage whose outputs can be counted may run on into the next pass.
            before = self.steps[: self.place(draft.repeat or draft.epoch)]
            return self.times > 1 and output_count(before, Count(0)).items is None
        end = self.place(draft.epoch) if self.quota else len(self.steps)
        return self.last_place(end) >= 0 or any(map(may_stop, [self.recipe.handler, *handlers]))

    @property
    def is_fresh_sample(self) -> bool:
        return bool(self.quota) and self.goes_by_passes and not self.is_evaluation

    @property
    def continues(self) -> bool:
        """Whether an epoch ends within a pass, and the next goes on from there."""
        is_short = self.quota or (self.recipe.weights and not self.is_endless)
        return bool(is_short) and not (self.goes_by_passes or self.is_evaluation)

    @cached_property
    def count(self) -> Count:
        """Whether the number of items can be followed through all stages."""
        return output_count(self.steps, Count(0))

    @property
    def patience(self) -> int:
        """The records that the stages may take without giving an item."""
        verbs = [step.verb for step in self.steps]
        rows = prod(getattr(verb, "size", 1) for verb in verbs if verb.nesting > 0)
        held = sum(getattr(verb, "size", 0) for verb in verbs if verb.is_planned)
        return _PATIENCE + rows * (101 + held)

    # What the stages do.

    @property
    def _verbs(self) -> list[Verb]:
        return [step.verb for step in self.draft.steps]

    @property
    def may_drop(self) -> bool:
        """Whether losing samples is part of the design; a `map` that returns None is not."""
        drops = any(verb.traits.drops for verb in self._verbs)
        if self.members:
            return drops or any(member.program.may_drop for member in self.members)
        return drops or not is_strict(self.recipe.handler)

    @property
    def runs_user_code(self) -> bool:
        """Outside the blocks of a counted head, which have seeds of their own."""
        if self.head and self.head.runs_after_buffer and self.head.runs_user_code:
            return True
        in_verbs = any(verb.traits.runs_user_code for verb in self._verbs)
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

    @cached_property
    def replays(self) -> str:
        """The first stage that a resume must run again from the epoch's start, if there is one."""
        programs = [self, *(member.program for member in self.members)]
        if any(may_stop(each.recipe.handler) for each in programs):
            return "a handler that stops"
        return next((v.name for each in programs for v in each._verbs if v.is_replayed), "")

    @property
    def is_seekable(self) -> bool:
        """Whether each step takes the next batch's worth of the plan's items."""
        return not (self.replays or self.goes_by_passes) and len(self.draft.batchers) <= 1

    @property
    def obstacle_to_resuming(self) -> str:
        return next(filter(None, (verb.obstacle_to_resuming for verb in self._verbs)), "")

    @property
    def obstacle_to_fast_path(self) -> str:
        reasons: list[object] = [self.head.fast if self.head else self.fast, self.fast]
        reasons += [getattr(step.verb, "reason", None) for step in self.steps]
        return next((reason for reason in reasons if isinstance(reason, str)), "")

    @property
    def makes_uncounted_items(self) -> bool:
        return any(verb.makes_items for verb in self._verbs)

    @cached_property
    def collates_last(self) -> bool:
        """Whether each item is a batch of our collation, with tensors alone."""
        last = next((verb for verb in reversed(self._verbs) if not verb.keeps_values), None)
        return bool(last and last.collates)

    @cached_property
    def row_tokens(self) -> int:
        """The slots of each row, if the items are those of `pack`."""
        for verb in reversed(self.recipe.verbs):
            if verb.row_tokens is not None:
                return verb.row_tokens
        lengths = {member.program.row_tokens for member in self.members}
        return lengths.pop() if len(lengths) == 1 else 0
