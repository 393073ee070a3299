"""Ranks that share a dataset agree on what it is and where they stand in it, or all fail.

No rank waits for another, since any may iterate alone or run epochs ahead. Each posts its facts
under a topic, and looks again after 1, 2, 4, 8... batches for facts that differ. A rank that sees
some as it posts raises only at its next look. If a training step has joined the ranks in between,
all have posted by then, so all raise at one step, and none is left in a collective.

Two things make a topic:

* The place in the program where the dataset or the loader was built. Its facts can't tell which
  one it is, since they may be what differs.
* For a position, the passes that this rank has made of it, as a chain of digests. Its last
  link is kept on the board too, since workers come and go. A look makes no link.

Topics share a fixed number of keys, so the store does not grow. One that has lost its key to
another is not compared.
"""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from multiprocessing import context
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import get_worker_info

from ..plan.seeds import derive
from ..plan.steps import ceil_div
from .board import Address, Board, address, board_of
from .callers import Wrapping
from .ranks import Rank, xla_replica

T = TypeVar("T")

_TOPIC_KEYS, _KEYS_OF_A_RANK, _MOST_POSTS = 16_384, 4096, 4
_PYTHON_ITSELF = sysconfig.get_path("stdlib")
_built = Counter[int]()  # by place
_thread = threading.local()


class Fact(NamedTuple):
    name: str
    value: str  # as an error shows it
    cure: str
    given: str = ""  # it is compared only with ranks that have the same


class Facts(NamedTuple):
    marks: Sequence[str]  # with none in common, two ranks have different datasets, and not one
    settings: Sequence[Fact]  # these never change
    position: Sequence[Fact]  # where this pass starts, and how it is dealt
    epoch: int


class Agreement:
    """Belongs to one dataset or loader, and has the same name as its twins on the other ranks."""

    def __init__(self, kind: object) -> None:
        """`kind` tells apart what one line builds, in case a rank builds some of that alone."""
        self._parents: Address | None = None
        self.name: int | None = None
        if not get_worker_info():  # there, each epoch would give its dataset the same name
            place, group = _place_in_the_program(), address()
            counters = [(place, group and group.name, xla_replica(), k) for k in (None, [kind])]
            _built.update(keys := [derive(counter) for counter in counters])
            self.name = derive(place, group and group.name, [_built[key] for key in keys])

    def for_a_loader(self) -> Agreement:
        """It keeps a place of its own, and may add to the chain."""
        own = Agreement(self.name)
        own.name = own.name and self.name and derive(own.name, self.name)
        return own

    def watched(
        self,
        items: Iterable[T],
        rank: Rank,
        facts: Callable[[], Facts | None],
        look: int,
        wrapping: Wrapping,
    ) -> Iterator[T]:
        """Gives the items of a pass, or raises ValueError. A rank may take `look` batches alone."""
        worker = get_worker_info()
        is_silent = (worker and worker.id) or not _is_watching()
        board = None if is_silent else board_of(rank, self._parents)
        if not (self.name and board and (ours := facts())):
            yield from items
            return
        workers = worker.num_workers if worker else 1
        look, ahead = ceil_div(look + wrapping.ahead, workers), ceil_div(wrapping.ahead, workers)
        watch = _Watch(board, rank.rank, ours, self.name, look, ahead)
        for number, item in enumerate(items, 1):
            yield item
            if not number % wrapping.batch:
                watch.after_batch()
        watch.end()

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None:  # a copy goes its own way
            return Agreement, (None,)
        parents = (address() or self._parents) if _is_watching() else None
        return object.__new__, (Agreement,), {"name": self.name, "_parents": parents}


@contextmanager
def unwatched() -> Iterator[None]:
    """For passes that are meant to show what ranks get, however they differ."""
    before, _thread.is_watching = _is_watching(), False
    try:
        yield
    finally:
        _thread.is_watching = before


def _is_watching() -> bool:
    return getattr(_thread, "is_watching", True)


def _place_in_the_program() -> int:
    """Python's own frames say only how the process was started, and folders differ among hosts."""
    frame: Any = sys._getframe()
    lines = []
    while frame:
        file = frame.f_code.co_filename
        if "-packages" in file or not file.startswith((_PYTHON_ITSELF, "<")):
            lines.append((os.path.basename(file), frame.f_lineno))
        frame = frame.f_back
    return derive(lines)


