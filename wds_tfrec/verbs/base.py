"""What a verb must answer, when its chain is compiled and when it runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from ..features import Parser
from ..plan.passes import Pass
from ..stages.draws import EarlierDraws
from ..stages.joins import Joins
from ..stages.meanings import WHOLE_ITEM, Meaning, Meanings, Span
from ..stages.origins import GROUP, Item, Origin, as_rows, digest
from .streams import Consumer, Opened, Stream, replayed


class Traits(NamedTuple):
    drops: bool  # by design; a user's function may also do so unannounced
    reorders: bool  # or regroups, so that an output's position does not tell that of its input
    runs_user_code: bool


class Count(NamedTuple):
    """How many items there are if none is lost, or None if that can't be known."""

    items: int | None
    contents: Count | None = None  # if they are batches: what is in them
    batch_size: int | None = None  # if all of them but the last have it
    is_filtered: bool = False  # if so, `items` is only an upper bound


class Verb(ABC):
    """One step of a chain. It is immutable, and shared by all epochs, ranks and workers."""

    name: ClassVar[str]  # seeds are derived from it, so it never changes

    # How its outputs come from its inputs. With none of these, it needs the whole stream.
    is_one_by_one = False  # at most one from each
    makes_items = False  # any number from each, or from each block of them
    is_planned = False  # it only orders or repeats them, which the plan can do for counted items
    passes_on = False  # it gives what it takes, be that samples or columns

    keeps_values = False
    nesting = 0  # the levels of batching that it adds
    decodes_pictures = False
    shuffles = False
    ends_head = False  # whether the items so far are counted
    count_file: str | None = None  # and where, if the user has said
    groups_items = False  # whether each later step holds items of one group

    @property
    @abstractmethod
    def traits(self) -> Traits: ...

    @abstractmethod
    def output_count(self, inputs: Count) -> Count: ...

    @abstractmethod
    def describe(self) -> str:
        """All of it that decides which items come when. Saved states hold this, and compare it."""

    @abstractmethod
    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        """The outputs after the first `skip`, made from `node.inputs`.

        Fewer are skipped only if there are no more. A verb that is replayed is never asked to skip.
        """

    @property
    def hides_count(self) -> bool:
        """Whether only running it tells how many inputs its first n outputs take."""
        return False

    @property
    def is_replayed(self) -> bool:
        return self.hides_count or self.traits.reorders

    @property
    def suits_head(self) -> bool:
        """Whether it may come before a count, which takes one block of records at a time."""
        return self.is_one_by_one or self.makes_items or self.is_planned

    @property
    def counts_itself(self) -> bool:
        """Whether it is a filter that keeps the same items in every pass."""
        return False

    @property
    def collates(self) -> bool:
        """Whether its outputs are batches of our own collation."""
        return False

    @property
    def row_tokens(self) -> int | None:
        """The slots of each output, if these are packed rows. None if they are as its inputs."""
        return None

    @property
    def group_count(self) -> int:
        """Into how many groups it sorts the items, by the GROUP of their origins."""
        return 0

    @property
    def obstacle_to_resuming(self) -> str:
        return ""

    def add_to(self, draft: Draft) -> None:
        """Puts itself into a chain that is being compiled, with any rewrite that it allows."""
        draft.append(self)

    def before_padding(self) -> Verb:
        """What it becomes once `batched(pad=True)` follows."""
        return self

    @property
    def may_follow_batching(self) -> bool:
        """Whether it gives the same batches, and sooner, after a `batched` that comes next."""
        return False

    def take_columns(self, path: ColumnPath, step: Step) -> bool:
        """Joins the fast path, or returns False if it needs one sample at a time."""
        return False

    def on_columns(self) -> Verb | None:
        """What does its renaming on columns that are not batched next."""
        return None

    def column_parser(self, parser: Parser) -> Parser | None:
        """As the first verb: a parser whose `Columns` it can take in place of samples."""
        return None

    @property
    def gives_columns(self) -> bool:
        return False

    @property
    def least_block_items(self) -> int:
        """How many items a counted block must give, so that its end wastes little."""
        return 0

    def draws_after(self, draws: EarlierDraws, takes_batches: bool) -> EarlierDraws:
        """What later stages can know of the crops that were drawn so far."""
        return draws

    def joins_after(self, joins: Joins) -> Joins:
        """Which values of its outputs are ragged or wait for padding, given those of its inputs."""
        return joins.after_function() if self.traits.runs_user_code else joins

    def for_statistics(self) -> Verb | None:
        """What stands for it in a pass that gives each item once and decodes no picture."""
        return self

    def meaning_of(self, key: str, before: Meanings) -> Meaning:
        """What its outputs hold under a key, given what its inputs hold under each."""
        if not self.traits.runs_user_code:
            return before(key)
        made = before(WHOLE_ITEM).after_function()  # it may move any value to any key
        regroups = self.traits.reorders  # so its items may no longer be frames
        return made._replace(span=Span.UNKNOWN) if regroups else made


