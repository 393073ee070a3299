"""`shuffle`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..plan.buffer import through_buffer
from ..plan.passes import Pass
from .base import Count, Draft, Node, Traits, Verb
from .streams import Opened


@dataclass(frozen=True)
class Shuffle(Verb):
    """A buffer of samples. At the head of a chain the source does it, on encoded records."""

    name = "shuffle"
    is_planned = keeps_values = shuffles = True
    size: int
    initial: int | None
    seed: int | None
    max_bytes: int | None
    block_bytes: int | None = None

    @property
    def traits(self) -> Traits:
        return Traits(drops=False, reorders=True, runs_user_code=False)

    def output_count(self, inputs: Count) -> Count:
        return inputs._replace(batch_size=None)  # a short batch may now be anywhere

    def for_statistics(self) -> None:
        return None

    def describe(self) -> str:
        options = {"initial": self.initial, "seed": self.seed, "max_bytes": self.max_bytes}
        options["block_bytes"] = self.block_bytes
        given = "".join(f", {key}={n}" for key, n in options.items() if n is not None)
        return f"shuffle({self.size}{given})"

    def add_to(self, draft: Draft) -> None:
        """It commutes with `repeat` and with our own one-to-one verbs, and is cheapest first."""
        draft.shuffles |= not draft.epoch  # a later one must not change which items are kept
        earlier = [step.verb for step in draft.steps if step.label != draft.repeat]
        if draft.grouped or (not draft.window and all(map(_commutes, earlier))):
            draft.window = replace(self, initial=None)
        elif self.max_bytes:
            raise ValueError(
                "max_bytes limits encoded records or counted items: put this shuffle first in the "
                "chain, or right after counted."
            )
        else:
            draft.late_shuffle = draft.late_shuffle or self
            draft.append(self)

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        _, items = node.inputs.open(pass_, 0)
        seed = node.consumer.own_seed(pass_, node.label, self.seed)
        return 0, node.timed(through_buffer(items, self.size, self.initial or self.size, seed))


def _commutes(verb: Verb) -> bool:
    return verb.is_one_by_one and not verb.traits.runs_user_code
