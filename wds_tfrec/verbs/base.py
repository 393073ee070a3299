"""What a verb must answer, and the node that runs one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from ..plan.position import Lap, Position
from ..plan.steps import Layout
from ..stages.columns import Columns
from ..stages.feeds import BlockFeed, Feed, ItemFeed
from ..stages.tally import Tally
from ..stages.threads import Pool

Opened = tuple[int, Iterator[Any]]  # how many items were skipped, and the others


class Traits(NamedTuple):
    drops: bool  # by design; a user's function may also do so unannounced
    reorders: bool  # or regroups, so that an output's position does not tell that of its input
    runs_user_code: bool


class Count(NamedTuple):
    """How many items there are if none is dropped, or None if that can't be known."""

    items: int | None
    contents: Count | None = None  # if they are batches: what is in them
    batch_size: int | None = None  # if all of them but the last have it


class Verb(ABC):
    """One step of a chain. It is immutable, and shared by all epochs, ranks and workers."""

    name: ClassVar[str]  # seeds are derived from it, so it never changes
    decodes_pictures = False
    ends_head = False  # whether the items so far are counted
    count_file: str | None = None  # and where, if the user has said

    @property
    @abstractmethod
    def traits(self) -> Traits: ...

    @abstractmethod
    def output_count(self, inputs: Count) -> Count: ...

    @abstractmethod
    def describe(self) -> str:
        """All of it that decides which items come when. Saved states hold this, and compare it."""

    @abstractmethod
    def open(self, node: Node, lap: Lap, skip: int) -> Opened:
        """The lap's outputs after the first `skip`, made from `node.inputs`.

        Fewer are skipped only if there are no more. A verb that reorders is never asked to skip.
        """

    def for_statistics(self) -> Verb | None:
        """What stands for it in a pass that gives each item once and decodes no picture."""
        return self

    def pads(self, key: str) -> bool:
        """Whether it adds to a key's values, which would distort their statistics."""
        return False


@dataclass
class Consumer:
    """What the nodes of one worker of one rank share during a pass."""

    layout: Layout
    position: Position
    names: list[str]  # of the shards
    seed_for: Callable[..., int]  # from a lap and a purpose
    tally: Tally
    pool: Pool
    progress: int = 0  # items delivered, or passed over by a resume
    stopped: set[str] = field(default_factory=set)  # the stages whose handler ended the stream
    trusted: set[str] = field(default_factory=set)  # the stages seen to be repeatable

    def own_seed(self, lap: Lap, label: str, salt: int | None = None) -> int:
        return self.seed_for(lap, label, self.layout.rank, self.layout.worker, salt)


class Stream(Protocol):
    """Items with their origins or, on the fast path, blocks of `Columns`."""

    gives_columns: bool

    def open(self, lap: Lap, skip: int) -> Opened: ...


def feed_of(stream: Stream, items: Iterator[Any]) -> Feed:
    return BlockFeed(items, Columns.concat) if stream.gives_columns else ItemFeed(items)


@dataclass
class Node:
    """A verb at work for one consumer. A resume seeks through it, or else replays it."""

    verb: Verb
    label: str  # names it for seeds
    inputs: Stream
    consumer: Consumer
    gives_columns: bool
    carries_mask: bool  # whether its inputs are padded batches

    def open(self, lap: Lap, skip: int) -> Opened:
        if skip and self.must_replay:
            return replayed(self, self.consumer, lap, skip)
        return self.verb.open(self, lap, skip)

    @property
    def must_replay(self) -> bool:
        traits, position = self.verb.traits, self.consumer.position
        return (
            traits.reorders
            or (traits.drops and position.may_have_dropped)
            or (traits.runs_user_code and position.map_dropped)
        )

    def timed(self, items: Iterator[Any]) -> Iterator[Any]:
        return self.consumer.tally.timed(self.verb.name, items)


def replayed(stream: Stream, consumer: Consumer, lap: Lap, skip: int) -> Opened:
    """Makes the first `skip` items again, and throws them away."""
    feed, skipped = feed_of(stream, stream.open(lap, 0)[1]), 0
    for _, rows in feed.pieces(skip):
        skipped += rows
        consumer.progress += rows
    return skipped, feed.rest()
