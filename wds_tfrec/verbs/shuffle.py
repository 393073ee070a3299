"""`shuffle`."""

from __future__ import annotations

from dataclasses import dataclass

from ..plan.buffer import through_buffer
from ..plan.position import Lap
from .base import Count, Node, Opened, Traits, Verb


@dataclass(frozen=True)
class Shuffle(Verb):
    """A buffer of samples. At the head of a chain the source does it, on encoded records."""

    name = "shuffle"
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

    def open(self, node: Node, lap: Lap, skip: int) -> Opened:
        _, items = node.inputs.open(lap, 0)
        seed = node.consumer.own_seed(lap, node.label, self.seed)
        return 0, node.timed(through_buffer(items, self.size, self.initial or self.size, seed))
