"""Deals whole shards, which needs no counts."""

from __future__ import annotations

from .lanes import after
from .order import Order
from .runs import Visit, size
from .seeds import derive, permutation
from .steps import Layout, dealt


def in_order(shards: list[int], order: Order, pass_number: int) -> list[int]:
    seed = derive(order.seed, pass_number)
    if order.shuffles:
        return [shards[place] for place in permutation(seed, len(shards))]
    first = seed % (len(shards) or 1) * order.rotates
    return shards[first:] + shards[:first]


def share_of_shards(shards: list[Visit], layout: Layout) -> list[Visit]:
    """By rank and then by worker. Consumers that must share a shard stride over it."""
    consumer = layout.worker * layout.ranks + layout.rank
    if len(shards) >= layout.consumers:
        return shards[consumer :: layout.consumers]
    first, place = divmod(consumer, len(shards))
    sharers = dealt(layout.consumers, place, len(shards))
    return [shards[place]._replace(numbers=shards[place].numbers[first::sharers])]


def rotated(visits: list[Visit], seed: int) -> list[Visit]:
    """From a random item round to the one before it, so that a cut leaves out others each time."""
    rest = after(visits, seed % size(visits))
    *whole, split = visits[: len(visits) - len(rest) + 1]
    head = split.numbers[: len(split.numbers) - len(rest[0].numbers)]
    return [*rest, *whole, *[split._replace(numbers=head)] * bool(len(head))]