class OneToOne(Verb):
    """Gives an output for each input, in their order. So it decides nothing that a state holds."""

    @property
    def traits(self) -> Traits:
        return Traits(drops=False, reorders=False, runs_user_code=False)

    def output_count(self, inputs: Count) -> Count:
        return inputs

    def describe(self) -> str:
        return ""


class Step(NamedTuple):
    verb: Verb
    label: str  # names it for seeds, so that adding a verb of another kind changes no order
    gives_columns: bool = False
    carries_mask: bool = False  # whether its inputs are padded batches
    keeps_rows: bool = False  # whether a repeat takes the place of an item that it loses


@dataclass
class Draft:
    """A chain, as far as its verbs have added themselves. Steps are named by their labels."""

    steps: list[Step] = field(default_factory=list)
    window: Any = None  # the `Shuffle` that the source does
    late_shuffle: Any = None  # the first one that it can't
    shuffles: bool = False  # whether one of them decides which items an epoch has
    batchers: list[tuple[str, Any]] = field(default_factory=list)  # each `Batched` not yet undone
    has_padding: bool = False
    grouped: Any = None  # the `Grouped`
    repeat: str | None = None
    times: int | None = 1  # that it goes over the data, or None for ever
    epoch: str | None = None  # `with_epoch`
    quota: int = 0  # its items
    rows_per_item: int = 1  # and the source's items in each of them

    @property
    def carries_mask(self) -> bool:
        return any(batcher.pad for _, batcher in self.batchers)

    def append(self, verb: Verb) -> str:
        label = f"{verb.name} {sum(step.verb.name == verb.name for step in self.steps)}"
        self.steps.append(Step(verb, label, carries_mask=self.carries_mask))
        return label

    def place(self, label: str | None) -> int:
        return next((n for n, step in enumerate(self.steps) if step.label == label), -1)

    def rewrite(self, label: str, verb: Verb) -> None:
        self.steps[self.place(label)] = self.steps[self.place(label)]._replace(verb=verb)


@dataclass
class ColumnPath:
    """The way from encoded records to a batch as columns, with no work for each sample."""

    parser: Parser
    steps: list[Step] = field(default_factory=list)
    renamings: list[Any] = field(default_factory=list)  # verbs that wait for the whole batch
    measured: set[str] = field(default_factory=set)  # keys whose stored lengths a step needs
    batch: int = 0  # once it has reached `batched`


@dataclass
class Node:
    """A step at work for one consumer. A resume seeks through it, or else replays it."""

    verb: Verb
    label: str
    inputs: Stream
    consumer: Consumer
    gives_columns: bool = False
    carries_mask: bool = False
    keeps_rows: bool = False

    def open(self, pass_: Pass, skip: int) -> Opened:
        if skip and (self.verb.is_replayed or self.label in self.consumer.replayed):
            return replayed(self, self.consumer, pass_, skip)
        return self.verb.open(self, pass_, skip)

    def in_place_of(self, lost: Origin, pass_: Pass) -> list[Item]:
        """A repeat that keeps later rows where they are, or nothing if these may close up."""
        if self.keeps_rows and pass_.stand_in is None:
            group = int(as_rows(lost)[:, GROUP].max(initial=0))
            return list(self.consumer.stand_in(self, digest(lost), group))
        self.consumer.tally.close_up(self.label)
        return []

    def timed(self, items: Iterator[Any]) -> Iterator[Any]:
        return self.consumer.tally.timed(self.verb.name, items)