class _Watch:
    """One rank's part in one pass. A wrapper may take up to `ahead` batches more than the loop."""

    def __init__(
        self, board: Board, rank: int, facts: Facts, name: int, look: int, ahead: int
    ) -> None:
        self._board, self._rank, self._facts = board, rank, facts
        self._name, self._look, self._ahead = name, look, ahead
        self._own_key = f"rank/{rank}/{name % _KEYS_OF_A_RANK}"
        self._batches, self._position = 0, derive(facts.position)
        self._left_by: int | None = None  # by when this rank had left the epoch's last pass
        self._post(name, facts.settings)
        self._topics = {name: True}  # and whether this pass has posted there
        self._last: dict[str, Any] = board.read(self._own_key) or {}  # this rank's last link
        if self._last.get("name") == name:  # a slower rank may have objected since
            self._topics[self._last["topic"]] = False

    def after_batch(self) -> None:
        """When the next one is asked for."""
        self._batches += 1
        if self._batches.bit_count() == 1:
            self._raise_if_disputed(is_over=False)
            self._go_on()
        if self._batches == self._look:
            self._link()
        # Only now is it sure that the same loop on another rank has made its link too.
        if self._batches == self._look + self._ahead:
            self._post_position()

    def end(self) -> None:
        if self._batches < self._look and not self._ahead:
            self._link()
            self._post_position()
        self._go_on()
        self._raise_if_disputed(is_over=True)

    def _link(self) -> None:
        """To repeat a position is no new pass, so that `set_epoch` undoes what one rank did."""
        last = self._last if self._last.get("name") == self._name else {}
        if last.get("position") == self._position:
            return
        if last.get("epoch") == self._facts.epoch:
            self._left_by = 2 * last["batches"] + self._look
        self._link_to(self._next_topic())

    def _go_on(self) -> None:
        """A rank that goes on long after another has left this pass is beside that one's next."""
        if self._batches <= self._look + self._ahead:
            return
        lefts = [post["left_by"] for post in self._posts(self._next_topic())]
        was_left = any(self._batches > left for left in filter(None, lefts))
        if was_left and self._board.read(self._own_key) == self._last:  # and not by this rank too
            self._link_to(self._next_topic())
            self._post_position()
        elif self._batches > self._last["batches"]:
            self._note(batches=self._batches)

    def _next_topic(self) -> int:
        """Ranks whose chains have parted share no later topic, and so can't fail falsely."""
        return derive(self._name, self._last.get("topic"), self._last.get("position"))

    def _link_to(self, topic: int) -> None:
        link = {"name": self._name, "topic": topic, "position": self._position}
        self._note(**link, epoch=self._facts.epoch, batches=self._batches)

    def _post_position(self) -> None:
        self._post(self._last["topic"], self._facts.position, self._left_by)
        self._topics[self._last["topic"]] = True

    def _note(self, **news: Any) -> None:
        before, self._last = self._last, {**self._last, **news}
        # Another pass of this rank may have gone on meanwhile.
        self._board.update(self._own_key, lambda now: self._last if (now or {}) == before else now)

    def _post(self, topic: int, facts: Sequence[Fact], left_by: int | None = None) -> None:
        """Only the first rank with these facts writes, so a topic stays small in a large job."""
        post = {
            "rank": self._rank,
            "marks": list(self._facts.marks),
            "facts": [list(fact) for fact in facts],
            "batches": self._batches,
            "left_by": left_by,
        }

        def with_ours(note: Any) -> Any:
            posts = note["posts"] if note and note["topic"] == topic else []
            is_new = all(each["facts"] != post["facts"] for each in filter(self._is_twin, posts))
            return {"topic": topic, "posts": [*posts, post][:_MOST_POSTS] if is_new else posts}

        self._board.update(f"topic/{topic % _TOPIC_KEYS}", with_ours)

    def _posts(self, topic: int) -> list[Any]:
        note = self._board.read(f"topic/{topic % _TOPIC_KEYS}")
        return list(filter(self._is_twin, note["posts"])) if note and note["topic"] == topic else []

    def _is_twin(self, post: Any) -> bool:
        return not set(post["marks"]).isdisjoint(self._facts.marks)

    def _raise_if_disputed(self, is_over: bool) -> None:
        for topic, is_of_this_pass in self._topics.items():
            posts = self._posts(topic)
            if is_of_this_pass and not is_over:  # what is posted at this step, not all will see
                posts = [post for post in posts if post["batches"] < self._batches]
            for one, other in product(posts, posts):
                if one["rank"] < other["rank"] and (differences := _differences(one, other)):
                    if topic != self._name:  # the next pass starts afresh, so a cure can work
                        self._note(name=None, topic=topic, position=None)
                    raise ValueError(
                        "The ranks disagree, so some records would come twice and others never. "
                        f"{differences} A rank that reads alone needs a dataset of its own, with "
                        "rank=0, world_size=1."
                    )


def _differences(one: Any, other: Any) -> str:
    """Facts that share a cure are followed by it once."""
    found: dict[str, list[str]] = {}
    for ours, theirs in product(*([Fact(*fact) for fact in p["facts"]] for p in (one, other))):
        if ours._replace(value=theirs.value) == theirs != ours:
            found.setdefault(ours.cure, []).append(
                f"The {ours.name} is {ours.value} on rank {one['rank']}, and {theirs.value} on "
                f"rank {other['rank']}."
            )
    return " ".join(" ".join([*sentences, cure]) for cure, sentences in found.items())
